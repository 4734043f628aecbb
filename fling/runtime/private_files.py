"""What a private run's folder has of its own: the key of the next round, and logs that tell no time."""

import contextlib
import json
import os
import time
from pathlib import Path
from typing import Any

from fling.aggregation.round_keys import SecretKeys
from fling.runtime.store import FILE
from fling.utils.files import replacing
from fling.utils.folders import CONFIG, JOURNAL, METRICS, MODEL
from fling.utils.logger import OVERVIEW, Logger
from fling.utils.trust import sign

KEY = 'checkpoint/key.json'
_FORMAT = 1


class KeyFile:
    """The next round's key, and a check on the clients' data that only this user can repeat.

    The key is not in the SQLite file, whose journal and free pages would keep an old one beside the model it noised.
    ``data`` is a digest of the clients' data.
    """

    def __init__(self, folder: Path, data: str) -> None:
        self._path, self._data = folder / KEY, data

    def _entry(self, train_round: int, key: bytes) -> dict[str, Any]:
        return {
            'format': _FORMAT,
            'round': train_round,
            'key': key.hex(),
            'signature': sign(b'key of round %d:%s' % (train_round, key)),
            'data': sign(b'data under key %s:%s' % (key, self._data.encode())),
        }

    def _read(self) -> tuple[SecretKeys, bool] | None:
        """The keys and whether the data is the same, if the file is sound and this user's."""
        with contextlib.suppress(FileNotFoundError, PermissionError, ValueError, KeyError, TypeError):
            stored = json.loads(self._path.read_bytes())
            keys = SecretKeys(stored['round'], bytes.fromhex(stored['key']))
            expected = self._entry(keys.round, keys.key)
            if stored['signature'] == expected['signature']:
                return keys, stored['data'] == expected['data']
        return None

    def data_differs(self) -> bool:
        found = self._read()
        return found is not None and not found[1]

    def open(self, train_round: int) -> SecretKeys:
        """The stored key, if this user stored it for that round. Otherwise a new one, which is always safe.

        Another round's key could repeat noise, and another user's is no secret.
        """
        self._path.parent.chmod(0o700)
        for draft in self._path.parent.glob(f'.{self._path.name}.*'):  # left by a crash, with a key still to come
            draft.unlink()
        found = self._read()
        return found[0] if found and found[0].round == train_round else SecretKeys(train_round)

    def save(self, keys: SecretKeys) -> None:
        """Call it before anything that the spent keys have noised is written."""
        with replacing(self._path) as file:
            file.write(json.dumps(self._entry(keys.round, keys.key)).encode() + b'\n')


class TimelessLogger(Logger):
    """Dates everything by the run's start. How long a round took would tell who took part, and with how much data."""

    fixed_time: float

    def __init__(self, path: Path, quiet: bool) -> None:
        self.fixed_time = time.time()
        super().__init__(path, quiet)

    def backdate_files(self) -> None:
        """The run's own files; its folder may hold others."""
        logs = METRICS, OVERVIEW, JOURNAL, 'log.txt', self.events_file.name
        for name in (CONFIG, MODEL, FILE, KEY, *logs, 'checkpoint', '.'):
            with contextlib.suppress(FileNotFoundError, PermissionError):
                os.utime(self.path / name, (self.fixed_time, self.fixed_time))
