"""Finds the tensors in contexts and batches, which are nested containers, and lines up those of several clients."""

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fling.engine.frozen import Frozen
from fling.engine.modules import frozen_tensors
from fling.engine.plan import Unsupported
from fling.utils.weights import Weights

Path = tuple[Any, ...]
"""The keys that lead to a tensor, such as ``('weights', 'fc.bias')`` or ``('batch', 'x')``."""
Columns = dict[Path, list[Tensor]]
"""Each tensor of several trees of one form: one entry for each tree, or just one if it is the same in all."""


def _children(tree: Any) -> Iterable[tuple[Any, Any]] | None:
    kind = type(tree)
    if kind is Frozen:
        return tree.tensors.items()
    if kind is dict or kind is OrderedDict or isinstance(tree, Weights):
        return tree.items()
    return enumerate(tree) if kind is list or kind is tuple else None


def form_of(tree: Any, known: dict[int, Hashable] | None = None) -> Any:
    """Equal for trees that differ only in the values of tensors. ``known`` holds forms by ``id``."""
    if type(tree) is Tensor:
        if tree.requires_grad:
            raise Unsupported('the context holds a tensor that requires a gradient; detach it')
        layout = tree.layout is torch.strided and (tree.is_contiguous() or tree.stride())
        return tree.shape, tree.dtype, tree.device, layout
    if tree is None or isinstance(tree, int | float | str | np.generic):
        return type(tree), repr(tree)
    if known is not None and id(tree) in known:
        return known[id(tree)]
    children = _children(tree)
    if children is None:
        raise Unsupported(f'the context holds an object of type {type(tree).__name__}')
    kind = weakref.ref(tree.model) if type(tree) is Frozen else Weights if isinstance(tree, Weights) else type(tree)
    form: Any = kind, tuple([(key, form_of(child, known)) for key, child in children])
    if known is not None:
        known[id(tree)] = form
    return form


def leaves_of(tree: Any, path: Path, teachers: bool = True) -> dict[Path, Tensor]:
    """The tensors, with or without the weights of teachers."""
    if isinstance(tree, Tensor):
        return {path: tree}
    children = _children(tree) if teachers or type(tree) is not Frozen else None
    return {place: x for key, child in children or () for place, x in leaves_of(child, (*path, key), teachers).items()}


def teachers_of(tree: Any, path: Path) -> dict[Path, Frozen]:
    if type(tree) is Frozen:
        return {path: tree}
    children = None if isinstance(tree, Weights) else _children(tree)
    return {place: x for key, child in children or () for place, x in teachers_of(child, (*path, key)).items()}


def columns_of(trees: Sequence[Any], path: Path) -> Columns:
    first = trees[0]
    if all(tree is first for tree in trees):
        return {place: [leaf] for place, leaf in leaves_of(first, path).items()}
    if isinstance(first, Tensor):
        return {path: list(trees)}
    if type(first) is Frozen:
        return _frozen_columns(first.model, path) | columns_of([tree.weights for tree in trees], path)
    columns: Columns = {}
    for key, _ in _children(first) or ():
        columns |= columns_of([tree[key] for tree in trees], (*path, key))
    return columns


def job_columns(jobs: Sequence[Any]) -> Columns:
    """The weights and contexts of jobs of one kind."""
    weights, contexts = [job.weights for job in jobs], [job.context for job in jobs]
    frozen = _frozen_columns(jobs[0].model, ('weights',))
    return frozen | columns_of(weights, ('weights',)) | columns_of(contexts, ('context',))


def _frozen_columns(model: nn.Module, path: Path) -> Columns:
    return {(*path, name): [tensor] for name, tensor in frozen_tensors(model).items()}


def replace_leaves(
    tree: Any, path: Path, leaves: Mapping[Path, Any], teacher: Callable[[Path, Frozen], Frozen] | None = None
) -> Any:
    """A copy of ``tree`` with those of ``leaves`` that lie under ``path``. ``teacher`` is given each new teacher."""
    children = _children(tree)
    if children is None:
        return leaves.get(path, tree)
    items = {key: replace_leaves(child, (*path, key), leaves, teacher) for key, child in children}
    if type(tree) is Frozen:
        new = tree if all(items[name] is x for name, x in tree.tensors.items()) else Frozen(tree.model, items)
        return teacher(path, new) if teacher else new
    if isinstance(tree, Mapping):
        return Weights(items) if isinstance(tree, Weights) else type(tree)(items)  # type: ignore[call-arg]
    return type(tree)(items.values())


def clients_in(*args: Any) -> int:
    """For stacked tensors, whose first axis has an entry for each client, or just one if they share it."""
    return max([x.shape[0] for arg in args for x in (arg if type(arg) is tuple else (arg,)) if isinstance(x, Tensor)])


def spread(tensor: Tensor, clients: int) -> Tensor:
    """``tensor`` with one entry for each client, without a copy."""
    return tensor if tensor.shape[0] == clients else tensor.expand(clients, *tensor.shape[1:])


def spread_each(clients: int, *tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else spread(tensor, clients) for tensor in tensors]
