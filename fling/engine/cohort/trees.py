"""Contexts and batches are nested containers. These functions find the tensors and numbers in them."""

import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fling.engine.cohort.graph import Path, Unsupported
from fling.engine.frozen import Frozen
from fling.engine.job import Job
from fling.utils.weights import Weights

Columns = dict[Path, list[Any]]
"""Each leaf of several trees of one form: one entry for each tree, or just one if it is the same in all."""


def is_number(leaf: Any) -> bool:
    return isinstance(leaf, int | float | np.number) and not isinstance(leaf, bool)


def _children(tree: Any) -> Iterable[tuple[Any, Any]] | None:
    if isinstance(tree, Tensor):
        return None
    if isinstance(tree, Frozen):
        return tree.weights.items()
    if isinstance(tree, Mapping):
        return tree.items()
    return enumerate(tree) if type(tree) in (list, tuple) else None


def form_of(tree: Any, known: dict[int, Hashable] | None = None) -> Hashable:
    """Equal for trees that differ only in the values of tensors and numbers. ``known`` holds forms by ``id``."""
    if isinstance(tree, Tensor):
        return tree.shape, tree.dtype, tree.device
    if is_number(tree):
        return 'number'
    if tree is None or isinstance(tree, bool | str):
        return (tree,)
    if known is not None and id(tree) in known:
        return known[id(tree)]
    children = _children(tree)
    if children is None:
        raise Unsupported(f'the context or a batch holds an object of type {type(tree).__name__}')
    kind = weakref.ref(tree.model) if isinstance(tree, Frozen) else Weights if isinstance(tree, Weights) else type(tree)
    form: Any = kind, tuple([(key, form_of(child, known)) for key, child in children])
    if known is not None:
        known[id(tree)] = form
    return form


def leaves_of(tree: Any, path: Path) -> dict[Path, Any]:
    children = _children(tree)
    if children is None:
        return {path: tree} if isinstance(tree, Tensor) or is_number(tree) else {}
    return {place: leaf for key, child in children for place, leaf in leaves_of(child, (*path, key)).items()}


def columns_of(trees: Sequence[Any], path: Path) -> Columns:
    first = trees[0]
    if all(tree is first for tree in trees):
        return {place: [leaf] for place, leaf in leaves_of(first, path).items()}
    children = _children(first)
    if children is None:
        if is_number(first):
            return {path: [first] if all(tree == first for tree in trees) else list(trees)}
        return {path: list(trees)} if isinstance(first, Tensor) else {}
    if isinstance(first, Frozen):
        return columns_of([tree.weights for tree in trees], path)
    columns: Columns = {}
    for key, _ in children:
        columns |= columns_of([tree[key] for tree in trees], (*path, key))
    return columns


def job_columns(jobs: Sequence[Job]) -> Columns:
    weights, contexts = [job.weights for job in jobs], [job.context for job in jobs]
    return columns_of(weights, ('weights',)) | columns_of(contexts, ('context',))


def replace_leaves(tree: Any, path: Path, leaves: Mapping[Path, Any], frozen: Callable[..., Any] = Frozen) -> Any:
    """A copy of ``tree`` with those of ``leaves`` that lie under ``path``."""
    children = _children(tree)
    if children is None:
        return leaves.get(path, tree)
    items = {key: replace_leaves(child, (*path, key), leaves, frozen) for key, child in children}
    if isinstance(tree, Frozen):
        return frozen(tree.model, items)
    if isinstance(tree, Mapping):
        return Weights(items) if isinstance(tree, Weights) else items
    return type(tree)(items.values())
