"""``Value``: what a federated body sees in place of data."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from fling.core.checks import mismatch
from fling.core.errors import CoreTypeError, brief
from fling.core.program import Node, Placeholder
from fling.core.structs import fields_of, position
from fling.core.tracing import current_scope, live, select
from fling.core.types import FederatedType, FunctionType, SequenceType, StructType, Type
from fling.utils.torch_internals import tree_map_only


def pack_arguments(callee: Node, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The arguments of a Python call as one value for the function's one parameter."""
    if not isinstance(callee.type, FunctionType):
        raise mismatch('call', 'a function', callee.type)
    name, arguments = (callee.attribute.name, callee.attribute.arguments) if callee.op == 'function' else ('call', [])
    parameter, count = callee.type.parameter, len(args) + len(kwargs)
    if parameter is None and count == 0:
        return None
    if parameter is not None and count == 1:
        if len(arguments) == 1 and arguments[0] in kwargs:
            return kwargs[arguments[0]]
        if args and (len(arguments) < 2 or _is_struct_of(args[0], len(arguments))):
            return args[0]
    if (
        isinstance(parameter, StructType)
        and count == len(parameter)
        and kwargs.keys() == {*parameter.names[len(args) :]}
    ):
        return (*args, *(kwargs[str(key)] for key in parameter.names[len(args) :]))
    given = f'{len(args)} positional' + (f' and the keywords {", ".join(kwargs)}' if kwargs else '')
    raise mismatch(f'arguments of {name}', parameter or 'none', given)


def _is_struct_of(value: Any, length: int) -> bool:
    if isinstance(value, Value):
        return isinstance(value.type_signature, StructType) and len(value.type_signature) == length
    fields = fields_of(value)
    return fields is not None and len(fields[0]) == length


def declared_type(function: Any) -> FunctionType | None:
    """That of a computation or a ``Value``; ``None`` for a function whose types are not known yet."""
    type_ = getattr(function, 'type_signature', None)
    return type_ if isinstance(type_, FunctionType) else None


def embed_call(callee: Node, argument: Any) -> Any:
    """Record a call in the body that is being traced, and return what the body sees as its result."""
    scope: Any = current_scope()
    if scope.local:
        return scope.call(callee, argument)
    parameter = callee.type.parameter  # type: ignore[attr-defined]
    return Value(scope.add('call', [callee] if parameter is None else [callee, scope.node(argument, parameter)]))


class Value(Placeholder):
    """A typed placeholder. It can be passed to operators and computations; a struct can also be taken apart.

    In a local body nested inside the federated one, an unplaced ``Value`` acts as the data that it stands for.
    """

    __slots__ = ()
    __array_ufunc__ = None
    __hash__ = Placeholder.__hash__

    @property
    def type_signature(self) -> Type:
        return self._node.type

    def __repr__(self) -> str:
        return f'Value({self._node.type})'

    def _struct(self) -> StructType | None:
        type_ = live(self._node).type
        type_ = type_.member if isinstance(type_, FederatedType) else type_
        return type_ if isinstance(type_, StructType) else None

    def _in_local_body(self) -> bool:
        return getattr(current_scope(), 'local', False) and getattr(self._node.type, 'dtype', None) is not str

    def _data(self, doing: str) -> Any:
        """The tensor, struct or sequence behind this value, which only a local body can have."""
        type_ = live(self._node).type
        if self._in_local_body() and not isinstance(type_, FunctionType):
            return current_scope().data(self._node)  # type: ignore[union-attr]
        hint = 'do that in a `torch_computation`'
        if type_.has_placement:
            hint += ', applied with `federated_map`'
        elif isinstance(type_, SequenceType):
            hint = 'use `sequence_reduce` or `sequence_map`'
        raise CoreTypeError(f'cannot apply {doing} to a Value of type {brief(type_)}; {hint}')

    def __getattr__(self, name: str) -> Any:
        if name.startswith('__') or name == '_node':
            raise AttributeError(name)
        struct = self._struct()
        if struct is not None and (name in struct.names or not self._in_local_body()):
            return self[position(struct.names, name, AttributeError)]
        if self._in_local_body():
            return getattr(self._data(f'.{name}'), name)
        raise AttributeError(
            f'a Value of type {brief(self._node.type)} has no field {name!r}; tensor methods need a `torch_computation`'
        )

    def __getitem__(self, key: Any) -> Any:
        struct = self._struct()
        if struct is None:
            return self._data('indexing')[key]
        index = tuple(range(len(struct))[key]) if isinstance(key, slice) else position(struct.names, key)
        return Value(select(self._node, index))

    def __len__(self) -> int:
        struct = self._struct()
        return len(self._data('len()') if struct is None else struct)

    def __iter__(self) -> Iterator[Any]:
        struct = self._struct()
        return iter(self._data('iteration') if struct is None else [self[index] for index in range(len(struct))])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return embed_call(live(self._node), pack_arguments(self._node, args, kwargs))

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return self._data('a NumPy function').__array__(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _on_data(func, f'torch.{func.__name__}', args, kwargs or {})


def _on_data(function: Callable[..., Any], doing: str, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(Value, lambda value: value._data(doing), (args, kwargs))
    return function(*args, **kwargs)


def _method(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    return lambda *args: _on_data(function, f'`{function.__name__.strip("_")}`', args[::-1] if reflected else args, {})


for _name in ('add', 'sub', 'mul', 'truediv', 'floordiv', 'mod', 'pow', 'matmul', 'and', 'or', 'xor'):
    setattr(Value, f'__{_name}__', _method(getattr(operator, f'__{_name}__')))
    setattr(Value, f'__r{_name}__', _method(getattr(operator, f'__{_name}__'), reflected=True))
for _name in ('neg', 'pos', 'abs', 'invert', 'eq', 'ne', 'lt', 'le', 'gt', 'ge', 'index'):
    setattr(Value, f'__{_name}__', _method(getattr(operator, f'__{_name}__')))
for _function in (bool, int, float, round):
    setattr(Value, f'__{_function.__name__}__', _method(_function))
