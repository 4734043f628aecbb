"""Decides when a function gets a tape, and compares each tape with its function before relying on it."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fling.engine.backends.cpu.tape import write_tape
from fling.engine.plan import Unsupported, supervisor
from fling.engine.sameness import same_bits
from fling.utils.weights import tensors_in

Function = Callable[..., Any]
Prepare = Callable[[], Function]
"""Called after the function, before a tape is written: returns one that does the same for any inputs."""

_COMPARED_CALLS = 2
_MAX_FORMS = 16


@dataclass
class _Form:
    """The calls with inputs of the same shapes, strides and dtypes."""

    calls: int = 0
    tape: Function | None = None
    refused: bool = False


def check_same_bits(found: Any, expected: Any) -> None:
    """Raises ``ValueError`` unless the tensors that came of a tape are just like those of its function."""
    pairs = zip(tensors_in(found), tensors_in(expected), strict=True)
    if not all((x.shape, x.stride()) == (y.shape, y.stride()) and same_bits(x, y) for x, y in pairs):
        raise ValueError('its bits are not those of the step')


class Tapes:
    """The tapes of one function. Each gives the function's exact bits, so using one changes no result.

    Args:
        patience: The calls of one form that are left to the function, since a tape costs several calls to make.
        written: The places of the inputs that the function may write to.
    """

    def __init__(self, patience: int, written: Sequence[int] = ()) -> None:
        self._patience, self._written = patience, written
        self._forms: dict[Hashable, _Form] = {}

    def __call__(self, function: Function, inputs: Sequence[Tensor], prepare: Prepare | None = None) -> Any:
        """``function(*inputs)``, with gradients off. If it works only for these inputs, ``prepare`` must be given."""
        key = tuple([(x.shape, x.stride(), x.dtype, x.is_neg(), not x.data_ptr()) for x in inputs])
        if (form := self._forms.get(key)) is None:
            form = self._forms.setdefault(key, _Form()) if len(self._forms) < _MAX_FORMS else _Form(refused=True)
        form.calls += 1
        if form.tape and form.calls > self._patience + _COMPARED_CALLS:
            return form.tape(*inputs)
        if form.refused or form.calls <= self._patience:
            return function(*inputs)
        return self._compared(form, function, inputs, prepare)

    def _compared(self, form: _Form, function: Function, inputs: Sequence[Tensor], prepare: Prepare | None) -> Any:
        """The function's own result. The tape, which is written if need be, must give the same bits and draws."""
        written = [inputs[place].data for place in self._written]

        def state() -> list[Tensor]:
            return [torch.get_rng_state(), *map(torch.clone, written)]

        def go_to(state: list[Tensor]) -> None:
            torch.set_rng_state(state[0])
            for tensor, values in zip(written, state[1:], strict=True):
                if not same_bits(tensor, values):  # An input that is only read may not be writable.
                    tensor.copy_(values)

        tape, form.tape, form.refused, before = form.tape, None, True, state()
        expected, after = function(*inputs), state()
        try:
            if not all(inputs[place].is_set_to(x) for place, x in zip(self._written, written, strict=True)):
                raise Unsupported("it assigns to an input's .data, which passes through no operator")
            if tape is None:
                general = prepare() if prepare else function
                go_to(before)
                tape = write_tape(general, inputs)
            go_to(before)
            check_same_bits((tape(*inputs), state()), (expected, after))
            form.tape, form.refused = tape, False
        except Unsupported:  # Such a step was never meant to have one.
            pass
        except Exception as error:  # The function itself has just run, so this is down to the tape.
            supervisor().note(f'Some steps run without a tape, which changes no result: {str(error).strip():.200}')
        finally:
            go_to(after)
        return expected
