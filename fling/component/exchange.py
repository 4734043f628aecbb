"""The way of an upload: packed where its client trained, folded with its chunk, gathered at the server."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from fling.aggregation import Aggregator, Mean
from fling.component.channel import transmit
from fling.component.client.lending import tensors_named
from fling.engine.readings import Backlog
from fling.utils.errors import DivergedError
from fling.utils.options import build_named
from fling.utils.registry_utils import AGGREGATOR_REGISTRY
from fling.utils.weights import Row, Weights, as_real, is_inexact, nbytes_of_tensor

if TYPE_CHECKING:
    from fling.component.client import BaseClient

_BARE = ''  # the name under which a field that is a single tensor travels as Weights


@dataclass
class Upload:
    """What one client sent."""

    client_id: int
    samples: int
    fields: dict[str, Weights]
    nbytes: int

    def __getitem__(self, name: str) -> Any:
        return _unwrap(self.fields[name])


@dataclass
class Part:
    """One field of one upload, or the weighted mean of that field over several."""

    field: str
    tensors: Weights
    weight: float
    count: int = 1


@dataclass
class Bundle:
    """What a chunk of clients sends to the server."""

    parts: list[Part] = field(default_factory=list)
    uploads: list[Upload] = field(default_factory=list)
    client_ids: list[int] = field(default_factory=list)
    nbytes: int = 0


@dataclass(frozen=True)
class Rules:
    """How a group wants its uploads combined. Workers get these; the group itself stays with the driver."""

    method: Mapping[str, Any]
    by_samples: bool
    keep_uploads: bool
    private: bool = False

    def aggregator(self) -> Aggregator:
        aggregator = build_named(AGGREGATOR_REGISTRY, self.method)
        aggregator.begin()
        return aggregator

    def check_count(self, count: int) -> None:
        """Raise a ``ConfigError`` if the rule cannot work on this many uploads."""
        aggregator = self.aggregator()
        if hasattr(aggregator, 'check_count'):
            aggregator.check_count(count)


def nbytes_of(value: Any) -> int:
    """The size of the tensors and numbers in a message."""
    if isinstance(value, Mapping | list | tuple):
        return sum(map(nbytes_of, value.values() if isinstance(value, Mapping) else value))
    return nbytes_of_tensor(value) if isinstance(value, Tensor) else 8 * isinstance(value, int | float)


def _wrap(value: Any) -> Weights:
    if isinstance(value, Mapping):
        return value if isinstance(value, Weights) else Weights(value)
    return Weights({_BARE: value if isinstance(value, Tensor) else _number(value)})


def _number(value: Any) -> Tensor:
    return torch.tensor(value, dtype=torch.complex128 if np.iscomplexobj(value) else torch.float64)


def _unwrap(tensors: Weights) -> Any:
    return tensors[_BARE] if len(tensors) == 1 and _BARE in tensors else tensors


def first_non_finite(tensors: Mapping[str, Tensor], initial: Mapping[str, Tensor] | None = None) -> str | None:
    """The name of a tensor that holds NaN or infinity. A sum is a cheap first look, with one wait for the device.

    An entry that was the same infinity in ``initial``, as in an attention mask, does not count.
    """
    sums = [as_real(tensor).sum().double() for tensor in tensors.values() if is_inexact(tensor)]
    if not sums or torch.stack(sums).isfinite().all():
        return None
    for name, tensor in tensors.items():
        values, start = tensor.to_dense(), (initial or {}).get(name)
        good = values.isfinite()
        if start is not None and start.shape == values.shape:
            good |= values == start.to_dense()
        if not good.all():
            return name
    return None


def diverged(train_round: int, client_id: int, what: str) -> DivergedError:
    return DivergedError(
        f'round {train_round}: client {client_id} has NaN or infinity in {what}; a lower learn.optimizer.lr may help'
    )


class Folder:
    """Turns a chunk's trained clients into a bundle. Under the mean, that is the size of one upload."""

    def __init__(self, rules: Rules, train_round: int, backlog: Backlog) -> None:
        self._rules, self._round, self._backlog = rules, train_round, backlog
        aggregator = rules.aggregator()
        self._folds = type(aggregator) is Mean
        self.tolerant = aggregator.tolerates_bad_values or rules.private
        self._bundle = Bundle()
        self._running: dict[tuple[str, tuple[str, ...]], _Running] = {}
        self._sizes: dict[tuple[str, ...], int] = {}

    def add(self, clients: Sequence['BaseClient']) -> None:
        """Take the uploads of clients that were trained together."""
        uploads = [self._pack(client) for client in clients]
        self._bundle.client_ids += [upload.client_id for upload in uploads]
        self._bundle.nbytes += (nbytes := sum(upload.nbytes for upload in uploads))
        parts = [] if self._rules.keep_uploads else self._parts(uploads)
        if uploads and not self.tolerant:
            initial = clients[0]._shared.spec.initial
            self._backlog.add(functools.partial(self._check_finite, uploads, parts, initial), nbytes)
        if self._rules.keep_uploads:
            self._bundle.uploads += uploads
        elif self._folds:
            for part in parts:
                self._running.setdefault((part.field, tuple(part.tensors)), _Running()).add(part)
        else:
            self._bundle.parts += parts

    def finish(self) -> Bundle:
        self._bundle.parts += [running.part() for running in self._running.values()]
        return self._bundle

    def _pack(self, client: 'BaseClient') -> Upload:
        try:
            fields = {name: _wrap(value) for name, value in client._upload().items() if value is not None}
        except KeyError:
            if client._model is not None:
                tensors_named(client._model, client.fed_keys)  # says so if the client has renamed one
            raise
        fields = {name: tensors for name, tensors in fields.items() if len(tensors)}
        vars(client).pop('_outbox', None)
        sizes = {name: self._nbytes(tensors, client._shared.weights) for name, tensors in fields.items()}
        fields, compressed = transmit(client, fields)
        sizes |= {} if compressed is None else {'update': compressed}
        return Upload(client.client_id, client.sample_num, fields, sum(sizes.values()))

    def _nbytes(self, tensors: Weights, like: Weights) -> int:
        if not isinstance(tensors, Row) or not all(name in like for name in tensors.names[:1]):
            return tensors.nbytes
        if tensors.names not in self._sizes:  # without copying the row out of its stack
            self._sizes[tensors.names] = like.only(tensors.names).nbytes
        return self._sizes[tensors.names]

    def _parts(self, uploads: Sequence[Upload]) -> list[Part]:
        parts: list[Part] = []
        stacked: dict[tuple, list[tuple[Row, float]]] = {}
        for upload in uploads:
            weight = float(upload.samples) if self._rules.by_samples else 1.0
            for name, tensors in upload.fields.items() if weight else ():
                if self._folds and isinstance(tensors, Row):
                    key = (name, id(tensors.stack), id(tensors.base), tensors.names)
                    stacked.setdefault(key, []).append((tensors, weight))
                else:
                    parts.append(Part(name, tensors, weight))
        return parts + [_mean_of_rows(key[0], rows) for key, rows in stacked.items()]

    def _check_finite(self, uploads: Sequence[Upload], parts: Sequence[Part], initial: Weights) -> None:
        if parts and not any(first_non_finite(part.tensors, initial) for part in parts):
            return
        for upload in uploads:
            for name, tensors in upload.fields.items():
                bad = first_non_finite(tensors, initial)
                if bad is not None:
                    raise diverged(self._round, upload.client_id, bad or name)


class _Running:
    """A running mean of parts. A lone part passes through untouched."""

    def __init__(self) -> None:
        self._mean = Mean()
        self._total: Part | None = None

    def add(self, part: Part) -> None:
        if self._total is None:
            self._total = part
            return
        if self._total.tensors:
            self._mean.add(self._total.tensors, self._total.weight)
        self._mean.add(part.tensors, part.weight)
        self._total = Part(part.field, Weights(), self._total.weight + part.weight, self._total.count + part.count)

    def part(self) -> Part:
        assert self._total is not None
        self._total.tensors = self._total.tensors or self._mean.finish()
        return self._total


def _mean_of_rows(name: str, rows: Sequence[tuple[Row, float]]) -> Part:
    """The weighted mean of rows of one stack, in one product for each tensor."""
    first, total = rows[0][0], sum(weight for _, weight in rows)
    stack, indices = first.stack, [row.index for row, _ in rows]
    shares = torch.tensor([weight / total for _, weight in rows], dtype=torch.float64)
    factors = torch.zeros(stack.size, dtype=torch.float64)
    factors[indices] = shares
    places = torch.tensor(indices)

    def mean(key: str) -> Tensor:
        if first.base is not None:
            return stack.weighted_sum(key, factors, first.base[key])
        values = stack.tensor(key)
        values = values.index_select(0, places.to(values.device, non_blocking=True))
        if not is_inexact(values):
            return values.amax(0)
        wide = values.to(torch.promote_types(values.dtype, torch.float64))
        return torch.tensordot(shares.to(wide, non_blocking=True), wide, dims=1).to(values.dtype)

    return Part(name, Weights((key, mean(key).contiguous()) for key in first.names), total, len(rows))


class Gathered(Mapping[str, Any]):
    """A round's uploads at the server: each field, combined over the clients that sent it.

    ``counts[field]`` is the number of those clients. A group with ``keep_uploads`` finds them one by one in
    ``uploads`` instead, in the order of their ids.
    """

    def __init__(self, rules: Rules) -> None:
        self.client_ids: list[int] = []
        self.counts: dict[str, int] = {}
        self.uploads: list[Upload] = []
        self.nbytes = 0
        self.rules = rules
        self._aggregators: dict[str, Aggregator] = {}
        self._results: dict[str, Any] = {}

    def add(self, bundle: Bundle) -> None:
        self.client_ids += bundle.client_ids
        self.nbytes += bundle.nbytes
        self.uploads = sorted([*self.uploads, *bundle.uploads], key=lambda upload: upload.client_id)
        for part in bundle.parts:
            if part.field not in self._aggregators:
                self._aggregators[part.field] = self.rules.aggregator()
            self._aggregators[part.field].add(part.tensors, part.weight)
            self.counts[part.field] = self.counts.get(part.field, 0) + part.count

    def __getitem__(self, name: str) -> Any:
        if name not in self._results:
            self._results[name] = _unwrap(self._aggregators[name].finish())
        return self._results[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._results[name] = value

    def __iter__(self) -> Any:
        return iter(self._aggregators)

    def __len__(self) -> int:
        return len(self._aggregators)
