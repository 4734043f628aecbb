"""Writes down the kernels and operators that a function of tensors calls, as Python without branches or views.

Such a tape is to the CPU what a CUDA graph is to a GPU. It spares all the Python that chooses among kernels, checks
shapes and builds autograd's graph, which for a small layer takes longer than the arithmetic.
"""

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fling.engine.plan import Unsupported
from fling.jit import compiler
from fling.utils.torch_internals import TorchDispatchMode, op_function, op_schema
from fling.utils.weights import tensors_in

aten = torch.ops.aten
Function = TypeVar('Function', bound=Callable[..., Any])

ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
"""The operators that return new memory without writing to it."""
_READ_VALUES = {Tensor.tolist, Tensor.numpy, Tensor.__array__}
"""These pass through no operator."""
_WRITER = contextvars.ContextVar['_Writer | None']('writer', default=None)


def called_by_tapes(function: Function) -> Function:
    """For a function whose work a tape cannot see, such as setting a generator's state. The tape calls it each time."""

    @functools.wraps(function)
    def call(*args: Any) -> Any:
        writer = _WRITER.get()
        return function(*args) if writer is None else writer.call(function, args, {})

    return call  # type: ignore[return-value]


def write_tape(function: Callable[..., Any], inputs: Sequence[Tensor]) -> Callable[..., Any]:
    """Runs ``function(*inputs)``, and returns what does the same for other inputs of the same shapes and strides.

    The function's Python must do the same at each call. Any other tensor that it reads counts as a constant. The
    result is made of tuples, lists and dicts. The tape checks nothing, and must be called without gradients.
    """
    writer = _Writer()
    writer.end_function(*writer.run(function, inputs))
    return writer.finish()


def write_tapes(function: Callable[..., Any], inputs: Sequence[Tensor], later: Sequence[Tensor]) -> Callable[..., Any]:
    """As ``write_tape``, for a function that leaves some of its work for later, as a forward pass does.

    It returns its result and a list of pairs ``(follower, saved)``, and so does the tape. Each is to be called as
    ``follower(*saved, x)``, with ``x`` like its entry of ``later``. No follower may depend on another.
    """
    writer = _Writer()
    names, (result, followers) = writer.run(function, inputs)
    writer.end_function(names, result)
    pairs = zip(followers, later, strict=True)
    ends = [writer.end_function(*writer.run(functools.partial(f, *saved), [x]), True) for (f, saved), x in pairs]
    return writer.finish(ends)


def _in_storage_of_its_own(x: Tensor) -> Tensor:
    """The same memory. A tape tells tensors apart by their storages, which two inputs may share in this call only."""
    return x.new_empty(0).set_(x.untyped_storage()[x.storage_offset() * x.element_size() :], 0, x.shape, x.stride())


class _Variable(NamedTuple):
    """The first tensor of a storage. Any other is written as a view of it."""

    name: str
    dtype: torch.dtype
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int
    is_input: bool


class _Function(NamedTuple):
    head: str
    start: int
    stop: int
    """Among the writer's lines."""


class _NoValues(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _READ_VALUES and _WRITER.get():
            raise Unsupported(f'it calls {func.__name__}')
        return func(*args, **kwargs or {})


class _Writer(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._variables = weakref.WeakKeyDictionary[Any, _Variable]()
        self._lines: list[str] = []
        self._functions: list[_Function] = []
        self._last_line: dict[str, int] = {}
        """For each variable, the last line that names it."""
        self._only_memory: dict[str, int] = {}
        """The allocations whose own shape nothing has used, and the line of each."""
        self._globals: dict[str, Any] = {'empty': torch.empty_strided, 'cpu': torch.device('cpu')}

    def run(self, function: Callable[..., Any], inputs: Sequence[Tensor]) -> tuple[list[str], Any]:
        """The names of the inputs, and the result."""
        inputs = [_in_storage_of_its_own(x) for x in inputs]
        names = [self.bind(x, is_input=True) for x in inputs]
        with self, _NoValues(), self.listening(True):
            return names, function(*inputs)

    @contextlib.contextmanager
    def listening(self, on: bool) -> Iterator[None]:
        tokens = _WRITER.set(self if on else None), compiler.LISTENER.set(self._kernel if on else None)
        try:
            yield
        finally:
            _WRITER.reset(tokens[0])
            compiler.LISTENER.reset(tokens[1])

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _WRITER.get() is None:
            return op(*args, **kwargs)
        if _depends_on_values(op, args) or op.overloadpacket in (aten.set_, aten.resize_, aten.resize_as_):
            raise Unsupported(f'it calls {op}')
        if op is aten.lift_fresh.default:  # of ``torch.tensor``, whose caller may go on to write there
            self._assign(args[0], f'{self._constant(args[0].clone())}.clone()')
            return args[0]
        if op.is_view or torch.Tag.inplace_view in op.tags or op.overloadpacket in ALLOCATIONS:
            result = op(*args, **kwargs)
            if op.overloadpacket in ALLOCATIONS:
                self._assign(result, self._allocation(result))
                self._only_memory[self._variables[result.untyped_storage()].name] = len(self._lines) - 1
            elif not {x.untyped_storage() for x in tensors_in(result)} <= {args[0].untyped_storage()}:
                raise Unsupported(f'{op} made a copy')
            return result
        if any(each.is_out for each in op_schema(op).arguments) and not all(x.numel() for x in tensors_in(kwargs)):
            raise Unsupported(f'{op} resizes its output')
        return self.call(op_function(op), args, kwargs)

    def call(self, function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = [*map(self._source, args), *(f'{name}={self._source(x)}' for name, x in kwargs.items())]
        before = {x.untyped_storage() for x in tensors_in((args, kwargs))}
        with self.listening(False):
            result = function(*args, **kwargs)
        self._lines.append(f'{self._target(result, before)} = {self._constant(function)}({", ".join(given)})')
        return result

    def _kernel(self, run: Callable[[Sequence[Any]], None], args: Sequence[Any]) -> None:
        words = []
        for x in args:
            if isinstance(x, Tensor):
                variable = self._variable(x)
                skipped = (x.storage_offset() - variable.offset) * x.element_size()
                words += [
                    f'{variable.name}.data_ptr()' + f' + {skipped}' * bool(skipped),
                    *map(str, x.shape + x.stride()),
                ]
            else:
                words.append(self._source(x or 0))
        self._lines.append(f'{self._constant(run)}(({", ".join(words)},))')

    def _allocation(self, like: Tensor) -> str:
        return f'empty({tuple(like.shape)}, {like.stride()}, dtype={self._constant(like.dtype)}, device=cpu)'

    def _assign(self, result: Tensor, source: str) -> None:
        self._lines.append(f'{self.bind(result)} = {source}')

    def _target(self, result: Any, given: set[Any]) -> str:
        if isinstance(result, tuple | list) and result:
            return f'({", ".join([self._target(x, given) for x in result])},)'
        new = isinstance(result, Tensor) and result.untyped_storage() not in given
        return self.bind(result) if new and result.untyped_storage() not in self._variables else '_'

    def bind(self, x: Tensor, is_input: bool = False) -> str:
        name = f'v{len(self._last_line)}'
        self._variables[x.untyped_storage()] = _described(name, x, is_input)
        self._last_line[name] = len(self._lines)
        return name

    def _constant(self, thing: Any) -> str:
        self._globals[name := f'c{len(self._globals)}'] = thing
        return name

    def _variable(self, x: Tensor) -> _Variable:
        variable = self._variables.get(x.untyped_storage())
        if variable is None:
            return _described(self._constant(x), x, False)
        if _described('', x, False).dtype != variable.dtype:
            raise Unsupported('it views a tensor as another dtype')
        self._last_line[variable.name] = len(self._lines)
        return variable

    def _tensor(self, x: Tensor) -> str:
        name, _, shape, strides, offset, is_input = self._variable(x)
        if (x.shape, x.stride(), x.storage_offset()) == (shape, strides, offset):
            self._only_memory.pop(name, None)
            return name
        start = f'{name}.storage_offset() + ' * is_input + str(x.storage_offset())
        return f'{name}.as_strided({tuple(x.shape)}, {x.stride()}, {start})'

    def _result(self, x: Tensor) -> str:
        """It is no view to autograd. If it fills an allocation, that is made in its shape."""
        name = self._variable(x).name
        if name in self._only_memory and x.is_contiguous() and x.nbytes == x.untyped_storage().nbytes():
            self._lines[self._only_memory[name]] = f'{name} = {self._allocation(x)}'
            self._variables[x.untyped_storage()] = _described(name, x, False)
        source = self._tensor(x)
        return source if source == name else f'{source}.detach()'

    def _source(self, x: Any, is_result: bool = False) -> str:
        if isinstance(x, Tensor):
            return self._result(x) if is_result else self._tensor(x)
        if type(x) in (tuple, list):
            items = ''.join([f'{self._source(item, is_result)}, ' for item in x])
            return f'({items})' if type(x) is tuple else f'[{items}]'
        if type(x) is dict:
            pairs = [f'{self._constant(key)}: {self._source(item, is_result)}' for key, item in x.items()]
            return '{' + ', '.join(pairs) + '}'
        return repr(x) if x is None or type(x) in (bool, int) else self._constant(x)

    def end_function(self, parameters: list[str], result: Any, follows: bool = False) -> tuple[str, list[str]]:
        """Its name, and what it takes before ``parameters`` from the first function, if it ``follows`` that."""
        self._lines.append(f'return {self._source(result, True)}')
        start = self._functions[-1].stop if self._functions else 0
        names = list(self._last_line)
        saved = [x for x in names[: names.index(parameters[0])] if self._last_line[x] >= start] if follows else []
        name = f'tape{len(self._functions)}'
        self._functions.append(_Function(f'def {name}({", ".join(saved + parameters)}):', start, len(self._lines)))
        return name, saved

    def finish(self, followers: Sequence[tuple[str, list[str]]] | None = None) -> Callable[..., Any]:
        """Each variable is deleted after its last line, so that the next gets memory that is still in the cache."""
        if followers is not None:
            listed = ''.join([f'({name}, [{", ".join(saved)}]), ' for name, saved in followers])
            self._lines[self._functions[0].stop - 1] += f', [{listed}]'
        for name, line in self._last_line.items():
            if line < len(self._lines):
                self._lines[line] += f'; _ = {name} = None'
        source = '\n'.join(['\n '.join([head, *self._lines[start:stop]]) for head, start, stop in self._functions])
        exec(compile(source, '<tape>', 'exec'), self._globals)
        return self._globals.pop('tape0')


def _described(name: str, x: Tensor, is_input: bool) -> _Variable:
    if (
        not x.is_cpu
        or x.is_complex()
        or x.is_neg()
        or x.is_nested
        or x.is_quantized
        or (x.numel() and not x.data_ptr())
    ):
        raise Unsupported('it uses a tensor that is not plain memory')
    return _Variable(name, x.dtype, x.shape, x.stride(), int(x.storage_offset()), is_input)


def _depends_on_values(op: Any, args: Sequence[Any]) -> bool:
    if op is aten.index.Tensor:
        return any(x.dtype in (torch.bool, torch.uint8) for x in tensors_in(args[1]))
    return torch.Tag.data_dependent_output in op.tags or torch.Tag.dynamic_output_shape in op.tags
