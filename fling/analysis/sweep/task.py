"""One run of a sweep, in whichever process gets it."""

import contextlib
import copy
import io
import os
import tempfile
import threading
import time
import traceback
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from easydict import EasyDict

from fling.analysis.manifests import ERROR
from fling.analysis.source import ConfigSource
from fling.analysis.sweep.inputs import record_of
from fling.analysis.sweep.stopping import until_stopped
from fling.config.code import Code, DependenciesByRoot, using_dependencies
from fling.config.dicts import merge
from fling.dataset.loading import preloaded
from fling.engine.process import Runtime
from fling.pipeline import Run, Simulation
from fling.runtime.folder import RunFolder
from fling.runtime.provenance import Provenance
from fling.utils.errors import DivergedError, FlingError, shortage
from fling.utils.folders import CONFIG, MODEL, holds_run
from fling.utils.logger import Logger
from fling.utils.pickling import Codec
from fling.utils.trust import trust


@dataclass
class Result:
    """What became of the ``run`` with this ``seed`` in the folder ``path``, and how many ``seconds`` it took."""

    path: Path
    settings: dict[str, Any]
    """The grid's values that apply to it."""
    seed: int
    status: str
    """``finished``, ``diverged`` or ``failed``; after a dry run also ``unfinished`` or ``waiting``."""
    action: str
    """What the sweep did, or would do: ``kept``, ``resumed``, ``redone`` or ``started``."""
    message: str = ''
    """Why it diverged or failed."""
    seconds: float = 0.0

    @property
    def run(self) -> Run:
        return Run(self.path)


@dataclass(frozen=True)
class Site:
    """What all tasks of a sweep share."""

    root: Path
    marker: str
    """A file that lies in ``root`` while the sweep lasts. A process that cannot see it has another disk."""
    runtime: Runtime
    driver: int = field(default_factory=os.getpid)


@dataclass
class Task:
    name: str
    source: int
    args: dict[str, Any]
    seed: int
    data: str | None
    """The name under which the object store holds its two splits, if it does."""
    own_code: bool
    dependencies: DependenciesByRoot = field(repr=False)
    """The user's code, as the sweep read it when it began."""
    trusted: bool = False
    """Whether what the run's folder holds may execute code. Another machine cannot tell from the signatures."""
    travels: bool = False
    archive: bytes | None = field(default=None, repr=False)
    """What the run's folder holds, for a process that cannot see it."""


@dataclass
class Reply:
    name: str
    seconds: float
    error: str
    """The message of a user's mistake, or the traceback of a bug."""
    archive: bytes | None
    trusted: bool = False
    """Whether the run is trusted but may have been signed on another machine, and so needs signing again."""


def run_task(codec: Codec, site: Site, task: Task) -> Reply:
    """Start or continue the run. It decides by the folder, so it can be repeated after a worker's death."""
    started, archive = time.perf_counter(), None
    if (site.root / site.marker).exists():
        in_worker = os.getpid() != site.driver and threading.current_thread() is threading.main_thread()
        error = 'the sweep was stopped'
        with until_stopped(site.root / site.marker) if in_worker else contextlib.nullcontext():
            error = _attempt(codec, site, task, site.root / task.name)
    else:
        with tempfile.TemporaryDirectory(prefix='fling-') as scratch:
            folder = Path(scratch, 'run')
            if task.archive:
                unpack(task.archive, folder)
            error, archive = _attempt(codec, site, task, folder), pack(folder)
    return Reply(task.name, time.perf_counter() - started, error, archive, task.trusted and task.travels)


def threads_of(codec: Codec, _: None, task: Task) -> int:
    """The threads that the run will give itself."""
    try:
        with (
            tempfile.TemporaryDirectory(prefix='fling-') as scratch,
            _prepared(codec, task),
            contextlib.closing(Simulation(_placed(task.args, Path(scratch)), task.seed)) as trial,
        ):
            return trial.runtime.threads
    except (Exception, SystemExit):  # The run itself will report this.
        return 1


def pack(folder: Path) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, 'w', strict_timestamps=False) as archive:
        for path in sorted(folder.rglob('*')):
            archive.write(path, path.relative_to(folder))
    return file.getvalue()


def unpack(archive: bytes, folder: Path) -> None:
    zipfile.ZipFile(io.BytesIO(archive)).extractall(folder)


@contextlib.contextmanager
def _prepared(codec: Codec, task: Task) -> Iterator[ConfigSource]:
    """A block in which the task's classes are registered, and its data need not be loaded."""
    source: ConfigSource = codec.known['sources'][task.source]
    splits = codec.known[task.data] if task.data else None
    splits = copy.deepcopy(splits) if task.own_code else splits  # A user's client may poison its data in place.
    with source.installed(), preloaded(splits), using_dependencies(task.dependencies):
        yield source


def _attempt(codec: Codec, site: Site, task: Task, folder: Path) -> str:
    (folder / ERROR).unlink(missing_ok=True)
    if task.trusted:
        trust(folder)
    try:
        with _prepared(codec, task) as source, site.runtime.applied('cpu'):
            _start(source, _placed(task.args, folder), task.seed, folder)
    except FlingError as error:
        return str(error)
    except (Exception, SystemExit) as error:
        return str(shortage(error) or traceback.format_exc())
    return ''


def _placed(args: dict[str, Any], folder: Path) -> dict[str, Any]:
    """The config for this folder and this process's GPU. What a start without a record left there is cleared."""
    other: dict[str, Any] = {'logging_path': str(folder), 'quiet': True, 'print_config': False}
    if (folder / CONFIG).exists():
        other['resume_path'] = str(folder)
    elif holds_run(folder):
        (folder / MODEL).unlink(missing_ok=True)
        claim = RunFolder.reopen(str(folder))
        claim.discard()
        claim.release()
    asked = args.get('learn', {}).get('device')
    on_gpu = torch.cuda.is_available() and asked not in ('cpu', 'mps')
    learn = {'device': f'cuda:{torch.cuda.current_device()}' if on_gpu else 'mps' if asked == 'mps' else 'cpu'}
    return merge({**args, 'launcher': {'name': 'serial'}}, {'other': other, 'learn': learn})


def _start(source: ConfigSource, args: dict[str, Any], seed: int, folder: Path) -> None:
    """A hand-written pipeline writes no record and no status, so those are added here."""
    try:
        source.pipeline(EasyDict(args), seed)
        ending = {'status': 'finished'}
    except DivergedError as error:
        ending = {'status': 'diverged', 'message': str(error)}
    if not (folder / CONFIG).exists():
        Logger(folder).add_row(ending)
        resolved = source.resolve(args, seed)
        code = Code(resolved, [source.pipeline])
        facts = {'pipeline': source.pipeline_name, 'personalized': None, 'partition': None}
        provenance = Provenance(data=record_of(resolved), code=code.digests)
        claim = RunFolder(folder)
        claim.write_record(resolved, code, **facts, provenance=provenance.as_json())
        claim.release()
