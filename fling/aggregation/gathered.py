"""Combining uploads in two stages: a partial aggregate for each chunk of clients, and their total at the server."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fling.aggregation.base import Aggregator
from fling.aggregation.chain import Upload, UploadChain, unwrap
from fling.aggregation.mean import Mean
from fling.utils.weights import Row, Weights, is_inexact


@dataclass
class Term:
    """One field of one upload, or the weighted mean of that field over ``count`` uploads."""

    field: str
    tensors: Weights
    weight: float
    count: int = 1


class PartialAggregate:
    """The uploads of a chunk of clients. Under the mean it is the size of one upload, however many it has taken."""

    def __init__(self, chain: UploadChain) -> None:
        self.chain, rule = chain, chain.aggregator()
        self.tolerates_bad_values = rule.tolerates_bad_values or any(step.bounds_values for step in chain.steps)
        self.client_ids: list[int] = []
        self.nbytes = 0
        self.uploads: list[Upload] = []
        self.terms: dict[Any, Term] = {}
        self._is_mean = type(rule) is Mean
        self._means: dict[Any, Mean] = {}

    def add(self, uploads: Sequence[Upload]) -> list[Term]:
        """Take the uploads of clients that were trained together. Returns the terms that they came to."""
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
                    self._means[key] = Mean()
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
                    terms.append(Term(name, tensors, weight))
        return terms + [_mean_of_rows(key[0], rows) for key, rows in stacked.items()]


def _mean_of_rows(name: str, rows: Sequence[tuple[Row, float]]) -> Term:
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

    return Term(name, Weights((key, mean(key).contiguous()) for key in first.names), total, len(rows))


class Gathered(Mapping[str, Any]):
    """A round's uploads at the server: each field, combined over the clients that sent it.

    ``gathered['update']`` is the change of the shared parameters, and ``gathered['buffers']`` the shared buffers. A
    field that clients added with ``send`` is ``Weights``, or a tensor if they sent a tensor or a number.

    Attributes:
        client_ids: The clients that reported.
        counts: For each field, the number of clients that sent it.
        uploads: For a group with ``keep_uploads``, each client's ``Upload`` in the order of ids; there are no fields.
        nbytes: The bytes uploaded.
    """

    def __init__(self, chain: UploadChain) -> None:
        self.chain = chain
        self.client_ids: list[int] = []
        self.counts: dict[str, int] = {}
        self.uploads: list[Upload] = []
        self.nbytes = 0
        self._aggregators: dict[str, Aggregator] = {}
        self._results: dict[str, Any] = {}

    def add(self, partial: PartialAggregate) -> None:
        self.client_ids += partial.client_ids
        self.nbytes += partial.nbytes
        self.uploads = sorted([*self.uploads, *partial.uploads], key=lambda upload: upload.client_id)
        for term in partial.finish().terms.values():
            self.add_term(term)

    def add_term(self, term: Term) -> None:
        if term.field not in self._aggregators:
            self._aggregators[term.field] = self.chain.aggregator()
        self._aggregators[term.field].add(term.tensors, term.weight)
        self.counts[term.field] = self.counts.get(term.field, 0) + term.count

    def finish(self, like: Weights, key: bytes = b'') -> None:
        """Pass the combined update through the chain's steps. ``like`` are the parameters that it is for."""
        for step in self.chain.steps:
            if (update := step.on_result(self.get('update'), len(self.client_ids), like, key)) is not None:
                self['update'] = update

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
