"""``total.add_(tensor, alpha=factor)`` for a float64 total, with torch's bits but without its float64 copy."""

from torch import Tensor

from fling.jit import (
    Array,
    Number,
    Pairs,
    Run,
    attempt,
    dummy,
    kernel,
    minimum,
    multiply_add,
    self_test,
    shared_runs,
    strips,
    supports,
)

_SHORTEST = 2**15
"""Below this many entries, calling the kernel takes longer than torch's copy."""


def try_add(total: Tensor, tensor: Tensor, factor: float) -> bool:
    """Whether the kernel took the job. It does if both fill their memory without gaps, in one order of axes."""
    if total.numel() < _SHORTEST or not total.is_cpu or not supports(tensor.dtype, tensor.device):
        return False
    if (
        type(tensor) is not Tensor
        or tensor.is_neg()
        or (tensor.shape, tensor.stride()) != (total.shape, total.stride())
    ):
        return False
    dense = total.is_contiguous() or total.permute(sorted(range(total.dim()), key=total.stride)[::-1]).is_contiguous()
    return dense and attempt(_add, None, total, tensor, total.numel(), float(factor))


@kernel
def _add(_: None, total: Array, tensor: Array, length: Number, factor: Number) -> None:
    for first, last in shared_runs((length + total.lanes - 1) // total.lanes):
        start = first * total.lanes
        for offset, count in strips(minimum(last * total.lanes, length) - start, total.lanes):
            sums, values = total.strided(1)[start + offset], tensor.strided(1)[start + offset]
            sums.store(multiply_add(sums.repeat(values.vector(count)), factor, sums.vector(count)), count)


@self_test(_add)
def _test_add(run: Run, _: None, total: Tensor, tensor: Tensor, *numbers: float) -> Pairs:
    total, tensor = dummy(total, 37, *[1] * (total.dim() - 1)), dummy(tensor, 38, *[1] * (total.dim() - 1))[1:]
    expected = total.add(tensor, alpha=0.1)
    run(total, tensor, 37, 0.1)
    return [(total, expected)]
