"""Merges the random draws of a stack's clients, so that each takes a few kernels instead of one for each client.

The generators' states become an input of the routine. Each draw then works out which number torch's own kernel would
give to which entry, following ATen's ``Dropout.cu`` and ``DistributionTemplates.h``.
"""

import copy
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fling.engine.cohort.graph import Graph, Node, OnCopies, Value, is_random, schema_of
from fling.engine.cohort.memory import fills_memory, stack_with_strides
from fling.engine.cohort.program import ClientRng, Routine
from fling.engine.cohort.rules import aten
from fling.engine.plan import supervisor
from fling.engine.sameness import same_bits
from fling.engine.trees import Path, spread
from fling.utils.devices import sent_to
from fling.utils.errors import first_line
from fling.utils.torch_internals import foreach_copy_

_STATES: Path = ('generators',)
_BLOCK_THREADS, _VECTOR_BYTES, _WORDS = 256, 16, 4
_MAX_ENTRIES = _MAX_RANGE = 2**28
"""Beyond these, torch splits a draw into several launches, and takes two words for an integer."""


class _Launch(NamedTuple):
    """How torch's kernel would serve one client. See ``philox.fill``."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    """The entries get their numbers in the order that these give them in memory."""
    dtype: torch.dtype
    threads: int
    width: int
    per_call: int
    advance: int
    """What the draw adds to the generator's offset."""

    def numbers(self, states: Tensor, skipped: int) -> Tensor:
        from fling.engine.backends.cuda import philox

        out = states.new_empty(len(states), math.prod(self.shape), dtype=self.dtype)
        philox.fill(out, states, skipped, self.threads, self.width, self.per_call)
        return out.as_strided((len(out), *self.shape), (out.shape[1], *self.strides))


def _dropout(numbers: Tensor, x: Tensor, p: float) -> list[Tensor]:
    """The backward operator multiplies by the mask and the scale, and rounds as the forward one does."""
    wide = torch.promote_types(x.dtype, torch.float32)
    keep = 1 - p if wide is torch.float64 else float(np.float32(1 - p))
    mask = numbers.to(wide) < keep
    return [aten.native_dropout_backward(spread(x, len(mask)), mask, 1 / keep), mask]


def _bernoulli(numbers: Tensor, dtype: torch.dtype, p: float) -> list[Tensor]:
    return [(numbers < p).to(dtype)]


def _uniform(numbers: Tensor, dtype: torch.dtype) -> list[Tensor]:
    rounded = numbers.to(dtype)
    return [rounded.masked_fill_(rounded == 1, 0)]


def _integers(words: Tensor, low: int, high: int) -> list[Tensor]:
    return [words.remainder_(high - low).add_(low)]


def _formula_of(node: Node) -> tuple[Any, ...] | None:
    """The function that makes the node's results of random numbers, and its further arguments, if there is one."""
    op, out = node.op.op if isinstance(node.op, OnCopies) else node.op, node.outs[0]
    given = dict(zip(schema_of(op).names, node.args, strict=True))
    if out is None or not 0 < math.prod(out.shape) < _MAX_ENTRIES:
        return None
    if op is aten.native_dropout.default and given['train'] and given['p'] < 1:
        return _dropout, given['input'], given['p']
    if op is aten.bernoulli_.float:
        return _bernoulli, out.dtype, given['p']
    if op in (aten.rand.default, aten.rand_like.default, aten.uniform_.default):
        return (_uniform, out.dtype) if (given.get('from', 0), given.get('to', 1)) == (0, 1) else None
    if op in (aten.randint.default, aten.randint.low) and out.dtype is torch.int64:
        low, high = given.get('low', 0), given['high']
        return (_integers, low, high) if high - low < _MAX_RANGE else None
    return None


def _launch_of(node: Node, formula: Callable[..., Any]) -> _Launch:
    """Dropout serves a vector of adjacent entries at a time if it can, and otherwise ignores the layout."""
    out, width = node.outs[0], 1
    assert out is not None
    entries, card = math.prod(out.shape), torch.cuda.get_device_properties(out.device)
    blocks = card.multi_processor_count * (card.max_threads_per_multi_processor // _BLOCK_THREADS)
    threads = _BLOCK_THREADS * min(math.ceil(entries / _BLOCK_THREADS), blocks)
    in_order = torch.empty(out.shape, dtype=torch.bool, device='cpu')
    like = in_order.new_empty_strided(out.shape, node.strides[0]) if node.strides else in_order
    if formula is _dropout:
        width = math.gcd(entries, _VECTOR_BYTES // out.dtype.itemsize) if fills_memory(like) else 1
        dtype, like = torch.float32, like if width > 1 else in_order
    else:
        dtype = torch.int64 if formula is _integers else torch.promote_types(out.dtype, torch.float32)
    per_call = 2 if dtype is torch.float64 else _WORDS
    advance = _WORDS * math.ceil(entries / (threads * per_call))  # torch's count, whatever the width
    layout = next((x for x in node.args if isinstance(x, torch.memory_format)), torch.preserve_format)
    strides = torch.empty_like(like, memory_format=layout).stride()
    return _Launch(out.shape, strides, dtype, threads, width, 2 if width == 2 else per_call, advance)


def _draw(
    launch: _Launch, skipped: int, states: Tensor, layouts: Sequence[Any], formula: Callable[..., Any], *args: Any
) -> list[Tensor]:
    """The results are laid out as the loop over clients leaves them, since later kernels are chosen by that."""
    results = zip(formula(launch.numbers(states, skipped), *args), layouts, strict=True)
    return [x if x.stride()[1:] == strides else stack_with_strides(x, strides) for x, strides in results]


class _Merged(NamedTuple):
    routine: Routine
    advance: int

    def inputs(self, given: Mapping[Path, Tensor], rngs: Sequence[ClientRng]) -> dict[Path, Tensor]:
        """With the generators' states, which move on as if the routine had drawn from them."""
        own = [rng.state for rng in rngs]
        states = torch.stack(own).view(torch.int64)
        foreach_copy_(own, (states + states.new_tensor([0, self.advance])).view(torch.uint8).unbind())
        return {**given, _STATES: sent_to(states, self.routine.device)}


_MERGED: weakref.WeakKeyDictionary[Routine, _Merged | None] = weakref.WeakKeyDictionary()
_FAILURES: list[str] = []
"""After the first, this process merges no draws."""


def merged(
    routine: Routine, inputs: Mapping[Path, Tensor], rngs: Sequence[ClientRng]
) -> tuple[Routine, Mapping[Path, Tensor]]:
    """A routine and its inputs, to be called once in place of these."""
    if not routine.draws or len(rngs) < 2:
        return routine, inputs
    if routine not in _MERGED and not _FAILURES:
        _MERGED[routine] = _merged_and_compared(routine, inputs, rngs)
    if _FAILURES:
        supervisor().note(f'Random draws take a kernel for each client, which changes no result, since {_FAILURES[0]}')
    elif found := _MERGED[routine]:
        return found.routine, found.inputs(inputs, rngs)
    return routine, inputs


@functools.cache
def why_no_triton(device: torch.device) -> str | None:
    """Why the kernel cannot run on this GPU, if so. Triton comes with torch on Linux, and needs a C compiler."""
    if torch.cuda.get_device_properties(device).major < 7:
        return 'this GPU is too old for Triton'
    try:
        states = torch.zeros(1, 2, dtype=torch.int64, device=device)
        _Launch((1,), (1,), torch.float32, 1, 1, _WORDS, _WORDS).numbers(states, 0)
    except Exception as error:
        return f'Triton does not work here ({type(error).__name__}: {first_line(error)})'
    return None


def _merged_and_compared(routine: Routine, inputs: Mapping[Path, Tensor], rngs: Sequence[ClientRng]) -> _Merged | None:
    """All draws or none. They must give torch's own bits on these inputs, and move the generators as it does."""
    draws = [node for node in routine.graph.nodes if is_random(node.op)]
    if not all(map(_formula_of, draws)):
        return None
    if reason := why_no_triton(routine.device):
        _FAILURES.append(reason)
        return None
    drawn: dict[Path, Value] = {('drawn', x.id): x for node in draws for x in node.outs if x}
    theirs, ours = copy.deepcopy(rngs), copy.deepcopy(rngs)
    expected = _up_to(routine.graph, drawn)(inputs, theirs)
    try:
        result = _merge(routine, {x: expected[path].stride()[1:] for path, x in drawn.items()})
        found = _up_to(result.routine.graph, drawn)(result.inputs(inputs, ours), ())
        pairs = [(found[path], x) for path, x in expected.items()]
        pairs += [(a.state, b.state) for a, b in zip(ours, theirs, strict=True)]
        if all(same_bits(*pair) for pair in pairs):
            return result
        _FAILURES.append("one kernel for all did not give torch's numbers; please report this")
    except Exception as error:  # The loop has just run, so this is down to the merged draws.
        _FAILURES.append(f'one kernel for all raised {type(error).__name__}: {first_line(error)}')
    return None


def _up_to(graph: Graph, outputs: dict[Path, Value]) -> Routine:
    part = dataclasses.replace(graph, outputs=outputs)
    part.prune()
    return Routine(part)


def _merge(routine: Routine, layouts: Mapping[Any, tuple[int, ...]]) -> _Merged:
    graph, skipped = dataclasses.replace(routine.graph, nodes=[], inputs=dict(routine.graph.inputs)), 0
    states = graph.inputs[_STATES] = graph.new_value((2,), torch.int64, routine.device)
    for node in routine.graph.nodes:
        if is_random(node.op) and (formula := _formula_of(node)):
            launch = _launch_of(node, formula[0])
            node = Node(_draw, (launch, skipped, states, tuple([layouts[x] for x in node.outs]), *formula), node.outs)
            skipped += launch.advance
        graph.nodes.append(node)
    return _Merged(Routine(graph), skipped)
