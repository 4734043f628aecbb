"""Copying a run's config and figures to Weights & Biases or MLflow.

A tracker gets what ``config.json`` and ``metrics.jsonl`` hold, and nothing else. ``trackers.jsonl`` in the run's folder
says which tracked run that went to, so a resumed run goes on in the same one and sends only what is new.
"""

import contextlib
import json
import math
import os
import re
import struct
import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar

import filelock

from fling.config import schema
from fling.config.dicts import merge
from fling.runtime.callbacks import Callback
from fling.utils.console import notice
from fling.utils.errors import FlingError, need
from fling.utils.folders import CONFIG, JOURNAL, METRICS, read_record
from fling.utils.nested import flatten
from fling.utils.options import check

Figure = tuple[str, int, float]
"""A tag, a step and a value."""


def _rows(path: Path, start: int = 0) -> Iterator[dict[str, Any]]:
    """The objects of a file of JSON lines from that byte on, less one that a crash has cut short."""
    with contextlib.suppress(FileNotFoundError), path.open('rb') as file:
        file.seek(start)
        for line in file:
            with contextlib.suppress(ValueError):
                yield json.loads(line)


def _identity(tag: str, step: int, value: float) -> tuple[str, int, str]:
    """A round that is played again after a crash has the same figures, except for the seconds that it took."""
    return tag, step, '' if tag.startswith('time/') else repr(float(value))


class Tracker(Callback):
    """Sends each round's figures as the round ends.

    A private run's are sent all at once when it ends, since their times would tell how long each round took.
    """

    name: ClassVar[str]
    """That of the library, and of the extra that brings it."""

    def __init__(self) -> None:
        self.library: Any = need(self.name, self.name)
        self._open = self._failing = False
        self._sent: set[tuple[str, int, str]] | None = None
        self._read = 0  # bytes of metrics.jsonl
        self._status = 'unfinished'

    def on_start(self, simulation: Any) -> None:
        self.folder, self.private = simulation.folder.path, simulation.private
        self.fixed_time = simulation.logger.fixed_time
        if not self.private:
            self._connect()
        self._open = True

    def on_round_end(self, simulation: Any, figures: Mapping[str, float]) -> None:
        if not self._open:  # Its rounds are played by hand.
            self.on_start(simulation)
        if not self.private:
            self._send_new()

    def on_end(self, simulation: Any, figures: Mapping[str, float]) -> None:
        if not self._open:
            return
        self._open = False
        with self._tolerating():
            if self._sent is None:
                self._connect()
            self._send_new()
            self.close(self._status)

    def _connect(self) -> None:
        here, config = Path.cwd(), read_record(self.folder / CONFIG)['config']
        title = self.folder.relative_to(here) if here in self.folder.parents else self.folder
        notes = [row[self.name] for row in _rows(self.folder / JOURNAL) if self.name in row]
        try:
            sent = self.open(title.as_posix(), flatten(config), notes)
            self._sent = {_identity(*figure) for figure in sent}
        except Exception as error:
            raise FlingError(f'other.trackers: {self.name} failed: {" ".join(str(error).split()):.400}') from None

    def _send_new(self) -> None:
        assert self._sent is not None
        log, by_step = self.folder / METRICS, defaultdict(list)
        size = log.stat().st_size if log.exists() else 0
        for row in _rows(log, self._read):
            self._status = row.get('status', self._status)
            for name, value in row['values'].items() if 'prefix' in row else ():
                tag = self.tag(f'{row["prefix"]}/{name}'.lstrip('/'))
                figure = tag, row['step'], math.nan if value is None else value
                if _identity(*figure) not in self._sent:
                    by_step[row['step']].append(figure)
        with self._tolerating():
            for step, figures in by_step.items():
                self.send(step, figures)
                self._sent.update(_identity(*figure) for figure in figures)
            self._read, self._failing = size, False

    @contextlib.contextmanager
    def _tolerating(self) -> Iterator[None]:
        """A tracker's outage does not end the training. What it has missed is sent later."""
        try:
            yield
        except Exception as error:
            if not self._failing:
                cause = ' '.join(str(error).split())
                notice(f'{self.name} failed ({cause:.200}); the next round, or `fling resume`, sends what it lacks.')
            self._failing = True

    def note(self, **facts: Any) -> None:
        """Append to the journal."""
        with (self.folder / JOURNAL).open('a', encoding='utf-8') as file:
            file.write('\n' + json.dumps({'format': 1, self.name: facts}))  # The last line may have been cut short.

    def tag(self, logged: str) -> str:
        """What the tracker calls a figure."""
        return logged

    @abstractmethod
    def open(self, title: str, config: dict[str, Any], notes: list[dict[str, Any]]) -> Iterable[Figure]:
        """Begin a tracked run, or go on in the one that the journal's ``notes`` name. Returns what it has already."""

    @abstractmethod
    def send(self, step: int, figures: list[Figure]) -> None: ...

    @abstractmethod
    def close(self, status: str) -> None:
        """``status`` is that of ``Run``."""


class WandbTracker(Tracker):
    """Weights & Biases. Its curves are drawn against ``round``, since its own step can never go back."""

    name = 'wandb'

    def open(self, title: str, config: dict[str, Any], notes: list[dict[str, Any]]) -> Iterable[Figure]:
        wandb = self.library
        place: dict[str, Any] = next((note['run'] for note in notes if 'run' in note), {})
        settings: dict[str, Any] = {'quiet': True, 'silent': config['other.quiet'] or None}
        if self.private:
            settings |= {'console': 'off', 'save_code': False, 'disable_git': True, 'x_save_requirements': False}
            settings |= {'x_disable_stats': True, 'x_disable_meta': True, 'x_disable_machine_info': True}
        self._run = run = wandb.init(
            id=place.get('id') or os.urandom(8).hex(),
            project=place.get('project') or None,
            entity=place.get('entity') or None,
            dir=place['dir'] if place and Path(place['dir'], 'wandb').is_dir() else None,
            name=title,
            resume='allow' if place else None,
            reinit='create_new',  # The user's script may have a run of its own.
            settings=wandb.Settings(**{key: x for key, x in settings.items() if x is not None}),
        )
        place = {'id': run.id, 'project': run.project, 'entity': run.entity}
        offline = os.path.abspath(run.settings.sync_file) if run.offline and not self.private else ''  # has the time
        self.note(run=place | {'dir': os.path.abspath(run.settings.root_dir), 'offline': offline})
        run.config.update(config, allow_val_change=True)
        run.define_metric('*', step_metric='round')
        rows, arrived = [], math.inf
        for note in notes:  # W&B loses the last seconds of a process that is killed. Those rows are sent again.
            if 'run' in note:
                file = Path(note['run']['offline'])
                arrived = _steps_in(file) if file.is_file() else run.step if run.resumed else math.inf
            elif note['step'] < arrived:
                rows.append(note)
        self._step = max([run.step, *(note['step'] + 1 for note in rows)])
        return [figure for note in rows for figure in note['figures']]

    def send(self, step: int, figures: list[Figure]) -> None:
        self._step = max(self._step, step)
        self._run.log({'round': step, **{tag: value for tag, _, value in figures}}, self._step, commit=True)
        self.note(step=self._step, figures=figures)
        self._step += 1

    def close(self, status: str) -> None:
        self._run.finish(int(status != 'finished'))


def _steps_in(file: Path) -> int:
    """The step that follows the last one in W&B's file of an offline run. The library has no call that reads it.

    It is a LevelDB log: blocks of 32 KiB, in which each part of a record has a header of 7 bytes.
    """
    from google.protobuf.message import DecodeError
    from wandb.proto.wandb_internal_pb2 import Record  # type: ignore[attr-defined]

    data, at, parts, steps = file.read_bytes(), 7, b'', 0
    with contextlib.suppress(struct.error, DecodeError):  # at the end, which may be cut short
        while True:
            at += room if (room := -at % 2**15) < 7 else 0
            length, kind = struct.unpack_from('<4xHB', data, at)
            parts, at = parts + data[at + 7 : at + 7 + length], at + 7 + length
            if kind in (1, 4):  # a whole record, or its last part
                record, parts = Record.FromString(parts), b''
                steps = record.history.step.num + 1 if record.HasField('history') else steps
    return steps


class MlflowTracker(Tracker):
    """MLflow, at its tracking URI and in the experiment that ``mlflow.set_experiment`` or its variables name."""

    name = 'mlflow'

    def open(self, title: str, config: dict[str, Any], notes: list[dict[str, Any]]) -> Iterable[Figure]:
        mlflow, place = self.library, notes[-1] if notes else {}
        uri = mlflow.get_tracking_uri()
        if not mlflow.is_tracking_uri_set() and os.path.isfile(place.get('file') or ''):
            uri = f'sqlite:///{place["file"]}'  # The default one lies in the directory where the run began.
        file = os.path.abspath(uri.removeprefix('sqlite:///')) if uri.startswith('sqlite:///') else None
        with filelock.FileLock(f'{file}.lock') if file else contextlib.nullcontext():  # A sweep's runs start at once.
            self._client = client = mlflow.MlflowClient(uri)
            run = self._stored_run(place.get('id'))
            if run is None:
                run = client.create_run(self._experiment(), self._now(), run_name=title)
                self.note(id=run.info.run_id, file=file)
        self._id, entities = run.info.run_id, mlflow.entities
        client.update_run(self._id, 'RUNNING')
        values, known = {self.tag(key): str(value) for key, value in config.items()}, run.data.params
        params = [entities.Param(key, x) for key, x in values.items() if key not in known]
        changed = [entities.RunTag(key, x) for key, x in values.items() if known.get(key, x) != x]
        client.log_batch(self._id, params=params, tags=changed)  # MLflow lets no parameter change.
        return [(x.key, x.step, x.value) for tag in run.data.metrics for x in client.get_metric_history(self._id, tag)]

    def _stored_run(self, run_id: str | None) -> Any:
        """``None`` if it was deleted, or lies in another store."""
        try:
            run = run_id and self._client.get_run(run_id)
        except self.library.MlflowException as error:
            if error.error_code != 'RESOURCE_DOES_NOT_EXIST':
                raise
            return None
        return run if run and run.info.lifecycle_stage == 'active' else None

    def _experiment(self) -> str:
        name, chosen = os.environ.get('MLFLOW_EXPERIMENT_NAME'), os.environ.get('MLFLOW_EXPERIMENT_ID')
        if chosen or not name:
            return chosen or '0'
        found = self._client.get_experiment_by_name(name)
        return found.experiment_id if found else self._client.create_experiment(name)

    def _now(self) -> int:
        """In milliseconds. A private run is dated by its start throughout, as its folder is."""
        return int(1000 * (self.fixed_time or time.time()))

    def tag(self, logged: str) -> str:
        """MLflow takes few signs in a name, so ``trans_cost(MB)`` becomes ``trans_cost_MB``."""
        return re.sub(r'[^\w/. -]', '_', logged.removesuffix(')'))

    def send(self, step: int, figures: list[Figure]) -> None:
        metric, now = self.library.entities.Metric, self._now()
        self._client.log_batch(self._id, [metric(tag, value, now, step) for tag, _, value in figures])

    def close(self, status: str) -> None:
        ending = {'finished': 'FINISHED', 'unfinished': 'KILLED'}.get(status, 'FAILED')
        self._client.set_terminated(self._id, ending, self._now())


def trackers_for(args: Mapping[str, Any]) -> list[Tracker]:
    """Those that an unresolved config names. A missing library fails here, before any data is read."""
    given = {'trackers': flatten(merge({}, args)).get('other.trackers')}
    names = check(schema.Other, given, 'other')['trackers'] or ()
    return [kind() for kind in (WandbTracker, MlflowTracker) if kind.name in names]
