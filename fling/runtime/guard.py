"""What all clients read and none may change. A worker has its own copy, so a change would depend on the launcher."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from fling.component.broadcast import Broadcast
from fling.dataset.base import ArraySource, reads_in_blocks
from fling.dataset.checksums import array_checksum
from fling.dataset.samples import recall
from fling.dataset.shard import Shard
from fling.dataset.stores import Watch, watched
from fling.utils.errors import ConfigError, FlingError
from fling.utils.nested import flatten
from fling.utils.torch_internals import version_of

_LABELS = ('targets', 'labels', 'y')


def _writes(broadcasts: Iterable[Broadcast]) -> dict[str, int]:
    """How often each broadcast tensor has been written to, other than through ``.data``."""
    writes: Counter[str] = Counter()
    for sent in {broadcast.version: broadcast for broadcast in broadcasts}.values():
        tensors = flatten({'global_weights': sent.weights, 'received': sent.message})
        writes.update(
            {name: version_of(x) for name, x in tensors.items() if isinstance(x, Tensor) and not x.is_inference()}
        )
    return writes


def _labels(dataset: Any) -> dict[str, Any]:
    """Copies or checksums, to compare with ``==``, of the labels that a dataset keeps under the usual names."""
    found: dict[str, Any] = {}
    for name in _LABELS:
        labels = getattr(dataset, '__dict__', {}).get(name)
        if isinstance(labels, np.ndarray):
            found[name] = labels.tobytes()
        elif isinstance(labels, Tensor):
            found[name] = array_checksum(labels)
        elif isinstance(labels, list) and labels and np.isscalar(labels[0]):
            found[name] = labels.copy()
    return found


@contextlib.contextmanager
def unwritten(dataset: Any, rows: np.ndarray, culprit: str) -> Iterator[None]:
    """Labels and stores are compared afterwards. The inputs of an ``ArraySource`` are locked."""

    def refuse(name: str) -> FlingError:
        return FlingError(
            f'{culprit} wrote into {type(dataset).__name__}.{name}, which all clients share; '
            'set self.train_dataset to a wrapper that changes the samples as they are read, or use client.faults'
            + ('' if reads_in_blocks(dataset) else ". If it was the dataset's __getitem__, have that work on a copy")
        )

    before, inputs = _labels(dataset), None
    shared = len(rows) or recall(dataset, 'caches') is not None  # Anything else is a client's own wrapper.
    if (
        isinstance(dataset, ArraySource)
        and reads_in_blocks(dataset)
        and type(vars(dataset).get('inputs')) is np.ndarray
    ):
        inputs, dataset.inputs = dataset.inputs, dataset.inputs.view()
        dataset.inputs.flags.writeable = False
    try:
        with watched(dataset, rows, refuse) if shared else contextlib.nullcontext():
            yield
    except ValueError as error:
        if inputs is None or isinstance(error, FlingError) or 'read-only' not in str(error):
            raise
        raise refuse('inputs') from error
    finally:
        if inputs is not None:
            dataset.inputs = inputs
    now = _labels(dataset)
    for name in before:
        if before[name] != now.get(name):
            raise refuse(name)


def _by_root(datasets: Iterable[Any]) -> list[tuple[Any, np.ndarray]]:
    """Each whole dataset, and the rows that its shards among ``datasets`` hold."""
    found: dict[int, tuple[Any, list[np.ndarray]]] = {}
    for dataset in datasets:
        root, rows = (dataset.dataset, [dataset.indices]) if type(dataset) is Shard else (dataset, [])
        found.setdefault(id(root), (root, [np.empty(0, np.int64)]))[1].extend(rows)
    return [(root, np.concatenate(rows)) for root, rows in found.values()]


@contextlib.contextmanager
def read_only(
    kind: type, args: Mapping[str, Any], broadcasts: Sequence[Broadcast], datasets: Iterable[Any]
) -> Iterator[None]:
    """Around the work of clients of that class: it is an error if they change the config, broadcast or datasets."""
    config, writes = KeptConfig(args), _writes(broadcasts)
    with contextlib.ExitStack() as stack:
        for dataset, rows in _by_root(datasets):
            stack.enter_context(unwritten(dataset, rows, kind.__name__))
        yield
    config.check(kind.__name__)
    for name, count in _writes(broadcasts).items():
        if count != writes.get(name):
            raise FlingError(f'{kind.__name__} wrote into {name}, which all clients share; clone it first')


class KeptConfig:
    """A config whose values must stay as they are now."""

    def __init__(self, args: Mapping[str, Any]) -> None:
        self._args, self._before = args, _sections_copied(args)

    def check(self, culprit: str) -> None:
        with contextlib.suppress(ValueError, RuntimeError):  # A new array or tensor has no truth value.
            if self._args == self._before:
                return
        now, before = flatten(self._args), flatten(self._before)
        for key in now.keys() | before.keys():
            if now.get(key) is not before.get(key) and repr(now.get(key)) != repr(before.get(key)):
                raise ConfigError(
                    f'{key}: {culprit} changed this during the run, which neither workers nor checkpoints would see; '
                    "keep such a value on self, and send it to clients with the group's message hook"
                )


def _sections_copied(config: Mapping[str, Any]) -> dict[str, Any]:
    return {key: _sections_copied(x) if isinstance(x, Mapping) else x for key, x in config.items()}


class KeptDatasets:
    """The datasets that the workers have copies of, which the group, the server and callbacks must leave alone."""

    def __init__(self, *datasets: Any) -> None:
        self._watches = [Watch(dataset, None) for dataset in {id(x): x for x in datasets}.values()]

    def check(self, all_of_them: bool) -> None:
        """Those that a user's code has asked for are always compared; the rest it can reach only by its own names."""
        for watch in self._watches:
            if (all_of_them or watch.is_exposed) and (name := watch.changed()):
                raise FlingError(
                    f'your code wrote into {type(watch.dataset).__name__}.{name} during the rounds, which workers and '
                    'a resumed run would not see; work on a copy, or set server.test_dataset or a '
                    "client's train_dataset to a wrapper that changes the samples as they are read"
                )

    def close(self) -> None:
        for watch in self._watches:
            watch.close()
