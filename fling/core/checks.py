"""Messages for types that do not fit: what was expected, what came, where they differ and what may be missing."""

from fling.core.errors import CoreTypeError, brief
from fling.core.types import (
    CLIENTS,
    FederatedType,
    Placement,
    StructType,
    TensorType,
    Type,
    first_difference,
)


def mismatch(what: str, expected: object, actual: object, hint: str = '') -> CoreTypeError:
    return CoreTypeError(f'{what}: expected {brief(expected)}, got {brief(actual)}' + (f'; {hint}' if hint else ''))


def placement_hint(wanted: Placement | None, actual: Type) -> str:
    if not isinstance(actual, FederatedType):
        return 'missing `federated_value`?'
    if wanted is None:
        return 'missing `federated_map`?'
    if wanted is actual.placement:
        return 'the members must be known to be equal, as after `federated_broadcast`'
    if wanted is CLIENTS:
        return 'missing `federated_broadcast`?'
    return 'missing an aggregation, such as `federated_mean`?'


def _hint(target: Type, source: Type) -> str:
    if isinstance(target, FederatedType) or isinstance(source, FederatedType):
        return placement_hint(getattr(target, 'placement', None), source)
    if isinstance(target, TensorType) and isinstance(source, TensorType):
        if target.dtype != source.dtype:
            return 'dtypes are never promoted, so convert with `.to(dtype)` in a local computation'
        return 'ranks must be equal, and a size that varies is declared as None'
    if isinstance(target, StructType) and isinstance(source, StructType):
        return 'fields are compared by position, and a named one must have the expected name'
    return 'these are different kinds of value'


def expect(what: str, target: Type, source: Type, hint: str = '') -> None:
    """Raise unless ``source`` is assignable to ``target``."""
    difference = first_difference(target, source)
    if difference is not None:
        path, wanted, given = difference
        detail = f'at {path}, expected {brief(wanted)}, got {brief(given)}; ' if path else ''
        raise mismatch(what, target, source, detail + (hint or _hint(wanted, given)))


def expect_leaves(what: str, type_: Type, *categories: str, fixed: bool = False, scalar: bool = False) -> None:
    """Raise unless ``type_`` consists of tensors of these categories (and, if asked, fixed or no sizes)."""
    wanted = ' or '.join(categories) + (' scalars' if scalar else ' tensors of fixed size' if fixed else ' tensors')
    for path, leaf in type_.leaves.items():
        if not (
            isinstance(leaf, TensorType)
            and leaf.category in categories
            and not (fixed and None in leaf.shape)
            and not (scalar and leaf.shape)
        ):
            detail = f'{path} is {brief(leaf)}; ' if path else ''
            raise mismatch(what, wanted, type_, detail + 'convert or leave out such values in a local computation')
