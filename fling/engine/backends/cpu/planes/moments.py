"""What batch norm and group norm subtract from each plane, multiply it by, and add to it."""

import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fling.engine.backends.cpu.narrow.layer import in_planes
from fling.engine.trees import clients_in, spread, spread_each
from fling.jit.compiler import Pairs, Run, dummy, kernel, require, self_test
from fling.jit.language import Array, Index, Number, Variable, gathered, loop, multiply_add, shared_loop, strips, where

Planes = Callable[[], Iterator[tuple[Index, Index]]]
"""A loop over samples and channels."""


class Norm(NamedTuple):
    sides: tuple[int, ...]
    size: int | None
    """The channels in a group, or ``None`` for batch norm."""

    def statistics_shape(self, x: Tensor) -> tuple[int, ...]:
        """torch's, after the axis of clients."""
        return (x.shape[1], x.shape[2] // self.size) if self.size else (x.shape[2],)

    def fits(self, x: Tensor) -> bool:
        return x.shape[3:] == self.sides and not x.shape[2] % (self.size or 1)

    def groups(self, x: Array) -> Iterator[tuple[Number, Number]]:
        """The outermost loop, over clients and their groups of channels."""
        count = x.shape[2] // (self.size or 1)
        for turn in shared_loop(x.shape[0] * count):
            yield turn // count, turn % count

    def channels(self, group: Number) -> Iterator[Number]:
        return loop((group + 1) * (self.size or 1), group * (self.size or 1))

    def sets(self, x: Array, group: Number) -> Iterator[tuple[tuple[Index, ...], Planes, Number]]:
        """For each mean of that group: its place among a client's, a loop over its planes, and their entries' count."""
        count = x.number(math.prod(self.sides)) * (self.size or x.shape[1])
        if not self.size:
            yield (group,), lambda: ((sample, group) for sample in loop(x.shape[1])), count
            return
        for sample in loop(x.shape[1]):
            yield (sample, group), lambda: ((sample, channel) for channel in self.channels(group)), count  # noqa: B023

    def by_torch(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The means and the variances, in float64."""
        sets = x.flatten(2).unflatten(2, (x.shape[2] // self.size, -1)) if self.size else x.transpose(1, 2).flatten(2)
        variance, mean = torch.var_mean(sets.double(), -1, correction=0)
        return mean, variance

    def for_each_plane(self, statistics: Tensor) -> Tensor:
        return (statistics.repeat_interleave(self.size, 2) if self.size else statistics[:, None])[..., None, None]


def moments(
    norm: Norm, x: Tensor, weight: Any, bias: Any, old_mean: Any, old_variance: Any, momentum: float, eps: float
) -> tuple[Tensor | None, ...]:
    """The centre, factor and shift of each plane; torch's mean and inverse deviation; and any new running statistics.

    Those, the weight and the bias may be ``None``.
    """
    vectors = weight, bias, old_mean, old_variance
    fitting = all(each is None or each.shape[1:] == x.shape[2:3] for each in vectors)
    require(fitting and norm.fits(x) and (old_mean is None) == (old_variance is None), 'norm')
    x = spread(in_planes(x), clients_in(x, *vectors))
    results = _blanks(norm, x, old_mean is not None)
    _moments(norm, x, *spread_each(len(x), *vectors), float(momentum), float(eps), *results)
    return *results[0].unbind(), *results[1].unbind(), *(() if results[2] is None else results[2].unbind())


def _blanks(norm: Norm, x: Tensor, running: bool) -> tuple[Tensor, Tensor, Tensor | None]:
    clients, batch, channels = x.shape[:3]
    tables = x.new_empty(3, clients, batch if norm.size else 1, channels, 1, 1)
    return (
        tables,
        x.new_empty(2, clients, *norm.statistics_shape(x)),
        x.new_empty(2, clients, channels) if running else None,
    )


def fixed(mean: Tensor, variance: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> list[Tensor]:
    """The centre, factor and shift of a batch norm in evaluation mode."""
    factor = (variance + eps).rsqrt_()
    tables = mean, factor if weight is None else factor * weight, torch.zeros_like(mean) if bias is None else bias
    return [each[:, None, :, None, None] for each in tables]


def only_first(vector: Number, count: int | None) -> Number:
    """Zeros take the place of what lies past a plane's end."""
    return vector if count is None else gathered([vector], range(count))


@kernel
def _moments(
    norm: Norm,
    x: Array,
    weight: Array | None,
    bias: Array | None,
    old_mean: Array | None,
    old_variance: Array,
    momentum: Number,
    eps: Number,
    tables: Array,
    statistics: Array,
    running: Array,
) -> None:
    """The second pass sums the squares about the first one's mean, and corrects that mean's rounding."""
    pixels = math.prod(norm.sides)
    for client, group in norm.groups(x):
        for place, planes, count in norm.sets(x, group):
            total, gaps, squares = (Variable(x.repeat(0)) for _ in range(3))
            for plane in planes():
                own = Variable(x.repeat(0))
                for pixel, rest in strips(pixels, x.lanes):
                    own.set(own + x[client, *plane].strided(1)[pixel].vector(rest))
                total.set(total + own)
            rough = total.total() / count
            for plane in planes():
                own, own_squares = Variable(x.repeat(0)), Variable(x.repeat(0))
                for pixel, rest in strips(pixels, x.lanes):
                    gap = only_first(x[client, *plane].strided(1)[pixel].vector(rest) - rough, rest)
                    own.set(own + gap)
                    own_squares.set(own_squares + gap * gap)
                gaps.set(gaps + own)
                squares.set(squares + own_squares)
            error = gaps.total() / count
            mean, spread = where(error.differs(error), rough, rough + error), squares.total() / count - error * error
            variance = where(spread < 0, 0, spread)
            inverse = 1 / (variance + eps).sqrt()
            statistics[0, client, *place].store(mean)
            statistics[1, client, *place].store(inverse)
            for channel in norm.channels(group):
                factor = inverse * weight[client, channel].scalar() if weight else inverse
                for table, value in enumerate((mean, factor, bias[client, channel].scalar() if bias else x.number(0))):
                    tables[table, client, place[0] if norm.size else 0, channel].store(value)
            news = (old_mean, mean), (old_variance, variance * count / (count - 1))
            for index, (old, new) in enumerate(news if old_mean else ()):
                kept = old[client, group].scalar() * (1 - momentum)  # type: ignore[index]
                running[index, client, group].store(multiply_add(new, momentum, kept))


@self_test(_moments)
def _test_moments(run: Run, norm: Norm, like: Tensor, *args: Any) -> Pairs:
    x = dummy(like, 2, 3, 2 * (norm.size or 1), *norm.sides) + 2
    vectors = [
        None if each is None else dummy(each, index + 1, 2, x.shape[2])[-1] for index, each in enumerate(args[:4])
    ]
    tables, statistics, running = _blanks(norm, x, vectors[2] is not None)
    run(x, *vectors, 0.25, 0.5, tables, statistics, running)
    mean, variance = norm.by_torch(x)
    inverse, count = (variance + 0.5).rsqrt(), x.numel() / mean.numel()
    weight, bias = (
        n if each is None else each[:, None, :, None, None] for n, each in zip((1, 0), vectors, strict=False)
    )
    pairs = [(statistics[0], mean), (statistics[1], inverse), (tables[0], centres := norm.for_each_plane(mean))]
    pairs += [(tables[1], norm.for_each_plane(inverse) * weight), (tables[2], centres * 0 + bias)]
    news = torch.stack([mean, variance * count / (count - 1)])
    return pairs if running is None else [*pairs, (running, torch.stack(vectors[2:]) * 0.75 + news * 0.25)]  # type: ignore[arg-type]
