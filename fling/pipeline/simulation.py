"""The one round loop. A pipeline is a subclass that changes a step of it."""

import contextlib
import inspect
import math
import shlex
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fling.aggregation.privacy import epsilon
from fling.component.exchange import Gathered
from fling.component.group import ParameterServerGroup
from fling.component.scoring import overrides
from fling.config.resolve import starting
from fling.engine.process import device_of
from fling.pipeline.run import Run
from fling.runtime import scores
from fling.runtime.buffered import buffered_round
from fling.runtime.chunks import Row
from fling.runtime.clock import Clock
from fling.runtime.guard import check_config_kept
from fling.runtime.private_dispatch import PrivateDispatcher
from fling.runtime.progress import describe
from fling.utils.direction import higher_is_better
from fling.utils.errors import ConfigError
from fling.utils.nested import flatten
from fling.utils.scheduler import LRScheduler
from fling.utils.streams import get_generators, seeded, set_generators


class Simulation(PrivateDispatcher):
    """``Simulation(args, seed).run()``, or ``play_round()`` by hand and then ``close()``."""

    def __init__(self, args: Mapping[str, Any], seed: int | None = None) -> None:
        super().__init__(*starting(args, seed))
        self.scheduler = LRScheduler(self.args.learn.optimizer.lr, self.args.learn.scheduler)
        self.clock = Clock(self.args, self.group.trained_samples(self.federation.roster.train_sets.sizes))
        self.everyone = range(self.args.client.client_num)
        self.latest: dict[str, dict[str, float]] = {}
        """What was last logged under each prefix."""
        self._config = flatten(self.args)

    def run(self) -> Run:
        """Play the remaining rounds, and close. Ctrl-C, SIGTERM and SIGHUP save the finished rounds first."""
        with self.stops.caught(), contextlib.closing(self):
            with self.reporting_failure():
                while self.round < self.args.learn.global_eps and not self._out_of_patience():
                    self.play_round()
                    self.checkpoint_if_due()
                self.checkpoint()
                self.store.compact()
                with self.stops.allowed():
                    self.conclude()
                    self.record_file_digests(wait=True)
                self.logger.add_row({'status': 'finished', 'step': self.round - 1})
            self.progress.close()
            self._say_summary()
        return Run(self.folder.path)

    def play_round(self) -> None:
        """Train, test if it is due, aggregate, and log. A round that was stopped in its last test goes on there."""
        learn, started = self.args.learn, time.perf_counter()
        untested = self.memo.get('untested')
        due = bool(untested) or self.round % self.args.other.test_freq == 0 or self.round == learn.global_eps - 1
        places = learn.test_place if due else ()
        self.progress.advance(self.round)
        with self.runtime.applied(device_of(self.args)):
            if untested:
                self.latest, started = untested['latest'], started - untested['seconds']
            else:
                with seeded(self.args.seed, 'round', self.round):
                    self.train_round(self.scheduler.get_lr(self.round), 'before_aggregation' in places)
                    self.federation.clients.put_to_rest()
                self.store.keep_round()
            trained = time.perf_counter()
            if 'after_aggregation' in places:
                seconds = 0.0 if self.private else trained - started
                self.memo['untested'] = {'latest': dict(self.latest), 'seconds': seconds}
                if self.private:  # or the stored key would give the noise of the model whose scores are logged
                    self.checkpoint()
                with seeded(self.args.seed, 'test', self.round), self.undoable(logs=True):
                    self.test_after_aggregation()
                del self.memo['untested']
        check_config_kept(self._config, self.args, 'your code')
        if due:
            self.memo['tested'] = self.round + 1
        if places:
            self._watch_validation()
        self.store.keep_round()
        ended = time.perf_counter()
        if not self.private:
            self.log('time', {'round(s)': ended - started, 'train(s)': trained - started, 'test(s)': ended - trained})
        self.round += 1
        with self.undoable():  # where a signal that came during the aggregation takes effect
            self.progress.round_done(self.round, self._headline(tested=bool(places)), bool(places))

    # The steps that pipelines change.

    def train_round(self, lr: float, test_before: bool) -> None:
        """Train a cohort, and aggregate."""
        group = self.group
        group.broadcast.round = self.round
        rows, figures = buffered_round(self) if group.asynchronous else self._synchronous_round(lr, test_before)
        privacy = self.args.group.privacy
        if privacy is None:
            self.log('train', {**scores.pooled(rows), 'lr': lr, **figures})
            self.logger.add_row(scores.client_table('train', self.round, rows))
        else:  # clients' metrics, and even their number, would escape without noise
            rate, rounds = self.args.client.sample_rate, self.round + 1
            spent = epsilon(privacy.noise_multiplier, rate, rounds, privacy.delta, privacy.accountant)
            self.log('train', {'epsilon': math.inf if 'guessable noise' in self.memo else spent, 'lr': lr})

    def _synchronous_round(self, lr: float, test_before: bool) -> tuple[list[Row], dict[str, float]]:
        group = self.group
        gathered = None if overrides(group, ParameterServerGroup, 'aggregate', 'sync') else Gathered(group.rules())
        splits = self._splits() if test_before else ()
        with self.undoable():
            sampled = self._sample()
            download = group.download_bytes(sampled)
            cohort, waited = self.clock.reporting(sampled, download, self.round, self._luck())
            shared = replace(group.broadcast, message=group.message_to(cohort))
            rows = self.visit(cohort, 'train', {'lr': lr}, splits, gathered, shared)
            idle = sorted(set(self.everyone) - set(cohort)) if test_before and self.federation.personalized else []
            idle_rows = self.visit(idle, splits=splits)
        self.memo.pop('sampled', None)
        for split in splits:
            self.log_clients(f'before_aggregation_{split}', sorted(rows[split] + idle_rows[split], key=lambda x: x[0]))
        upload = self._close_round(cohort, gathered)
        if self.private:
            return [], {}
        self.memo['time'] = self.memo.get('time', 0) + waited + self.clock.uploading(upload / max(len(cohort), 1))
        figures = {
            'trans_cost(MB)': upload / 1e6,
            'download(MB)': download / 1e6,
            'simulated_time(s)': self.memo['time'],
        }
        return rows['train'], figures | ({'dropped_clients': len(sampled) - len(cohort)} if self.clock.can_drop else {})

    def _luck(self) -> int:
        """The seed of stragglers and drop-outs. If it were known, one client's joining would decide who else drops."""
        return int(self.group._keys.rng(self.round, 'clock').integers(2**63)) if self.private else self.args.seed

    def _sample(self) -> list[int]:
        """A group's own ``sample`` may change the group, so a round that is played again does not call it again."""
        if not overrides(self.group, ParameterServerGroup, 'sample'):
            return self.group.sample(self.round)
        with self.stops.held():
            if 'sampled' not in self.memo:
                self.memo['sampled'] = list(self.group.sample(self.round)), get_generators()
                self.federation.clients.put_to_rest()
                self.store.keep_round()
        sampled, generators = self.memo['sampled']
        set_generators(generators)
        return sampled

    def _close_round(self, cohort: list[int], gathered: Gathered | None) -> int:
        """Aggregate and broadcast; returns the bytes uploaded. Without ``gathered``, the group visits its clients."""
        group = self.group
        enough = bool(cohort) and not (self.clock.can_drop and self._too_few(cohort))
        if enough and gathered is None:
            return self._aggregate_by_own_rule(cohort)
        if cohort or not overrides(group, ParameterServerGroup, 'aggregate'):
            group.close_round(gathered if enough and gathered is not None else Gathered(group.rules()), self.round)
        return 0 if gathered is None else gathered.nbytes

    def _too_few(self, cohort: Sequence[int]) -> bool:
        try:
            self.group.rules().check_count(len(cohort))
        except ConfigError:
            self.logger.logging(f'Round {self.round}: {len(cohort)} updates are too few for the rule; the model stays.')
            return True
        return False

    def _aggregate_by_own_rule(self, cohort: list[int]) -> int:
        group = self.group
        group.broadcast.trained = set(cohort)
        told = {'participant_ids': cohort} if 'participant_ids' in inspect.signature(group.aggregate).parameters else {}
        with group.following():
            upload = group.aggregate(self.round, **told)
        group.check_finite(self.round)
        return upload or 0

    def test_after_aggregation(self) -> None:
        """Score the global model if there is one, and the clients' models wherever they are asked for."""
        personalized, weights = self.federation.personalized, self.group.eval_weights()
        if weights is not None:
            self.log('global_test' if personalized else 'after_aggregation_test', self.score_global(weights))
        elif not personalized:
            raise ConfigError(
                'group.aggregation_parameters: your code keeps some tensors private, so there is no global model to '
                'score; select the shared ones with this key, or use personalized_model_pipeline'
            )
        splits = [split for split in self._splits() if personalized or split == 'val']
        for split, rows in self.visit(self.everyone if splits else (), splits=splits).items():
            self.log_clients(f'after_aggregation_{split}', rows)

    def conclude(self) -> None:
        """Runs after the last round and its checkpoint."""

    # What those steps are made of.

    def log(self, prefix: str, figures: Mapping[str, float], step: int | None = None) -> None:
        self.latest[prefix] = dict(figures)
        self.logger.add_scalars_dict(prefix, figures, self.round if step is None else step)

    def log_clients(self, prefix: str, rows: Sequence[Row], step: int | None = None) -> None:
        """Log scores of clients: their summary, and each client's own."""
        step = self.round if step is None else step
        self.log(prefix, scores.summarize(rows), step)
        self.logger.add_row(scores.client_table(prefix, step, rows))

    def _splits(self) -> tuple[str, ...]:
        return ('test', 'val') if self.args.client.val_frac else ('test',)

    def _scores(self, split: str) -> dict[str, float]:
        """The latest scores on a split: after aggregation if those are taken."""
        return self.latest.get(f'after_aggregation_{split}') or self.latest.get(f'before_aggregation_{split}', {})

    def _headline(self, tested: bool) -> dict[str, float]:
        loss = {name: x for name, x in self.latest['train'].items() if name == 'train_loss'}
        first = list(self._scores('test').items())[:1] if tested else []
        return (loss or dict(list(self.latest['train'].items())[:1])) | dict(first)

    def _watch_validation(self) -> None:
        """Count the tests since the first validation metric was last at its best."""
        for name, value in list(self._scores('val').items())[:1]:
            merit = value if higher_is_better(name) else -value
            improved = merit > self.memo.get('best', -math.inf)
            self.memo |= {'best': merit, 'stale': 0} if improved else {'stale': self.memo.get('stale', 0) + 1}

    def _out_of_patience(self) -> bool:
        return self.memo.get('stale', 0) >= (self.args.learn.patience or math.inf)

    def _say_summary(self) -> None:
        early = ', as validation had stopped improving' if self.round < self.args.learn.global_eps else ''
        took = '' if self.private else f' ({self.progress.elapsed()})'
        self.logger.logging(f'Finished after {self.round} rounds{early}{took}.')
        for prefix, figures in self.latest.items():
            shown = {name: x for name, x in figures.items() if name.startswith(('test_', 'val_'))}
            shown = {name: x for name, x in shown.items() if '_loss_' not in name}
            if shown:
                self.logger.logging(f'  {prefix}: {describe(shown)}')
        self.logger.logging(f'See the curves with: tensorboard --logdir {shlex.quote(str(self.folder.path))}')
