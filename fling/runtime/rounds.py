"""Round strategies: who trains from which model, and when the server moves."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

from fling.aggregation.gathered import Gathered
from fling.component.group import ParameterServerGroup
from fling.component.scoring import overrides
from fling.runtime.chunks import Row
from fling.runtime.driver import Driver
from fling.utils.errors import ConfigError
from fling.utils.streams import get_generators, set_generators


class Round(ABC):
    """One way to play a round. A group names its own in ``round_strategy``.

    A new one is made for each round; what it must remember goes into ``driver.memo``.
    """

    def __init__(self, driver: Driver) -> None:
        self.driver, self.group, self.number = driver, driver.group, driver.round

    @abstractmethod
    def play(self, lr: float, test_before: bool) -> tuple[list[Row], dict[str, float]]:
        """Have clients train by ``driver.visit`` inside ``driver.undoable()``, and end with ``group.close_round``.

        Args:
            lr: The round's learning rate.
            test_before: Whether the trained models are to be scored before the aggregation.

        Returns:
            The clients' training rows, and further figures to log under ``train``.
        """


class SynchronousRound(Round):
    """A cohort starts from the latest model, and the server waits for all of it, or until the deadline."""

    def play(self, lr: float, test_before: bool) -> tuple[list[Row], dict[str, float]]:
        driver, group, clock = self.driver, self.group, self.driver.clock
        visits_clients = overrides(group, ParameterServerGroup, 'aggregate', 'sync')
        gathered, splits = None if visits_clients else Gathered(group.upload_chain()), driver.splits * test_before
        with driver.undoable():
            sampled = self._sample()
            download = group.download_bytes(sampled)
            cohort, waited = clock.reporting(sampled, download, self.number, self._luck())
            broadcast = replace(group.broadcast, message=group.message_to(cohort))
            rows = driver.visit(cohort, 'train', {'lr': lr}, splits, gathered, broadcast)
            idle = sorted(set(driver.everyone) - set(cohort)) if splits and driver.federation.personalized else []
            idle_rows = driver.visit(idle, splits=splits)
        driver.memo.pop('sampled', None)
        for split in splits:
            driver.log_clients(
                f'before_aggregation_{split}', sorted(rows[split] + idle_rows[split], key=lambda x: x[0])
            )
        upload = self._close(cohort, gathered)
        if driver.private:
            return [], {}
        driver.memo['time'] = driver.memo.get('time', 0) + waited + clock.uploading(upload / max(len(cohort), 1))
        figures = {
            'trans_cost(MB)': upload / 1e6,
            'download(MB)': download / 1e6,
            'simulated_time(s)': driver.memo['time'],
        }
        return rows['train'], figures | ({'dropped_clients': len(sampled) - len(cohort)} if clock.can_drop else {})

    def _luck(self) -> int:
        """The seed of stragglers and drop-outs. If it were known, one client's joining would decide who else drops."""
        driver = self.driver
        return int(driver.keys.rng(self.number, 'clock').integers(2**63)) if driver.private else driver.args.seed

    def _sample(self) -> list[int]:
        driver, count = self.driver, len(self.driver.everyone)
        if driver.private:  # each client joins on its own and in secret, as the accountant assumes
            rng = driver.keys.rng(self.number, 'cohort')
            return sorted(
                rng.choice(count, rng.binomial(count, driver.args.client.sample_rate), replace=False).tolist()
            )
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
        driver, group = self.driver, self.group
        enough = bool(cohort) and not (driver.clock.can_drop and self._too_few(cohort))
        if enough and gathered is None:
            return self._aggregate_by_own_rule(cohort)
        if cohort or not overrides(group, ParameterServerGroup, 'aggregate'):
            key = driver.keys.spend(self.number) if driver.private else b''
            taken = gathered if enough and gathered is not None else Gathered(group.upload_chain())
            group.close_round(taken, self.number, key)
        return 0 if gathered is None else gathered.nbytes

    def _too_few(self, cohort: Sequence[int]) -> bool:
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
