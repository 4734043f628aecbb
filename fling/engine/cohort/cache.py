"""Keeps recordings and their programs from round to round, for as long as what the step reads stays the same."""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from fling.engine.cohort.optimizers import optimizer_of
from fling.engine.cohort.prefix import Prefix, pays, prefix_of
from fling.engine.cohort.program import Program
from fling.engine.cohort.recording import Recording, record
from fling.engine.cohort.schedule import Batches, batches_of, one_client, repeats_its_samples
from fling.engine.job import Job
from fling.engine.plan import Unsupported, supervisor
from fling.engine.process import thread_state, torch_settings
from fling.engine.python.snapshot import fingerprint, value_of
from fling.engine.trees import Path, form_of
from fling.utils.weights import is_large

_MAX_KEYS = 256
_MAX_VARIANTS = 16


@dataclass
class Entry:
    recording: Recording
    program: Any = None
    """What has been made of the recording."""
    prefix: tuple[Prefix | None, ...] = ()
    """Empty until one has been looked for."""


_ENTRIES: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, list[Entry]]] = weakref.WeakKeyDictionary()
"""For each architecture and key, the recordings for different values on the client."""


class CacheKey:
    """The part of the key that changes from call to call: torch's state, and the values that a step reads on ``self``.

    Most clients hold the very same objects there, so each is fingerprinted once.
    """

    def __init__(self) -> None:
        self.torch_state = thread_state(), torch_settings()
        self._known: dict[int, tuple[Any, Hashable]] = {}

    def _fingerprint(self, value: Any) -> Hashable:
        if id(value) not in self._known:
            self._known[id(value)] = value, fingerprint(value)
        return self._known[id(value)][1]

    def match(self, job: Job, read: dict[str, Hashable]) -> bool:
        return all(self._fingerprint(value_of(job.hooks, name)) == print_ for name, print_ in read.items())

    def groups(self, jobs: Sequence[Job], read: dict[str, Hashable]) -> list[list[int]]:
        """The places of the jobs that agree on these attributes. Whatever a client lacks follows from its config."""
        names, by_identity = read.keys() | {'args'}, dict[Hashable, list[int]]()
        for place, job in enumerate(jobs):
            held = getattr(job.hooks, '__dict__', {})
            by_identity.setdefault(frozenset([(x, id(held[x])) for x in names & held.keys()]), []).append(place)
        by_value: dict[Hashable, list[int]] = {}
        for places in by_identity.values() if len(by_identity) > 1 else ():
            key = tuple([self._fingerprint(value_of(jobs[places[0]].hooks, name)) for name in read])
            by_value.setdefault(key, []).extend(places)
        return [sorted(places) for places in (by_value or by_identity).values()]


def entry_of(job: Job, purpose: Hashable, values: CacheKey, make: Any) -> Entry:
    """The entry for this step, from an earlier call or from ``make()``."""
    if is_large(job.model.parameters()) and not supervisor().must_stack:
        size = sum(x.numel() * x.element_size() for x in job.model.parameters())
        raise Unsupported(f'to record a step, it would copy {size / 1e6:,.0f} MB of weights')
    hooks = job.objective, job.gradient
    if not all(_outlives_its_client(hook, type(job.hooks)) for hook in hooks):
        return Entry(make())
    settings = job.train, tuple(job.trainable), job.autocast, job.loader.device, values.torch_state
    key: Any = type(job.hooks), hooks, settings, form_of(job.context), purpose
    entries = _ENTRIES.setdefault(job.model, {})
    variants = entries[key] = entries.pop(key, [])  # the latest comes last
    for entry in list(variants):
        if entry.recording.rate in (None, job.rate) and values.match(job, entry.recording.read):
            if not entry.recording.guards.changes():
                return entry
            variants[:] = [each for each in variants if each is not entry]
    variants[:] = [Entry(make()), *variants[: _MAX_VARIANTS - 1]]
    if len(entries) > _MAX_KEYS:
        del entries[next(iter(entries))]
    return variants[0]


def _outlives_its_client(hook: Any, kind: type) -> bool:
    """A function that a round hook has made is not worth keeping, and may hold on to its client."""
    name = getattr(hook, '__name__', '')
    return not getattr(hook, '__closure__', None) or any(vars(base).get(name) is hook for base in kind.__mro__)


def admitted(recording: Recording, job: Job) -> Recording:
    if recording.refusal:
        raise Unsupported(recording.refusal)
    if job.schedule and recording.rate is not None:
        raise Unsupported('the step reads step.lr, which changes from step to step')
    if recording.scratch and job.module_is_seen:
        raise Unsupported(f'the step leaves a tensor in {recording.scratch[0][0]}, where the client may read it')
    return recording


def first_batches(job: Job) -> Batches:
    second = job.second_loader and job.second_loader.first_batch()
    return {path: tensor[None] for path, tensor in batches_of(job.loader.first_batch(), second or None).items()}


class ProgramCache:
    """The programs for ``jobs`` of one kind, one for each shape of batch."""

    def __init__(self, jobs: Sequence[Job]) -> None:
        self.jobs, job = jobs, jobs[0]
        self.optimizer = optimizer_of(job.optimizer or {}) if job.train else None
        self._split = self.optimizer is not None and self.optimizer.takes_terms
        self._values = CacheKey()
        batches = first_batches(job)
        entry = self._entry_for(batches, confirm=True)
        self._recording, self.first = entry.recording, self._program(entry)
        self._programs = {_shapes(batches): self.first}
        self.prefix = self._prefix(entry, job)
        """The first program in two parts, if that pays."""
        self._sample_shapes = _shapes(batches, 2)
        self.in_place: frozenset[Path] = self._recording.in_place
        self.groups = self._values.groups(jobs, self._recording.read)
        """The places of the jobs that agree on what the step reads from ``self``. Only one group can be stacked."""

    def program_for(self, batches: Batches) -> Program:
        shapes = _shapes(batches)
        if shapes not in self._programs:
            if _shapes(batches, 2) != self._sample_shapes:
                raise Unsupported('the samples differ in shape from batch to batch; pad them all to one length')
            entry, first = self._entry_for(batches), self._recording
            recording, program = entry.recording, self._program(entry)
            alike = (recording.in_place, recording.scratch) == (first.in_place, first.scratch)
            # The optimizers count steps for each client, not for each parameter.
            if not alike or _trained_by(program) != _trained_by(self.first):
                raise Unsupported('the step trains or changes other tensors for some batch sizes')
            if recording.read.keys() - first.read.keys() and len(self._values.groups(self.jobs, recording.read)) > 1:
                raise Unsupported('for some batch sizes, a step hook reads values on self that differ between clients')
            self._programs[shapes] = program
        return self._programs[shapes]

    def _entry_for(self, batches: Batches, confirm: bool = False) -> Entry:
        job, purpose = self.jobs[0], (tuple(batches), _shapes(batches), self._split)
        return entry_of(job, purpose, self._values, lambda: record(job, one_client(batches, 0), confirm))

    def _prefix(self, entry: Entry, job: Job) -> Prefix | None:
        usual = job.loader.device.type == 'cpu' and job.second_loader is None and not job.autocast
        if not (usual and repeats_its_samples(job.loader)):
            return None
        entry.prefix = entry.prefix or (prefix_of(entry.recording.graph, self.first, job, self._split),)
        return next((prefix for prefix in entry.prefix if prefix and pays(prefix, job)), None)

    def _program(self, entry: Entry) -> Program:
        graph = admitted(entry.recording, self.jobs[0]).graph
        entry.program = entry.program or Program(graph, self._split)
        return entry.program


def _trained_by(program: Program) -> set[str]:
    return {*program.gradients, *program.terms}


def _shapes(batches: Batches, start: int = 1) -> Hashable:
    return tuple([(tensor.shape[start:], tensor.dtype) for tensor in batches.values()])
