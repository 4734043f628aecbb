"""The time that a round's multiplications alone would take, at the rate of this machine's best matrix product."""

import math
import statistics
import timeit
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from fling.engine.backends.cpu.matmul import matmul
from peer.problem import Problem
from peer.user_code import moon_loss

_SIDE = 1024


def _convolution_backward(grad: Sequence[int], _: Any, weight: Sequence[int], *options: Any, **__: Any) -> int:
    """torch's own formula takes no account of groups."""
    return 2 * math.prod(grad) * math.prod(weight[1:]) * sum(options[-1][:2])


def operations(problem: Problem) -> float:
    """Those of a round's convolutions and matrix products, as the textbook computes them."""
    workload, model, (x, y) = problem.workload, problem.new_model(), next(problem.batches(0))
    counter = FlopCounterMode(
        display=False, custom_mapping={torch.ops.aten.convolution_backward: _convolution_backward}
    )
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), sdpa_kernel(SDPBackend.MATH), counter:
        loss = (
            moon_loss(model, [model] * 2, x, y, **workload.moon)[1] if workload.moon else F.cross_entropy(model(x), y)
        )
        loss.backward()
    samples = workload.cohort * workload.epochs * statistics.mean(map(len, problem.shards))
    return counter.get_total_flops() / len(y) * samples


def best_rate() -> float:
    """Operations a second, on all cores."""
    matrix = torch.randn(_SIDE, _SIDE)
    return 2 * _SIDE**3 / min(timeit.repeat(lambda: matmul(matrix, matrix), number=1, repeat=30))
