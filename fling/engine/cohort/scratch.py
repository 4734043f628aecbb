"""Tensors that a step leaves on its model, as a forward pass that keeps its features does.

They are harmless if no later step reads them. To find out, each is replaced by one that cannot be used.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from fling.engine.oversight import Unsupported
from fling.engine.python.reach import Spent
from fling.engine.python.snapshot import Items
from fling.engine.python.tracer import Tracer
from fling.utils import torch_internals


class _Spent(Spent):
    refused_as = 'a tensor that the step before it left on the model; make it a buffer'

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise Unsupported(f'the step uses {cls.refused_as}')


def set_aside(tracer: Tracer, models: Iterable[nn.Module]) -> tuple[tuple[str, int], ...]:
    """Each container that the step has put tensors in, and its length. Any other change to a module is refused."""
    modules = [module for model in models for module in model.modules()]
    tables = {id(table(x)) for x in modules for table in (torch_internals.own_parameters, torch_internals.own_buffers)}
    found = []
    for copy in tracer.modules.snapshot.changes():
        label = copy.describe()
        held: Any = copy.container if isinstance(copy, Items) else None
        if not isinstance(held, dict | list) or id(held) in tables or id(held) in tracer.outside.seen:
            raise Unsupported(f'the step changes {label}{tracer.places.of(label)}')
        assert isinstance(copy, Items)
        before = copy.pairs_before() if isinstance(held, dict) else dict(enumerate(copy.before))
        now = dict(held if isinstance(held, dict) else enumerate(held))
        changed = [key for key in now if key not in before or now[key] is not before[key]]
        if not before.keys() <= now.keys() or not all(_is_tensors(now[key]) for key in changed):
            raise Unsupported(f'the step changes {label}{tracer.places.of(label)}')
        for key in changed:
            held[key] = _spent(now[key])
        found += [(label, len(held))] + [(label, len(now[key])) for key in changed if isinstance(now[key], list | dict)]
    return tuple(sorted(found))


def _is_tensors(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return bool(value) and all(map(_is_tensors, value.values() if type(value) is dict else value))
    return isinstance(value, Tensor)


def _spent(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty(0).as_subclass(_Spent)
    return {key: _spent(x) for key, x in value.items()} if type(value) is dict else type(value)(map(_spent, value))
