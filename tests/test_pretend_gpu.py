"""The GPU tests on a machine without two GPUs. Pretending changes torch for good, so it takes a process of its own."""

import types
from pathlib import Path

import pytest
import torch
from support import python

TESTS = Path(__file__).parent


@pytest.mark.skipif(torch.cuda.is_available(), reason='there is a real GPU')
@pytest.mark.parametrize(
    ('plugin', 'files'),
    [('pretend_gpu', ['test_gpu.py', 'test_cuda_graphs.py', 'test_cuda_draws.py']), ('pretend_mps', ['on_mps.py'])],
)
def test_the_gpu_tests_pass_on_pretend_gpus(tmp_path, plugin, files):
    options = '-q', '--tb=short', '-p', plugin, '-p', 'no:cacheprovider', f'--basetemp={tmp_path}'
    done = python('-m', 'pytest', *options, *(TESTS / x for x in files), cwd=TESTS.parent, check=False)
    assert done.returncode == 0 and 'skipped' not in done.stdout, done.stdout + done.stderr


def test_a_seed_waits_for_cuda_to_start(monkeypatch):
    from fling.utils import seed_everything

    monkeypatch.setattr(torch.cuda, 'manual_seed_all', (seeds := []).append)
    seed_everything(7)
    assert seeds[-1:] == [7]


@pytest.mark.parametrize('capability, dtype', [(75, torch.int64), (80, torch.float64), (90, torch.float32)])
def test_the_kernel_for_random_draws_compiles_for_real_cards(tmp_path, monkeypatch, capability, dtype):
    """Triton's own path from a call's arguments to machine code, with a driver that only names the card."""
    triton = pytest.importorskip('triton')
    from fling.engine.backends.cuda import philox

    driver = types.SimpleNamespace(
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: triton.backends.compiler.GPUTarget('cuda', capability, 32),
    )
    monkeypatch.setattr(type(triton.runtime.driver), 'active', driver)
    monkeypatch.setenv('TRITON_CACHE_DIR', str(tmp_path))
    out, states = torch.empty(2, 8, dtype=dtype), torch.empty(2, 2, dtype=torch.int64)
    compiled = philox.kernel.warmup(out, states, 0, 8, 256, 1, 2, philox._BLOCK, grid=(1, 2))
    assert f'sm_{capability}' in compiled.asm['ptx'] and compiled.asm['cubin']
    assert philox.kernel.warmup(out, states, 16, 1, 512, 1, 2, philox._BLOCK, grid=(1, 2)) is compiled
