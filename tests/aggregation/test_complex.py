"""Every rule treats a complex entry as two real ones."""

import pytest
import torch

from fling.aggregation import Mean
from fling.aggregation.compression import COMPRESSOR_REGISTRY
from fling.aggregation.privacy import add_noise, clip
from fling.utils.registry_utils import AGGREGATOR_REGISTRY, SERVER_OPTIMIZER_REGISTRY
from fling.utils.weights import Weights, first_non_finite, nbytes_of


def updates(count):
    generator = torch.Generator().manual_seed(0)
    shapes = {'odd': (3,), 'z': (4, 5, 2), 'scalar': (2,)}
    return [Weights({name: torch.randn(x, generator=generator) for name, x in shapes.items()}) for _ in range(count)]


def as_complex(pairs):
    return Weights({name: x if name == 'odd' else torch.view_as_complex(x) for name, x in pairs.items()})


def assert_same_on_both(function, count=7):
    got, want = function(list(map(as_complex, updates(count)))), as_complex(function(updates(count)))
    torch.testing.assert_close(dict(got), dict(want))


@pytest.mark.parametrize('name', ['avg', 'median', 'trimmed_mean', 'krum', 'multi_krum', 'geometric_median'])
def test_rules(name):
    def combined(inputs):
        rule = AGGREGATOR_REGISTRY.build(name)
        for weight, update in enumerate(inputs, 1):
            rule.add(update, weight)
        return rule.finish()

    assert_same_on_both(combined)


@pytest.mark.parametrize('name', ['sgd', 'adagrad', 'adam', 'yogi'])
def test_server_optimizers(name):
    assert_same_on_both(lambda inputs: list(map(SERVER_OPTIMIZER_REGISTRY.build(name).step, inputs))[-1])


@pytest.mark.parametrize('name', ['topk', 'quantize'])
def test_compression_and_its_size(name):
    sizes = []

    def sent(inputs):
        compressor, residual = COMPRESSOR_REGISTRY.build(name, **{'fraction': 0.3} if name == 'topk' else {}), None
        for update in inputs:
            encoded, residual = compressor.send(update, residual, torch.Generator().manual_seed(0))
        sizes.append(encoded.nbytes)
        return compressor.decode(encoded)

    assert_same_on_both(sent)
    assert sizes[0] == sizes[1]


def test_clipping_and_noise():
    assert_same_on_both(lambda inputs: clip(inputs[0], 0.5))
    assert_same_on_both(lambda inputs: add_noise(inputs[0], 0.5, torch.Generator().manual_seed(0)))


def test_products_norms_and_sizes():
    a, b = updates(2)
    torch.testing.assert_close(as_complex(a).dot(as_complex(b)), sum((a[name] * b[name]).sum() for name in a))
    torch.testing.assert_close(as_complex(a).norm(), a.dot(a).sqrt())
    assert as_complex(a).nbytes == nbytes_of(as_complex(a)) == 45 * 4


def test_a_bad_imaginary_part_is_found_and_a_mask_is_not():
    assert first_non_finite({'z': torch.tensor([complex(1, torch.inf)])}) == 'z'
    initial = {'mask': torch.tensor([0, -torch.inf])}
    assert first_non_finite(initial, initial) is None
    assert first_non_finite({'mask': initial['mask'].flip(0)}, initial) == 'mask'


def test_the_mean_of_sparse_tensors():
    mean = Mean()
    for scale in (1.0, 3.0):
        mean.add({'edges': (scale * torch.eye(3)).to_sparse()})
    assert torch.equal(mean.finish()['edges'].to_dense(), 2 * torch.eye(3))
    assert mean.finish().nbytes == 3 * (2 * 8 + 4)
