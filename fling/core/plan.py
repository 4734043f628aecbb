"""A list of steps as a Python function. All that can be decided before there is data is decided once."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from fling.core.script import Script, listed
from fling.core.steps import Slot, Step, flatten, gives_several
from fling.core.types import TensorType

_NARROW = 16


def _matrix_product(left: Tensor, right: Tensor) -> Tensor:
    """CPU BLAS vectorises along a row of the result, so a tall, narrow product is computed as its transpose."""
    rows, columns = left.shape[0], right.shape[1]
    if type(rows) is int and type(columns) is int and 1 < columns < _NARROW and rows >= 4 * columns:
        return torch.mm(right.t(), left.t()).t()
    return torch.mm(left, right)


IN_ANY_LAYOUT: dict[str, Callable[..., Any]] = {
    'aten.view.default': torch.reshape,
    'aten._unsafe_view.default': torch.reshape,
    'aten.mm.default': _matrix_product,
}
"""Stand-ins for a result that nothing writes to. With them, real memory layouts need not be the traced ones."""

_COMMON = """
    add.Tensor sub.Tensor mul.Tensor div.Tensor pow.Tensor_Scalar where.self sum.dim_IntList mean.dim transpose.int
    select.int abs neg exp log sqrt rsqrt relu sigmoid tanh maximum minimum sum mean addmm bmm t permute unsqueeze cat
    stack clone ones_like zeros_like _softmax _log_softmax
"""
DIRECT: dict[str, Callable[..., Any]] = {
    f'aten.{name}' + '.default' * ('.' not in name): getattr(torch, name.partition('.')[0]) for name in _COMMON.split()
} | {'aten.linalg_vector_norm.default': torch.linalg.vector_norm, 'aten.expand.default': Tensor.expand}
"""torch's own Python functions for common operators. They take the same arguments, and parse them much faster."""


def _overwriting(name: str) -> Callable[[Tensor], Tensor]:
    in_place, plain = getattr(Tensor, f'{name}_'), getattr(torch, name)
    return lambda tensor: in_place(tensor) if tensor.dtype is torch.float32 else plain(tensor)


OVERWRITING = {
    f'aten.{name}.default': _overwriting(name) for name in ['neg', 'exp', 'log', 'sqrt', 'relu', 'sigmoid', 'tanh']
}
"""Stand-ins for an operator whose argument nothing else reads, so that the result can take its memory."""

_ARITHMETIC = (torch.add, torch.sub, torch.mul, torch.div)


def _expression(script: Script, argument: Any) -> str:
    if type(argument) is Slot:
        return f'v{argument.index:d}'
    if any(type(item) is Slot for item in flatten([argument])):
        return f'[{listed(_expression(script, item) for item in argument)}]'
    return script.name(argument)


def _arguments(script: Script, step: Step, call: Callable[..., Any]) -> str:
    arguments = [_expression(script, argument) for argument in step.args]
    if step.kwargs:
        pairs = (f'{script.name(name)}: {_expression(script, value)}' for name, value in step.kwargs.items())
        arguments.append(f'**{{{listed(pairs)}}}')
    elif (
        call in _ARITHMETIC and len(arguments) == 2 and type(step.args[1]) in (int, float) and abs(step.args[1]) < 2**53
    ):
        # torch turns a Python number into a tensor in every call, which takes longer than small tensors' arithmetic.
        ready = {
            dtype: torch.tensor(step.args[1], dtype=dtype, device='cpu') for dtype in (torch.float32, torch.float64)
        }
        arguments[1] = f'{script.name(ready.get)}(getattr({arguments[0]}, "dtype", None), {arguments[1]})'
    return listed(arguments)


def _refuse(type_: TensorType, result: Tensor) -> NoReturn:
    raise RuntimeError(f'a result traced as {type_} came out as {result.dtype} {list(result.shape)}')


def plan(
    inputs: int,
    steps: Sequence[Step],
    calls: Sequence[Callable[..., Any]],
    outputs: Sequence[int],
    types: Sequence[TensorType],
) -> Callable[..., tuple[Tensor, ...]]:
    """The function from the first ``inputs`` slots to the ``outputs``, which it checks against ``types``, if any.

    ``calls`` are the functions to use for the steps. A slot is emptied after the last step that reads it.
    """
    script = Script(f'v{slot}' for slot in range(inputs))
    last = {slot: index for index, step in enumerate(steps) for slot in (*step.reads, *step.outputs)}
    last |= dict.fromkeys(outputs, len(steps))
    for index, (step, call) in enumerate(zip(steps, calls, strict=True)):
        targets = [f'v{slot:d}' for slot in step.outputs]
        target = targets[0] if len(targets) == 1 and not gives_several(step.op) else listed(targets) or '_'
        script.add(f'{target} = {script.name(call)}({_arguments(script, step, call)})')
        script.add(*(f'del v{slot:d}' for slot in {*step.reads, *step.outputs} if last[slot] == index))
    results = [f'v{slot:d}' for slot in outputs]
    for result, type_ in zip(results, types, strict=False):
        fits = f'{result}.shape == {script.name(type_.shape)}'
        if None in type_.shape:
            fits = f'{script.name(type_.takes_shape)}({result}.shape)'
        refusal = f'{script.name(_refuse)}({script.name(type_)}, {result})'
        script.add(f'if not ({result}.dtype is {script.name(type_.dtype)} and {fits}): {refusal}')
    return script.returning(f'({listed(results)})')
