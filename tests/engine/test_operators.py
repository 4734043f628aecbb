"""Every stacked operator against a call for each client, on torch's own OpInfo samples, forward and backward.

By default a few samples of each function are taken. ``FLING_ALL_SAMPLES=1`` takes all, in more variants, and adds the
families of functions that are run client by client. Do that for each new release of torch.
"""

import functools
import os
import warnings

import pytest
import torch
from engine import opinfo

from fling.engine.cohort import images, linear, rules
from fling.engine.cohort.graph import Unsupported, is_aten
from fling.engine.cohort.operators import BY_VMAP, POINTWISE

THOROUGH = os.environ.get('FLING_ALL_SAMPLES') == '1'
FEW = 2
MORE_OF = {
    'all',
    'prod',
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
                opinfo.cases(info, dtype, None if THOROUGH else 20 if name in MORE_OF else FEW)
            ):
                least = 1 if index % 2 else 2**40  # Every other sample goes to the kernels for large stacks.
                patch.setattr(images, '_MIN_KERNEL_ENTRIES', least)
                patch.setattr(linear, '_MIN_KERNEL_WORK', least)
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
    assert not listed - reached, ' '.join(sorted(listed - reached))
