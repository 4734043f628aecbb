"""FLamby's hospitals, on made-up files in UCI's layout."""

import hashlib

import numpy as np
import pytest
from sklearn.model_selection import train_test_split

from fling.dataset import data_sampling, get_dataset
from fling.dataset.sources.heart_disease import HeartDisease
from fling.utils.errors import ConfigError, DataError


@pytest.fixture
def hospitals(website, monkeypatch):
    """For each, the features and labels of its complete rows, and which of those are for training."""
    (folder, url), rng, found, checksums = website, np.random.default_rng(0), [], {}
    for place, name in enumerate(HeartDisease.checksums):
        rows = rng.integers(1, 60 * (place + 1), size=(30 + place, 14))
        rows[:, 2], rows[:, 6], rows[:, 13] = (rng.integers(*x, len(rows)) for x in ((1, 5), (0, 3), (0, 3)))
        rows[2:, 13] += place == 2  # Switzerland has too few healthy patients to stratify by
        cells = rows.astype(str)
        cells[:, 11] = cells[5, 4] = '?'
        content = ''.join(','.join(row) + '\n' for row in cells).encode()
        (folder / f'processed.{name}.data').write_bytes(content)
        checksums[name], rows = hashlib.md5(content).hexdigest(), np.delete(rows, 5, 0)
        x = np.hstack([np.delete(rows[:, :10], [2, 6], 1), np.eye(5)[rows[:, 2]][:, 2:], np.eye(3)[rows[:, 6]][:, 1:]])
        y = np.sign(rows[:, 13])
        kept, _ = train_test_split(
            range(len(y)), train_size=0.66, test_size=1 - 0.66, random_state=43, stratify=None if place == 2 else y
        )
        found.append((x, y, np.isin(range(len(y)), kept)))
    monkeypatch.setattr(HeartDisease, 'url', url)
    monkeypatch.setattr(HeartDisease, 'checksums', checksums)
    return found


def scaled(x, by):
    return pytest.approx((x - by.mean(0)) / (by.std(0, ddof=1) + 1e-9), rel=1e-5, abs=1e-5)


@pytest.mark.parametrize('scaling', ['hospital', 'pooled'])
def test_who_standardises_by_what(config, tmp_path, hospitals, scaling):
    args = config('heart_disease', tmp_path / 'data', scaling=scaling)
    train, test = get_dataset(args, True), get_dataset(args, False)
    everyone = np.vstack([x[kept] for x, _, kept in hospitals])
    assert test.inputs == scaled(np.vstack([x[~kept] for x, _, kept in hospitals]), everyone)
    shards = zip(data_sampling(train, args, 0), data_sampling(test, args, 0, train=False), strict=True)
    for (x, y, kept), (trained, tested) in zip(hospitals, shards, strict=True):
        for shard, rows, by in (
            (trained, kept, everyone if scaling == 'pooled' else x[kept]),
            (tested, ~kept, x[kept]),
        ):
            samples = [shard[place] for place in shard.indices.argsort()]
            assert np.array([sample['input'].numpy() for sample in samples]) == scaled(x[rows], by)
            assert [sample['class_id'] for sample in samples] == y[rows].tolist()


def test_a_damaged_file_is_named(config, tmp_path, hospitals):
    (tmp_path / 'processed.va.data').write_text('<html>')
    with pytest.raises(DataError, match='processed.va.data: cannot be read'):
        get_dataset(config('heart_disease', tmp_path), True)


def test_dp_sgd_needs_the_scaling_to_be_public(config, tmp_path, hospitals):
    """A patient's row is part of its hospital's mean, and so of every other row there. Clipping does not bound that."""
    args = config('heart_disease', tmp_path / 'data', public_test=True)
    args['learn'] = {'privacy': {}}
    with pytest.raises(ConfigError, match="the hospitals' scaling .* set data.public_statistics=True"):
        get_dataset(args, True)
    args['data']['public_statistics'] = True
    assert len(get_dataset(args, True)) == sum(kept.sum() for _, _, kept in hospitals)
