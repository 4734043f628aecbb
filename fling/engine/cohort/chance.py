"""A stacked step's random operators. Each client draws from a stream of its own."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fling.engine.cohort.graph import Node, OnCopies
from fling.engine.cohort.memory import fills_memory
from fling.engine.cohort.rules import aten, client_by_client
from fling.engine.kernels import masks
from fling.utils.streams import global_generator
from fling.utils.torch_internals import foreach_copy_


class Stream:
    """One client's random numbers: those it would draw from torch's global generator, seeded and left to itself."""

    def __init__(self, seed: int, device: torch.device) -> None:
        self.seed, self.device = seed, device

    @functools.cached_property
    def state(self) -> Tensor:
        return torch.Generator(global_generator(self.device).device).manual_seed(self.seed).get_state()


def draw(node: Node, streams: Sequence[Stream], *args: Any) -> Any:
    """Random operators fill memory in order, so they get tensors with the strides that they were recorded with."""
    if node.op == OnCopies(aten.bernoulli_.float) and masks.suits(len(streams) * args[0][0].numel(), args[0]):
        like = args[0].new_empty_strided(args[0].shape[1:], node.strides[0])
        if fills_memory(like):
            states = torch.stack([stream.state for stream in streams])
            drawn = masks.bernoulli(states, like, args[1])
            foreach_copy_([stream.state for stream in streams], states.unbind())
            return drawn
    generator = global_generator(streams[0].device)

    def turns() -> Iterator[int]:
        for client, stream in enumerate(streams):
            generator.set_state(stream.state)
            yield client
            stream.state = generator.get_state()

    outer = generator.get_state()
    try:
        return client_by_client(node, args, len(streams), turns())
    finally:
        generator.set_state(outer)
