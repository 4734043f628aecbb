"""Decides when a routine is captured, and compares each graph with its routine before relying on it."""

import copy
import os
import weakref
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from fling.engine.backends.cuda.capture import Capture
from fling.engine.backends.cuda.draws import merged
from fling.engine.backends.cuda.operators import why_not_capturable
from fling.engine.cohort.program import ClientRng, Routine
from fling.engine.plan import supervisor
from fling.engine.sameness import same_bits
from fling.engine.trees import Path
from fling.utils.errors import first_line

SWITCH = 'FLING_CUDA_GRAPHS'
"""The environment variable that turns graphs and merged draws off if it is 0."""
_PLAIN_CALLS = 2
"""A capture costs several calls, so it waits until a form has come more often than this."""
_COMPARED_CALLS = 2
_VECTOR_BYTES = 32
"""Inputs whose addresses differ by a multiple of this get the same kernels."""
_FREE_SHARE = 1 / 3
"""Of a GPU's memory. A capture that would leave less is not made."""


@dataclass
class _Form:
    """A routine's calls with inputs of the same shapes, strides and alignment."""

    calls: int = 0
    capture: Capture | None = None


@dataclass
class _Calls:
    refusal: str | None
    forms: dict[Hashable, _Form] = field(default_factory=dict)


_ROUTINES: weakref.WeakKeyDictionary[Routine, _Calls] = weakref.WeakKeyDictionary()
_FAILURES: list[str] = []
"""After the first, this process uses no graph."""


def turned_off() -> bool:
    return os.environ.get(SWITCH) == '0'


def run(routine: Routine, inputs: Mapping[Path, Tensor], rngs: Sequence[ClientRng]) -> dict[Path, Tensor]:
    """What ``routine(inputs, rngs)`` gives and does, on any device."""
    if routine.device.type != 'cuda' or turned_off():
        return routine(inputs, rngs)
    routine, inputs = merged(routine, inputs, rngs)
    if routine not in _ROUTINES:
        _ROUTINES[routine] = _Calls(why_not_capturable(routine.graph))
    calls = _ROUTINES[routine]
    if _FAILURES or calls.refusal:
        supervisor().note(_FAILURES[0] if _FAILURES else f'Some steps launch their kernels one by one: {calls.refusal}')
        return routine(inputs, rngs)
    layouts = [_layout(inputs[path]) for path in routine.reads]
    form = calls.forms.setdefault((len(rngs), torch.is_inference_mode_enabled(), *layouts), _Form())
    form.calls += 1
    if form.capture and form.calls > _PLAIN_CALLS + _COMPARED_CALLS:
        with torch.no_grad():
            return form.capture(inputs, rngs)
    if form.capture or form.calls == _PLAIN_CALLS + 1:
        return _compared(routine, form, inputs, rngs)
    return routine(inputs, rngs)


def _layout(x: Tensor) -> Hashable:
    return x.shape, x.stride(), x.dtype, x.storage_offset() * x.element_size() % _VECTOR_BYTES


def _compared(
    routine: Routine, form: _Form, inputs: Mapping[Path, Tensor], rngs: Sequence[ClientRng]
) -> dict[Path, Tensor]:
    """The routine's own outputs. The graph, which is captured if need be, must give the same bits and draws."""
    twins = list(map(copy.copy, rngs))
    expected = routine(inputs, rngs)
    try:
        if not (form.capture or _fits(routine, inputs, len(rngs))):
            supervisor().note('Some steps launch their kernels one by one: the GPU has no room for more CUDA graphs')
            return expected
        with torch.no_grad():
            form.capture = form.capture or Capture(routine, inputs, len(rngs), routine.device)
            found = form.capture(inputs, twins)
        pairs = [(found[path], x) for path, x in expected.items()]
        pairs += [(twin.state, rng.state) for twin, rng in zip(twins, rngs, strict=True) if routine.draws]
        if not all(same_bits(*pair) for pair in pairs):
            _give_up('one did not give the bits of its program; please report this')
    except Exception as error:  # The routine itself has just run, so this is down to the graph.
        _give_up(f'one raised {type(error).__name__}: {first_line(error)}')
    return expected


def _fits(routine: Routine, inputs: Mapping[Path, Tensor], clients: int) -> bool:
    """The inputs are held once more, and about as much for the outputs."""
    needed = 2 * sum(inputs[path].nbytes for path in routine.reads) + max(clients, 1) * routine.peak_bytes
    free, total = torch.cuda.mem_get_info(routine.device)
    return free - needed >= _FREE_SHARE * total


def _give_up(reason: str) -> None:
    _FAILURES.append(f'CUDA graphs are off, which changes no result, since {reason}')
    supervisor().note(_FAILURES[0])
    _ROUTINES.clear()
