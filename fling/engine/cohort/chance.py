"""A stacked step's random operators. Each client draws from a stream of its own."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fling.engine.cohort.graph import Node, OnCopies, by_position, substitute
from fling.engine.cohort.recorder import global_generator
from fling.engine.cohort.rules import aten, stack_results
from fling.engine.kernels import masks


class Stream:
    """One client's random numbers: those it would draw from torch's global generator, seeded and left to itself."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed, self.device = seed, device

    @functools.cached_property
    def state(self) -> Tensor:
        return torch.Generator(global_generator(self.device).device).manual_seed(self.seed).get_state()


def draw(node: Node, streams: Sequence[Stream], *args: Any) -> Any:
    if node.op == OnCopies(aten.bernoulli_.float) and masks.suits(len(streams) * args[0][0].numel(), args[0]):
        states = torch.stack([stream.state for stream in streams])
        drawn = masks.bernoulli(states, args[0][0], args[1])
        torch._foreach_copy_([stream.state for stream in streams], states.unbind())
        return drawn
    function, generator, rows = by_position(node.op), global_generator(streams[0].device), []
    outer = generator.get_state()
    try:
        for client, stream in enumerate(streams):
            generator.set_state(stream.state)
            rows.append(function(*substitute(args, Tensor, lambda x: x[client % len(x)])))  # noqa: B023
            stream.state = generator.get_state()
    finally:
        generator.set_state(outer)
    return stack_results(rows)
