"""A Triton kernel that gives each client of a stack the random numbers that torch's CUDA kernels would give it.

A CUDA generator is a seed and an offset. Each thread of torch's kernels calls Philox4x32-10 with the seed as the key,
and with a counter that holds the thread's number and that of the call, counted from a quarter of the offset. So an
entry's number follows from its place alone.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 1024


def fill(out: Tensor, states: Tensor, skipped: int, threads: int, width: int, per_call: int) -> None:
    """Fill ``[clients, entries]`` with uniform numbers from (0, 1], or with 32 random bits if it is of integers.

    Args:
        states: Each client's seed and offset, as int64.
        skipped: What is added to each offset.
        threads: How many of them torch would launch for one client.
        width: The threads take turns, each with this many adjacent entries.
        per_call: The entries that a thread serves with the four words of one call.
    """
    with torch.cuda.device(out.device):
        grid = triton.cdiv(out.shape[1], _BLOCK), len(out)
        kernel[grid](out, states, skipped, out.shape[1], threads, width, per_call, _BLOCK)


@triton.jit(do_not_specialize=['skipped', 'entries', 'threads'])
def kernel(
    out: tl.tensor,
    states: tl.tensor,
    skipped: int,
    entries: int,
    threads: int,
    width: tl.constexpr,
    per_call: tl.constexpr,
    block: tl.constexpr,
) -> None:
    client = tl.program_id(1).to(tl.int64)
    seed, offset = tl.load(states + 2 * client), tl.load(states + 2 * client + 1)
    place = tl.program_id(0) * block + tl.arange(0, block)
    thread = place // width % threads
    served = place // width // threads * width + place % width  # by this thread, before this entry
    call = (offset + skipped).to(tl.uint64) // 4 + (served // per_call).to(tl.uint64)
    a, b, c, d = tl.philox(seed, call.to(tl.uint32), (call >> 32).to(tl.uint32), thread, tl.zeros_like(thread))
    lane = served % per_call
    if out.dtype.element_ty == tl.float64:
        bits = tl.where(lane == 0, a, c).to(tl.uint64) ^ (tl.where(lane == 0, b, d).to(tl.uint64) << 21)
        value = bits.to(tl.float64) * 2.0**-53 + 2.0**-54
    else:
        value = tl.where(lane < 2, tl.where(lane == 0, a, b), tl.where(lane == 2, c, d))
        if out.dtype.element_ty == tl.float32:
            value = value.to(tl.float32) * 2.0**-32 + 2.0**-33
    tl.store(out + client * entries + place, value, place < entries)
