import gzip
import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from PIL import Image

from fling.dataset import columns, data_sampling, describe
from fling.dataset.batches import Loader
from fling.dataset.images import prepare_image
from fling.utils.errors import DataError, FlingError

CLEAN = 'size,colour,label\n1.5,red,yes\n3.5,blé,no\n1.5,blé,no\n3.5,red,yes\n'
FEATURES = [[-1, 0, 1], [1, 1, 0], [-1, 1, 0], [1, 0, 1]]
SEMICOLONS = CLEAN.replace(',', ';').replace('.', ',')


@pytest.fixture
def table(load, tmp_path):
    def read(content, name='rows.csv', **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load('table', tmp_path / name, **({} if 'test_path' in options else {'test_frac': 0}) | options)

    return read


SAVED = {
    'clean': (CLEAN, {}),
    'semicolons': (SEMICOLONS, {}),
    'tabs': (CLEAN.replace(',', '\t'), {}),
    'windows': ('\ufeff' + CLEAN.replace('\n', '\r\n'), {}),
    'old mac': (CLEAN.replace('\n', '\r'), {}),
    'title': ('Label study, 2024\n\n' + CLEAN, {}),
    'sep line': ('sep=;\n' + SEMICOLONS, {}),
    'blank rows': ('\n' + CLEAN.replace('no\n', 'no\n\n,,\n  \n , ,\n'), {}),
    'letter case': (CLEAN.replace('label', ' LABEL '), {}),
    'spaces': (CLEAN.replace(',', ', '), {}),
    'empty column': (CLEAN.replace('\n', ',\n'), {}),
    'quoted commas': (CLEAN.replace('1.5', '"1,5"').replace('3.5', '"3,5"'), {}),
    'thousands': (SEMICOLONS.replace('1,5', '1.000,5').replace('3,5', '3.000,5'), {}),
    'stated mark': (SEMICOLONS.replace('1,5', '2').replace('3,5', '1.500'), {'decimal': ','}),
    'decomposed': (CLEAN.replace('é', 'e\u0301', 1), {}),
    'spellings': (CLEAN.replace('red,yes', 'red.,ｙｅｓ').replace('red.,ｙｅｓ', 'red,yes', 1), {'spellings': 'merge'}),
    'invisible marks': (CLEAN.replace('red,yes', 'red\u200b,yes\0', 1), {'spellings': 'merge'}),
    'cp1252': (CLEAN.encode('cp1252'), {'encoding': 'cp1252'}),
    'utf-16': (CLEAN.encode('utf-16'), {'encoding': 'utf-16'}),
    'gzip': (gzip.compress(CLEAN.encode()), {'name': 'rows.csv.gz'}),
}


@pytest.mark.parametrize('way', SAVED)
def test_a_table_as_people_save_it(table, way):
    train, _ = table(SAVED[way][0], **SAVED[way][1])
    assert train.inputs.tolist() == FEATURES and train.feature_names == ['size', 'colour=blé', 'colour=red']
    assert train.targets.tolist() == [1, 0, 0, 1] and train.class_names == ['no', 'yes']


@pytest.mark.parametrize(
    ('content', 'message'),
    [
        ('', 'the file is empty'),
        ('size,label\n', 'no rows below the header'),
        (CLEAN.replace('label', 'lable'), "no column 'label'; did you mean 'lable'"),
        (CLEAN.replace('colour', 'Size'), "two columns are called 'Size'"),
        (CLEAN.replace('3.5', '3.5 cm', 1), "'size', data row 2: '3.5 cm' is not a plain number"),
        (CLEAN.replace('.5', '%'), "'1%' is not a plain number"),
        (CLEAN.replace('3.5', 'NA', 1), "data row 2: 'NA' is a missing value"),
        (CLEAN.replace('3.5', 'inf', 1), 'is infinite'),
        (CLEAN.replace('red', '', 1), "'colour', data row 1: an empty cell is a missing value"),
        (CLEAN + '10,red,\n', 'data row 5: an empty cell is not a label'),
        (CLEAN + '1,5,red,no\n', "3 columns, but this row has 4: '1,5,red,no'"),
        (CLEAN.replace('no', '"no', 1), 'close its quotation mark'),
        (CLEAN.replace('.5', '/02/2024'), 'is a date'),
        (CLEAN.replace('yes', 'Yes', 1), "'label' has both 'Yes' and 'yes'"),
        (CLEAN + '10,Total,no\n', 'a row of totals'),
        (CLEAN.replace('size', ''), 'column 1 has no name'),
        (CLEAN.replace('no', 'yes'), 'only one class'),
        (CLEAN.encode('cp1252'), 'data.encoding'),
        (CLEAN.encode('utf-16'), 'data.encoding'),
        (SEMICOLONS.replace(',5', ',500'), 'decimals or thousands'),
        (SEMICOLONS.replace(',5', '.500'), 'decimals or thousands'),
        (SEMICOLONS.replace('3,5', '3.5', 1), "'3.5' is not a plain number"),
        ('x,label\n' + ''.join(f'{i % 9},{i * 7}\n' for i in range(30)), 'classes or amounts'),
        ('name,label\n' + ''.join(f'p{i},{i % 2}\n' for i in range(30)), "'name' has 30 different texts"),
    ],
)
def test_a_doubtful_table_is_refused_with_its_cause(table, content, message):
    with pytest.raises(DataError, match=message) as error:
        table(content)
    assert 'rows.csv' in str(error.value) and '\n' not in str(error.value)


@pytest.mark.parametrize('inner', ['', '\n', '\r'])
@pytest.mark.parametrize('ending', ['\n', '\r\n'])
def test_a_cell_of_two_lines_is_whole_wherever_a_block_ends(table, monkeypatch, inner, ending):
    rows = ['note,size,label', *['a,1,yes', 'a,2,no'] * 5, f'"b{inner}c",3,no', *['a,1,yes'] * 9, '']
    monkeypatch.setattr(columns, '_HEAD_CHARACTERS', 30)
    for size in range(85, 125):
        monkeypatch.setattr(columns, '_BLOCK_BYTES', size)
        train, _ = table(ending.join(rows))
        assert train.feature_names == ['note=a', f'note=b{inner}c', 'size'] and len(train) == 20


def test_scaling_and_categories_come_from_the_training_rows(table, tmp_path):
    (tmp_path / 'test.csv').write_text('Label;Colour;Size\nyes;green;102,5\nno;red;\n')
    train, test = table(CLEAN, test_path=tmp_path / 'test.csv', missing='fill')
    assert train.inputs.tolist() == FEATURES
    assert test.inputs.tolist() == [[100, 0, 0], [0, 0, 1]] and test.targets.tolist() == [1, 0]


def test_parquet(load, tmp_path):
    columns = {'size': [1, 3, 1, 3], 'red': [True, False, False, True], 'label': [10, 9, 9, 10], 'tags': [[1]] * 4}
    pyarrow.parquet.write_table(pa.table(columns), tmp_path / 'rows.parquet')
    with pytest.raises(DataError, match="'tags' is of type list"):
        load('table', tmp_path / 'rows.parquet')
    train, _ = load('table', tmp_path / 'rows.parquet', test_frac=0, ignore_columns='tags')
    assert train.inputs.tolist() == FEATURES and train.class_names == ['9', '10']


def test_regression_with_clients_and_a_held_out_split(table, config, tmp_path):
    options = {'label_column': 'price', 'client_column': 'shop', 'categorical_columns': ['zip'], 'test_frac': 0.2}
    options['numeric_columns'] = ['area']
    rows = ''.join(f'{i},{"07" if i % 2 else "7"},{"AB"[i < 20]},{i + 0.5}\n' for i in range(100))
    train, test = table('area,zip,shop,price\n' + rows, **options)
    assert (len(train), len(test)) == (80, 20) and train.feature_names == ['area', 'zip=07', 'zip=7']
    assert sorted([*train.targets.ravel(), *test.targets.ravel()]) == [i + 0.5 for i in range(100)]
    expected = (test.targets[:, 0] - train.targets.mean()) / train.targets.std()
    np.testing.assert_allclose(test.inputs[:, 0], expected, atol=1e-6)
    args = config('table', tmp_path / 'rows.csv', clients=2, sample_method='natural', **options)
    assert (describe(args).regression, describe(args).class_number, describe(args).input_shape) == (True, 1, (3,))
    assert data_sampling(train, args, 0).sizes.tolist() == [64, 16]
    targets = next(iter(Loader(data_sampling(test, args, 0, train=False)[1], 9, 0)))['class_id']
    assert targets.shape == (4, 1) and targets.dtype == torch.float32 and targets.max() < 20
    train, _ = table('area,zip,shop,price\n' + rows, standardize_label=True, **options)
    np.testing.assert_allclose(train.targets[:, 0], train.inputs[:, 0], atol=1e-6)


def test_an_edited_file_is_read_anew(table, config, tmp_path):
    table(CLEAN)
    assert describe(config('table', tmp_path / 'rows.csv')).class_number == 2
    table(CLEAN + '1.5,red,maybe\n')
    assert describe(config('table', tmp_path / 'rows.csv')).class_number == 3


@pytest.fixture
def npz(load, tmp_path):
    def read(options=(), **arrays):
        np.savez(tmp_path / 'data.npz', **arrays)
        return load('npz', tmp_path / 'data.npz', **dict(options))

    return read


PIXELS = np.random.default_rng(0).integers(0, 256, (6, 3, 5, 7), np.uint8)
Y = np.array([0, 1, 2, 0, 1, 2])


@pytest.mark.parametrize('x', [PIXELS, PIXELS.transpose(0, 2, 3, 1), PIXELS.astype(int), PIXELS / 255])
@pytest.mark.parametrize('y', [Y, Y[:, None] + 1.0, np.eye(3)[Y], np.array(list('abc'))[Y]])
def test_npz_in_the_usual_forms(npz, x, y):
    train, test = npz(x_train=x, y_train=y, X_test=x[2:3], y_test=y[2:3])
    torch.testing.assert_close(test[0]['input'], torch.from_numpy(PIXELS[2]) / 255)
    assert train.targets.tolist() == Y.tolist() and test[0]['class_id'] == 2


@pytest.mark.parametrize('order', ['C', 'F'])
def test_a_large_npz_is_read_exactly_or_not_at_all(load, tmp_path, order):
    path, x = tmp_path / 'own.npz', np.arange(3 * 2**20, dtype=np.float32).reshape(512, -1).copy(order)
    np.savez(path, y_train=(np.arange(512) % 256).astype(np.uint8), x_train=x, notes=np.array([None]))
    train, _ = load('npz', path, test_frac=0)
    assert np.array_equal(train.inputs, x) and len(train.class_names) == 256
    with path.open('r+b') as file:
        file.seek(2**20)
        file.write(b'spoilt')
    with pytest.raises(DataError, match='own.npz: cannot be read .it is cut short, damaged'):
        load('npz', path)


def test_npz_holds_out_a_share_of_each_class_and_never_trains_on_it(npz):
    arrays = {'x_train': np.arange(101), 'y_train': np.repeat([0, 1, 2], [80, 20, 1]), 'client_train': np.zeros(101)}
    train, test = npz(**arrays)
    assert np.bincount(test.targets).tolist() == [16, 4] and len(test.client_ids) == 20
    assert sorted([*train.inputs.ravel(), *test.inputs.ravel()]) == list(range(101))
    assert not np.array_equal(npz({'split_seed': 1}, **arrays)[1].inputs, test.inputs)


@pytest.mark.parametrize(
    ('arrays', 'options', 'message'),
    [
        ({'x_test': PIXELS}, {}, 'there is no y_test'),
        ({'y_train': Y[:5]}, {}, r'y_train has shape \(5,\), but x_train has 6'),
        ({'y_train': Y.astype(object)}, {}, 'cannot be read .*Object arrays'),
        ({'x_test': PIXELS / 255, 'y_test': Y}, {}, 'x_test is float64'),
        ({'x_train': np.where(Y == 2, np.nan, 0)}, {}, r'x_train\[2\] holds NaN'),
        ({'x_train': PIXELS[..., :3]}, {}, 'data.channels_last'),
        ({'x_test': PIXELS, 'y_test': Y}, {'test_frac': 0.5}, 'a test split of its own'),
        ({'x_train': Y[:, None]}, {'vocab_size': 2}, 'integers from 0 to 1'),
        ({'x_train': Y}, {'transforms': {'horizontal_flip': {}}}, 'these work on images'),
    ],
)
def test_a_doubtful_npz_is_refused_with_its_cause(npz, arrays, options, message):
    with pytest.raises(FlingError, match=message):
        npz(options, **{'x_train': PIXELS, 'y_train': Y, **arrays})


def save(path, image, **keywords):
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **keywords)


def test_classes_keep_their_numbers_in_a_test_folder_that_lacks_one(load, tmp_path):
    for place in ('Train/a', 'Train/b', 'Train/c', 'test/a', 'test/c'):
        save(tmp_path / place / '1.png', Image.new('L', (4, 6)))
    train, test = load('image_folder', tmp_path)
    assert test.targets.tolist() == [0, 2] and train[0]['input'].shape == (1, 6, 4)
    save(tmp_path / 'test/d/1.png', Image.new('L', (4, 6)))
    with pytest.raises(DataError, match="no class called 'd'"):
        load('image_folder', tmp_path)


def test_a_folder_of_mixed_images_and_litter(load, tmp_path, capsys):
    grey = Image.new('L', (8, 8), 100)
    save(tmp_path / 'a/1.JPG', grey.convert('RGB').resize((30, 11)))
    save(tmp_path / 'a/2.png', Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)))
    save(tmp_path / 'a/deeper/3.gif', grey.convert('P'))
    save(tmp_path / 'b/4.tif', grey.convert('CMYK'))
    save(tmp_path / 'b/5.png', Image.new('RGBA', (8, 8), (0, 0, 0, 155)))
    for litter in (
        '.DS_Store',
        'a/._1.JPG',
        'a/Thumbs.db',
        '.ipynb_checkpoints/x.png',
        '__MACOSX/a.png',
        'b/notes.txt',
    ):
        (tmp_path / litter).parent.mkdir(exist_ok=True)
        (tmp_path / litter).write_text('not an image')
    train, _ = load('image_folder', tmp_path, test_frac=0)
    assert train.inputs.shape == (5, 3, 8, 8) and (train.inputs == 100).all()
    assert train.class_names == ['a', 'b'] and train.targets.tolist() == [0, 0, 0, 1, 1]
    assert 'Left out 1 file(s)' in capsys.readouterr().err
    assert [len(split) for split in load('image_folder', tmp_path)] == [4, 1]
    (tmp_path / 'b/5.png').write_bytes((tmp_path / 'b/5.png').read_bytes()[:50])
    with pytest.raises(DataError, match='5.png: cannot be read'):
        load('image_folder', tmp_path)


def test_a_photo_is_prepared_like_a_test_sample(load, config):
    transforms = {'horizontal_flip': {'p': 1}, 'Normalize': {'mean': 0.5, 'std': 2}, 'random_crop': {'size': 6}}
    args, (_, test) = config(transforms=transforms), load(transforms=transforms)
    sideways, exif, photo = Image.fromarray(np.rot90(test.inputs[0, 0])), Image.Exif(), io.BytesIO()
    exif[0x0112] = 6
    sideways.convert('RGB').save(photo, 'PNG', exif=exif)
    assert torch.equal(prepare_image(photo, args.data.transforms, describe(args).image_shape), test[0]['input'])
    with pytest.raises(DataError, match='the image: cannot be read'):
        prepare_image(io.BytesIO(b'text'), {}, (1, 8, 8))
