"""Where and when kernels can run."""

import contextlib
import contextvars
import ctypes
import sys
from collections.abc import Iterator
from typing import Any

import torch

from fling.jit.language import ir
from fling.utils.errors import FlingError
from fling.utils.torch_internals import library_path

CAPABILITY = torch.backends.cpu.get_cpu_capability()
_VECTOR_BYTES, REGISTERS = (64, 32) if CAPABILITY == 'AVX512' else (32, 16)
_EXPECTED = CAPABILITY in ('AVX2', 'AVX512') and sys.platform == 'linux' and torch.backends.openmp.is_available()
_CPU = torch.device('cpu')
_TURNED_OFF = contextvars.ContextVar('turned_off', default=False)


class KernelError(FlingError):
    """A kernel did not compile, failed its test, or cannot take its tensors. Do the work again without kernels."""


def require(condition: object, kernel: str) -> None:
    """Before a call: kernels check no bounds, so they must never see shapes or strides that they were not made for."""
    if not condition:
        raise KernelError(f'the {kernel} kernel cannot take tensors of these shapes or strides')


def _openmp(name: str) -> Any:
    """The symbol is looked up in the libraries that torch has loaded, so its threads are torch's own."""
    return getattr(ctypes.CDLL(library_path), name, None) if _EXPECTED and isinstance(library_path, str) else None


run_in_parallel, thread_number = _openmp('GOMP_parallel'), _openmp('omp_get_thread_num')
_SUPPORTED = None not in (ir, run_in_parallel, thread_number)


def unavailable() -> str | None:
    """Why there are no kernels, on a machine that they are made for: x86 with AVX2, Linux, and torch with OpenMP."""
    if _SUPPORTED or not _EXPECTED:
        return None
    return 'llvmlite is not installed' if ir is None else "torch's OpenMP library was not found"


def supports(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether kernels can work on such tensors."""
    on_cpu = device == _CPU or device.type == 'cpu'  # the first is far quicker, and this is asked at every step
    return _SUPPORTED and on_cpu and dtype in (torch.float32, torch.float64) and not _TURNED_OFF.get()


@contextlib.contextmanager
def turned_off() -> Iterator[None]:
    """Within it ``supports`` is false, in this thread."""
    token = _TURNED_OFF.set(True)
    try:
        yield
    finally:
        _TURNED_OFF.reset(token)


def lanes_of(dtype: torch.dtype) -> int:
    """The numbers in a vector."""
    return _VECTOR_BYTES // dtype.itemsize
