"""Handing a sweep's runs to a launcher. Whole runs are its tasks, so its workers start once."""

import contextlib
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any

import torch

from fling.analysis.source import ConfigSource
from fling.analysis.sweep.cache import PlannedRun
from fling.analysis.sweep.signing import can_sign
from fling.analysis.sweep.stopping import stop_runs
from fling.analysis.sweep.task import Reply, Site, Task, pack, run_task, threads_of
from fling.dataset import ArraySource, get_dataset
from fling.dataset.loading import data_key
from fling.engine.process import devices_of
from fling.launcher import Launcher, ObjectStore, open_launcher, usable_cores
from fling.launcher.base import NotPicklable
from fling.utils.console import notice
from fling.utils.registry_utils import DATASET_REGISTRY, is_builtin
from fling.utils.trust import is_trusted

_LOCAL = ('auto', 'serial', 'multiprocessing')


def dispatch(
    sources: list[ConfigSource],
    plans: Sequence[PlannedRun],
    site: Site,
    spec: Mapping[str, Any],
    say: Callable[[str], None],
) -> Generator[Reply, None, None]:
    """A reply for each plan, as its run ends."""
    objects, devices = ObjectStore(), _devices(plans)
    code = {id(x): x for plan in plans for x in plan.code.registered}
    objects.put({'sources': sources, 'code': list(code.values())})
    data = [_share_data(objects, sources[plan.cell.source], plan) for plan in plans]

    def task(plan: PlannedRun, key: str | None) -> Task:
        folder, cell = site.root / plan.name, plan.cell
        travels = spec['name'] not in _LOCAL  # What comes back replaces the folder, so all of it must go along.
        own, trusted = bool(plan.manifest['code']), can_sign(folder) if travels else is_trusted(folder)
        run = plan.name, cell.source, cell.args, plan.seed, key
        return Task(*run, own, plan.code.dependencies, trusted, travels, pack(folder) if travels else None)

    with (
        contextlib.closing(open_launcher(_worker_launcher(spec, objects), devices)) as launcher,
        torch.cuda.device(devices[0]) if devices[0].startswith('cuda') else contextlib.nullcontext(),
    ):
        launcher.objects.put(objects.codec.known)
        threads = plans[0].cell.resolved.learn.threads or _threads(launcher, task(plans[0], data[0]))
        if threads > 1 and devices == ['cpu'] and not plans[0].cell.resolved.learn.threads:
            say(f'Each run takes {threads} cores, as `fling run` would; with -e threads=1, more run side by side.')
        launcher.ordered = False
        launcher.if_lost = lambda task, error: Reply(task.name, 0.0, str(error), None)
        try:
            yield from launcher.map(run_task, site, map(task, plans, data), len(plans), threads)
        except BaseException:
            stop_runs(site.root / site.marker, (site.root / plan.name for plan in plans))
            raise


def _worker_launcher(spec: Mapping[str, Any], objects: ObjectStore) -> Mapping[str, Any]:
    """``auto`` would give runs to this process too, and one that crashed the interpreter would end the sweep."""
    if spec['name'] != 'auto':
        return spec
    try:
        objects.serialized()
    except NotPicklable as error:
        notice(f'Running in one process, because {str(error).rpartition(";")[0]}.')
        return {'name': 'serial'}
    return {**spec, 'name': 'multiprocessing'}


def _devices(plans: Sequence[PlannedRun]) -> list[str]:
    """The GPUs that the configs name; ``auto`` and a bare ``cuda`` stand for all of them."""
    names = []
    for cell in (plan.cell for plan in plans if plan.cell.resolved.learn.device != 'cpu'):
        every = cell.args.get('learn', {}).get('device', 'auto') in ('auto', 'cuda')
        names += [f'cuda:{i}' for i in range(torch.cuda.device_count())] if every else devices_of(cell.resolved)
    return list(dict.fromkeys(names)) or ['cpu']


def _share_data(objects: ObjectStore, source: ConfigSource, plan: PlannedRun) -> str | None:
    """Load a built-in dataset that lies in memory once, for all runs and workers. Each run loads any other itself."""
    args = plan.cell.resolved
    with source.installed():
        kind = DATASET_REGISTRY.get(args.data.dataset)
        if not (is_builtin(kind) and isinstance(kind, type) and issubclass(kind, ArraySource)):
            return None
        key = data_key(args)
        name = f'{key} {plan.cell.source}' if source.entries else key  # Its transforms may be the file's own.
        if name not in objects.codec.known:
            objects.put({name: (key, get_dataset(args, train=True), get_dataset(args, train=False))})
    return name


def _threads(launcher: Launcher, first: Task) -> int:
    """The threads that the first run will give itself, which tells the launcher how many runs fit at once."""
    if usable_cores() < 4:  # A round of several clients has at least two tasks.
        return 1
    launcher.if_lost = lambda task, error: 1
    (threads,) = launcher.map(threads_of, None, [first], 1, 1)
    return threads
