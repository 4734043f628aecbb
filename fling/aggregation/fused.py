"""``total.add_(tensor, alpha=factor)`` for a float64 total, with torch's bits but without its float64 copy."""

from torch import Tensor

from fling.jit import Array, Number, kernel, minimum, multiply_add, shared_runs, strips, supports

_SHORTEST = 2**15
"""Below this many entries, calling the kernel takes longer than torch's copy."""


def try_add(total: Tensor, tensor: Tensor, factor: float) -> bool:
    """Whether the kernel took the job. ``total`` must fill its memory without gaps, in any order of axes."""
    if total.numel() < _SHORTEST or not total.is_cpu or not supports(tensor.dtype, tensor.device):
        return False
    if (
        type(tensor) is not Tensor
        or tensor.is_neg()
        or (tensor.shape, tensor.stride()) != (total.shape, total.stride())
    ):
        return False
    _add(None, total, tensor, total.numel(), float(factor))
    return True


@kernel
def _add(_: None, total: Array, tensor: Array, length: Number, factor: Number) -> None:
    for first, last in shared_runs((length + total.lanes - 1) // total.lanes):
        start = first * total.lanes
        for offset, count in strips(minimum(last * total.lanes, length) - start, total.lanes):
            sums, values = total.strided(1)[start + offset], tensor.strided(1)[start + offset]
            sums.store(multiply_add(sums.repeat(values.vector(count)), factor, sums.vector(count)), count)
