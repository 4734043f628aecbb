"""Takes a stack of clients through their epochs together."""

import collections
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fling.engine import readings
from fling.engine.cohort.auditor import Auditor
from fling.engine.cohort.chance import Stream
from fling.engine.cohort.lowrank import Form, History, LowRank, Span, best_form
from fling.engine.cohort.program import Program
from fling.engine.cohort.repertoire import Repertoire
from fling.engine.cohort.rules import spread
from fling.engine.cohort.schedule import Batches, Resident, streamed
from fling.engine.job import Job, Outcome
from fling.engine.oversight import Unsupported
from fling.engine.trees import Path, job_columns, leaves_of, replace_leaves
from fling.task.statistics import Collected, MeanOf, as_array
from fling.utils.monitor import VariableMonitor, mean_score
from fling.utils.streams import derive
from fling.utils.torch_internals import foreach_copy_, storage_id
from fling.utils.weights import Row, Stack


@dataclass
class Client:
    """A job under way."""

    job: Job
    stream: Stream = field(init=False)
    epoch: int = 0
    steps: int = 0
    optimizer: dict[Path, Tensor] = field(default_factory=dict)
    """The optimizer's buffers, while the job pauses between epochs."""

    def __post_init__(self) -> None:
        self.stream = Stream(derive(self.job.seed), self.job.feed.device)


class Trained(Stack):
    def __init__(self, tensors: Mapping[str, Tensor | LowRank], size: int, shared: Mapping[str, Tensor]) -> None:
        self.names, self.size = tuple(tensors), size
        self._tensors, self._shared = dict(tensors), shared
        self._dense: dict[str, Tensor] = {}

    def tensor(self, name: str) -> Tensor:
        held = self._tensors[name]
        if not isinstance(held, LowRank):
            return spread(held, self.size)
        if name not in self._dense:
            self._dense[name] = held.dense()
        return self._dense[name]

    def weighted_sum(self, name: str, factors: Tensor, base: Tensor | None) -> Tensor:
        held = self._tensors[name]
        if isinstance(held, LowRank):
            factors, start = factors.to(held.base, non_blocking=True), held.base
            change = held.weighted_change(factors)
        elif name in self._shared:
            factors, start = factors.to(held, non_blocking=True), self._shared[name]
            change = torch.zeros_like(start)
        else:
            return super().weighted_sum(name, factors, base)
        return change if base is start else change.addcmul_(start if base is None else start - base, factors.sum())


class _Metrics:
    """The metrics of a stack's steps. Means stay on the device until the first client's are asked for."""

    def __init__(self, clients: int) -> None:
        self._clients = clients
        self._names: dict[str, tuple[int, str | None]] = {}  # a mean's row in the sums, and its finish
        self._steps: list[tuple[int, int, int, int]] = []
        self._values: list[Tensor] = []
        self._counts: list[Tensor] = []
        self._others: dict[int, VariableMonitor] = collections.defaultdict(VariableMonitor)

    def add(self, program: Program, outputs: Mapping[Path, Tensor], rows: slice, size: int) -> None:
        """After a step of these clients, on batches of that size."""
        clients = rows.stop - rows.start
        for name, kind, first, second in program.metrics:
            value, basis, is_mean = outputs[first], outputs[second], type(kind) is MeanOf
            index, _ = self._names.setdefault(name, (len(self._names), kind.finish if is_mean else None))
            if is_mean:
                self._steps.append((index * self._clients + rows.start, clients, size, kind.samples))
                self._values.append(value if value.shape == (clients,) else value.view(-1).expand(clients))
                self._counts.append(basis if basis.shape == (clients,) else basis.view(-1).expand(clients))
            else:
                pairs = zip(as_array(spread(value, clients)), as_array(spread(basis, clients)), strict=True)
                for row, pair in enumerate(pairs, rows.start):
                    self._others[row].add_state(name, Collected(kind, [pair]), size)

    @functools.cached_property
    def _sums(self) -> list[Any]:
        """For each name and client: the sum over its targets, their number, and that of its samples."""
        if not self._steps:
            return []
        widest = self._values[0].new_empty(0, dtype=torch.float64)
        values, counts = readings.to_host(torch.cat([widest, *self._values, *self._counts])).reshape(2, -1)
        starts, lengths, sizes, samples = np.array(self._steps).T
        places = np.repeat(starts + lengths - lengths.cumsum(), lengths) + np.arange(len(values))
        sizes = sizes.repeat(lengths)
        counts = counts * sizes / samples.repeat(lengths)
        terms = np.where(counts > 0, values, 0) * counts, counts, sizes
        sums = [np.bincount(places, x, len(self._names) * self._clients) for x in terms]
        return np.stack(sums, 1).reshape(-1, self._clients, 3).tolist()

    def of(self, row: int) -> dict[str, float]:
        others, results = self._others[row].variable_mean() if self._others else {}, {}
        for name, (index, finish) in self._names.items():
            if name in others:
                results[name] = others[name]
            elif finish is not None and (sums := self._sums[index][row])[2]:
                results[name] = mean_score(sums[0], sums[1], sums[2], finish)
        return results


class Lockstep:
    """``clients`` come largest first, so those that still have a batch are always the first few."""

    def __init__(self, clients: Sequence[Client], repertoire: Repertoire) -> None:
        self.clients, self.repertoire, self.size = clients, repertoire, len(clients)
        self.job = clients[0].job
        self.optimizer = repertoire.optimizer
        self.columns = job_columns([client.job for client in clients])
        self.state: dict[Path, Any] = {}
        """Tensors with a first axis of 1 or of all clients, and ``LowRank`` weights."""
        self._owned: set[Path] = set()
        self._owned_memory: set[int] = set()
        self._metrics = _Metrics(self.size)
        self._resident: Resident | None = None
        self._auditor = Auditor(clients)
        trained = self.job.trainable if self.job.train else ()
        for path, column in self.columns.items():
            if path[0] == 'weights' and path[1] in trained:
                self._add_trained(path[1], column)
            else:
                self.state[path] = column[0].detach()[None] if len(column) == 1 else _stacked(column, self.size)

    def _add_trained(self, name: str, column: list[Tensor]) -> None:
        assert self.optimizer is not None
        form = best_form(self.repertoire.first, name, self.job, self.columns, len(self.optimizer.buffers))
        if form.kind is None:
            like = self._own(('weights', name), _stacked(column, self.size))
        else:
            self.state['weights', name] = weight = self._low_rank(form, column[0].detach())
            like = weight.coefficients
        for path in itertools.product(self.optimizer.buffers, [name]):
            paused = [client.optimizer[path] for client in self.clients if client.optimizer]
            self.state[path] = _stacked(paused, self.size) if paused else torch.zeros_like(like)

    def _own(self, path: Path, tensor: Tensor) -> Tensor:
        self.state[path] = tensor
        self._owned.add(path)
        self._owned_memory.add(storage_id(tensor))
        return tensor

    def _low_rank(self, form: Form, start: Tensor) -> LowRank:
        if form.kind is History:
            return History(start, self.size, form.rank)
        self._resident = self._resident or Resident([client.job.feed for client in self.clients])
        return Span(start, self._resident)

    def run_epoch(self) -> None:
        jobs, epoch = [client.job for client in self.clients], self.clients[0].epoch
        seconds = [job.second_feed for job in jobs if job.train and job.second_feed]
        steps = self._resident.steps(epoch) if self._resident else streamed([job.feed for job in jobs], seconds, epoch)
        for rows, batches in steps:
            self._step(rows, batches)
        for client in self.clients:
            client.epoch += 1

    def _step(self, rows: slice, batches: Batches) -> None:
        program, clients = self.repertoire.program_for(batches), self.clients[rows]
        if program is not self.repertoire.first:
            self._check_low_rank(program)
        written = [path for path in program.written if path not in batches]
        for path in written:
            if path not in self._owned:
                self._own(path, _stacked(self.columns[path], self.size))
        audited = self._auditor.start(program, rows, batches, self.state)
        with torch.inference_mode():
            values = batches | self.state
            if len(clients) < self.size:
                values.update({path: x[rows] for path, x in self.state.items() if x.shape[0] > 1})
            outputs = program(values, [client.stream for client in clients])
            for path, tensor in outputs.items():
                if path[0] == 'unreached' and not tensor.is_meta and tensor.any():
                    raise Unsupported(f'the gradient hook moves {path[1]}, which the loss does not depend on')
                if storage_id(tensor) in self._owned_memory:  # about to be overwritten
                    outputs[path] = tensor.clone()
            self._auditor.note(audited, program, outputs | values)
            for path in written:
                values[path].copy_(outputs[path])
            if self.optimizer is not None:
                self.optimizer.step(program, outputs | values, [client.steps for client in clients])
        self._auditor.finish(audited, self.state)
        self._metrics.add(program, outputs, rows, batches['batch', 'y'].shape[1])
        for client in clients:
            client.steps += 1

    def _check_low_rank(self, program: Program) -> None:
        """The forms were chosen by the first batch's program."""
        for name, terms in self.repertoire.first.terms.items():
            weight = self.state['weights', name]
            fit = program.reading_samples if isinstance(weight, Span) else program.multiplications
            if isinstance(weight, LowRank) and (name not in fit or program.terms[name].others != terms.others):
                raise Unsupported(f'the step uses {name} in different ways for different batch sizes')

    def outcomes(self, epochs: int) -> list[Outcome]:
        """The state after ``epochs`` calls of ``run_epoch``."""
        weights = {name: self.state['weights', name] for name in self.job.weights}
        shared = {
            path[1]: column[0]
            for path, column in self.columns.items()
            if path[0] == 'weights' and len(column) == 1 and path not in self._owned
        }
        stack, outcomes = Trained(weights, self.size, shared), []
        carried = [path for path in self._owned if path[0] == 'context']
        for row, client in enumerate(self.clients):
            job, context = client.job, dict(client.job.context)
            leaves = {path: self.state[path][row].clone(memory_format=torch.contiguous_format) for path in carried}
            for path, tensor in leaves_of(context, ('context',)).items() if self.repertoire.in_place else ():
                if path in self.repertoire.in_place:
                    tensor.copy_(leaves.pop(path))
            context |= {key: replace_leaves(context[key], ('context', key), leaves) for key in {p[1] for p in leaves}}
            held = Row(stack, row) if job.train else job.weights
            read = functools.partial(self._metrics.of, row)
            outcomes.append(Outcome(held, context, client.steps, read, epochs * len(job.feed.dataset)))
        return outcomes

    def pause(self) -> None:
        """Leave the optimizer's buffers with the clients, for another ``Lockstep`` to take up."""
        paths = [path for path in self.state if path not in self.columns]
        for row, client in enumerate(self.clients):
            client.optimizer = {path: self.state[path][row] for path in paths}


def _stacked(column: Sequence[Tensor], clients: int) -> Tensor:
    """A new ``[clients, *shape]`` from one tensor or from one each. Filters are stored as convolutions read them."""
    first = column[0].detach()
    if first.dim() == 4:
        stack = first.new_empty(clients, first.shape[0], *first.shape[2:], first.shape[1]).movedim(-1, 2)
        first = first.contiguous(memory_format=torch.channels_last)
    else:
        stack = first.new_empty(clients, *first.shape)
    if len(column) == 1:
        return stack.copy_(first)
    with torch.no_grad():
        foreach_copy_(stack.unbind(), list(column))
    return stack
