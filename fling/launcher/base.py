"""What every launcher offers: the ordered results of one function over many tasks."""

import contextlib
import pickle
import sys
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import Any

import cloudpickle
from torch.utils.data import Dataset

from fling.utils.errors import FlingError
from fling.utils.pickling import Codec, Serialized
from fling.utils.registry_utils import REGISTRIES

LOOK_AHEAD = 4
"""The tasks that are drawn ahead of the next result, for each process."""
_BY_VALUE: Counter[ModuleType] = Counter()

Function = Callable[[Codec, Any, Any], Any]
"""``(codec, common, task)`` to a result; ``codec.known`` holds the object store's objects by name."""


class NotPicklable(FlingError):
    """Something that workers need cannot be sent to them."""


def usable_cores() -> int:
    """The cores that this process may use, given its affinity and its container's quota."""
    import loky

    return loky.cpu_count()


class ObjectStore:
    """Long-lived objects that tasks refer to by name: the config, datasets, the architecture. Workers get each once."""

    def __init__(self) -> None:
        self.codec = Codec()
        self.same_machine = True
        """If not, workers can import installed packages only, and the user's other modules travel by value."""
        self._by_value: list[ModuleType] = []
        self._serialized: list[Serialized] = []
        self._pending: list[tuple[Codec, dict[str, Any]]] = []

    def put(self, objects: Mapping[str, Any]) -> None:
        """Add objects, or replace those of the same names."""
        older = {name: value for name, value in self.codec.known.items() if name not in objects}
        # Written as by a run on a GPU, a dataset's tensors stay on a worker's host even if the driver has no GPU.
        data = {name: value for name, value in objects.items() if isinstance(value, Dataset)}
        if data and self.codec.device == 'cpu' and not self.same_machine:
            self._pending.append((Codec(older, 'cuda'), data))
            older, objects = older | data, {name: value for name, value in objects.items() if name not in data}
        self._pending.append((Codec(older, self.codec.device), dict(objects)))
        self.codec = Codec({**older, **objects}, self.codec.device)

    def serialized(self) -> list[Serialized]:
        """Everything put so far, in order. Each also carries the user's registered classes."""
        while self._pending:
            codec, objects = self._pending[0]
            try:
                self._serialized.append(codec.serialize((objects, self._registered()), least=0))
            except (TypeError, pickle.PickleError) as error:
                names = ', '.join(objects)
                raise NotPicklable(f"workers cannot be given one of {names}: {error}; use launcher 'serial'") from error
            del self._pending[0]
        return self._serialized

    def _registered(self) -> list[tuple[str, str, Any]]:
        entries = []
        for kind, registry in REGISTRIES.items():
            for name, entry in registry.own.items():
                for part in getattr(entry, '__mro__', [entry]):
                    self._make_portable(sys.modules.get(getattr(part, '__module__', '')))
                # A notebook may have registered classes that this run does not use; those must not stop it.
                with contextlib.suppress(TypeError, pickle.PickleError):
                    Codec().serialize(entry)
                    entries.append((kind, name, entry))
        return entries

    def _make_portable(self, module: ModuleType | None) -> None:
        """Have a module's classes pickled by value if workers could not import it."""
        file, package = getattr(module, '__file__', None), getattr(module, '__name__', '').partition('.')[0]
        if not file or package in ('fling', '__main__', *sys.stdlib_module_names) or '-packages' in file:
            return
        importable = self.same_machine and any(finder.find_spec(package, None) for finder in sys.meta_path)
        if module and not importable and module not in self._by_value:
            self._by_value.append(module)
            _BY_VALUE[module] += 1
            cloudpickle.register_pickle_by_value(module)

    def release(self) -> None:
        """Have cloudpickle forget the modules that no other store needs."""
        while self._by_value:
            _BY_VALUE[module := self._by_value.pop()] -= 1
            if not _BY_VALUE[module] and module.__name__ in cloudpickle.list_registry_pickle_by_value():
                cloudpickle.unregister_pickle_by_value(module)


def _raise(task: Any, error: FlingError) -> Any:
    raise error


class Launcher(ABC):
    """Runs tasks. A task has no side effects, so it may run anywhere, and again after a crash."""

    def __init__(self) -> None:
        self.objects = ObjectStore()
        """What tasks refer to by name."""
        self.devices = ['cpu']
        self.ordered = True
        """If false, results may come as they finish, so that one long task holds up no other."""
        self.if_lost: Callable[[Any, FlingError], Any] = _raise
        """``(task, error)`` to the result of a task that keeps killing its workers. By default it raises the error."""

    @abstractmethod
    def map(self, function: Function, common: Any, tasks: Iterable[Any], count: int, threads: int) -> Iterator[Any]:
        """The results of ``count`` tasks that use ``threads`` cores each, in the tasks' order.

        Tasks are drawn only a little ahead of the results, so memory does not grow with their number.

        Args:
            function: Called as ``function(codec, common, task)``; ``codec.known`` holds the stored objects by name.
            common: What all these tasks share. A worker gets it once.
            tasks: Picklable objects.
            count: How many tasks there are.
            threads: How many cores one task uses.

        Example:
            >>> list(launcher.map(lambda codec, base, task: base + task, 10, [1, 2], 2, 1))
            [11, 12]
        """

    def expect_work(self, may_fork: bool) -> None:  # noqa: B027
        """Workers will pay for their start. If ``may_fork``, their data needs no open file or connection."""

    def close(self) -> None:  # noqa: B027
        """End the workers, if there are any."""
