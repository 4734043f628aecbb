"""What all clients read and none may change. A worker has its own copy, so a change would depend on the launcher."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from fling.component.population import Staggered
from fling.component.shared import Shared
from fling.utils.errors import ConfigError, FlingError
from fling.utils.nested import flatten
from fling.utils.registry_utils import is_builtin


def check_config_kept(before: Mapping[str, Any], args: Mapping[str, Any], culprit: str) -> None:
    """``before`` is what ``flatten`` made of ``args`` earlier."""
    now = flatten(args)
    for key in now.keys() | before.keys():
        if now.get(key) is not before.get(key) and repr(now.get(key)) != repr(before.get(key)):
            raise ConfigError(
                f'{key}: {culprit} changed this during the run, which neither workers nor checkpoints would see; '
                "keep such a value on self, and send it to clients with the group's message hook"
            )


def _writes(shared: Shared) -> dict[str, int]:
    """How often each broadcast tensor has been written to, other than through ``.data``."""
    writes: Counter[str] = Counter()
    for sent in {x.version: x for x in shared.starts.values()}.values() if isinstance(shared, Staggered) else [shared]:
        tensors = flatten({'global_weights': sent.weights, 'received': sent.message})
        writes.update(
            {name: x._version for name, x in tensors.items() if isinstance(x, Tensor) and not x.is_inference()}
        )
    return writes


@contextlib.contextmanager
def read_only(kind: type, args: Mapping[str, Any], shared: Shared) -> Iterator[None]:
    """Around the work of clients of that class: it is an error if they change the config or the broadcast."""
    if is_builtin(kind):
        yield
        return
    config, writes = flatten(args), _writes(shared)
    yield
    check_config_kept(config, args, kind.__name__)
    for name, count in _writes(shared).items():
        if count != writes.get(name):
            raise FlingError(f'{kind.__name__} wrote into {name}, which all clients share; clone it first')
