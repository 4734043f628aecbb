"""The parts of client-level differential privacy (McMahan et al., arXiv 1710.06963): clip, add noise, account.

The noise comes from a seeded generator, as befits a simulation. Whoever knows the seed can take it off again.
"""

import functools
import logging
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor

from fling.utils.errors import ConfigError, need
from fling.utils.weights import Weights

Accountant = Literal['rdp', 'pld']
_PIECE = 2**20


def _norm(tensors: list[Tensor]) -> Tensor:
    """In float64. In float32, torch's norm of ten million entries is 0.05% too small, and a square can overflow."""
    norms, room = [], None
    for tensor in tensors:
        if tensor.numel() <= _PIECE:
            norms.append(torch.linalg.vector_norm(tensor, dtype=torch.float64))
            continue
        room = tensor.new_empty(_PIECE, dtype=torch.float64) if room is None else room
        norms += [torch.linalg.vector_norm(room[: len(x)].copy_(x)) for x in tensor.detach().flatten().split(_PIECE)]
    return torch.linalg.vector_norm(torch.stack(norms))


def clip(update: Mapping[str, Tensor], bound: float) -> Weights:
    """``update * min(1, bound / ||update||)``, the norm being over all floating-point tensors as one vector."""
    floats = {name: tensor for name, tensor in update.items() if tensor.is_floating_point()}
    if not floats:
        return Weights(update)
    norm = _norm(list(floats.values()))
    factor = torch.where(norm <= bound, 1.0, bound / norm)
    return Weights(update) | {name: (tensor * factor).to(tensor.dtype) for name, tensor in floats.items()}


def add_noise(tensors: Mapping[str, Tensor], std: float, generator: torch.Generator) -> Weights:
    """Add independent Gaussian noise to every floating-point entry. The draws are the same on every device."""

    def noised(tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point():
            return tensor
        dtype = torch.promote_types(tensor.dtype, torch.float32)
        noise = torch.randn(tensor.shape, generator=generator, dtype=dtype, device=generator.device)
        noise = noise.to(tensor.device, non_blocking=True)
        return torch.add(tensor.detach(), noise, alpha=std, out=noise).to(tensor.dtype)

    return Weights((name, noised(tensor)) for name, tensor in tensors.items())


def epsilon(
    noise_multiplier: float, sample_rate: float, rounds: int, delta: float, accountant: Accountant = 'rdp'
) -> float:
    """The privacy spent by ``rounds`` of the Poisson-subsampled Gaussian mechanism, for adding or removing one client.

    Each client must join each round independently with probability ``sample_rate``, and the sum of the clipped updates
    must get noise of ``noise_multiplier`` times the bound. Both of dp-accounting's accountants give an upper bound:
    ``rdp`` (Renyi) is quick enough to call every round, ``pld`` (privacy loss distributions) is tighter and slower.
    """
    if not (noise_multiplier >= 0 and 0 <= sample_rate <= 1 and rounds >= 0 and 0 < delta < 1):
        raise ConfigError(
            'privacy accounting needs noise_multiplier >= 0, sample_rate in [0, 1], rounds >= 0 and delta in (0, 1), '
            f'not {noise_multiplier}, {sample_rate}, {rounds} and {delta}'
        )
    if accountant not in ('rdp', 'pld'):
        raise ConfigError(f"the privacy accountant is 'rdp' or 'pld', not {accountant!r}")
    library = need('dp_accounting', 'privacy')
    if rounds == 0 or sample_rate == 0:
        return 0.0
    if accountant == 'pld':
        ledger = library.pld.PLDAccountant().compose(_one_round(noise_multiplier, sample_rate), rounds)
        return float(ledger.get_epsilon(delta))
    orders, divergences = _renyi_curve(noise_multiplier, sample_rate)
    return float(library.rdp.compute_epsilon(orders, divergences * rounds, delta)[0])


def _one_round(noise_multiplier: float, sample_rate: float) -> Any:
    library = need('dp_accounting', 'privacy')
    return library.PoissonSampledDpEvent(sample_rate, library.GaussianDpEvent(noise_multiplier))


@functools.lru_cache(maxsize=32)
def _renyi_curve(noise_multiplier: float, sample_rate: float) -> tuple[Any, Any]:
    """One round's Renyi divergence at each order. It is the costly part, and rounds only add it up."""
    ledger = need('dp_accounting', 'privacy').rdp.RdpAccountant()
    # The library warns of each order whose series converges too slowly. It leaves those out; the bound holds.
    log = logging.getLogger('absl')
    was_disabled, log.disabled = log.disabled, True
    try:
        ledger.compose(_one_round(noise_multiplier, sample_rate))
    finally:
        log.disabled = was_disabled
    return ledger.orders, ledger.rdp
