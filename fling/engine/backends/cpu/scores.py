"""Cross-entropy with its gradient, and accuracy, in one call each. As a dozen operators they cost a tenth of a step."""

from typing import Any

import torch
from torch import Tensor

from fling.engine.trees import clients_in, spread
from fling.jit.compiler import Pairs, Run, dummy, kernel, require, self_test
from fling.jit.language import Array, Number, Variable, loop, shared_loop, when, where

MAX_CLASSES = 48
"""These kernels take one logit at a time. With more, torch's vectors are quicker."""


def cross_entropy(logits: Tensor, targets: Tensor, ignored: int, scale: float | None) -> tuple[Tensor, Tensor | None]:
    """Each client's mean loss, and with a ``scale`` that multiple of its gradient."""
    require(_fit(logits, targets) and logits.shape[2] <= MAX_CLASSES, 'cross-entropy')
    clients = clients_in(logits, targets)
    logits, strays = spread(logits, clients), targets.new_empty(clients)
    loss, gradient = logits.new_empty(clients), None if scale is None else logits.new_empty(logits.shape)
    _cross_entropy(None, logits, spread(targets, clients), ignored, float(scale or 0), loss, gradient, strays)
    if any(strays.tolist()):
        raise IndexError('a target is out of bounds')
    return loss, gradient


def accuracy(logits: Tensor, targets: Tensor, ignored: int) -> tuple[Tensor, Tensor]:
    """Each client's number of rows whose first maximum, or first NaN, is at the target, over its number of targets
    other than ``ignored``; and that number.
    """
    require(_fit(logits, targets), 'accuracy')
    clients = clients_in(logits, targets)
    shares, counts = logits.new_empty(clients, dtype=torch.float64), targets.new_empty(clients)
    _accuracy(None, spread(logits, clients), spread(targets, clients), ignored, shares, counts)
    return shares, counts


def _fit(logits: Tensor, targets: Tensor) -> bool:
    return logits.dim() == 3 and logits.shape[2] > 0 and targets.shape[1:] == logits.shape[1:2]


def _best(row: Array) -> tuple[Number, Number]:
    best, place = Variable(row[0].scalar()), Variable(0)
    for column in loop(row.shape[0], 1):
        value = row[column].scalar()
        better = ((value > best) | value.differs(value)) & ~best.differs(best)
        place.set(where(better, column, place))
        best.set(where(better, value, best))
    return best, place


@kernel
def _cross_entropy(
    _: None, logits: Array, targets: Array, ignored: Number, scale: Number, loss: Array, dx: Array | None, strays: Array
) -> None:
    (clients, rows, classes), powers, cast = logits.shape, logits.scratch(MAX_CLASSES), logits.number
    for client in shared_loop(clients):
        total, count, stray = Variable(cast(0)), Variable(0), Variable(0)
        for row in loop(rows):
            count.set(where(targets[client, row].scalar().differs(ignored), count + 1, count))
        for row in loop(rows):
            line, target = logits[client, row], targets[client, row].scalar()
            best, whole = _best(line)[0], Variable(cast(0))
            for column in loop(classes):
                powers[column].store(power := (line[column].scalar() - best).exp())
                whole.set(whole + power)
            counted, inside = target.differs(ignored), (target > -1) & (target < classes)
            stray.set(where(counted & ~inside, stray + 1, stray))
            with when(counted & inside):
                total.set(total + (whole.log() - (line[target].scalar() - best)))
            if dx:
                share = where(counted, cast(scale) / count, cast(0))
                for column in loop(classes):
                    probability = powers[column].scalar() / whole
                    dx[client, row, column].store(where(target.differs(column), probability, probability - 1) * share)
        loss[client].store(total / count)
        strays[client].store(stray)


@kernel
def _accuracy(_: None, logits: Array, targets: Array, ignored: Number, shares: Array, counts: Array) -> None:
    for client in shared_loop(logits.shape[0]):
        hits, count = Variable(0), Variable(0)
        for row in loop(logits.shape[1]):
            target = targets[client, row].scalar()
            hits.set(where(_best(logits[client, row])[1].differs(target), hits, hits + 1))
            count.set(where(target.differs(ignored), count + 1, count))
        shares[client].store(shares.number(hits) / count)
        counts[client].store(count)


def _example(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    return dummy(logits, 2, 9, 5), dummy(targets, 2, 9).abs()


@self_test(_cross_entropy)
def _test_cross_entropy(run: Run, _: None, logits: Tensor, targets: Tensor, *others: Any) -> Pairs:
    (logits, targets), ignored = _example(logits, targets), 3
    loss, dx, strays = dummy(logits, 2), None if others[3] is None else torch.zeros_like(logits), dummy(targets, 2)
    run(logits, targets, ignored, 0.5, loss, dx, strays)
    logs, counted = logits.double().log_softmax(2), (targets != ignored).double()
    shares, hot = (counted / counted.sum(1, keepdim=True))[..., None], targets[..., None] == torch.arange(5)
    grads = 0.5 * shares * (logs.exp() - hot.double())
    return (loss, -(shares * logs * hot).sum((1, 2))), (dx, grads), (strays, torch.zeros(2))


@self_test(_accuracy)
def _test_accuracy(run: Run, _: None, logits: Tensor, targets: Tensor, ignored: int, shares: Tensor, *__: Any) -> Pairs:
    (logits, targets), shares, counts = _example(logits, targets), dummy(shares, 2), dummy(targets, 2)
    targets[:, ::2], targets[:, 1] = logits.argmax(2)[:, ::2], -1
    run(logits, targets, -1, shares, counts)
    return (shares, (logits.argmax(2) == targets).double().sum(1) / 8), (counts, torch.full((2,), 8))
