"""The one round loop. A pipeline is a subclass that changes a step of it."""

import contextlib
import math
import sqlite3
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fling.component.group import ParameterServerGroup
from fling.component.group.privacy import ClientPrivacy
from fling.config.resolve import starting
from fling.engine.process import device_of
from fling.pipeline.run import Run
from fling.runtime.callbacks import BestModel, Callback, EarlyStopping, as_callback, describe
from fling.runtime.driver import Driver
from fling.runtime.guard import KeptConfig
from fling.runtime.rounds import SynchronousRound
from fling.runtime.trackers import trackers_for
from fling.utils.console import quoted
from fling.utils.errors import ConfigError, DivergedError, FlingError, full_disk, shortage
from fling.utils.logger import client_table
from fling.utils.monitor import pooled
from fling.utils.overriding import overrides
from fling.utils.streams import seeded


class Simulation(Driver):
    """A run of the built-in round loop. Subclasses change ``train_round``, ``test_after_aggregation`` or ``conclude``.

    Args:
        args: The config.
        seed: By default the config's ``seed``, or 0.
        callbacks: ``Callback``s, or functions of (round, figures) that return true to stop the run.

    Example:
        ``run = Simulation(config, seed=0).run()``; or call ``play_round()`` yourself, and then ``close()``.
    """

    def __init__(self, args: Mapping[str, Any], seed: int | None = None, callbacks: Iterable[Any] = ()) -> None:
        given = list(map(as_callback, callbacks if isinstance(callbacks, Iterable) else [callbacks]))
        args, seed = starting(args, seed)
        trackers = trackers_for(args)
        super().__init__(args, seed)
        for tracker in trackers:  # for a run whose rounds are played by hand
            self._exit.callback(tracker.on_end, self, {})
        patience: list[Callback] = [EarlyStopping()] if self.args.learn.patience else []
        self._best = BestModel()
        self.callbacks = [*patience, self.progress, *trackers, *given]
        self.stopped_by = next((x for x in patience if x.on_round_end(self, {})), None)
        """The callback that has asked to end the run, if one has."""
        self._config = KeptConfig(self.args)

    def run(self) -> Run:
        """Play the remaining rounds, and close. Ctrl-C, SIGTERM and SIGHUP save the finished rounds first."""
        with self.stops.caught(), contextlib.closing(self), contextlib.ExitStack() as ending:
            with self._reporting_failure():
                for callback in self.callbacks:
                    callback.on_start(self)
                    ending.callback(self._end, callback)
                while self.round < self.args.learn.global_eps and not self.stopped_by:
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
        self.progress.advance(self.round)
        with self.runtime.applied(device_of(self.args)):
            if untested:
                self.latest, started = untested['latest'], started - untested['seconds']
                self.figures = untested.get('figures', {})
            else:
                with seeded(self.args.seed, 'round', self.round):
                    self.train_round(
                        self.scheduler.get_lr(self.round), due and 'before_aggregation' in learn.test_place
                    )
                    self.federation.clients.save()
                self.store.keep_round()
            trained = time.perf_counter()
            if due:
                self._test(0.0 if self.private else trained - started)
        self._config.check('your code')
        self.kept_datasets.check(all_of_them=False)
        ended = time.perf_counter()
        if not self.private:
            self.log('time', {'round(s)': ended - started, 'train(s)': trained - started, 'test(s)': ended - trained})
        self.round += 1
        self._call_back()
        if self.stopped_by and not due:  # the last round is always tested
            self.round -= 1
            with self.runtime.applied(device_of(self.args)):
                self._test(0.0)
            self.round += 1
            self._best.on_round_end(self, self.figures)

    # The steps that pipelines change.

    def train_round(self, lr: float, test_before: bool) -> None:
        """Train a cohort at the rate ``lr``, score its models if ``test_before``, and aggregate."""
        self.group.broadcast.round = self.round
        rows, figures = (self.group.round_strategy or SynchronousRound)(self).play(lr, test_before)
        if self.accounts:  # the clients have reported nothing but their counts of steps
            self.group.round_keys.spend(self.round)
            spent, delta = self.accounts.epsilon(self.memo), self.accounts.delta
            self.log('train', {'epsilon': spent, 'delta': delta, 'lr': lr, **figures})
        elif not self.private:
            self.log('train', {**pooled(rows), 'lr': lr, **figures})
            self.logger.add_row(client_table('train', self.round, rows))
        else:  # clients' metrics, and even their number, would escape without noise
            spent = math.inf if 'guessable noise' in self.memo else ClientPrivacy(self.args).epsilon(self.round + 1)
            clip = {} if self.group.adapted_clip is None else {'clip': self.group.adapted_clip}
            self.log('train', {'epsilon': spent, 'lr': lr, **clip})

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
        for name, (spec, its_weights) in self.group.eval_models().items():
            self.log(f'{name}_test', self.score_global(its_weights, spec))
        splits = [split for split in self.splits if personalized or split == 'val']
        for split, rows in self.visit(self.everyone if splits else (), splits=splits, own_models=personalized).items():
            self.log_clients(f'after_aggregation_{split}', rows)
        if self.unseen:
            self.log_clients('unseen_test', self.visit(self.unseen, splits=['test'], own_models=personalized)['test'])

    def conclude(self) -> None:
        """Runs after the last round and its checkpoint."""

    def _test(self, seconds_trained: float) -> None:
        """The tests after a round's aggregation. If they are cut short, the saved run knows to repeat them."""
        scored = 'after_aggregation' in self.args.learn.test_place
        if scored or overrides(self.group, ParameterServerGroup, 'before_test'):
            self.memo['untested'] = {
                'latest': dict(self.latest),
                'figures': dict(self.figures),
                'seconds': seconds_trained,
            }
            if self.private:  # or the stored key would give the noise of the model whose scores are logged
                self.checkpoint()
            with seeded(self.args.seed, 'test', self.round), self.undoable(logs=True):
                self.group.before_test(self.survey)
                if scored:
                    self.test_after_aggregation()
            del self.memo['untested']
        self.memo['tested'] = self.round + 1
        self.store.keep_round()

    def _call_back(self) -> None:
        """The best model is noted first. A signal that came during the aggregation takes effect after that."""
        figures, self.figures = self.figures, {}
        self._best.on_round_end(self, figures)
        with self.undoable():
            for callback in self.callbacks:
                if callback.on_round_end(self, figures):
                    self.stopped_by = self.stopped_by or callback

    @contextlib.contextmanager
    def _reporting_failure(self) -> Iterator[None]:
        """Record a divergence, and say how a run that was cut short goes on."""
        how = f'`fling resume {quoted(self.folder.path)}` continues it'
        try:
            yield
        except DivergedError as error:
            self.logger.add_row({'status': 'diverged', 'step': self.round, 'message': str(error)})
            raise
        except KeyboardInterrupt as error:
            self._undo_and_save(error)
            self.logger.logging(f'Interrupted in round {self.round}; {how}.')
            raise
        except Exception as error:
            if words := full_disk(error) or (isinstance(error, sqlite3.OperationalError) and str(error)):
                raise FlingError(f'cannot write the run ({words}); once there is room, {how}') from None
            cause = f'not recorded under {self._privacy_key}' if self.private else f'{type(error).__name__}: {error}'
            self.logger.add_row({'status': 'failed', 'step': self.round, 'message': cause})
            if lack := shortage(error):
                raise lack from None
            raise

    def _end(self, callback: Callback) -> None:
        callback.on_end(self, self.figures)

    def _say_summary(self) -> None:
        why = 'validation had stopped improving' if isinstance(self.stopped_by, EarlyStopping) else 'a callback asked'
        early = f', as {why}' if self.round < self.args.learn.global_eps else ''
        took = '' if self.private else f' ({self.progress.elapsed()})'
        self.logger.logging(f'Finished after {self.round} rounds{early}{took}.')
        for prefix, figures in self.latest.items():
            shown = {name: x for name, x in figures.items() if name.startswith(('test_', 'val_'))}
            shown = {name: x for name, x in shown.items() if '_loss_' not in name}
            if shown:
                self.logger.logging(f'  {prefix}: {describe(shown)}')
        if self.memo.get('best weights') is not None:
            self.logger.logging(
                f"The model of round {self.memo['best round']} was the best on validation: run.model('best')."
            )
        self.logger.logging(f'See the curves with: tensorboard --logdir {quoted(self.folder.path)}')
