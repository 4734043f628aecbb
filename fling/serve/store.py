"""The files in ``model_dir``, changed so that a crash at any point loses nothing and repeats nothing.

| File | Holds |
|---|---|
| ``model.zip`` | the model of the open round |
| ``currentRound.json`` | a ``Round`` |
| ``currentRound/R-ID-N.update`` | the update ID of round number R, trained on N samples |
| ``currentRound/*.part`` | an upload on its way in |
| ``earlier/`` | the models that rounds have replaced; see ``earlier.py`` |
| ``.server/model-R.zip``, ``model-R.optimizer`` | the model and optimizer of round R, until they are moved into place |
| ``.server/optimizer-S.safetensors`` | the server optimizer after S steps |

An update counts from the rename that gives it its name. A round is closed from the rename that replaces
``currentRound.json``. Everything else follows from that file, and ``settle`` can be repeated at will.
"""

import contextlib
import errno
import functools
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import IO, Any, NamedTuple

import filelock
import pydantic
import torch

from fling.serve.earlier import Earlier, Kept
from fling.serve.history import Round
from fling.serve.served import first_problem
from fling.utils.errors import DataError, FlingError
from fling.utils.files import sync_folder

MODEL = 'model.zip'
ROUND = 'currentRound.json'
_HELD_BYTES = 2**18
_UPDATE_NAME = re.compile(r'([0-9]+)-([0-9a-f]+)-([0-9]+)\.update')


class Update(NamedTuple):
    round_number: int
    id: str
    samples: int


def lock_directory(directory: Path) -> filelock.BaseFileLock:
    """Become the one process that uses ``directory``. The system releases the lock however the process ends."""
    lock = filelock.FileLock(directory / '.lock', thread_local=False)
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise FlingError(f'{directory} is in use by another fling process; stop it, or use another folder') from None
    return lock


def mapped(path: Path | str) -> memoryview:
    """A file's bytes without a copy. Writing to them leaves the file alone. Unlike ``mmap``, it holds no descriptor."""
    name: Any = os.fsencode(path)  # As text, torch would take only UTF-8.
    try:
        return torch.from_file(name, shared=False, size=os.path.getsize(path), dtype=torch.uint8).numpy().data
    except (RuntimeError, UnicodeDecodeError) as error:
        raise OSError(errno.EIO, 'a file cannot be opened and mapped into memory', str(path)) from error


def _write_synced(path: Path, data: bytes) -> None:
    with path.open('wb') as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


class Incoming:
    """An upload on its way into ``folder``. End with ``discard``, whether or not it was kept.

    A small one waits in memory: creating a file can block while others sync, and is then left to ``sync``'s thread.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._held = bytearray()
        self._file: IO[bytes] | None = None

    def write(self, data: memoryview) -> None:
        if self._file is None and len(self._held) + len(data) <= _HELD_BYTES:
            self._held += data
        else:
            self._opened().write(data)

    def read(self) -> memoryview:
        if self._file is None:
            return memoryview(self._held)
        self._file.flush()
        return mapped(self._file.name)

    def sync(self) -> None:
        with self._opened() as file:
            file.flush()
            os.fsync(file.fileno())

    def keep(self, path: Path) -> None:
        os.replace(self._opened().name, path)
        self._file = None

    def discard(self) -> None:
        """Never fails: the answer to an upload must depend only on whether it was kept."""
        if file := self._file:
            for action in (file.close, Path(file.name).unlink):
                with contextlib.suppress(OSError):
                    action()

    def _opened(self) -> IO[bytes]:
        if self._file is None:
            private = functools.partial(os.open, mode=0o600)
            self._file = open(f'{self._folder}/{uuid.uuid4().hex}.part', 'x+b', opener=private)  # noqa: SIM115
            self._file.write(self._held)
            self._held = bytearray()
        return self._file


class Store:
    def __init__(self, directory: Path, keep_models: int) -> None:
        self.directory = directory
        self.earlier, self._keep_models = Earlier(directory / 'earlier'), keep_models
        self.model_path = directory / MODEL
        self.round_path = directory / ROUND
        self.updates_path = directory / 'currentRound'
        self._work_path = directory / '.server'
        self._lock = lock_directory(directory)

    def prepare(self) -> None:
        """Make the folders, drop uploads that a crash cut short, and fail now if a later write would."""
        for folder in (self.directory, self.updates_path, self._work_path, self.earlier.folder):
            folder.mkdir(mode=0o700, exist_ok=True)
            if not os.access(folder, os.W_OK | os.X_OK):
                raise PermissionError(errno.EACCES, 'it is not writable', str(folder))
        for path in self.updates_path.glob('*.part'):
            path.unlink()

    def release(self) -> None:
        self._lock.release()

    def free_bytes(self) -> int:
        return shutil.disk_usage(self.directory).free

    def path(self, update: Update) -> Path:
        return self.updates_path / f'{update.round_number}-{update.id}-{update.samples}.update'

    def updates(self) -> list[Update]:
        found = map(_UPDATE_NAME.fullmatch, os.listdir(self.updates_path))
        return [Update(int(name[1]), name[2], int(name[3])) for name in found if name]

    def strangers(self) -> list[str]:
        """Files among the updates that this server did not write. They are never read or deleted."""
        return [name for name in os.listdir(self.updates_path) if not _UPDATE_NAME.fullmatch(name)]

    def optimizer_path(self, step: int) -> Path:
        return self._work_path / f'optimizer-{step}.safetensors'

    def stage(self, closing: Round, number: int, model: bytes, optimizer: bytes | None) -> None:
        """Keep the closing round's model and optimizer state, and write those of round ``number``.

        Until that round's ``commit``, ``settle`` removes them all, even torn.
        """
        kept = Kept(closing.number, closing.step)
        self.earlier.keep(kept, self.model_path, self.optimizer_path(closing.step), closing.fingerprint)
        _write_synced(self._staged_path(number), model)
        if optimizer is not None:
            _write_synced(self._staged_path(number).with_suffix('.optimizer'), optimizer)
        sync_folder(self._work_path)

    def commit(self, opened: Round) -> None:
        """Make ``opened`` the current round. Then call ``settle``."""
        draft = self._work_path / self.round_path.name
        _write_synced(draft, opened.model_dump_json(by_alias=True, indent=1).encode())
        os.replace(draft, self.round_path)

    def settle(self) -> Round | None:
        """Finish the last commit if it was made, undo it if not, and return the current round."""
        current = self._read_round()
        if current is None:
            return None
        # No update may go before the record of its round's close is on the disk. What follows needs no sync of its own:
        # if a power cut undoes it, the next start does it again.
        sync_folder(self.directory)
        if (staged := self._staged_path(current.number)).exists():
            os.replace(staged, self.model_path)
        if (staged := staged.with_suffix('.optimizer')).exists():
            os.replace(staged, self.optimizer_path(current.step))
        self.earlier.prune(current.number, self._keep_models)
        for path in set(self._work_path.iterdir()) - {self.optimizer_path(current.step)}:
            path.unlink()
        for update in self.updates():
            if update.round_number < current.number:
                self.path(update).unlink()
        return current

    def _staged_path(self, number: int) -> Path:
        return self._work_path / f'model-{number}.zip'

    def _read_round(self) -> Round | None:
        try:
            return Round.model_validate_json(self.round_path.read_bytes()).upgraded()
        except FileNotFoundError:
            return None
        except pydantic.ValidationError as error:
            raise DataError(
                f'{self.round_path} is damaged or from a newer fling ({first_problem(error)});'
                f' restore it, or delete it and {self.updates_path} to open a new round'
            ) from None
