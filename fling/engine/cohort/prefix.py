"""Computes once for each sample what no step changes, such as the features of a frozen body or of a teacher.

That *prefix* of a step runs over a client's samples in their own order, and each step looks its batch up. A prefix of
frozen weights and buffers is *lasting*: its results are kept for later rounds. They are computed client by client, so
that their bits do not depend on the stack, or on whether they had been kept.
"""

import dataclasses
import hashlib
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fling.dataset.batches import Loader
from fling.engine.cohort.graph import Graph, Value, values_in
from fling.engine.cohort.program import Program
from fling.engine.cohort.rules import aten
from fling.engine.cohort.samplewise import runs_of
from fling.engine.cohort.schedule import orders, streamed
from fling.engine.cohort.work import flops_of
from fling.engine.job import Job
from fling.engine.modules import frozen_tensors
from fling.engine.plan import Unsupported
from fling.engine.trees import Path
from fling.utils.mapped import raw_bytes

_X = 'batch', 'x'
_HEAVY = aten.convolution.default, aten.mm.default, aten.addmm.default
_MIN_SHARE = 0.2
"""Of a step's arithmetic."""
_MIN_FLOPS = 2e6
_MIN_LASTING_FLOPS, _MIN_LASTING_SHARE = 1e8, 0.8
_MAX_TABLE_BYTES = 2**26
"""For one client."""
_MAX_KEPT_BYTES = 2**28


class Prefix:
    """The two parts of a recorded step. ``rest`` takes the results of ``program`` as further inputs."""

    def __init__(self, first: Graph, rest: Graph, runs: Mapping[Value, int], split: bool) -> None:
        self.program, self.rest = Program(first, False), Program(rest, split)
        self.shape = first.inputs[_X].shape
        self.results = {path: (value, runs[value]) for path, value in first.outputs.items()}
        self._batch_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in first.outputs.values())
        self.sample_bytes = self._batch_bytes // self.shape[0]
        self.keys: list[Path] = []
        """If it is lasting, the inputs that are not frozen. Results are kept under a digest of these."""
        self._kept: dict[bytes, dict[Path, Tensor]] = {}

    @property
    def lasting(self) -> bool:
        return bool(self.keys)

    def compute(self, values: Mapping[Path, Tensor]) -> dict[Path, Tensor]:
        """For a batch of each client: ``[clients, batch, runs, run]``."""
        if not self.lasting:
            return self._by_sample(values)
        rows = []
        for client in range(len(values[_X])):
            own, digest = {path: values[path][client % len(values[path])][None] for path in self.keys}, hashlib.sha256()
            for x in own.values():
                digest.update(raw_bytes(x).numpy().data)
            rows.append(self._kept.get(digest.digest()) or self._by_sample({**values, **own}))
            if (len(self._kept) + 1) * self._batch_bytes <= _MAX_KEPT_BYTES:
                self._kept[digest.digest()] = rows[-1]
        return {path: torch.cat([row[path] for row in rows]) for path in self.results}

    def _by_sample(self, values: Mapping[Path, Tensor]) -> dict[Path, Tensor]:
        found, size = self.program(values, ()).items(), self.shape[0]
        return {path: x.reshape(len(x), -1, size, self.results[path][1]).transpose(1, 2) for path, x in found}


def prefix_of(recorded: Graph, whole: Program, job: Job, split: bool) -> Prefix | None:
    """The one that saves enough: of frozen weights, or else of all that the step leaves unchanged."""
    if _X not in recorded.inputs or recorded.inputs[_X].shape[0] < 2:
        return None
    changing = {*recorded.outputs, *(('weights', name) for name in job.trainable)}
    fixed = {path for path in recorded.inputs if path[0] in ('weights', 'context')} - changing
    frozen, flops = {('weights', name) for name in frozen_tensors(job.model)}, flops_of(whole)
    steady = fixed & (frozen | {('weights', name) for name, _ in job.model.named_buffers()})
    choices = (steady, _MIN_LASTING_FLOPS, _MIN_LASTING_SHARE), (fixed, _MIN_FLOPS, _MIN_SHARE)
    for paths, least, share in choices if job.train else choices[:1]:
        if flops >= least and paths and (parts := _parts(recorded, [recorded.inputs[path] for path in paths])):
            prefix = Prefix(*parts, split)
            prefix.keys = [path for path in prefix.program.reads if path not in frozen and paths is steady]
            if flops - flops_of(prefix.rest) >= max(least, share * flops):
                return prefix
    return None


def pays(prefix: Prefix, job: Job) -> bool:
    """For clients that are no larger than ``job``'s."""
    repeated = prefix.lasting or (job.epochs > 1 and not job.after_epoch)
    return repeated and len(job.loader.dataset) * prefix.sample_bytes <= _MAX_TABLE_BYTES


def _parts(graph: Graph, fixed: Collection[Value]) -> tuple[Graph, Graph, dict[Value, int]] | None:
    """What follows from no product or convolution is cheap, and stays in the step. So do views."""
    runs, costly, stored, nodes = runs_of(graph, graph.inputs[_X], fixed), set[Value | None](), [], []
    for node in graph.nodes:
        result = node.outs[0] if node.outs else None
        if result in runs and (node.op in _HEAVY or not costly.isdisjoint(values_in(node.args))):
            costly.update(filter(None, node.outs))
            if not node.op.is_view:
                stored.append(result)
                nodes += [node._replace(outs=(None, *node.outs[1:]))] if any(node.outs[1:]) else []
                continue
        nodes.append(node)
    rest = dataclasses.replace(graph, nodes=nodes)
    rest.prune()
    read = {value for node in rest.nodes for value in values_in(node.args)} | set(rest.outputs.values())
    results: dict[Path, Value] = {('prefix', x.id): x for x in stored if x and x in read}
    if not results or any(node.outs[0] is None and not costly.isdisjoint(node.outs[1:]) for node in rest.nodes):
        return None
    rest.inputs = graph.inputs | results
    needed, first = set(results.values()), []
    for node in reversed(graph.nodes):  # ``prune`` would keep the step's random draws
        if not needed.isdisjoint(node.outs):
            first.append(node)
            needed.update(values_in(node.args))
    return dataclasses.replace(graph, nodes=first[::-1], outputs=results), rest, runs


class Tables:
    """A prefix's results for all samples of a stack. ``state`` has the stack's weights and contexts."""

    def __init__(self, prefix: Prefix, loaders: Sequence[Loader], state: Mapping[Path, Any]) -> None:
        size, self._prefix = prefix.shape[0], prefix
        self._loaders = [loader for loader in loaders if len(loader.dataset) >= size]
        self._tables: dict[Path, Tensor] = {}
        in_order = [Loader(x.dataset, size, 0, train=False, device=x.device, dtype=x.dtype) for x in self._loaders]
        done, longest = [0] * len(in_order), max([len(loader.dataset) for loader in in_order], default=0)
        for rows, batches in streamed(in_order, (), 0) if in_order else ():
            x, start = batches[_X], done[rows.start]
            values = {path: state[path] for path in prefix.program.reads if path != _X}
            values = {path: each[rows] if len(each) > 1 else each for path, each in values.items()}
            count = x.shape[1]
            if x.shape[2:] != prefix.shape[1:]:
                raise Unsupported('the samples differ in shape from batch to batch; pad them all to one length')
            with torch.inference_mode():
                found = prefix.compute(values | {_X: x if count == size else x[:, torch.arange(size) % count]})
                for path, part in found.items():
                    if path not in self._tables:
                        self._tables[path] = part.new_empty(len(in_order), longest, *part.shape[2:])
                    self._tables[path][rows, start : start + count] = part[:, :count]
            done[rows] = [start + count] * (rows.stop - rows.start)

    def start_epoch(self, epoch: int) -> None:
        """``epoch`` counts from the one that the loaders would serve next."""
        self._order, self._done = torch.from_numpy(orders(self._loaders, epoch)), [0] * len(self._loaders)

    def next_batch(self, rows: slice) -> dict[Path, Tensor]:
        """These clients' results for their next whole batch."""
        start, size = self._done[rows.start], self._prefix.shape[0]
        self._done[rows] = [start + size] * (rows.stop - rows.start)
        places = torch.arange(rows.start, rows.stop)[:, None], self._order[rows, start : start + size]
        shapes = {path: value.shape for path, (value, _) in self._prefix.results.items()}
        return {path: x[places].transpose(1, 2).reshape(-1, *shapes[path]) for path, x in self._tables.items()}
