"""Round strategies: who trains from which model, and when the server moves."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fling.aggregation.uploads import Gathered
from fling.component.faults.wiring import with_attackers
from fling.component.group import ParameterServerGroup
from fling.component.group.participation import polls
from fling.runtime.clock import LOSS_BYTES
from fling.runtime.driver import Driver
from fling.runtime.polling import remember_losses, worst_reported, worst_served
from fling.utils.errors import ConfigError
from fling.utils.monitor import Row
from fling.utils.overriding import overrides
from fling.utils.streams import get_generators, set_generators


class Round(ABC):
    """One way to play a round. A group names its own in ``round_strategy``.

    A new one is made for each round; what it must remember goes into ``driver.memo``.
    """

    def __init__(self, driver: Driver) -> None:
        self.driver, self.group, self.number, self.clock = driver, driver.group, driver.round, driver.clock

    @abstractmethod
    def play(self, lr: float, test_before: bool) -> tuple[list[Row], dict[str, float]]:
        """Have clients train by ``driver.visit`` inside ``driver.undoable()``, and end with ``group.close_round``.

        Args:
            lr: The round's learning rate.
            test_before: Whether the trained models are to be scored before the aggregation.

        Returns:
            The clients' training rows, and further figures to log under ``train``.
        """


@dataclass
class Cost:
    """What one round has taken: bytes each way, simulated seconds, and the sampled clients that did not report."""

    upload: float = 0
    download: float = 0
    seconds: float = 0
    dropped: int = 0
    figures: dict[str, float] = field(default_factory=dict)
    """What a robust rule has measured, to be logged beside those."""


class SynchronousRound(Round):
    """A cohort starts from the latest model, and the server waits for all of it, or until the deadline.

    A subclass keeps the sampling, tests and logs, and replaces ``train`` and ``close``, which fill in ``self.cost``.
    """

    def play(self, lr: float, test_before: bool) -> tuple[list[Row], dict[str, float]]:
        driver, splits = self.driver, self.driver.splits * test_before
        self.cost = cost = Cost()
        remembers = driver.args.client.sampler and driver.args.client.sampler.loss == 'last'
        with driver.undoable():
            sampled = worst_reported(driver, self._sample()) if remembers else self._sample()
            if driver.args.client.faults is not None:
                sampled = with_attackers(driver.args, sampled, self.number)
            rows = self.train(sampled, lr, splits)
            scored = {client_id for split in splits for client_id, _, _ in rows[split]}
            idle = sorted(set(driver.everyone) - scored) if splits and driver.federation.personalized else []
            idle_rows = driver.visit(idle, splits=splits)
        driver.memo.pop('sampled', None)
        if remembers:
            remember_losses(driver, rows['train'])
            cost.upload += len(rows['train']) * LOSS_BYTES
        for split in splits:
            driver.log_clients(
                f'before_aggregation_{split}', sorted(rows[split] + idle_rows[split], key=lambda x: x[0])
            )
        self.close()
        if driver.args.group.privacy is not None:
            return [], {}
        driver.memo['time'] = driver.memo.get('time', 0) + cost.seconds
        figures = {
            'trans_cost(MB)': cost.upload / 1e6,
            'download(MB)': cost.download / 1e6,
            'simulated_time(s)': driver.memo['time'],
            **cost.figures,
        }
        return rows['train'], figures | ({'dropped_clients': cost.dropped} if self.clock.can_drop else {})

    def train(self, sampled: list[int], lr: float, splits: Sequence[str]) -> dict[str, list[Row]]:
        """Have the sampled clients train, and return the rows of ``driver.visit``. It must not change the group."""
        args, group, cost, each = self.driver.args, self.group, self.cost, self.downloads(sampled)
        visits_clients = overrides(group, ParameterServerGroup, 'aggregate', 'sync')
        self._gathered = gathered = None if visits_clients else Gathered(group.upload_chain())
        cost.download = float(np.sum(each))
        if args.client.sampler and polls(args) and len(sampled) > group.cohort_size():
            cost.upload, cost.seconds = len(sampled) * LOSS_BYTES, self.clock.polling(sampled, each)
            sampled, each = worst_served(self.driver, sampled), 0  # the cohort has the model already
        self._cohort, self._waited = self.clock.reporting(sampled, each, self.number, self._clock_seed())
        cost.dropped = len(sampled) - len(self._cohort)
        broadcast = replace(group.broadcast, message=group.message_to(self._cohort))
        rows = self.driver.visit(self._cohort, 'train', {'lr': lr}, splits, gathered, broadcast)
        self._ended = 0 if gathered is None else self._last_arrival(sampled, each, self._waited, gathered.by_model)
        return rows

    def close(self) -> None:
        """Aggregate, and end with ``group.close_round``."""
        upload = self._close(self._cohort, self._gathered)
        self.cost.upload += upload
        self.cost.figures |= {} if self._gathered is None else self._gathered.figures
        self.cost.seconds += self._ended or self._waited + self.clock.uploading(upload / max(len(self._cohort), 1))

    def downloads(self, client_ids: list[int]) -> Any:
        """The bytes that these clients get, as the clock takes them: an array of each one's if they may differ."""
        group = self.group
        own_messages = overrides(group, ParameterServerGroup, 'message_for', 'message_to')
        if group.model_specs or group.uneven_downloads or own_messages:
            return np.array([group.download_bytes([client_id]) for client_id in client_ids])
        return group.download_bytes(client_ids)

    def _last_arrival(self, sampled: list[int], download: Any, waited: float, by_model: dict[int, Gathered]) -> float:
        """If clients have different models, the seconds until the last upload is in; otherwise 0."""
        if not by_model:
            return 0
        seconds = dict(zip(sampled, self.clock.training(sampled, download, self.number), strict=True))
        late = waited if waited == self.driver.args.client.timing.deadline else 0
        return max(
            float(max(late, *map(seconds.__getitem__, x.client_ids)))
            + self.clock.uploading(x.nbytes / len(x.client_ids))
            for x in by_model.values()
        )

    def _clock_seed(self) -> int:
        """The seed of stragglers and drop-outs. If it were known, one client's joining would decide who else drops."""
        return (
            int(self.group.round_keys.rng(self.number, 'clock').integers(2**63))
            if self.driver.args.group.privacy is not None
            else self.driver.args.seed
        )

    def _sample(self) -> list[int]:
        driver = self.driver
        if not overrides(self.group, ParameterServerGroup, 'sample'):
            return self.group.sample(self.number)
        with driver.stops.held():  # its own may change the group, so a round that is played again does not ask again
            if 'sampled' not in driver.memo:
                driver.memo['sampled'] = list(self.group.sample(self.number)), get_generators()
                driver.federation.clients.save()
                driver.store.keep_round()
        sampled, generators = driver.memo['sampled']
        set_generators(generators)
        return sampled

    def _close(self, cohort: list[int], gathered: Gathered | None) -> int:
        """Aggregate and broadcast; returns the bytes uploaded. Without ``gathered``, the group visits its clients."""
        group = self.group
        may_shrink = self.clock.can_drop or self.driver.args.client.availability
        enough = bool(cohort) and not (may_shrink and self.too_few(cohort))
        if enough and gathered is None:
            return self._aggregate_by_own_rule(cohort)
        if cohort or not overrides(group, ParameterServerGroup, 'aggregate'):
            group.close_round(
                gathered if enough and gathered is not None else Gathered(group.upload_chain()), self.number
            )
        return 0 if gathered is None else gathered.nbytes

    def too_few(self, cohort: Sequence[int]) -> bool:
        """Whether the rule cannot work on these clients' updates, which is then logged."""
        try:
            self.group.upload_chain().check_count(len(cohort))
        except ConfigError:
            self.driver.logger.logging(
                f'Round {self.number}: {len(cohort)} updates are too few for the rule; the model stays.'
            )
            return True
        return False

    def _aggregate_by_own_rule(self, cohort: list[int]) -> int:
        group = self.group
        group.broadcast.trained = set(cohort)
        told = {'participant_ids': cohort} if 'participant_ids' in inspect.signature(group.aggregate).parameters else {}
        with group.following():
            upload = group.aggregate(self.number, **told)
        group.check_finite(self.number)
        return upload or 0
