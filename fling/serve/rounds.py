"""The life cycle of rounds: which round an update joins, when a round closes, and what follows it."""

import collections
import hashlib
import logging
import os
import shutil
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import psutil

from fling.serve.archive import read_file, read_zip
from fling.serve.bundle import MANIFEST, FlingModel
from fling.serve.dl4j import CONFIGURATION, Dl4jModel
from fling.serve.history import Round, following, schedule
from fling.serve.protocol import Claim, Refusal
from fling.serve.served import ServedModel, some
from fling.serve.settings import Settings
from fling.serve.store import MODEL, Store, Update
from fling.serve.strategy import NoResult, Strategy
from fling.utils.errors import ConfigError, DataError
from fling.utils.files import sync_folder
from fling.utils.weights import Weights

log = logging.getLogger('fling.serve')

RETRY_SECONDS = 1.0
"""The wait before a failed close is tried again, and the longest between two looks at the clock."""


class Published(NamedTuple):
    """A round and its model. They are replaced as one, so that a reader needs no lock."""

    round: Round
    archive: bytes
    model: ServedModel
    scores: dict[str, float | None] | None = None


def open_model(archive: bytes, settings: Settings) -> ServedModel:
    entries = read_zip(archive)
    if MANIFEST in entries:
        return FlingModel(entries, settings.layer_index, settings.shared)
    if CONFIGURATION not in entries:
        raise DataError(f'the zip has neither the {MANIFEST} of fling pretrain nor the {CONFIGURATION} of DL4J')
    if settings.shared:
        raise ConfigError('shared: the layers of a DL4J model have no names; use layer_index')
    return Dl4jModel(entries, settings.layer_index)


def load_model(path: Path, settings: Settings) -> tuple[bytes, ServedModel]:
    try:
        archive = read_file(path)
        return archive, open_model(archive, settings)
    except DataError as error:
        raise DataError(f'{path}: {error}') from None


def fingerprint_of(archive: bytes, model: ServedModel) -> str:
    digest = hashlib.sha256(archive)
    digest.update(repr(sorted(model.shared)).encode())
    return digest.hexdigest()


class Rounds:
    """The state behind the routes. Any thread may call ``accept``; one thread closes rounds.

    A round stops taking updates the moment it is due. Those that name no model and arrive while it closes are stored
    under the next round's number, so no upload ever waits for a close. ``clock`` gives Unix seconds.
    """

    def __init__(self, settings: Settings, clock: Callable[[], float] = time.time) -> None:
        if not (settings.model_dir / MODEL).is_file():
            raise DataError(
                f'model_dir: there is no {settings.model_dir / MODEL}; make one with '
                '"fling pretrain -c CONFIG -o DIR", or copy a DL4J model there'
            )
        self.settings = settings
        self.problem: str | None = None
        """Why the round that is due has not closed."""
        self._clock = clock
        self._lock = threading.Lock()
        self._checks = threading.Semaphore(2)  # An update is in memory only while it is checked.
        self._wake = threading.Event()
        self._sealed = self._stopping = False
        self._updates: dict[int, dict[str, Update]] = collections.defaultdict(dict)
        self.store = Store(settings.model_dir, settings.keep_models)
        try:
            self._resume()
        except BaseException:
            self.store.close()
            raise

    def accept(self, upload: IO[bytes], claim: Claim) -> bool:
        """Check the upload and store it durably. False if the round already has it."""
        upload.flush()
        try:
            with self._checks:
                self.published.model.decode(Path(upload.name).read_bytes())
        except DataError as error:
            raise Refusal(400, str(error)) from None
        os.fsync(upload.fileno())
        has_room = shutil.disk_usage(self.settings.model_dir).free >= self._room_to_close()
        # Hashed, because a client's text has no place in a file name.
        update_id = hashlib.sha256((claim.update_id or uuid.uuid4().hex).encode()).hexdigest()[:32]
        with self._lock:
            current = self.published.round
            is_new = claim.model_version != current.model_version or update_id not in self._updates[current.number]
            if is_new:
                update = Update(self._round_to_join(claim.model_version), update_id, claim.samples)
                if not has_room:
                    raise Refusal(507, 'the disk is full: what is left is needed to close the round')
                os.replace(upload.name, self.store.path(update))
                self._updates[update.round_number][update_id] = update
        sync_folder(self.store.updates_path)
        if self._is_due():
            self._wake.set()
        return is_new

    def status(self) -> dict[str, Any]:
        """The round in figures. Of the updates it gives only their number."""
        current, _, model, scores = self.published
        count = len(self._updates.get(current.number, ()))
        time_left = max(0, current.end_date - self._now())
        return current.public | {
            'updates': count,
            'timeLeft': time_left,
            'closing': count >= current.min_updates or time_left == 0,
            'problem': self.problem,
            'strategy': str(self.strategy),
            'kind': model.kind,
            'shared': list(model.shared),
            'maxSamples': self.settings.max_samples,
            'scores': scores,
            'testSet': self._scorer and self._scorer.test_set,
            'testSamples': self._scorer and self._scorer.samples,
            'keptModels': self._kept,
        }

    def close_due(self) -> None:
        """Close the round if it is due. On failure the old model stays served and every update stays stored."""
        try:
            self._close()
            self.problem = None
        except Exception as error:
            cause = error.strerror if isinstance(error, OSError) else type(error).__name__
            problem = f'The round cannot close: {cause}. The server keeps trying.'
            if problem != self.problem:
                log.error(problem, exc_info=not isinstance(error, OSError))
            self.problem = problem

    def keep_closing(self) -> None:
        """Close rounds as they fall due, with or without traffic, until ``stop``."""
        while not self._stopping:
            self._wake.clear()
            self.close_due()
            time_left = (self.published.round.end_date - self._now()) / 1000
            if self.problem:
                time.sleep(RETRY_SECONDS)
            else:
                self._wake.wait(min(time_left, RETRY_SECONDS))

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def _now(self) -> int:
        return round(self._clock() * 1000)

    def _is_due(self) -> bool:
        current = self.published.round
        return (
            self._sealed
            or len(self._updates.get(current.number, ())) >= current.min_updates
            or self._now() >= current.end_date
            or bool(self._updates.get(current.number + 1))
        )

    def _round_to_join(self, model_version: str | None) -> int:
        current, due = self.published.round, self._is_due()
        if model_version is not None and (due or model_version != current.model_version):
            raise Refusal(409, f'stale modelVersion: {model_version!a:.60} is not open; download the model again')
        number = current.number + due
        while number > current.number and len(self._updates[number]) >= self.settings.min_updates:
            number += 1
        return number

    def _room_to_close(self) -> int:
        """The bytes that must stay free on the disk: updates are deleted only after the next model is written."""
        shared = self.published.model.shared.nbytes
        return (
            len(self.published.archive)
            + shared * (1 + 4 * bool(self.strategy.optimizer) + 2 * self.strategy.takes_changes)
            + 2**17
        )

    def _resume(self) -> None:
        self.store.prepare()
        current = self.store.settle()
        archive, model = load_model(self.store.model_path, self.settings)
        self.strategy = Strategy(self.settings, model)
        self._scorer = None
        if self.settings.test_config or self.settings.test_images:
            from fling.serve.scoring import ServedScorer  # It imports the simulator, which nothing else here needs.

            self._scorer = ServedScorer(self.settings, archive, model)
        scores = self._scorer.score(model) if self._scorer else None
        fingerprint, stored = fingerprint_of(archive, model), self.store.updates()
        terms = self.settings.time_window, self.settings.min_updates
        if current is None or current.fingerprint not in (None, fingerprint):
            if stored:
                what = 'currentRound.json is missing' if current is None else 'the model or its shared layers changed'
                raise DataError(
                    f'{self.store.updates_path} holds {len(stored)} updates, but {what} since they came; '
                    'undo that, or delete that folder to drop them'
                )
            if current is not None and current.step:
                log.warning(
                    'The model or its shared layers changed: the schedule and the server optimizer start afresh.'
                )
            taken = [kept.number for kept in self.store.earlier.models()] + ([current.number] if current else [])
            number = max(taken, default=-1) + 1
            self.store.commit(
                following(current, None, self.settings, self._now(), fingerprint=fingerprint, number=number)
            )
        elif current.fingerprint is None:
            self.store.commit(current.model_copy(update={'fingerprint': fingerprint, 'terms': terms}))
        elif current.terms != terms:
            self.store.commit(current.model_copy(update=schedule(self.settings, current.start_date)))
        self.published = Published(self._settled(), archive, model, scores)
        self.strategy.load_state(self.store.optimizer_path(self.published.round.step))  # Or only the close would fail.
        for update in stored:
            self._updates[update.round_number][update.id] = update
        needed = self.settings.min_updates * model.shared.nbytes
        if self.strategy.holds_updates and needed > psutil.virtual_memory().total:
            log.warning('min_updates: a full round needs %.1f GB to close, more memory than there is.', needed / 1e9)
        if foreign := self.store.foreign_files():
            log.warning('%s: left alone and not counted: %s', self.store.updates_path, some(foreign))

    def _settled(self) -> Round:
        current = self.store.settle()
        if current is None:
            raise FileNotFoundError(2, 'currentRound.json was deleted')
        self._kept = [kept.number for kept in self.store.earlier.models()]
        return current

    def _close(self) -> None:
        with self._lock:
            if not self._is_due():
                return
            self._sealed = True
            closing = self.published.round
            # In the order of their ids, so that the sum does not depend on who was quickest.
            updates = sorted(self._updates[closing.number].values())
        opened = self._settled() if self.problem else closing
        if opened.number == closing.number:
            published = self._commit_close(updates)
            opened = self._settled()
        else:  # An earlier attempt failed only after its commit.
            scores = self.published.scores if opened.step == closing.step else opened.past_rounds[-1].scores
            published = Published(opened, *load_model(self.store.model_path, self.settings), scores)
        with self._lock:
            self.published = published
            self._sealed = False
            del self._updates[closing.number]
        self._wake.set()
        past = opened.past_rounds[-1]
        scored = ''.join(f', {name} {x:.4g}' for name, x in (past.scores or {}).items() if x is not None)
        log.log(
            logging.INFO if updates else logging.DEBUG,
            f'Round {closing.number} closed with {past.updates} updates: {past.outcome}{scored}.',
        )

    def _commit_close(self, updates: list[Update]) -> Published:
        closing, archive, model, scores = self.published
        damaged: dict[Update, str] = {}
        try:
            result = self.strategy.apply(model, self._read(updates, damaged), self.store.optimizer_path(closing.step))
            outcome = 'model updated'
        except NoResult as reason:
            result, outcome = None, f'model unchanged ({reason})'
        for cause in damaged.values():
            log.warning('A stored update is left out: %s', cause)
        outcome += f'; {len(damaged)} damaged on the disk' * bool(damaged)
        past = closing.closed(self._now(), len(updates) - len(damaged), outcome)
        step, fingerprint = closing.step, closing.fingerprint
        if result is not None:
            shared, optimizer = result
            step, model = step + 1, model.with_shared(shared)
            archive = model.archive()
            self.store.stage(closing, closing.number + 1, archive, optimizer)
            fingerprint = fingerprint_of(archive, model)
            if self._scorer:
                scores = self._scorer.try_to_score(model)
                past = past.model_copy(update={'scores': scores, 'test_set': self._scorer.test_set})
        opened = following(closing, past, self.settings, self._now(), step=step, fingerprint=fingerprint)
        self.store.commit(opened)
        return Published(opened, archive, model, scores)

    def _read(self, updates: list[Update], damaged: dict[Update, str]) -> Iterator[tuple[Weights, int]]:
        """Each stored update with its sample count. Those that the disk has damaged are noted in ``damaged``."""
        for update in updates:
            try:
                yield self.published.model.decode(self.store.path(update).read_bytes()), update.samples
            except (DataError, FileNotFoundError) as error:
                damaged[update] = str(error)
