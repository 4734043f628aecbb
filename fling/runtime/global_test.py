"""Scoring the global model on the common test set, in slices that the workers share."""

import contextlib
import math
from collections.abc import Iterable
from typing import Any

from torch import nn

from fling.component.broadcast import HELD
from fling.component.client.stored import attributes_of
from fling.component.server import BaseServer
from fling.dataset import subset
from fling.engine.modules import instantiate
from fling.engine.plan import Plan, Supervisor
from fling.engine.process import Runtime, device_of
from fling.runtime.dispatch import Dispatcher
from fling.runtime.guard import unwritten
from fling.runtime.supervision import supervised
from fling.utils.monitor import pooled
from fling.utils.overriding import overrides
from fling.utils.pickling import Codec
from fling.utils.registry_utils import is_builtin
from fling.utils.weights import Weights

_SLICES = 16  # at most
_SLICE_BATCHES = 4  # in each, at least


def score_global(
    dispatcher: Dispatcher, server: Any, model: nn.Module, weights: Weights, runtime: Runtime, audit: bool
) -> Any:
    """The server's metrics for these weights. A class with its own ``test`` is asked in this process."""
    if overrides(server, BaseServer, 'test'):
        with Supervisor(plain=dispatcher.plan.engine == 'plain').applied():
            return pooled([(0, 1, server.test(instantiate(model, weights)))])
    size, batch = len(server.test_dataset), server.args.learn.test_batch_size
    length = batch * max(_SLICE_BATCHES, math.ceil(size / batch / _SLICES))
    bounds = [(start, min(start + length, size)) for start in range(0, size, length)]

    def attempt() -> Any:
        state = {name: x for name, x in attributes_of(server).items() if name not in ('glob_dict', HELD)}
        common = type(server), state, model, weights, runtime, dispatcher.plan, audit
        results = list(dispatcher.map(_score_slice, common, bounds, len(bounds), runtime.threads))
        dispatcher.note(note for _, notes in results for note in notes)
        return pooled([(0, stop - start, x) for (start, stop), (x, _) in zip(bounds, results, strict=True)])

    return dispatcher.with_fallback(attempt)


def _score_slice(
    codec: Codec, common: tuple[Any, dict, nn.Module, Weights, Runtime, Plan, bool], bounds: tuple[int, int]
) -> tuple[dict[str, float], Iterable[str]]:
    """The metrics on a part of the test set, and notes for the log."""
    kind, state, model, weights, runtime, plan, audit = common
    server = kind.__new__(kind)
    server.__dict__ = dict(state)
    watch = supervised(codec.known['client factory'].kind, server.args, model, plan, audit and not bounds[0])
    with runtime.applied(device_of(server.args)), watch as watched:
        data = subset(server.test_dataset, range(*bounds))
        with unwritten(data.dataset, data.indices, kind.__name__) if not is_builtin(kind) else contextlib.nullcontext():
            return server.test_weights(model, weights, data, plan.scores_alone), watched.notes
