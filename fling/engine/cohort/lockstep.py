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

from fling.engine.backends import cuda
from fling.engine.cohort.cache import ProgramCache
from fling.engine.cohort.linear import LowRank, SampleBasis, StepHistory
from fling.engine.cohort.optimizers import SGD, Adam, Form, Optimizer, best_form
from fling.engine.cohort.prefix import Tables
from fling.engine.cohort.program import ClientRng, Program, Routine
from fling.engine.cohort.schedule import Batches, StackedSamples, streamed
from fling.engine.cohort.stack_audit import StackAudit
from fling.engine.job import Job, OptimizerState, Outcome
from fling.engine.plan import Unsupported
from fling.engine.trees import Path, job_columns, leaves_of, replace_leaves, spread
from fling.task.statistics import Collected, MeanOf, as_array
from fling.utils import devices
from fling.utils.monitor import VariableMonitor, mean_score
from fling.utils.streams import derive
from fling.utils.torch_internals import foreach_copy_, storage_id
from fling.utils.weights import Row, Stack


@dataclass
class Client:
    """A job and its progress."""

    job: Job
    rng: ClientRng = field(init=False)
    epoch: int = 0
    steps: int = 0
    optimizer: dict[Path, Tensor] = field(default_factory=dict)
    """The optimizer's buffers, as the job brings them and while it pauses between epochs."""

    def __post_init__(self) -> None:
        self.rng = ClientRng(derive(self.job.seed), self.job.loader.device)
        for name, state in (self.job.optimizer_state or {}).items():
            self.optimizer |= {(key, name): x for key, x in state.items()}


class Trained(Stack):
    """A stack's weights after training. Low-rank ones are formed only if somebody asks for a client's own."""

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
        values, counts = devices.to_host(torch.cat([widest, *self._values, *self._counts])).reshape(2, -1)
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
    """Steps a stack of clients. They come largest first, so those that still have a batch are always the first few."""

    def __init__(self, clients: Sequence[Client], programs: ProgramCache) -> None:
        self.clients, self.programs, self.size = clients, programs, len(clients)
        self.job, jobs = clients[0].job, [client.job for client in clients]
        self.optimizer = programs.optimizer
        self.columns = job_columns(jobs)
        self.state: dict[Path, Any] = {}
        """Tensors with a first axis of 1 or of all clients, and ``LowRank`` weights."""
        self._owned: set[Path] = set()
        self._owned_memory: set[int] = set()
        self._metrics = _Metrics(self.size)
        self._samples: StackedSamples | None = None
        self._unread: dict[int, bool] = {}
        """For each batch size so far, whether its steps only look the samples up, and so need no batch of inputs."""
        is_audited = not clients[0].steps and self.job.is_audit_due()
        self._audit = StackAudit(jobs, [client.rng for client in clients]) if is_audited else None
        self._run = cuda.run if self.job.loader.device.type == 'cuda' else Routine.__call__
        trained = self.job.trainable if self.job.train else ()
        self._moved = (*programs.first.gradients, *programs.first.terms) if trained else ()
        self._earlier = {id(client): self._steps_before(client.job) for client in clients if client.job.optimizer_state}
        for path, column in self.columns.items():
            if path[0] == 'weights' and path[1] in trained:
                self._add_trained(path[1], column)
            else:
                self.state[path] = column[0].detach()[None] if len(column) == 1 else _stacked(column, self.size)
        self._tables = programs.prefix and Tables(programs.prefix, [job.loader for job in jobs], self.state)

    def _steps_before(self, job: Job) -> int:
        """Those of the optimizer before this job. For SGD it matters only whether there was one."""
        states = [(job.optimizer_state or {}).get(name, {}) for name in self._moved]
        counts = {int(state.get('step', bool(state))) for state in states}
        if len(counts) > 1 and (not isinstance(self.optimizer, SGD) or self.optimizer.dampening):
            raise Unsupported("a client's optimizer has taken more steps for some parameters than for others")
        return max(counts, default=0)

    def _add_trained(self, name: str, column: list[Tensor]) -> None:
        assert self.optimizer is not None
        form = best_form(self.programs.first, name, self.job, self.columns, len(self.optimizer.buffers))
        if form.kind is None:
            like = self._own(('weights', name), _stacked(column, self.size))
        else:
            self.state['weights', name] = weight = self._low_rank(form, column[0].detach())
            like = weight.coefficients
        for path in itertools.product(self.optimizer.buffers, [name]):
            self.state[path] = torch.zeros_like(like)
            for row, client in enumerate(self.clients):
                if (held := client.optimizer.get(path)) is not None:
                    self.state[path][row] = held

    def _own(self, path: Path, tensor: Tensor) -> Tensor:
        self.state[path] = tensor
        self._owned.add(path)
        self._owned_memory.add(storage_id(tensor))
        return tensor

    def _low_rank(self, form: Form, start: Tensor) -> LowRank:
        if form.kind is StepHistory:
            return StepHistory(start, self.size, form.rank)
        self._samples = self._samples or StackedSamples([client.job.loader for client in self.clients])
        return SampleBasis(start, self._samples)

    def run_epoch(self) -> None:
        jobs, epoch = [client.job for client in self.clients], self.clients[0].epoch
        seconds = [job.second_loader for job in jobs if job.train and job.second_loader]
        samples, loaders = self._samples, [job.loader for job in jobs]
        steps = samples.steps(epoch, self._unread) if samples else streamed(loaders, seconds, epoch)
        if self._tables:
            self._tables.start_epoch(epoch)
        for rows, batches in steps:
            self._step(rows, batches)
        for client in self.clients:
            client.epoch += 1

    def _step(self, rows: slice, batches: Batches) -> None:
        program, clients = self.programs.program_for(batches), self.clients[rows]
        looked_up: Batches = {}
        if program is self.programs.first and self._tables and self.programs.prefix:
            program, looked_up = self.programs.prefix.rest, self._tables.next_batch(rows)
        elif self.programs.prefix and self.state.keys() & program.written & {*self.programs.prefix.program.reads}:
            raise Unsupported('the step changes other tensors for some batch sizes')
        if program is not self.programs.first:
            self._check_low_rank(program)
        size = batches['batch', 'y'].shape[1]
        if self._samples and not (self._audit or self._tables or size in self._unread):
            readers = [path[1] for path, x in self.state.items() if isinstance(x, SampleBasis)]
            self._unread[size] = program.only_multiplies_inputs(readers)
        written = [path for path in program.written if path not in batches]
        for path in written:
            if path not in self._owned:
                self._own(path, _stacked(self.columns[path], self.size))
        if self._audit:
            self._audit.start(program, rows, batches, self.state)
        with torch.inference_mode():
            values = batches | looked_up | self.state
            if len(clients) < self.size:
                values.update({path: x[rows] for path, x in self.state.items() if x.shape[0] > 1})
            outputs = self._run(program, values, [client.rng for client in clients])
            for path, tensor in outputs.items():
                if path[0] == 'unreached' and not tensor.is_meta and tensor.any():
                    raise Unsupported(f'the gradient hook moves {path[1]}, which the loss does not depend on')
                if storage_id(tensor) in self._owned_memory:  # about to be overwritten
                    outputs[path] = tensor.clone()
            if self._audit:
                self._audit.note(program, outputs | values)
            for path in written:
                values[path].copy_(outputs[path])
            if self.optimizer is not None:
                steps = [client.steps + self._earlier.get(id(client), 0) for client in clients]
                optimizer = self._scheduled(self.optimizer, clients) if self.job.schedule else self.optimizer
                optimizer.step(program, outputs | values, steps)
        if self._audit:
            self._audit.finish(self.state)
        self._metrics.add(program, outputs, rows, size)
        for client in clients:
            client.steps += 1

    def _scheduled(self, optimizer: Optimizer, clients: Sequence[Client]) -> Optimizer:
        lr, *others = {self.job.rate_at(client.steps) for client in clients}
        if others:
            raise Unsupported('the clients are at different places of their schedule')
        return optimizer._replace(lr=lr)

    def _check_low_rank(self, program: Program) -> None:
        """The forms were chosen by the first batch's program."""
        for name, terms in self.programs.first.terms.items():
            weight = self.state['weights', name]
            fit = program.reading_samples if isinstance(weight, SampleBasis) else program.multiplications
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
            for path, tensor in leaves_of(context, ('context',)).items() if self.programs.in_place else ():
                if path in self.programs.in_place:
                    tensor.copy_(leaves.pop(path))
            context |= {key: replace_leaves(context[key], ('context', key), leaves) for key in {p[1] for p in leaves}}
            held = Row(stack, row) if job.train else job.weights
            read = functools.partial(self._metrics.of, row)
            kept = None if job.optimizer_state is None else self._optimizer_state(row, client)
            outcomes.append(Outcome(held, context, client.steps, read, epochs * len(job.loader.dataset), kept))
        return outcomes

    def _optimizer_state(self, row: int, client: Client) -> OptimizerState:
        """In torch's form, so that any engine can go on from it."""
        assert self.optimizer is not None
        states: dict[str, dict[str, Tensor]] = collections.defaultdict(dict)
        for name, key in itertools.product(self._moved, self.optimizer.buffers):
            states[name][key] = self.state[key, name][row].clone(memory_format=torch.contiguous_format)
        options, steps = client.job.optimizer or {}, client.steps + self._earlier.get(id(client), 0)
        device = client.job.loader.device if options.get('fused') or options.get('capturable') else 'cpu'
        for name in self._moved if isinstance(self.optimizer, Adam) else ():
            states[name]['step'] = torch.tensor(steps, dtype=torch.float32, device=device)
        return dict(states)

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
