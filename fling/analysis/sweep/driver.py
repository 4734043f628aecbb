"""A sweep from start to end."""

import contextlib
import os
import shutil
import tempfile
import uuid
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock
import torch

from fling.analysis.manifests import ERROR, cause_in, write_manifest
from fling.analysis.report import Report
from fling.analysis.source import Config, ConfigSource, Pipeline, open_source
from fling.analysis.sweep.cache import PlannedRun, arrange, look_up, plan_runs
from fling.analysis.sweep.dispatch import dispatch
from fling.analysis.sweep.earlier import keep_earlier_sizes
from fling.analysis.sweep.grid import MAX_RUNS, expand, safe_name
from fling.analysis.sweep.signing import adopt
from fling.analysis.sweep.task import Reply, Result, Site, unpack
from fling.analysis.text import aligned, plural
from fling.config import schema
from fling.dataset.privacy import privacy_key
from fling.engine.process import Runtime
from fling.pipeline import Run
from fling.runtime.stops import Stops
from fling.utils.console import notice
from fling.utils.errors import ConfigError, DataError, FlingError, full_disk
from fling.utils.folders import CONFIG
from fling.utils.options import check, check_named
from fling.utils.registry_utils import LAUNCHER_REGISTRY
from fling.utils.trust import trust as trust_folder


@dataclass(repr=False)
class Sweep:
    """A sweep's folder, ``path``, and the ``results``: what became of each of its runs."""

    path: Path
    results: list[Result]

    @property
    def runs(self) -> list[Run]:
        """The runs that finished."""
        return [result.run for result in self.results if result.status == 'finished']

    def report(self, **options: Any) -> Report:
        """A report of this sweep's runs, without others that earlier sweeps left in the same folder."""
        return Report([result.path for result in self.results], **options)

    def summary(self) -> str:
        """One line that counts the runs by their status."""
        counts = ', '.join(f'{n:,} {status}' for status, n in Counter(x.status for x in self.results).items())
        return f'{plural(len(self.results), "run")} in {self.path}: {counts}.'

    def __repr__(self) -> str:
        rows = [[x.path.relative_to(self.path).as_posix(), x.status] for x in self.results]
        return '\n'.join([*aligned(rows), self.summary()])


def run_sweep(
    configs: Config | Sequence[Config] | Mapping[str, Config],
    grid: Mapping[str, Sequence[Any]] | None = None,
    seeds: Sequence[int] | None = None,
    path: str | os.PathLike[str] | None = None,
    *,
    overrides: Mapping[str, Any] | None = None,
    pipeline: Pipeline = None,
    launcher: str | Mapping[str, Any] | None = None,
    dry_run: bool = False,
    quiet: bool = False,
    trust: bool = False,
) -> Sweep:
    """Run every config with every combination of the grid's values, once for each seed.

    Called again, it keeps what finished, resumes what did not, and redoes what is outdated. A run that diverges, raises
    an exception or crashes its process stops no other. Ctrl-C, SIGTERM and SIGHUP let each run save its rounds first.

    Args:
        configs: One config (a file, a bundled name or a dict), a list of them, or a dict from names to them.
        grid: The values to try, by the keys of ``fling run -e``; ``fedprox.mu`` is for that algorithm alone.
        seeds: By default each config's own.
        path: The sweep's folder; by default ``logging/sweep_<first config>``.
        overrides: Keys to set in every config.
        pipeline: A pipeline or its name; by default the one that each file would run.
        launcher: Spreads the runs; by default the first config's.
        dry_run: Only work out what would be done with each run.
        quiet: Print no progress.
        trust: Resume unfinished runs that somebody else left in the folder, even if that executes their code.

    Returns:
        The folder, and a ``Result`` for each run.

    Example:
        >>> run_sweep('digits/fedavg', {'algorithm': ['fedavg', 'fedprox']}, seeds=[0, 1, 2]).report()
    """
    say = (lambda text: None) if quiet else notice
    sources = _open_sources(configs, pipeline)
    seeds = _checked_seeds([] if seeds is None else seeds)
    for source in sources:
        if source.seed_problem and not seeds:
            raise ConfigError(source.seed_problem)
    cells, remarks = expand(sources, grid or {}, overrides or {}, len(seeds) or 1)
    spec = check_named(LAUNCHER_REGISTRY, launcher or cells[0].resolved.launcher, 'launcher')
    shown = Path(path or f'logging/sweep_{safe_name(sources[0].name)}').expanduser()
    root = shown.absolute()
    if trust:
        trust_folder(root)
    remarks += keep_earlier_sizes(root, sources, cells)
    plans = plan_runs(sources, cells, seeds)
    stops = Stops()
    with stops.caught(), contextlib.nullcontext('') if dry_run else _claim(root) as marker:
        with stops.allowed():
            look_up(root, sources, plans)
            results = {plan.name: _stored_result(plan, shown) for plan in plans}
        actions = ', '.join(
            f'{n:,} to be {action}' for action, n in Counter(x.action for x in results.values()).items()
        )
        for line in (*remarks, f'{plural(len(plans), "run")} in {shown}: {actions}.'):
            say(line)
        reasons = Counter(reason for plan in plans for reason in plan.outdated.values() if reason)
        aside = None if dry_run else arrange(root, plans)
        for reason, count in reasons.items():
            kept = f'; kept in {shown / aside.relative_to(root)}' if aside else ''
            notice(f'{plural(count, "run")} outdated, as {reason}{kept}.')
        pending = [plan for plan in plans if results[plan.name].action != 'kept']
        if pending and not dry_run:
            site, by_name = Site(root, marker, Runtime(torch.get_num_threads())), {x.name: x for x in pending}
            replies = dispatch(sources, pending, site, spec, say)
            with _saying_how_to_go_on(), contextlib.closing(replies), stops.allowed():
                for done, reply in enumerate(replies, len(plans) - len(pending) + 1):
                    with stops.held():
                        result = _record_reply(results[reply.name], reply, root / reply.name, by_name[reply.name])
                    why = f': {cause_in(result.message)}' if result.message else ''
                    say(f'[{done}/{len(plans)}] {reply.name}: {result.status} after {result.seconds:.1f} s{why}')
    return Sweep(shown, list(results.values()))


@contextlib.contextmanager
def _saying_how_to_go_on() -> Iterator[None]:
    how = 'the same command continues the sweep'
    try:
        yield
    except KeyboardInterrupt:
        with contextlib.suppress(OSError):  # After SIGHUP the terminal is gone.
            notice(f'Interrupted; {how}.')
        raise
    except OSError as error:
        if lack := full_disk(error):
            raise FlingError(f'cannot write the sweep ({lack}); once there is room, {how}') from None
        raise


def _open_sources(configs: Any, pipeline: Pipeline) -> list[ConfigSource]:
    if isinstance(configs, Mapping) and 'data' not in configs and configs.keys() - schema.Top.model_fields.keys():
        sources = [open_source(config, pipeline, str(name)) for name, config in configs.items()]
    elif isinstance(configs, str | os.PathLike | Mapping):
        sources = [open_source(configs, pipeline)]
    else:
        names = [f'config{i}' if isinstance(config, Mapping) else None for i, config in enumerate(configs, 1)]
        sources = [open_source(config, pipeline, name) for config, name in zip(configs, names, strict=True)]
    if not sources:
        raise ConfigError('a sweep needs at least one config')
    for name, count in Counter(source.name for source in sources).items():
        if count > 1:
            raise ConfigError(f'{count} configs are called {name!r}, so their runs would share folders; rename them')
    return sources


def _checked_seeds(seeds: Any) -> list[int]:
    if isinstance(seeds, str) or not isinstance(seeds, Collection) or len(seeds) > MAX_RUNS:
        raise ConfigError(f'seeds: should be a list such as [0, 1, 2], of at most {MAX_RUNS:,}, not {seeds!r:.80}')
    return list(dict.fromkeys(check(schema.Top, {'seed': seed}, '')['seed'] for seed in seeds))


@contextlib.contextmanager
def _claim(root: Path) -> Iterator[str]:
    """Lock the folder for this sweep. Gives the name of a marker file that exists while the sweep lasts."""
    lock, marker = filelock.FileLock(root / '.sweep.lock', timeout=0), root / f'.running-{uuid.uuid4().hex}'
    if (root / CONFIG).exists() and (root / 'log.txt').exists():
        raise ConfigError(f"{root} is one run's folder; give the sweep a folder of its own")
    try:
        root.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise FlingError(f'{root} is in use: its sweep is still going in another process') from None
    except OSError as error:
        raise ConfigError(f'cannot write to {root}: {error.strerror}') from None
    try:
        for old in root.glob('.running-*'):
            old.unlink()
        marker.touch()
        yield marker.name
    finally:
        marker.unlink(missing_ok=True)
        lock.release()


def _status(folder: Path | None) -> tuple[str, str]:
    if folder is None or not (folder / CONFIG).exists():
        return 'waiting', ''
    try:
        run = Run(folder)
        return run.status if run.status in ('finished', 'diverged') else 'unfinished', run.ending.get('message', '')
    except DataError as error:
        return 'failed', f'{error}; delete {folder} to have it redone'


def _stored_result(plan: PlannedRun, root: Path) -> Result:
    status, message = _status(plan.found)
    fresh = 'redone' if any(plan.outdated.values()) else 'started'
    action = {'waiting': fresh, 'unfinished': 'resumed'}.get(status, 'kept')
    return Result(root / plan.name, plan.cell.settings, plan.seed, status, action, message)


def _record_reply(result: Result, reply: Reply, folder: Path, plan: PlannedRun) -> Result:
    if reply.archive is not None:
        _receive(reply.archive, folder, plan.manifest)
    if reply.archive is not None or reply.trusted:
        adopt(folder, reply.trusted)
    result.status, result.message = ('failed', reply.error) if reply.error else _status(folder)
    result.seconds = reply.seconds
    if reply.error:
        private = privacy_key(plan.cell.resolved)  # an error's text can quote a client's data
        text = f'not recorded under {private}' if private else reply.error
        (folder / ERROR).write_text(text + '\n', encoding='utf-8', errors='backslashreplace')
    return result


def _receive(archive: bytes, folder: Path, manifest: dict[str, Any]) -> None:
    """Put a run that was made on another disk in its place, as if it had been made there."""
    with tempfile.TemporaryDirectory(prefix='.', dir=folder.parent) as scratch:
        arrived = Path(scratch, 'arrived')
        unpack(archive, arrived)
        write_manifest(arrived, manifest)
        shutil.move(folder, Path(scratch, 'replaced'))
        shutil.move(arrived, folder)
