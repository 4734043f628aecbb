"""The decorators that trace Python functions, and the computations that they return."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from fling.core.checks import expect, mismatch
from fling.core.convert import infer_type
from fling.core.errors import CoreTypeError, user_line
from fling.core.executor import execute
from fling.core.printing import render
from fling.core.program import Function, Node, node_of
from fling.core.tracing import Scope, current_scope, holds_only_data, is_live, live
from fling.core.types import FunctionType, StructType, Type, to_type
from fling.core.value import Value, embed_call, pack_arguments

Keywords = tuple[str | None, ...]
"""How a body receives its arguments: for each, ``None`` if by position, else the keyword."""


class Computation:
    """A traced program. Call it on Python values, or inside another body; ``print`` it to read it."""

    def __init__(self, node: Node, body: Callable[..., Any] | None = None) -> None:
        self._node = node
        self._body = body
        self.__name__ = node.attribute.name
        self.__doc__ = getattr(body, '__doc__', None)

    @property
    def type_signature(self) -> FunctionType:
        return self._node.attribute.type

    def node_for(self, argument: Type | None = None) -> Node:
        return live(self._node)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        node = self._node
        if node.inputs and _captures_tensors(live(node)) and self._body is not None:
            return self._body(*args, **kwargs)
        return _call(node, pack_arguments(node, args, kwargs))

    def __repr__(self) -> str:
        return f'<computation {self.__name__}: {self.type_signature}>'

    def __str__(self) -> str:
        return render(self._node)


def _captures_tensors(function: Node) -> bool:
    """Whether it reads tensors of an enclosing local body. Only its Python body can pass gradients back to those."""
    return any(source.scope.local for source in function.inputs)


def _call(callee: Node, argument: Any) -> Any:
    return execute(callee.attribute, argument) if current_scope() is None else embed_call(callee, argument)


class Polymorphic:
    """A body without declared types. It is traced once for each type of argument that it meets."""

    def __init__(self, body: Callable[..., Any], local: bool) -> None:
        self._body = body
        self._local = local
        self._traces: dict[tuple[Type | None, Keywords], Node] = {}
        self.__name__ = _name_of(body)
        self.__doc__ = body.__doc__

    @property
    def type_signature(self) -> FunctionType:
        raise AttributeError(f'{self.__name__} has no signature, because its types were not declared')

    def node_for(self, argument: Type | None, result: Type | None = None, spread: bool = False) -> Node:
        """The trace for an argument that an operator supplies. With ``spread``, its fields are separate arguments."""
        names, required = _parameters(self._body)
        if argument is None:
            return self._traced([], [], (), result)
        if required > 1 or (spread and len(names) != 1):
            if not isinstance(argument, StructType) or len(argument) < required or 0 < len(names) < len(argument):
                raise mismatch(f'argument of {self.__name__}', f'a struct for ({", ".join(names)})', argument)
            return self._traced(names, argument.parts, (None,) * len(argument), result)
        return self._traced(names, [argument], (None,), result)

    def _traced(self, names: Sequence[str], types: Sequence[Type], keywords: Keywords, result: Type | None) -> Node:
        key = (StructType(types), keywords)
        if key not in self._traces or not is_live(self._traces[key]):
            self._traces[key] = trace(self._body, self._local, names, types, keywords, result)
        return self._traces[key]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            bound = inspect.signature(self._body).bind(*args, **kwargs)
            args, kwargs = bound.args, bound.kwargs
        except ValueError:
            pass  # Built-in functions have no signature.
        except TypeError as error:
            raise CoreTypeError(f'arguments of {self.__name__}: {error}') from None
        scope, values = current_scope(), (*args, *kwargs.values())
        types = [infer_type(value) if scope is None else scope.capture(value)[0] for value in values]
        names = [*_parameters(self._body)[0][: len(args)], *kwargs]
        node = self._traced(names, types, (*[None] * len(args), *kwargs), None)
        if _captures_tensors(node):
            return self._body(*args, **kwargs)
        return _call(node, values[0] if len(values) == 1 else values or None)

    def __repr__(self) -> str:
        return f'<polymorphic computation {self.__name__}>'


def _name_of(body: Callable[..., Any]) -> str:
    return getattr(body, '__name__', type(body).__name__).strip('<>')


def _parameters(body: Callable[..., Any]) -> tuple[list[str], int]:
    """The names of the positional parameters (none if their number is open), and how many have no default."""
    try:
        parameters = list(inspect.signature(body).parameters.values())
    except ValueError:
        return [], 0
    positional = [item for item in parameters if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)]
    is_open = any(item.kind is item.VAR_POSITIONAL for item in parameters)
    return [] if is_open else [item.name for item in positional], sum(item.default is item.empty for item in positional)


def _takes_nothing(body: Callable[..., Any]) -> bool:
    try:
        return not inspect.signature(body).parameters
    except ValueError:
        return False


def _check_local(what: str, type_: Type) -> None:
    if not holds_only_data(type_):
        hint = 'declare the member type and apply the computation with `federated_map`' if type_.has_placement else ''
        raise mismatch(f'{what} of a local computation', 'tensors, structs and sequences', type_, hint)


def _parameter(scope: Scope, names: Sequence[str], types: Sequence[Type]) -> tuple[Node | None, tuple[str, ...]]:
    arguments = tuple(names[: len(types)]) if len(names) >= len(types) else ()
    if not types:
        return None, ()
    type_ = types[0] if len(types) == 1 else StructType(zip(arguments, types, strict=True) if arguments else types)
    return scope.add('parameter', (), type_), arguments


def function_node(function: Function) -> Node:
    """The function as a value. It belongs to the innermost function that it captures from, if any."""
    scope = max((source.scope for source in function.captures), key=lambda scope: scope.depth, default=None)
    return Node('function', function.captures, function, function.type, scope, user_line())


def trace(
    body: Callable[..., Any],
    local: bool,
    names: Sequence[str],
    types: Sequence[Type],
    keywords: Keywords,
    expected: Type | None = None,
) -> Node:
    """Run the body once, on placeholders of these types."""
    name = _name_of(body)
    scope: Any
    if local:
        from fling.core.local import LocalScope  # Fake tensors take seconds to import, and a loaded program needs none.

        scope = LocalScope(_step_for)
        for type_ in types:
            _check_local('parameter', type_)
    elif getattr(current_scope(), 'local', False):
        raise CoreTypeError(f'{name} is a federated computation, which a local body can neither define nor call')
    else:
        scope = Scope()
    with scope.opened():
        parameter, arguments = _parameter(scope, names, types)
        whole = parameter and (scope.data(parameter) if local else Value(parameter))
        pairs = list(zip(keywords, [whole] if len(types) == 1 else [] if whole is None else whole, strict=True))  # type: ignore[arg-type]
        returned = body(*(value for key, value in pairs if key is None), **{key: value for key, value in pairs if key})
        if returned is None:
            raise CoreTypeError(f'{name}: expected the body to return a value, got None; missing `return`?')
        result = scope.finish(returned, expected)
    if local:
        _check_local('result', result.type)
    return function_node(Function(name, arguments, local, scope, parameter, result))


def _declared(body: Callable[..., Any], specs: Sequence[Any]) -> tuple[list[str], Sequence[Type]]:
    """The body's parameter names and their types. One struct may stand for several parameters."""
    (names, required), types = _parameters(body), [to_type(spec) for spec in specs]
    if len(types) == 1 and isinstance(types[0], StructType) and 1 < required <= len(types[0]) <= len(names):
        expect(f'parameters of {_name_of(body)}', StructType(zip(names, types[0].parts, strict=False)), types[0])
        return names, types[0].parts
    if len(types) < required or 0 < len(names) < len(types) or (types and _takes_nothing(body)):
        raise mismatch(f'types of {_name_of(body)}', f'one for each of ({", ".join(names)})', StructType(types))
    return names, types


def _define(local: bool, body: Callable[..., Any], *specs: Any) -> Any:
    if not specs and not _takes_nothing(body):
        return Polymorphic(body, local)
    names, types = _declared(body, specs)
    return Computation(trace(body, local, names, types, (None,) * len(types)), body)


def _decorate(define: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    if args and callable(args[0]) and not isinstance(args[0], type):
        return define(*args)
    return lambda body: define(body, *args)


def federated_computation(*args: Any) -> Any:
    """Trace orchestration: federated operators, calls, structs and constants. The body sees ``Value`` objects.

    Use it as ``@federated_computation(*types)`` or ``federated_computation(function, *types)``, with one type for each
    parameter. With no types, tracing waits until the types of the arguments are known.
    """
    return _decorate(functools.partial(_define, False), args)


def torch_computation(*args: Any) -> Any:
    """Trace local tensor code, which has no placements. Types are given as for ``federated_computation``."""
    return _decorate(functools.partial(_define, True), args)


def eager_computation(*args: Any, result: Any) -> Any:
    """Wrap local code that cannot be traced. It runs on real data, once per call and client, and cannot be saved."""

    def define(body: Callable[..., Any], *specs: Any) -> Computation:
        names, types = _declared(body, specs)
        scope, result_type = Scope(), to_type(result)
        for type_ in types:
            _check_local('parameter', type_)
        _check_local('result', result_type)
        parameter, arguments = _parameter(scope, names, types)
        run = body if len(types) < 2 else lambda struct: body(*struct)
        node = scope.add('eager', [parameter] if parameter else [], (run, result_type))
        return Computation(function_node(Function(_name_of(body), arguments, True, scope, parameter, node)), body)

    return _decorate(define, args)


def function_for(what: str, function: Any, argument: Type | None, result: Type | None = None) -> Node:
    """The node for a function given to an operator. A plain Python function is traced as a local computation.

    ``result`` is given for the step of a fold, which takes two arguments.
    """
    if isinstance(function, Value | Computation):
        return live(node_of(function)) if isinstance(function, Value) else function.node_for()
    if not callable(function):
        raise mismatch(what, 'a computation', repr(function))
    polymorphic = function if isinstance(function, Polymorphic) else Polymorphic(function, local=True)
    return polymorphic.node_for(argument, result, spread=result is not None)


def _step_for(function: Any, argument: Type, state: Type | None) -> Node:
    """``function_for`` a sequence's ``map`` or ``reduce`` in a local body."""
    if isinstance(function, Computation) and _captures_tensors(function.node_for()):
        known = function.type_signature.parameter
        function, argument = function._body, known if known and known.is_assignable_from(argument) else argument
    return function_for('a sequence', function, argument, state)
