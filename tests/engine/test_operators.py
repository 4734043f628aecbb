"""Every stacked operator against a call for each client, on torch's own OpInfo samples, forward and backward.

By default a few samples of each function are taken. ``FLING_ALL_SAMPLES=1`` takes all, in more variants, and adds the
families of functions that are run client by client. Do that for each new release of torch.
"""

import functools
import itertools
import os
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from engine import opinfo
from engine.replaying import random_clients, with_gradients

from fling.engine.backends.cpu import matmul
from fling.engine.cohort import images, rules
from fling.engine.cohort.graph import is_aten
from fling.engine.cohort.operators import BY_VMAP, POINTWISE
from fling.engine.plan import Unsupported

THOROUGH = os.environ.get('FLING_ALL_SAMPLES') == '1'
FEW = 2
MORE_OF = {
    'all',
    'prod',
    'cdist',
    *(f'nn.functional.{name}' for name in ('pad.reflect', 'pad.replicate', 'interpolate.nearest')),
}
"""Their samples reach different operators."""
RARE = ('special.', 'signal.', 'fft.', 'masked.', 'linalg.', 'sparse.', '_', 'svd', 'pca', 'grid_sampler_3d')
COMMON = {'__getitem__', '_softmax_backward_data', 'linalg.vector_norm', 'linalg.cross', 'linalg.slogdet', 'linalg.inv'}
COMMON |= {f'special.{name}' for name in ('xlog1py', 'entr', 'erfcx', 'log_ndtr', 'ndtri')}
NAMES = [
    name
    for name in opinfo.INFOS
    if (THOROUGH or name in COMMON or not name.startswith(RARE)) and 'empty' not in name and name != 'to_sparse'
]


@functools.cache
def compared(name):
    """The failures of one function's samples, and the operators that they reach."""
    info, failures, reached = opinfo.INFOS[name], [], set()
    dtypes = [each for each in (torch.float64, torch.float32, torch.int64) if each in info.supported_dtypes('cpu')]
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter('ignore')
        for dtype in dtypes[:1]:
            for index, case in enumerate(
                opinfo.cases(info, dtype, None if THOROUGH else 60 if name in MORE_OF else FEW)
            ):
                least = 1 if index % 2 else 2**40  # Every other sample goes to the kernels for large stacks.
                patch.setattr(images, '_MIN_KERNEL_ENTRIES', least)
                patch.setattr(matmul, '_MIN_KERNEL_WORK', least)
                try:
                    for variant, error, operators in opinfo.check(case, THOROUGH, patch.setattr):
                        failures += [f'{case.label}, {variant}: {error!r}'] if error else []
                        reached |= operators
                except Unsupported:
                    pass  # Such a step is not stacked.
    return failures, reached


@pytest.mark.parametrize('name', NAMES)
def test_a_stack_agrees_with_each_client(name):
    assert not compared(name)[0]


def test_the_samples_reach_every_stacked_operator():
    reached = {rules.name_of(op) for name in NAMES for op in compared(name)[1] if is_aten(op)}
    listed = POINTWISE | BY_VMAP | {rules.name_of(op) for op in rules.RULES}
    reached |= {'mkldnn_rnn_layer', 'mkldnn_rnn_layer_backward'}  # torch has no samples; see test_a_stacked_lstm_agrees
    assert not listed - reached, ' '.join(sorted(listed - reached))


LAYERS = {
    'convolution': lambda x, w, b: F.conv2d(x, w[:, None, None] * w[:, None, None, None], b, stride=2),
    'depthwise convolution': lambda x, w, b: F.conv2d(x, w.view(-1, 1, 1, 1), b, groups=len(w)),
    'transposed convolution': lambda x, w, b: F.conv_transpose2d(x, w.view(-1, 1, 1, 1).expand(-1, 1, 2, 1)) + b.sum(),
    'batch norm': lambda x, w, b: F.batch_norm(x.repeat(1, 1, 1, 3).cumsum(3), None, None, w, b, training=True),
    'batch norm in evaluation': lambda x, w, b: F.batch_norm(x, b.detach(), w.detach().exp(), w, b),
    'instance norm': lambda x, w, b: F.instance_norm(x.repeat(1, 1, 3, 1).cumsum(2), weight=w, bias=b),
    'group norm': lambda x, w, b: torch.group_norm(x, 1, w, b, 0.1),
    'layer norm': lambda x, w, b: F.layer_norm(x.movedim(1, -1), w.shape, w, b, 0.1),
    'max pool': lambda x, w, b: F.max_pool2d(x * w[:, None, None], 2, padding=1) * b.sum(),
    'average pool': lambda x, w, b: F.avg_pool2d(x * w[:, None, None], 2, padding=1) * b.sum(),
    'adaptive pools': lambda x, w, b: F.adaptive_avg_pool2d(x, 2) * w.sum() + F.adaptive_max_pool2d(x, 2) * b.sum(),
    'upsampling': lambda x, w, b: F.interpolate(x * w[:, None, None], scale_factor=2, mode='bilinear') * b.sum(),
    'prelu': lambda x, w, b: F.prelu(x, w) * b.sum(),
}


@pytest.mark.parametrize('name', LAYERS)
def test_axes_of_length_one_leave_no_doubt_about_a_layout(name, monkeypatch):
    """Their strides say nothing, and torch's kernels choose a layout by strides. Few of torch's samples have any."""
    shapes = list(itertools.product((1, 3), repeat=4))
    for index, shape in enumerate(shapes if THOROUGH else random.Random(name).sample(shapes, 4)):
        monkeypatch.setattr(images, '_MIN_KERNEL_ENTRIES', 1 if index % 2 else 2**40)
        clients = random_clients(shape, shape[1:2], shape[1:2])
        case = opinfo.Case(f'{name} of {shape}', with_gradients(LAYERS[name]), clients)
        errors = {variant: error for variant, error, _ in opinfo.check(case, THOROUGH, monkeypatch.setattr)}
        if name == 'batch norm in evaluation':  # torch's own backward pass misreads a weight that has gaps
            errors.pop('odd layouts', None)
        assert errors and not any(errors.values()), (shape, {key: error for key, error in errors.items() if error})
