"""SGD for a large weight, which passes over the entries that have no gradient and no velocity.

Those are the unused rows of an embedding, and the taps of a convolution that meet only padding. A ResNet-18 has these
for three fifths of its weights if the images are 32x32, and the time of its update is that of moving them in memory.
"""

from torch import Tensor

from fling import jit
from fling.jit.compiler import Pairs, Run, dummy, kernel, lanes_of, require, self_test
from fling.jit.language import Array, Number, multiply_add, shared_loop, when

_MIN_ENTRIES = 2**17
_VECTORS = 4
"""So many are passed over, or updated, together."""


def suits(weight: Tensor) -> bool:
    size, dtype = weight.numel(), weight.dtype
    return size >= _MIN_ENTRIES and jit.supports(dtype, weight.device) and not size % (_VECTORS * lanes_of(dtype))


def update(weight: Tensor, gradient: Tensor, velocity: Tensor, lr: float, momentum: float, first: bool) -> None:
    """For contiguous tensors. In the ``first`` step, the velocity is only written to."""
    alike = all(x.shape == weight.shape and x.dtype == weight.dtype for x in (gradient, velocity))
    require(suits(weight) and alike, 'SGD')
    _update(first, weight.view(-1), gradient.view(-1), velocity.view(-1), float(-lr), float(momentum))


@kernel
def _update(first: bool, weight: Array, gradient: Array, velocity: Array, step: Number, momentum: Number) -> None:
    lanes = weight.lanes
    for block in shared_loop(weight.shape[0] // (_VECTORS * lanes)):
        places = [(block * _VECTORS + index) * lanes for index in range(_VECTORS)]
        weights, gradients, velocities = ([x.strided(1)[at] for at in places] for x in (weight, gradient, velocity))
        moves = [each.vector() for each in gradients]
        olds = [] if first else [each.vector() for each in velocities]
        for target, move in zip(velocities if first else (), moves, strict=False):
            target.store(move)
        with when(sum(map(abs, [*moves[1:], *olds]), abs(moves[0])).differs(0).any()):
            for index, move in enumerate(moves):
                if not first:
                    velocities[index].store(move := multiply_add(olds[index], momentum, move))
                weights[index].store(multiply_add(move, step, weights[index].vector()))


@self_test(_update)
def _test_update(run: Run, first: bool, like: Tensor, *_: object) -> Pairs:
    """Four blocks: with neither, with a gradient, with a velocity, and with both."""
    weight, gradient, velocity = dummy(like, 3, 4, _VECTORS * lanes_of(like.dtype))
    gradient[::2], velocity[:2] = 0, 0
    move = gradient.clone() if first else gradient + velocity / 2
    expected = weight - move / 4
    run(weight.view(-1), gradient.view(-1), velocity.view(-1), -0.25, 0.5)
    return [(weight, expected), (velocity, move)]
