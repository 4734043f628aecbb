"""The checkpoint, which is also where clients' state waits when it does not fit in memory.

It is one SQLite file. Spilling writes inside an open transaction and a checkpoint commits it, so a crash or a full
disk leaves the last checkpoint whole, and a client that has not changed is not written again.
"""

import contextlib
import io
import sqlite3
from collections.abc import Iterator, Sequence
from pathlib import Path

from fling.utils.errors import DataError
from fling.utils.folders import MODEL

FORMAT = 2
"""The tables are those of format 1, but the pickles may name classes that its readers lack."""
FILE = 'checkpoint/state.sqlite'
_RUN = -1  # the key of everything that belongs to no client
_PART = 1 << 18  # bytes in a row, few enough for SQLite's copies of them to stay in the processor's cache


class Store:
    """Bytes for each client that has state, and for the run itself."""

    def __init__(self, folder: Path, budget: int) -> None:
        self.path = folder / FILE
        self._budget = budget
        self._settled: dict[int, bytes] = {}  # changed in finished rounds, not yet written
        self._fresh: dict[int, bytes] = {}  # changed in this round, not yet written
        self._held = 0
        self._round_spilled = False
        self._on_disk = self.path.exists()
        self.path.parent.mkdir(exist_ok=True)
        self._db = sqlite3.connect(self.path, timeout=30, isolation_level=None)
        try:
            with self._reading():
                self._open()
        except BaseException:
            self._db.close()
            raise

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorname == 'SQLITE_BUSY':
                raise DataError(f'{self.path} is being written: its run is still going') from None
            if error.sqlite_errorname.startswith(('SQLITE_CORRUPT', 'SQLITE_NOTADB')):
                raise DataError(f'{self.path} is damaged: {error}') from None
            raise

    def _open(self) -> None:
        (version,) = self._db.execute('PRAGMA user_version').fetchone()
        if version > FORMAT:
            raise DataError(f'{self.path} has format {version}, and this fling reads up to {FORMAT}; upgrade fling')
        if version == 0:
            if (self.path.parent.parent / MODEL).exists():  # which is written after a checkpoint, never before
                raise DataError(f'{self.path} is damaged or missing, so this run cannot go on')
            self._db.execute('PRAGMA page_size = 32768')
            self._db.execute('PRAGMA auto_vacuum = INCREMENTAL')
            self._db.execute('BEGIN')
            self._db.execute('CREATE TABLE state (key INTEGER, part INTEGER, data BLOB, PRIMARY KEY (key, part))')
            self._db.execute(f'PRAGMA user_version = {FORMAT}')
        self._db.execute('PRAGMA secure_delete = OFF')

    def get(self, client_id: int) -> bytes | None:
        state = self._fresh.get(client_id) or self._settled.get(client_id)
        if state is not None or not self._on_disk:
            return state
        with self._reading():
            rows = self._db.execute('SELECT data FROM state WHERE key = ? ORDER BY part', (client_id,))
            joined = io.BytesIO()  # `join` would hold all the rows beside the result
            joined.writelines(data for (data,) in rows)
            return joined.getvalue() or None

    def put(self, client_id: int, state: bytes) -> None:
        self._held += len(state) - len(self._fresh.get(client_id, b''))
        self._fresh[client_id] = state
        if self._held > self._budget:
            self._write(self._settled)
            if not self._round_spilled:
                self._db.execute('SAVEPOINT round')
                self._round_spilled = True
            self._write(self._fresh)
            self._held = 0

    def keep_round(self) -> None:
        """Accept what was put since the last call."""
        self._held -= sum(len(self._settled.get(client_id, b'')) for client_id in self._fresh)
        self._settled |= self._fresh
        self._end_round('RELEASE round')

    def drop_round(self) -> None:
        """Undo what was put since ``keep_round``."""
        self._held = sum(map(len, self._settled.values()))
        self._end_round('ROLLBACK TO round', 'RELEASE round')

    @contextlib.contextmanager
    def undone_by(self, kind: type[Exception]) -> Iterator[None]:
        """If the block raises such an exception, undo what it has put, and keep the rest of the round."""
        fresh, spilled = dict(self._fresh), self._round_spilled
        if spilled:
            self._db.execute('SAVEPOINT block')
        try:
            yield
        except kind:
            if spilled:
                self._db.execute('ROLLBACK TO block')
            else:
                self.drop_round()
            self._fresh, self._held = fresh, sum(map(len, (*self._settled.values(), *fresh.values())))
            raise

    def commit(self, *run_state: bytes) -> None:
        """Make a checkpoint of the finished rounds. The run's state may come in pieces."""
        self._write(self._settled, run_state)
        self._db.execute(f'PRAGMA user_version = {FORMAT}')
        self._db.execute('COMMIT')
        self._held = 0

    def compact(self) -> None:
        """After the last checkpoint: give back the room that the one before it took."""
        self._db.executescript('PRAGMA incremental_vacuum')

    def run_state(self) -> bytes | None:
        return self.get(_RUN)

    def close(self) -> None:
        """Anything since the last checkpoint is lost."""
        self._db.close()

    def _end_round(self, *statements: str) -> None:
        self._fresh = {}
        for statement in statements if self._round_spilled else ():
            self._db.execute(statement)
        self._round_spilled = False

    def _write(self, states: dict[int, bytes], run_state: Sequence[bytes] = ()) -> None:
        """The old rows go last. Writing over their pages would make SQLite copy those to its journal first."""
        self._on_disk = True
        if not self._db.in_transaction:
            self._db.execute('BEGIN')
        outdated, run = [], {_RUN: run_state} if run_state else {}
        for key, pieces in ({key: [state] for key, state in states.items()} | run).items():
            (first,) = self._db.execute('SELECT coalesce(max(part) + 1, 0) FROM state WHERE key = ?', (key,)).fetchone()
            parts = (memoryview(x)[start : start + _PART] for x in pieces for start in range(0, len(x), _PART))
            self._db.executemany('INSERT INTO state VALUES (?, ?, ?)', ((key, *row) for row in enumerate(parts, first)))
            outdated.append((key, first))
        self._db.executemany('DELETE FROM state WHERE key = ? AND part < ?', outdated)
        states.clear()
