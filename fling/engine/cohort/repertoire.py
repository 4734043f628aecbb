"""The programs for one kind of job, one for each shape of batch, and their reuse from call to call.

Recording is cheap next to a chunk's training, and compiling every shape anew is not. So each call records one step
afresh, and takes over the programs of an earlier call only if that began with the very same recording. A setting, a
global or a constant that has changed in between therefore never meets a stale program. Only where all the code
is fling's or torch's is it enough to compare the job and its settings.
"""

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from fling.engine.cohort.graph import Graph, Path
from fling.engine.cohort.optimizers import optimizer_of
from fling.engine.cohort.program import Program
from fling.engine.cohort.schedule import Batches, batches_of
from fling.engine.cohort.step import Recording
from fling.engine.cohort.trees import form_of, is_number, leaves_of
from fling.engine.job import Job

_MAX_FAMILIES = 32
_MAX_SHAPES = 256


@dataclass
class _Family:
    key: tuple[Any, ...]
    first: Graph
    programs: dict[Hashable, Program] = field(default_factory=dict)
    premises: tuple[Any, ...] | None = None
    rate: float | None = None
    """The learning rate, if the step reads it."""

    def follows_from(self, premises: tuple[Any, ...] | None, job: Job) -> bool:
        return (
            premises is not None and premises == self.premises and self.rate in (None, (job.optimizer or {}).get('lr'))
        )


_FAMILIES: weakref.WeakKeyDictionary[nn.Module, list[_Family]] = weakref.WeakKeyDictionary()


def _shapes(batches: Batches) -> Hashable:
    return tuple([(tensor.shape[1:], tensor.dtype) for tensor in batches.values()])


def _first_client(batches: Batches) -> dict[str, Any]:
    trees: dict[str, Any] = {'batch': None, 'second': None}
    for (which, key), tensor in batches.items():
        trees[which] = {**(trees[which] or {}), key: tensor[0]}
    return trees


class Repertoire:
    """For ``jobs`` of one kind. ``numbers`` are the places in their contexts where plain numbers differ."""

    def __init__(self, jobs: Sequence[Job], numbers: frozenset[Path]) -> None:
        self.jobs, self.numbers = jobs, numbers
        job = jobs[0]
        self.optimizer = optimizer_of(job.optimizer or {}) if job.train else None
        self._split = self.optimizer is not None and self.optimizer.takes_terms
        second = job.second_feed and job.second_feed.first_batch()
        batches = {path: tensor[None] for path, tensor in batches_of(job.feed.first_batch(), second or None).items()}
        families, premises = _FAMILIES.setdefault(job.model, []), self._premises(batches)
        family = next((each for each in families if each.follows_from(premises, job)), None)
        family = family or self._recorded(families, batches, premises)
        families[:] = [family, *(each for each in families if each is not family)][:_MAX_FAMILIES]
        self._programs = family.programs
        self.first = self.program_for(batches)

    def _fixed_numbers(self) -> dict[Path, Any]:
        leaves = leaves_of(self.jobs[0].context, ('context',))
        return {path: leaf for path, leaf in leaves.items() if is_number(leaf) and path not in self.numbers}

    def _premises(self, batches: Batches) -> tuple[Any, ...] | None:
        """Everything that the step follows from, if that is known."""
        job = self.jobs[0]
        if not job.is_known() or any(each.settings is not job.settings for each in self.jobs):
            return None
        code = type(job.hooks), job.objective, job.gradient, job.train, job.trainable, job.autocast, self._split
        inputs = form_of(job.context), self._fixed_numbers(), tuple(batches), _shapes(batches), job.feed.device
        return code, inputs, repr(job.settings)

    def _recorded(self, families: list[_Family], batches: Batches, premises: tuple[Any, ...] | None) -> _Family:
        job = self.jobs[0]
        with Recording(self.jobs, self.numbers) as recording:
            graph = recording.record(_first_client(batches))
            code = [getattr(hook, '__code__', None) for hook in (job.objective, job.gradient)]
            key = code, self._fixed_numbers(), dict(recording.seen), self._split
            family = next((each for each in families if each.key == key and each.first.same_as(graph)), None)
            if family is None:
                recording.confirm(graph, _first_client(batches))
        family = family or _Family(key, graph, {_shapes(batches): Program(graph, self._split)})
        family.rate = recording.seen.pop('step.lr', None)
        family.premises = None if recording.seen else premises
        return family

    def program_for(self, batches: Batches) -> Program:
        shapes = _shapes(batches)
        if shapes not in self._programs:
            with Recording(self.jobs, self.numbers) as recording:
                graph = recording.record(_first_client(batches))
                recording.confirm(graph, _first_client(batches))
            if len(self._programs) >= _MAX_SHAPES:
                self._programs.clear()
            self._programs[shapes] = Program(graph, self._split)
        return self._programs[shapes]
