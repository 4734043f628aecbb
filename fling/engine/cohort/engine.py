"""Sorts a chunk's jobs into kinds, cuts each kind into stacks that fit the cache, and runs them."""

import collections
import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import torch

from fling.engine.cohort.cache import ProgramCache
from fling.engine.cohort.lockstep import Client, Lockstep
from fling.engine.cohort.optimizers import best_form
from fling.engine.cohort.schedule import repeats_its_samples
from fling.engine.job import Job, Outcome
from fling.engine.plan import OutOfTurn, Unsupported, supervisor
from fling.engine.trees import Columns, Path, form_of, job_columns, leaves_of
from fling.utils.monitor import LazyMetrics, pool_lazy
from fling.utils.torch_internals import storage_id

Result = Outcome | Unsupported

_CACHE_BYTES = 16 * 2**20
_DEVICE_BYTES = 2**31
_MAX_WIDTH = 256
_MAX_SMALL_GROUPS = 4
_MIN_GROUP = 3


def run(jobs: Sequence[Job]) -> list[Result]:
    """Each job's outcome, or the reason why this engine cannot run it; such a job has been left untouched."""
    results: dict[int, Result] = {}
    for pausing in (False, True):
        places = [place for place, job in enumerate(jobs) if bool(job.after_epoch) == pausing]
        clients = [Client(jobs[place]) for place in places]
        results.update(zip(places, _epoch_by_epoch(clients) if pausing else _advance(clients), strict=True))
    for place, job in enumerate(jobs):
        if isinstance(results[place], Outcome):
            for loader in filter(None, (job.loader, job.second_loader)):
                loader.next_epoch += job.passes
    return [results[place] for place in range(len(jobs))]


def _epoch_by_epoch(clients: list[Client]) -> list[Result]:
    """For jobs with ``after_epoch``. That may change a context in any way, so each epoch sorts the clients anew."""
    results: dict[int, Result] = {}
    epochs: list[list[tuple[LazyMetrics, float]]] = [[] for _ in clients]
    waiting = list(range(len(clients)))
    while waiting:
        for place, result in zip(waiting, _advance([clients[place] for place in waiting]), strict=True):
            client, job = clients[place], clients[place].job
            if isinstance(result, Unsupported):
                if place in results:
                    raise OutOfTurn(f'the cohort engine cannot go on after an epoch: {result}')
                results[place] = result
                continue
            epochs[place].append((result.read, 1))
            job.report_epoch(client.epoch, result)
            supervisor().check()
            client.job = dataclasses.replace(job, weights=result.weights, context=result.context)
            read, samples = functools.partial(pool_lazy, epochs[place]), result.samples * client.epoch
            results[place] = dataclasses.replace(result, read=read, samples=samples)
        unfinished = [place for place in waiting if clients[place].epoch < clients[place].job.passes]
        waiting = [place for place in unfinished if isinstance(results[place], Outcome)]
    return [results[place] for place in range(len(clients))]


def _advance(clients: list[Client]) -> list[Result]:
    results: dict[int, Result] = {}
    kinds: dict[Hashable, list[int]] = {}
    forms: dict[int, Hashable] = {}
    for place, client in enumerate(clients):
        try:
            kinds.setdefault(kind_of(client.job, forms), []).append(place)
        except Unsupported as refusal:
            results[place] = refusal
    reason = 'the plain numbers, texts or shapes in the context differ between clients; make a number a 0-d tensor'
    results |= _run_groups(clients, list(kinds.values()), reason, clients)
    return [results[place] for place in range(len(clients))]


def _run_groups(
    clients: list[Client], groups: list[list[int]], reason: str, everyone: list[Client]
) -> dict[int, Result]:
    """Each group needs a recording of its own. If there are many, that pays only for those of some size."""
    results: dict[int, Result] = {}
    choosy = len(groups) > _MAX_SMALL_GROUPS and not supervisor().must_stack and not clients[0].epoch
    for places in groups:
        places.sort(key=lambda place: -len(clients[place].job.loader.dataset))
        if choosy and len(places) < _MIN_GROUP:
            results |= dict.fromkeys(places, Unsupported(reason))
        else:
            results.update(zip(places, _run_kind([clients[place] for place in places], everyone), strict=True))
    return results


def kind_of(job: Job, forms: dict[int, Hashable]) -> tuple[Any, ...]:
    """Equal for jobs whose steps are the same computation."""
    loader, second = job.loader, job.second_loader
    if job.alone:
        raise Unsupported(job.alone)
    if not len(loader.dataset) or not job.passes:
        raise Unsupported('the job has no step to take')
    if job.train and not (job.trainable and job.optimizer):
        raise Unsupported('the job trains nothing')
    if job.train and second is not None and second.sizes != loader.sizes:
        raise Unsupported('the second batches differ in size from the first')
    training: Any = job.train and (
        *(job.gradient, job.epochs, tuple(job.trainable), job.schedule, job.optimizer_state is None),
        bool(job.optimizer_state and (job.optimizer or {}).get('dampening')),  # the very first step is not dampened
        *[(key, repr(x) if isinstance(x, list | dict) else x) for key, x in (job.optimizer or {}).items()],
        None if second is None else second.next_epoch,
    )
    data = (
        loader.batch_size,
        loader.shuffle,
        loader.device,
        loader.dtype,
        loader.next_epoch,
        repeats_its_samples(loader),
    )
    return job.model, type(job.hooks), job.objective, job.autocast, training, data, form_of(job.context, forms)


def _run_kind(clients: list[Client], everyone: list[Client]) -> list[Result]:
    jobs = [client.job for client in clients]
    try:
        programs = ProgramCache(jobs)
        _check_written_tensors(jobs, programs.in_place, everyone)
    except Unsupported as refusal:
        return [refusal] * len(clients)
    if len(programs.groups) > 1:
        reason = 'a step hook reads values on self that differ between clients; put them in the context, as tensors'
        found = _run_groups(clients, programs.groups, reason, everyone)
        return [found[place] for place in range(len(clients))]
    columns, results = job_columns(jobs), list[Result]()
    while rest := clients[len(results) :]:
        stacks = math.ceil(len(rest) / stack_width(programs, rest[0].job, columns))
        results += _run_stack(rest[: math.ceil(len(rest) / stacks)], programs)
    return results


def _check_written_tensors(jobs: Sequence[Job], paths: frozenset[Path], everyone: list[Client]) -> None:
    """A stack writes to copies, so no other name and no other client may see a tensor that the step writes into."""
    trees = [{'weights': x.job.weights, 'context': x.job.context} for x in everyone if paths]
    users = collections.Counter(storage_id(tensor) for tensor in leaves_of(trees, ()).values())
    for job in jobs if paths else ():
        for path, tensor in leaves_of(job.context, ('context',)).items():
            if path in paths and users[storage_id(tensor)] > 1:
                raise Unsupported(f'the step writes into context{list(path[1:])}, whose memory has other users')


def stack_width(programs: ProgramCache, job: Job, columns: Columns) -> int:
    """How many clients no larger than ``job``'s step together: as many as keep a step's memory in the cache."""
    program, optimizer = programs.first, programs.optimizer
    own = {path: column[0].nbytes for path, column in columns.items() if len(column) > 1}
    if optimizer is not None:
        for name in job.trainable:
            form = best_form(program, name, job, columns, len(optimizer.buffers))
            own['weights', name] = form.entries * job.weights[name].element_size()
    if programs.prefix:
        own['prefix',] = len(job.loader.dataset) * programs.prefix.sample_bytes
    budget = _CACHE_BYTES * torch.get_num_threads() if job.loader.device.type == 'cpu' else _DEVICE_BYTES
    return max(1, min(_MAX_WIDTH, budget // (1 + program.peak_bytes + sum(own.values()))))


def _run_stack(clients: list[Client], programs: ProgramCache) -> list[Result]:
    job = clients[0].job
    epochs = 1 if job.after_epoch else job.passes
    try:
        lockstep = Lockstep(clients, programs)
        for _ in range(epochs):
            lockstep.run_epoch()
    except Unsupported as refusal:
        return [refusal] * len(clients)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, IndexError) as error:
        # Such as a label out of range, or inputs that differ in shape. One client at a time, that runs or is located.
        failure = Unsupported(f'a stacked step raised {type(error).__name__}: {error}')
        failure.__cause__ = error
        return [failure] * len(clients)
    if job.after_epoch:
        lockstep.pause()
    return [*lockstep.outcomes(epochs)]
