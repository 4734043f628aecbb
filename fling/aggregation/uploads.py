"""Each upload passes the chain's steps, and joins its chunk's partial aggregate and then the server's total."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fling.aggregation import methods
from fling.aggregation.base import Aggregator
from fling.aggregation.compression import COMPRESSOR_REGISTRY
from fling.aggregation.forgery import Forgery
from fling.aggregation.mean import Mean, mean_for
from fling.aggregation.privacy import add_secret_noise, clip
from fling.aggregation.robust import RobustRule
from fling.aggregation.round_list import RoundInfo
from fling.utils.devices import sent_to, widest_float
from fling.utils.errors import ConfigError
from fling.utils.options import build_named
from fling.utils.registry_utils import AGGREGATOR_REGISTRY
from fling.utils.streams import seeded, torch_stream
from fling.utils.weights import Row, Weights, is_inexact

MEAN = {'name': 'avg'}
"""The usual rule."""
_BARE = ''  # the name under which a field that is a single tensor travels as Weights


def wrap(value: Any) -> Weights:
    """A field of an upload as ``Weights``, be it those, a tensor or a number."""
    if isinstance(value, Mapping):
        return value if isinstance(value, Weights) else Weights(value)
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=torch.complex128 if np.iscomplexobj(value) else torch.float64)
    return Weights({_BARE: value})


def unwrap(tensors: Weights) -> Any:
    return tensors[_BARE] if len(tensors) == 1 and _BARE in tensors else tensors


@dataclass
class Upload:
    """What one client sent. ``upload['update']`` gives a field: ``Weights``, or a tensor for a tensor or a number.

    ``client_id`` is the sender, ``fields`` holds every field as ``Weights``, and ``nbytes`` is their size in transit.
    """

    client_id: int
    samples: int
    """The number of the client's training samples."""
    fields: dict[str, Weights]
    sizes: dict[str, int]
    """The bytes that each field took on its way."""
    packed: Any = None
    """What a round strategy's own last step has made of the fields, if it has one."""

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())

    def __getitem__(self, name: str) -> Any:
        return unwrap(self.fields[name])


@dataclass
class Sender:
    """What a step knows of the client behind an upload."""

    kind: str
    """The name of its class."""
    rng_key: tuple[int, int]
    expected: Weights
    """The parameters that this round's update should cover."""
    kept: dict[str, Any]
    """A step may put here what the client is to keep until its next upload."""


class UploadStep:
    """One step of an ``UploadChain``. It keeps no state, since ``on_upload`` runs wherever the client has trained."""

    bounds_values = False
    """Whether NaN or infinity in an upload is the step's own business, rather than a reason to stop the run."""

    def on_upload(self, upload: Upload, sender: Sender) -> None:
        """Change one upload in place."""

    def on_result(self, update: Weights | None, count: int, like: Weights, key: bytes) -> Weights | None:
        """Change the combined update of ``count`` clients, if any. ``key`` is the round's secret, in a private run."""
        return update


@dataclass(frozen=True)
class Compress(UploadStep):
    compressor: Mapping[str, Any]
    seed: int

    def on_upload(self, upload: Upload, sender: Sender) -> None:
        if 'update' not in upload.fields:
            return
        compressor = build_named(COMPRESSOR_REGISTRY, self.compressor)
        stream = self.seed, 'compression', upload.client_id, *sender.rng_key
        with seeded(*stream, 'global'):
            encoded, residual = compressor.send(upload['update'], sender.kept.get('residual'), torch_stream(*stream))
            upload.fields['update'], upload.sizes['update'] = compressor.decode(encoded), encoded.nbytes
        if residual:
            sender.kept['residual'] = residual


@dataclass(frozen=True)
class Privatize(UploadStep):
    """Client-level privacy: (sum of the clipped updates + noise) / (q N). The divisor must not tell who took part."""

    clip: float
    noise_multiplier: float
    expected_count: float

    bounds_values = True

    def on_upload(self, upload: Upload, sender: Sender) -> None:
        """What the client has left out counts as zero. So does NaN, since an error would tell on the client."""
        update, expected = upload.fields.get('update', Weights()), sender.expected
        if others := [x for x in upload.fields if x != 'update'] + [x for x in update if x not in expected]:
            raise ConfigError(f'group.privacy: {sender.kind} uploads {", ".join(others)}, which would get no noise')
        clipped = clip(update, self.clip)
        bounded = {x: clipped[x].nan_to_num(0) if x in clipped else torch.zeros_like(y) for x, y in expected.items()}
        upload.fields = {'update': Weights(bounded)}

    def on_result(self, update: Weights | None, count: int, like: Weights, key: bytes) -> Weights:
        total = like.zeros() if update is None else update * count
        return add_secret_noise(total, self.noise_multiplier * self.clip, key) / self.expected_count


@dataclass(frozen=True)
class UploadChain:
    """How a group wants its uploads treated. Workers get this; the group itself stays with the driver."""

    rule: Mapping[str, Any]
    """An aggregator's ``name`` and options."""
    steps: tuple[UploadStep, ...] = ()
    by_samples: bool = True
    keep_uploads: bool = False
    model_shaped: tuple[str, ...] = ('update', 'buffers')
    """If clients have different models, the fields that are combined only among those of one model."""
    list_steps: tuple[Mapping[str, Any], ...] = ()
    """The steps on a round's list of updates, before the rule."""
    forgery: Forgery | None = None

    @property
    def is_mean(self) -> bool:
        """Whether the uploads are only averaged, so that a running sum can take them as they come."""
        return self.rule == MEAN and not (self.list_steps or self.forgery or 'avg' in AGGREGATOR_REGISTRY.own)

    def aggregator(self, field: str = 'update') -> Aggregator:
        """An empty one. Only ``update`` is forged, and is a change whose length means something."""
        if self.is_mean:
            return Mean()
        changes = field == 'update'
        return methods.build(self.rule, self.list_steps, self.forgery if changes else None, changes)

    def check_count(self, count: int) -> None:
        """Raise a ``ConfigError`` if the rule cannot work on this many uploads."""
        methods.check_count(self.aggregator(), count)


@dataclass
class Term:
    """One field of one upload, or the weighted mean of that field over ``count`` uploads."""

    field: str
    tensors: Weights
    weight: float
    count: int = 1
    sender: tuple[int, int] | None = None
    """The id and size of the client, if it is one upload."""


class PartialAggregate:
    """The uploads of a chunk of clients. Under the mean it is the size of one upload, however many it has taken."""

    def __init__(self, chain: UploadChain, model: int | None = None) -> None:
        self.chain, rule = chain, chain.aggregator()
        self.model = model
        """Which model the clients have, if there are different ones."""
        self.tolerates_bad_values = rule.tolerates_bad_values or any(step.bounds_values for step in chain.steps)
        self.client_ids: list[int] = []
        self.nbytes = 0
        self.uploads: list[Upload] = []
        self.terms: dict[Any, Term] = {}
        self._is_mean = type(rule) is Mean
        self._means: dict[Any, Aggregator] = {}

    def add(self, uploads: Sequence[Upload]) -> list[Term]:
        """Take the uploads of clients that were trained together. Returns the terms made from them."""
        self.client_ids += [upload.client_id for upload in uploads]
        self.nbytes += sum(upload.nbytes for upload in uploads)
        if self.chain.keep_uploads:
            self.uploads += uploads
            return []
        terms = self._terms_of(uploads)
        for term in terms:
            key = (term.field, tuple(term.tensors)) if self._is_mean else len(self.terms)
            if (total := self.terms.setdefault(key, term)) is not term:
                if key not in self._means:
                    self._means[key] = mean_for(total.tensors)
                    self._means[key].add(total.tensors, total.weight)
                self._means[key].add(term.tensors, term.weight)
                self.terms[key] = Term(term.field, Weights(), total.weight + term.weight, total.count + term.count)
        return terms

    def finish(self) -> 'PartialAggregate':
        """Call it after the last ``add``."""
        while self._means:
            key, mean = self._means.popitem()
            self.terms[key].tensors = mean.finish()
        return self

    def _terms_of(self, uploads: Sequence[Upload]) -> list[Term]:
        terms: list[Term] = []
        stacked: dict[tuple, list[tuple[Row, float]]] = {}
        for upload in uploads:
            weight = float(upload.samples) if self.chain.by_samples else 1.0
            for name, tensors in upload.fields.items() if weight else ():
                if self._is_mean and isinstance(tensors, Row):
                    key = (name, id(tensors.stack), id(tensors.base), tensors.names)
                    stacked.setdefault(key, []).append((tensors, weight))
                else:
                    terms.append(Term(name, tensors, weight, sender=(upload.client_id, upload.samples)))
        return terms + [_mean_of_rows(key[0], rows) for key, rows in stacked.items()]


def _mean_of_rows(name: str, rows: Sequence[tuple[Row, float]]) -> Term:
    """The weighted mean of rows of one stack, in one product for each tensor."""
    first, total = rows[0][0], sum(weight for _, weight in rows)
    stack, indices, parts = first.stack, np.array([x.index for x, _ in rows]), np.array([x / total for _, x in rows])
    places, shares, factors = map(torch.from_numpy, (indices, parts, np.bincount(indices, parts, stack.size)))

    def mean(key: str) -> Tensor:
        if first.base is not None:
            return stack.weighted_sum(key, factors, first.base[key])
        values = stack.tensor(key)
        values = values.index_select(0, sent_to(places, values.device))
        if not is_inexact(values):
            return values.amax(0)
        wide = values.to(torch.promote_types(values.dtype, widest_float(values.device)))
        return torch.tensordot(sent_to(shares, wide.device, wide.dtype), wide, dims=1).to(values.dtype)

    return Term(name, Weights((key, mean(key).contiguous()) for key in first.names), total, len(rows))


class Gathered(Mapping[str, Any]):
    """A round's uploads at the server: each field, combined over the clients that sent it.

    ``gathered['update']`` is the change of the shared parameters, and ``gathered['buffers']`` the shared buffers. A
    field that clients added with ``send`` is ``Weights``, or a tensor if they sent a tensor or a number.

    Attributes:
        client_ids: The clients that reported.
        counts: For each field, the number of clients that sent it.
        totals: For each field, the sum of those clients' weights.
        by_model: If clients have different models, a ``Gathered`` for each model of which some reported, by its
            number. Those hold the fields that have a model's shapes, such as ``update``; this one holds the others.
        uploads: For a group with ``keep_uploads``, each client's ``Upload`` in the order of ids; there are no fields.
        nbytes: The bytes uploaded.
        figures: What the rule and the steps before it have measured, to be logged.
    """

    def __init__(self, chain: UploadChain) -> None:
        self.chain = chain
        self.client_ids: list[int] = []
        self.counts: dict[str, int] = {}
        self.totals: dict[str, float] = {}
        self.by_model: dict[int, Gathered] = {}
        self.uploads: list[Upload] = []
        self.nbytes = 0
        self.figures: dict[str, float] = {}
        self._aggregators: dict[str, Aggregator] = {}
        self._results: dict[str, Any] = {}

    def add(self, partial: PartialAggregate) -> None:
        own = self if partial.model is None else self.by_model.setdefault(partial.model, Gathered(self.chain))
        for each in (self,) if own is self else (self, own):
            each.client_ids += partial.client_ids
            each.nbytes += partial.nbytes
            each.uploads = sorted([*each.uploads, *partial.uploads], key=lambda upload: upload.client_id)
        for term in partial.finish().terms.values():
            (own if term.field in self.chain.model_shaped else self).add_term(term)

    def add_term(self, term: Term) -> None:
        if term.field not in self._aggregators:
            rule = mean_for(term.tensors) if self.chain.is_mean else self.chain.aggregator(term.field)
            self._aggregators[term.field] = rule
        if isinstance(aggregator := self._aggregators[term.field], RobustRule):
            aggregator.add(term.tensors, term.weight, term.sender)
        else:
            aggregator.add(term.tensors, term.weight)
        self.counts[term.field] = self.counts.get(term.field, 0) + term.count
        self.totals[term.field] = self.totals.get(term.field, 0) + term.weight

    def finish(self, like: Weights, key: bytes = b'', info: RoundInfo | None = None) -> None:
        """Pass the combined update through the chain's steps. ``like`` are the parameters that it is for."""
        if info:
            self._tell_rules(info)
        for step in self.chain.steps:
            if (update := step.on_result(self.get('update'), len(self.client_ids), like, key)) is not None:
                self['update'] = update

    def _tell_rules(self, info: RoundInfo) -> None:
        self.figures = info.figures
        for aggregator in self._aggregators.values():
            if isinstance(aggregator, RobustRule):
                aggregator.round = info
        for own in self.by_model.values():
            own._tell_rules(RoundInfo(info.seed, info.number))

    def __getitem__(self, name: str) -> Any:
        if name not in self._results:
            self._results[name] = unwrap(self._aggregators[name].finish())
        return self._results[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._results[name] = value

    def __iter__(self) -> Iterator[str]:
        return iter(self._aggregators | self._results)

    def __len__(self) -> int:
        return len(self._aggregators | self._results)
