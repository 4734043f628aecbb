"""Rules, server optimizers, compression and privacy, against plain torch on one matrix or vector.

Baselines compute in float32, except where fling promises float64 and their label says so.
"""

import functools
import itertools
import math
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from call import Call, case
from fling.aggregation import Aggregator, Mean, privacy, robust, server_optimizers
from fling.aggregation.compression import Quantize, TopK

Update = dict[str, Tensor]
ENTRIES = (47_000, 12_000_000)


def update_of(entries: int, seed: int) -> Update:
    """The weights and biases of seven layers, each 1.7 times as large as the one before."""
    generator, shares = torch.Generator().manual_seed(seed), [1.7**layer for layer in range(7)]
    sides = [round(math.sqrt(entries * share / sum(shares))) for share in shares]
    shapes = {f'{kind}{side}': [side] * rank for side in sides for kind, rank in (('weight', 2), ('bias', 1))}
    return {name: torch.randn(shape, generator=generator) / 100 for name, shape in shapes.items()}


@functools.lru_cache(2)
def updates_of(count: int) -> tuple[list[Update], list[float]]:
    """Updates around a common direction, and their weights. Every tenth points the other way, and is larger."""
    common = update_of(ENTRIES[0], count)
    factors = [-4.0 if client % 10 == 3 else 1 + client % 7 / 10 for client in range(count)]
    updates = [
        {name: (part + common[name]) * factor for name, part in update_of(ENTRIES[0], client).items()}
        for client, factor in enumerate(factors)
    ]
    return updates, [20.0 + client % 13 for client in range(count)]


def flat(update: Update) -> Tensor:
    return torch.cat([tensor.view(-1) for tensor in update.values()])


def shaped(vector: Tensor, like: Update) -> Update:
    parts = vector.split([tensor.numel() for tensor in like.values()])
    return {name: part.view_as(like[name]) for name, part in zip(like, parts, strict=True)}


def agreeing(ours: Call, plain: Call, tolerance: float = 1e-6) -> tuple[Call, Call]:
    torch.testing.assert_close(dict(ours()), plain(), rtol=0, atol=tolerance)
    return ours, plain


def combined(rule: Aggregator, updates: list[Update], weights: list[float]) -> Update:
    for update, weight in zip(updates, weights, strict=True):
        rule.add(update, weight)
    return dict(rule.finish())


def mean_calls(updates: list[Update], weights: list[float]) -> tuple[Call, Call]:
    def plain() -> Update:
        totals = {name: torch.zeros_like(tensor, dtype=torch.float64) for name, tensor in updates[0].items()}
        for update, weight in zip(updates, weights, strict=True):
            for name, tensor in update.items():
                totals[name].add_(tensor, alpha=weight)
        return {name: total.div_(sum(weights)).float() for name, total in totals.items()}

    return agreeing(lambda: combined(Mean(), updates, weights), plain)


@case('mean', 'a running sum, in float64 as well', (10, 1000), 'updates')
def mean(count: int, _: Path) -> tuple[Call, Call]:
    return mean_calls(*updates_of(count))


@case('mean of 12 updates', 'a running sum, in float64 as well', ENTRIES, 'entries')
def long_mean(entries: int, _: Path) -> tuple[Call, Call]:
    return mean_calls([update_of(entries, seed) for seed in range(4)] * 3, [20.0 + client for client in range(12)])


def rule_case(name: str, against: str, rule: Callable[[int], Aggregator], combine: Callable[..., Tensor]) -> None:
    @case(name, against, (10, 1000), 'updates')
    def prepare(count: int, _: Path) -> tuple[Call, Call]:
        updates, weights = updates_of(count)

        def plain() -> Update:
            matrix = flat({(i, key): t for i, update in enumerate(updates) for key, t in update.items()})
            return shaped(combine(matrix.view(count, -1), torch.tensor(weights)), updates[0])

        pair = (lambda: combined(rule(count), updates, weights)), plain
        return agreeing(*pair) if count < 100 and name != 'median' else pair  # torch gives the lower middle value.


def plain_trimmed_mean(matrix: Tensor, _: Tensor) -> Tensor:
    cut = len(matrix) // 5
    return matrix.sort(0).values[cut:-cut].mean(0)


def plain_krum(matrix: Tensor, _: Tensor, multi: bool = False) -> Tensor:
    kept = len(matrix) - len(matrix) // 5
    scores = torch.cdist(matrix, matrix).square().topk(kept - 1, largest=False, sorted=False).values.sum(1)
    return matrix[scores.topk(kept, largest=False).indices].mean(0) if multi else matrix[scores.argmin()]


def plain_weiszfeld(matrix: Tensor, weights: Tensor) -> Tensor:
    matrix, shares = matrix.double(), weights.double() / weights.sum()
    point = shares @ matrix
    for _ in range(300):
        distances = torch.cdist(matrix, point[None], compute_mode='donot_use_mm_for_euclid_dist')[:, 0]
        pulls = shares / distances.clamp_min(1e-5)
        previous, point = point, pulls / pulls.sum() @ matrix
        if torch.dist(point, previous) * pulls.sum() <= 1e-5:
            break
    return point.float()


rule_case('median', 'torch.median', lambda _: robust.Median(), lambda matrix, _: matrix.median(0).values)
rule_case('trimmed mean', 'torch.sort', lambda _: robust.TrimmedMean(0.2), plain_trimmed_mean)
rule_case('Krum', 'torch.cdist', lambda count: robust.Krum(count // 5), plain_krum)
rule_case('multi-Krum', 'torch.cdist', lambda m: robust.MultiKrum(m // 5), functools.partial(plain_krum, multi=True))
rule_case(
    'geometric median', "Weiszfeld's steps, in float64 as well", lambda _: robust.GeometricMedian(), plain_weiszfeld
)


@case('server momentum', 'in-place torch', ENTRIES, 'entries')
def momentum(entries: int, _: Path) -> tuple[Call, Call]:
    update, optimizer = update_of(entries, 0), server_optimizers.ServerSGD(0.7, 0.9)
    u = {name: torch.zeros_like(tensor) for name, tensor in update.items()}
    return agreeing(
        lambda: optimizer.step(update), lambda: {name: u[name].mul_(0.9).add_(d) * 0.7 for name, d in update.items()}
    )


def adaptive_case(name: str, kind: type, follow: Callable[[Tensor, Tensor], Tensor]) -> None:
    @case(f'server {name}', 'in-place torch', ENTRIES, 'entries')
    def prepare(entries: int, _: Path) -> tuple[Call, Call]:
        update, optimizer = update_of(entries, 0), kind(lr=0.03, beta1=0.9, tau=1e-3)
        u, v = ({key: torch.full_like(tensor, start) for key, tensor in update.items()} for start in (0, 1e-6))

        def change(key: str, d: Tensor) -> Tensor:
            root = follow(v[key], d).sqrt().add_(1e-3)
            return torch.div(u[key].lerp_(d, 0.1), root, out=root).mul_(0.03)

        return agreeing(lambda: optimizer.step(update), lambda: {key: change(key, d) for key, d in update.items()})


def plain_yogi(v: Tensor, d: Tensor) -> Tensor:
    square = d * d
    return v.addcmul_(square, (v - square).sign_(), value=-0.01)


adaptive_case('Adagrad', server_optimizers.ServerAdagrad, lambda v, d: v.addcmul_(d, d))
adaptive_case('Adam', server_optimizers.ServerAdam, lambda v, d: v.mul_(0.99).addcmul_(d, d, value=0.01))
adaptive_case('Yogi', server_optimizers.ServerYogi, plain_yogi)


def top_k_case(fraction: float) -> None:
    @case(f'top-k of {fraction:.0%} with error feedback, sent and received', 'torch.topk', ENTRIES, 'entries')
    def prepare(entries: int, _: Path) -> tuple[Call, Call]:
        update, residual, compressor = update_of(entries, 0), update_of(entries, 1), TopK(fraction)
        left = flat(residual)

        def plain() -> Update:
            owed = flat(update).add_(left)
            places = owed.abs().topk(math.ceil(fraction * len(owed)), sorted=False).indices
            values = owed[places]
            owed[places] = 0
            return shaped(torch.zeros_like(owed).index_put_((places,), values), update)

        pair = (lambda: compressor.decode(compressor.send(update, residual)[0])), plain
        return agreeing(*pair) if entries == ENTRIES[0] else pair  # Among millions of entries, some are equal.


def quantize_case(bits: int) -> None:
    @case(f'quantising to {bits} bits, sent and received', 'torch, tensor by tensor', ENTRIES, 'entries')
    def prepare(entries: int, _: Path) -> tuple[Call, Call]:
        update, compressor, generator, top = update_of(entries, 0), Quantize(bits), torch.Generator(), 2**bits - 1

        def through(tensor: Tensor) -> Tensor:
            low, high = tensor.aminmax()
            step = (high - low) / top
            levels = (tensor - low).div_(step).add_(torch.rand(tensor.shape, generator=generator))
            codes = levels.clamp_(0, top).to(torch.uint8).view(-1)
            if bits == 4:
                pairs = torch.nn.functional.pad(codes, (0, len(codes) % 2)).view(-1, 2)
                packed = pairs[:, 0] | pairs[:, 1] << 4
                codes = torch.stack([packed & 15, packed >> 4], 1).view(-1)[: len(codes)]
            return codes.view_as(tensor).float().mul_(step).add_(low)

        return (
            lambda: compressor.decode(compressor.encode(update, generator)),
            lambda: {name: through(tensor) for name, tensor in update.items()},
        )


top_k_case(0.02)
top_k_case(0.2)
quantize_case(8)
quantize_case(4)


@case('clipping', 'norms, in float64 as well', ENTRIES, 'entries')
def clipping(entries: int, _: Path) -> tuple[Call, Call]:
    update = update_of(entries, 0)

    def plain() -> Update:
        norms = [torch.linalg.vector_norm(tensor, dtype=torch.float64) for tensor in update.values()]
        factor = (0.5 / torch.stack(norms).norm()).clamp_max(1).float()
        return {name: tensor * factor for name, tensor in update.items()}

    return agreeing(lambda: privacy.clip(update, 0.5), plain, 1e-5)


@case('Gaussian noise', 'torch.randn', ENTRIES, 'entries')
def noise(entries: int, _: Path) -> tuple[Call, Call]:
    update, generator = update_of(entries, 0), torch.Generator()
    return (
        lambda: privacy.add_noise(update, 0.3, generator),
        lambda: {name: t.add(torch.randn(t.shape, generator=generator), alpha=0.3) for name, t in update.items()},
    )


@case('epsilon after each round', "dp-accounting's ledger, composed once", (10, 1000), 'rounds')
def accountant(rounds: int, _: Path) -> tuple[Call, Call]:
    import dp_accounting

    def ours() -> list[float]:
        privacy._renyi_curve.cache_clear()
        return [privacy.epsilon(1.3, 0.02, number + 1, 1e-6) for number in range(rounds)]

    def plain() -> list[float]:
        event = dp_accounting.PoissonSampledDpEvent(0.02, dp_accounting.GaussianDpEvent(1.3))
        ledger = dp_accounting.rdp.RdpAccountant().compose(event)
        spent = functools.partial(dp_accounting.rdp.compute_epsilon, ledger.orders, delta=1e-6)
        return [spent(ledger.rdp * (number + 1))[0] for number in range(rounds)]

    return ours, plain


@case('epsilon after each round, by pld', "dp-accounting's ledger, a round at a time", (2, 20), 'rounds')
def pld_accountant(rounds: int, _: Path) -> tuple[Call, Call]:
    import dp_accounting

    def ours() -> list[float]:
        privacy._loss_distribution.cache_clear()
        return [privacy.epsilon(1.3, 0.02, number + 1, 1e-6, 'pld') for number in range(rounds)]

    def plain() -> list[float]:
        one = dp_accounting.pld.privacy_loss_distribution.from_gaussian_mechanism(1.3, sampling_prob=0.02)
        ledgers = itertools.accumulate([one] * rounds, lambda ledger, more: ledger.compose(more))
        return [ledger.get_epsilon_for_delta(1e-6) for ledger in ledgers]

    return ours, plain
