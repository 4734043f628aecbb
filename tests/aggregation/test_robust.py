import math

import numpy as np
import pytest
import torch

from fling.aggregation import matrix, robust
from fling.utils.errors import ConfigError, DivergedError
from fling.utils.options import build_named, check_named
from fling.utils.registry_utils import AGGREGATOR_REGISTRY

RULES = ['median', 'trimmed_mean', 'krum', 'multi_krum', 'geometric_median']


def rule(name, **options):
    return build_named(AGGREGATOR_REGISTRY, check_named(AGGREGATOR_REGISTRY, {'name': name, **options}, 'group'))


def combine(aggregator, rows, weights=None, dtype=torch.float64):
    """Each row is cut into two tensors, so a rule that works layer by layer gives another answer."""
    aggregator.begin()
    for index, row in enumerate(rows):
        row = torch.as_tensor(row, dtype=dtype).reshape(-1)
        aggregator.add({'a': row[:1], 'b': row[1:]}, 1 if weights is None else weights[index])
    return torch.cat(list(aggregator.finish().values())).tolist()


@pytest.fixture
def rows(monkeypatch):
    monkeypatch.setattr(matrix, 'BLOCK_ENTRIES', 50)  # Several blocks and tiles, the last ones short.
    monkeypatch.setattr(matrix, 'GRAM_TILE', 4)
    monkeypatch.setattr(robust, 'SLAB_ROWS', 3)
    return np.random.default_rng(0).normal(size=(10, 23))


def test_median_of_an_even_count_is_between_the_middle_two_and_ignores_weights():
    assert combine(rule('median'), [[1, 8], [2, 0], [4, 6], [100, 1]], [1, 1, 1, 1000]) == [3, 3.5]


def test_median_and_trimmed_mean_match_numpy_for_every_count():
    values = np.random.default_rng(0).normal(size=(robust.SLAB_ROWS + 3, 200))
    for count in range(1, len(values) + 1):
        assert combine(rule('median'), values[:count]) == np.median(values[:count], axis=0).tolist()
        if count >= 5:
            middle = np.sort(values[:count], axis=0)[count // 5 : count - count // 5]
            np.testing.assert_allclose(combine(rule('trimmed_mean'), values[:count]), middle.mean(0), atol=1e-14)


@pytest.mark.parametrize('name', RULES)
@pytest.mark.parametrize('count', [10, 70])
def test_the_bits_do_not_depend_on_the_threads(name, count):
    values, results = np.random.default_rng(0).normal(size=(count, 400_000 // count)), []
    for threads in (3, 1):
        torch.set_num_threads(threads)
        results.append(combine(rule(name), values, dtype=torch.float32))
    assert results[0] == results[1]


def test_updates_must_hold_the_same_tensors():
    aggregator = rule('median')
    aggregator.add({'a': torch.ones(1)})
    with pytest.raises(ValueError, match='some lack b'):
        aggregator.add({'a': torch.ones(1), 'b': torch.ones(1)})


def test_a_rejected_update_does_not_count_batches():
    aggregator = rule('median')
    for value, batches in [(math.nan, 99), (1, 3), (2, 4)]:
        aggregator.add({'w': torch.tensor(float(value)), 'n': torch.tensor(batches)})
    assert dict(aggregator.finish()) == {'w': 1.5, 'n': 4}


def test_trimmed_mean_trims_entries_on_both_sides():
    assert combine(rule('trimmed_mean', beta=0.2), [[0, 9], [1, 90], [2, 3], [6, -50], [70, 6]]) == [3, 6]


def test_trimmed_mean_runs_from_the_mean_to_the_median(rows):
    assert combine(rule('trimmed_mean', beta=0), rows) == pytest.approx(rows.mean(0))
    assert combine(rule('trimmed_mean', beta=0.49), rows) == pytest.approx(np.median(rows, axis=0))


def test_trimmed_count_is_not_lost_to_rounding():
    assert combine(rule('trimmed_mean', beta=0.29), [0] * 71 + [1000] * 29) == [0]


def test_krum_by_hand():
    # Two neighbours each: the scores are 1+16, 1+9, 4+9, 4+25 and huge. With one or three, 1 would not be the choice.
    assert combine(rule('krum', f=1), [0, 1, 4, 6, 100]) == [1]
    assert combine(rule('multi_krum', f=1, k=2), [0, 1, 4, 6, 100], [1, 1, 50, 1, 1]) == [2.5]
    assert combine(rule('multi_krum', f=1), [0, 1, 4, 6, 100]) == [2.75]


def test_krum_gives_ties_to_the_first():
    assert combine(rule('krum', f=0), [5, 4, 20]) == [5]
    assert combine(rule('krum', f=0), [4, 5, 20]) == [4]


@pytest.mark.parametrize('k', [1, 3, 10])
def test_multi_krum_matches_its_definition_even_on_whole_models(rows, k):
    rows = (100 + rows / 1000).astype(np.float32).astype(np.float64)
    scores = [
        sum(sorted(((a - b) ** 2).sum() for b in np.delete(rows, i, 0))[: 10 - 2 - 2]) for i, a in enumerate(rows)
    ]
    expected = rows[np.argsort(scores)[:k]].mean(0)
    assert combine(rule('multi_krum', f=2, k=k), rows, dtype=torch.float32) == pytest.approx(expected, abs=1e-5)


def test_geometric_median_of_a_right_triangle_is_its_fermat_point():
    corner = (3 - math.sqrt(3)) / 6
    assert combine(rule('geometric_median'), [[0, 0], [1, 0], [0, 1]]) == pytest.approx([corner, corner], abs=1e-4)


def test_geometric_median_follows_the_weights_unless_told_not_to():
    assert combine(rule('geometric_median'), [0, 1, 10], [1, 1, 5]) == pytest.approx([10], abs=1e-3)
    assert combine(rule('geometric_median', weighted=False), [0, 1, 10], [1, 1, 5]) == pytest.approx([1], abs=1e-3)


@pytest.mark.parametrize('count', [1, 3, 77])
def test_geometric_median_starts_from_the_mean_of_any_number_of_updates(count):
    start = combine(rule('geometric_median', iterations=0), [[x, -x] for x in range(count)])
    assert start == pytest.approx([(count - 1) / 2, (1 - count) / 2])


@pytest.mark.parametrize('dtype', [torch.float32, torch.float64])
def test_weiszfeld_steps_on_long_updates(dtype, monkeypatch):
    monkeypatch.setattr(robust, 'SLAB_ROWS', 3)
    rows, weights = np.random.default_rng(0).normal(size=(7, 50_003)).astype(np.float32).astype(float), np.arange(1, 8)
    rows[2] *= 9
    rows[4, -1] = math.nan
    good, shares = np.delete(rows, 4, 0), np.delete(weights, 4)
    expected = np.average(good, 0, shares)
    for _ in range(2):
        expected = np.average(good, 0, shares / np.linalg.norm(good - expected, axis=1))
    found = combine(rule('geometric_median', iterations=2), rows, weights.tolist(), dtype=dtype)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-6 if dtype is torch.float32 else 1e-12)


def test_one_weiszfeld_step_by_hand():
    # From the mean 3 the distances are 3, 2 and 5.
    assert combine(rule('geometric_median', iterations=1), [0, 1, 8]) == pytest.approx([(1 / 2 + 8 / 5) / (31 / 30)])


@pytest.mark.parametrize('options', [{'iterations': 0}, {'nu': 1e9}])
def test_geometric_median_reduces_to_fedavg(rows, options):
    weights = range(1, 11)
    assert combine(rule('geometric_median', **options), rows, weights) == pytest.approx(np.average(rows, 0, weights))


@pytest.mark.parametrize('name', RULES)
@pytest.mark.parametrize('dtype', [torch.float32, torch.float64])
@pytest.mark.parametrize('bad', [math.nan, math.inf, -math.inf, 3e38, -1e6, 1e300])
def test_bad_updates_leave_the_result_among_the_honest(rows, name, dtype, bad):
    rows = 5 + rows / 10
    rows[0, 3] = rows[4] = bad
    result = combine(rule(name, **({'f': 2} if 'krum' in name else {})), rows, dtype=dtype)
    assert result == pytest.approx([5] * 23, abs=0.4)


def test_a_rejected_update_uses_up_one_trim():
    aggregator = rule('trimmed_mean', beta=0.2)
    assert combine(aggregator, [math.nan, 0, 1, 2, 9]) == [3]
    assert aggregator.rejected == 1


@pytest.mark.parametrize('name', RULES)
def test_types_counters_and_inputs_are_kept(name):
    aggregator = rule(name)
    live = {'n': torch.tensor(0), 'w': torch.zeros(2, 3, dtype=torch.bfloat16), 'var': torch.tensor(0.0)}
    for value, batches in zip([1, 2, 3, 4, 5], [3, 4, 3, 3, 3], strict=True):
        live['n'].fill_(batches), live['w'].fill_(value), live['var'].fill_(value)
        aggregator.add(live)
    result = aggregator.finish()
    assert [(key, t.dtype, t.shape) for key, t in result.items()] == [(k, t.dtype, t.shape) for k, t in live.items()]
    assert result['n'] == 4
    assert 2 <= result['var'] <= 4
    assert live['var'] == 5


@pytest.mark.parametrize('name', RULES)
def test_nothing_usable_is_an_error(name):
    with pytest.raises(ValueError, match='no update'):
        rule(name).finish()
    with pytest.raises(DivergedError, match='all 5 updates'):
        combine(rule(name), [math.nan] * 5)


@pytest.mark.parametrize(
    ('name', 'options', 'fewest'),
    [('krum', {'f': 2}, 7), ('multi_krum', {'k': 8}, 8), ('trimmed_mean', {'beta': 0.1}, 10)],
)
def test_too_few_updates_are_refused_up_front_and_at_the_end(name, options, fewest):
    aggregator = rule(name, **options)
    aggregator.check_count(fewest)
    with pytest.raises(ConfigError, match=str(fewest)):
        aggregator.check_count(fewest - 1)
    with pytest.raises(ConfigError):
        combine(aggregator, range(fewest - 1))


def test_trimming_half_is_refused():
    with pytest.raises(ConfigError, match='group.beta'):
        rule('trimmed_mean', beta=0.5)
