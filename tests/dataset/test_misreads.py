"""Files that could be misread without anybody noticing."""

import numpy as np
import openpyxl
import pytest
import torch
from PIL import Image

from fling.dataset import get_dataset
from fling.dataset.prepare import label_values, prepare_photo, prepare_rows
from fling.dataset.provenance import data_record
from fling.utils.errors import DataError, FlingError

ROWS = range(40)
SHUFFLED = np.random.default_rng(0).permutation(40)


def write(path, **columns):
    columns.setdefault('label', ['ill' if row < 20 else 'well' for row in ROWS])
    path.write_text('\n'.join(','.join(map(str, row)) for row in [columns, *zip(*columns.values(), strict=True)]))
    return path


def read(path, train=True, record=None, **keys):
    kind = {'': 'image_folder', '.npz': 'npz'}.get(path.suffix, 'table')
    keys = keys if 'test_path' in keys else {'test_frac': 0} | keys
    return get_dataset({'data': {'dataset': kind, 'data_path': path, **keys}}, train, record)


def record_of(dataset, kind, **data):
    return data_record({'data': {'dataset': kind, **data}}, dataset, None)


@pytest.mark.parametrize(
    ('name', 'values'),
    [
        ('Unnamed: 0', ROWS),
        ('Lfd', [1000 + 3 * row for row in ROWS]),
        ('case', SHUFFLED + 7),
        ('PatientID', [row // 4 for row in ROWS]),
        ('record_no', SHUFFLED**2),
        ('subject_id', [f's{row % 25}' for row in ROWS]),
    ],
)
def test_an_id_is_a_feature_only_if_the_user_says_so(tmp_path, name, values):
    path = write(tmp_path / 'a.csv', **{name: values}, lipid=SHUFFLED % 9, paid=SHUFFLED * 7)
    with pytest.raises(DataError, match=f'{name!r} looks like an id'):
        read(path)
    assert read(path, ignore_columns=[name]).feature_names == ['lipid', 'paid']
    key = 'categorical_columns' if name == 'subject_id' else 'numeric_columns'
    assert read(path, **{key: [name]}).feature_names[0].startswith(name)


@pytest.mark.parametrize('gap', ['NA', '#N/A', 'nan', 'NULL', '?', '.', '#VALUE!', 'None', '-'])
def test_a_missing_label_is_no_class(tmp_path, gap):
    labels = np.array(['a', 'b', 'b', gap] * 10)
    np.savez(tmp_path / 'a.npz', x_train=SHUFFLED, y_train=labels)
    for path in (write(tmp_path / 'a.csv', x=SHUFFLED % 9, label=labels), tmp_path / 'a.npz'):
        with pytest.raises(DataError, match='is not a label.*data.not_missing'):
            read(path)
        assert read(path, not_missing=[gap]).class_names == sorted(['a', 'b', gap])


@pytest.mark.parametrize(
    ('columns', 'keys', 'message'),
    [
        (dict(x=[f'{900 + 20 * row:,}'.replace(',', '.') for row in ROWS]), {}, 'decimals or thousands'),
        (dict(x=['unknown' if row % 10 < 6 else row + 0.5 for row in ROWS]), {}, "'unknown' is not a plain number"),
        (dict(x=['1', '2', '1.0', '2'] * 10), {'categorical_columns': 'x'}, "both '1' and '1.0'"),
        (dict(x=SHUFFLED % 9, label=['1.1', '1.10'] * 20), {'task': 'classification'}, "both '1.1' and '1.10'"),
        (dict(x=SHUFFLED % 9, label=[*'ab' * 19, 'Mean', 'SD']), {}, "'Mean' looks like a row of totals"),
        (dict(x=SHUFFLED % 9, label=['<b>ill</b>&nbsp;', *['ill', 'well', 'ill'] * 13]), {}, "both 'ill' and '<b>"),
        (dict(x=SHUFFLED % 9, site=['a', 'NA'] * 20), {'client_column': 'site'}, "'NA' is not a client's id"),
    ],
)
def test_a_doubt_is_put_to_the_user(tmp_path, columns, keys, message):
    with pytest.raises(DataError, match=message):
        read(write(tmp_path / 'a.csv', **columns), **keys)


def test_what_is_not_in_doubt(tmp_path):
    path = write(tmp_path / 'a.csv', x=['.', '.', 1.5, 3.5] * 10, label=[*'+-'] * 20)
    data = read(path, missing='fill')
    assert data.inputs[:4, 0].tolist() == [0, 0, -1, 1] and data.class_names == ['+', '-']
    write(path, x=SHUFFLED % 9, label=['1', '1.0', '2', '2.00'] * 10)
    assert read(path).targets[:4].tolist() == [0, 0, 1, 1]
    write(path, x=SHUFFLED % 9, label=['1.1', '1.10'] * 20)
    assert read(path, task='classification', spellings='keep').class_names == ['1.1', '1.10']
    with pytest.raises(FlingError, match='this is the training file'):
        read(path, test_path=path)


def test_npz_with_other_names_and_spellings(tmp_path):
    path, y = tmp_path / 'a.npz', np.array(['cat', 'cat', 'Cat ', 'dog'] * 10)
    np.savez(path, x_train=SHUFFLED, y_train=y, test_x=SHUFFLED, test_y=y)
    with pytest.raises(DataError, match='test_x, test_y would not be used'):
        read(path, test_frac=None)
    with pytest.raises(DataError, match="both 'cat' and 'Cat'"):
        read(path)
    assert read(path, spellings='merge').targets[:4].tolist() == [0, 0, 0, 1]


def test_a_workbook(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / 'a.xlsx'
    for row in (
        ['Trial, 2024'],
        [],
        ['size', 'zip', 'label'],
        [1, 7, 1],
        [1.002, '07', 0],
        [],
        [1, 7, 0],
        [1.002, 7, 1],
    ):
        book.active.append(row)
    book.create_sheet('Notes')
    book.save(path)
    data = read(path, categorical_columns='zip')
    np.testing.assert_allclose(data.inputs, [[-1, 0, 1], [1, 1, 0], [-1, 0, 1], [1, 0, 1]], atol=1e-6)
    assert data.feature_names == ['size', 'zip=07', 'zip=7'] and data.targets.tolist() == [1, 0, 0, 1]
    book['Notes'].append(['by the ward'])
    book.active['A4'] = '1,0'
    book.save(path)
    assert np.array_equal(read(path, categorical_columns='zip').inputs, data.inputs)
    book['Notes'].append(['size', 'label'])
    book.save(path)
    with pytest.raises(DataError, match="'Sheet', 'Notes'; set data.sheet"):
        read(path)
    assert len(read(path, sheet='Sheet')) == 4
    path.write_bytes(path.read_bytes()[:300])
    with pytest.raises(DataError, match='a.xlsx: cannot be read'):
        read(path)


def pictures(root, *folders, pixels=None):
    for count, folder in enumerate(folders, 1):
        for name in ('cat', 'dog'):
            (root / folder / name).mkdir(parents=True)
            for number in range(count):
                image = Image.new('L', (4, 4)) if pixels is None else Image.fromarray(pixels)
                image.save(root / folder / name / f'{number}.png')
    return root


@pytest.mark.parametrize(
    'splits', [('test_set', 'training_set'), ('seg_test/seg_test', 'seg_train/seg_train'), ('ValData', 'trainset')]
)
def test_folders_of_splits_are_no_classes(tmp_path, splits):
    train, test = (read(pictures(tmp_path, *splits[: 2 * x]), x, test_frac=None) for x in (True, False))
    assert train.class_names == ['cat', 'dog'] and (len(train), len(test)) == (4, 2)


def test_outer_folders_are_classes_or_clients(tmp_path):
    with pytest.raises(DataError, match='set data.folders'):
        read(pictures(tmp_path, 'east', 'west'))
    assert read(tmp_path, folders='classes').class_names == ['east', 'west']
    data = read(tmp_path, folders='clients')
    assert data.targets.tolist() == [0, 1, 0, 0, 1, 1] and data.client_ids.tolist() == [0, 0, 1, 1, 1, 1]


@pytest.mark.parametrize('bits', [8, 10, 12, 16])
def test_deep_images_keep_their_contrast(tmp_path, bits):
    ramp = np.linspace(0, 1, 256).reshape(16, 16)
    data = read(pictures(tmp_path / 'data', '.', pixels=np.rint(ramp * (2**bits - 1)).astype('u2')))
    np.testing.assert_allclose(data[0]['input'][0], ramp, atol=1 / 255)
    Image.fromarray(np.rint(ramp * (2**bits - 1) / 4).astype('u2')).save(tmp_path / 'dark.png')
    dark = prepare_photo(record_of(data, 'image_folder'), tmp_path / 'dark.png')
    np.testing.assert_allclose(dark[0], ramp / 4, atol=1 / 255)
    with pytest.raises(DataError, match='which 7 bits do not hold; set data.bit_depth'):
        read(tmp_path / 'data', bit_depth=7)


def test_another_sites_table_gets_the_records_meaning(tmp_path):
    first = read(write(tmp_path / 'a.csv', age=[20, 40] * 20, blood=[*'AB'] * 20))
    record = record_of(first, 'table')
    path = write(tmp_path / 'b.csv', Blood=[*'bO'] * 20, more=ROWS, age=[70, 80] * 20, label=['well'] * 40)
    second = read(path, record=record)
    assert second.inputs[:2].tolist() == [[4, 0, 1], [5, 0, 0]] and set(second.targets) == {1}
    path.write_text('blood;age\nA;35,0\n')
    assert prepare_rows(record, path).tolist() == [[0.5, 1, 0]]
    with pytest.raises(DataError, match="no column 'blood', which the model reads"):
        read(write(path, age=ROWS), record=record)
    with pytest.raises(DataError, match="'dead' is none of the classes"):
        read(write(path, age=ROWS, blood=['A'] * 40, label=['dead'] * 40), record=record)


def test_a_prediction_returns_to_the_labels_unit(tmp_path):
    data = read(write(tmp_path / 'a.csv', x=[1, 2] * 20, label=[10.5, 30.5] * 20), standardize_label=True)
    assert label_values(record_of(data, 'table'), torch.tensor([-1, 0.5])).tolist() == [10.5, 25.5]


def test_so_do_its_arrays_and_images(tmp_path):
    np.savez(tmp_path / 'a.npz', x_train=np.full((6, 2), 255, 'u1'), y_train=[3, 5, 7] * 2)
    np.savez(tmp_path / 'b.npz', x_train=np.ones((2, 2), 'u1'), y_train=[7.0, 5.0])
    second = read(tmp_path / 'b.npz', record=record_of(read(tmp_path / 'a.npz'), 'npz'))
    assert second.targets.tolist() == [2, 1] and second[0]['input'][0] == pytest.approx(1 / 255)
    transforms = {'Normalize': {'mean': 1, 'std': 2}}
    record = record_of(read(pictures(tmp_path / 'a', '.')), 'image_folder', transforms=transforms)
    (tmp_path / 'b/dog').mkdir(parents=True)
    Image.new('RGB', (9, 9)).save(tmp_path / 'b/dog/1.png')
    sample = read(tmp_path / 'b', record=record)[0]
    assert sample['class_id'] == 1 and torch.equal(sample['input'], torch.full((1, 4, 4), -0.5))
