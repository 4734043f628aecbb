"""Rounds without a barrier."""

from collections.abc import Iterable, Mapping
from typing import Any

from fling.config.calls import catchable
from fling.pipeline.run import Run
from fling.pipeline.simulation import Simulation


class AsynchronousSimulation(Simulation):
    pipeline = 'asynchronous_pipeline'
    defaults = {'group': {'name': 'fedbuff_group'}}


@catchable
def asynchronous_pipeline(args: Mapping[str, Any], seed: int | None = None, callbacks: Iterable[Any] = ()) -> Run:
    """FedBuff with any client whose group is the plain one: a round is one server step on a simulated clock."""
    return AsynchronousSimulation(args, seed, callbacks).run()
