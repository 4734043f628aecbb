"""The one round loop. A pipeline is a subclass that changes a step of it."""

import functools
import inspect
import math
import shlex
import shutil
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from fling.aggregation.privacy import epsilon
from fling.component.chunks import Call, Row, run_chunk, score_slice
from fling.component.exchange import Gathered
from fling.component.group import ParameterServerGroup
from fling.component.guard import check_config_kept
from fling.component.scoring import overrides
from fling.component.server import BaseServer
from fling.component.shared import Shared
from fling.component.tasks import choose_test_plan
from fling.engine.modules import instantiate
from fling.engine.plan import Plan, cut
from fling.engine.process import Runtime, device_of
from fling.engine.readings import Backlog
from fling.pipeline import scores
from fling.pipeline.buffered import buffered_round
from fling.pipeline.clock import Clock
from fling.pipeline.progress import Progress, describe
from fling.pipeline.run import Run
from fling.pipeline.session import Session
from fling.utils.direction import higher_is_better
from fling.utils.errors import ConfigError
from fling.utils.nested import flatten
from fling.utils.scheduler import LRScheduler
from fling.utils.streams import seeded
from fling.utils.weights import Weights

_SLICES = 16  # at most this many tasks score the global model
_SLICE_BATCHES = 4  # and each has at least this many batches


class Simulation(Session):
    """``Simulation(args, seed).run()``, or ``play_round()`` by hand and then ``close()``."""

    def __init__(self, args: Mapping[str, Any], seed: int = 0) -> None:
        super().__init__(args, seed)
        self.scheduler = LRScheduler(self.args.learn.optimizer.lr, self.args.learn.scheduler)
        self.clock = Clock(self.args, self.group.trained_samples(self.federation.roster.train_sets.sizes))
        self.everyone = range(self.args.client.client_num)
        self.latest: dict[str, dict[str, float]] = {}
        """What was last logged under each prefix."""
        self._disk_announced = self.args.group.privacy is not None  # its moment would tell that somebody took part
        self._config = flatten(self.args)

    @functools.cached_property
    def progress(self) -> Progress:
        progress = Progress(self.round, self.args.learn.global_eps, self.args.other.quiet)
        self._exit.callback(progress.close)
        return progress

    @functools.cached_property
    def test_plan(self) -> Plan:
        probe = self.federation.clients.copy_of(0)
        with Runtime(1).applied(probe.device):
            return choose_test_plan(probe, len(self.everyone), self.plan)

    def run(self) -> Run:
        """Play the remaining rounds, and close."""
        try:
            with self.reporting_failure():
                while self.round < self.args.learn.global_eps and not self._out_of_patience():
                    self.play_round()
                    self.checkpoint_if_due()
                self.checkpoint()
                self.store.compact()
                self.conclude()
                self.logger.add_row({'status': 'finished', 'step': self.round - 1})
            self.progress.close()
            self._say_summary()
        finally:
            self.close()
        return Run(self.folder.path)

    def play_round(self) -> None:
        """Train, test if it is due, aggregate, and log."""
        learn, started = self.args.learn, time.perf_counter()
        due = self.round % self.args.other.test_freq == 0 or self.round == learn.global_eps - 1
        places = learn.test_place if due else ()
        self.progress.advance(self.round)
        with seeded(self.args.seed, 'round', self.round), self.runtime.applied(device_of(self.args)):
            self.train_round(self.scheduler.get_lr(self.round), 'before_aggregation' in places)
            self.federation.clients.put_to_rest()
            trained = time.perf_counter()
            if 'after_aggregation' in places:
                self.test_after_aggregation()
        check_config_kept(self._config, self.args, 'your code')
        if due:
            self.memo['tested'] = self.round + 1
        if places:
            self._watch_validation()
        self.store.keep_round()
        ended = time.perf_counter()
        self.log('time', {'round(s)': ended - started, 'train(s)': trained - started, 'test(s)': ended - trained})
        self.round += 1
        self.progress.round_done(self.round, self._headline(tested=bool(places)), bool(places))

    # The steps that pipelines change.

    def train_round(self, lr: float, test_before: bool) -> None:
        """Train a cohort, and aggregate."""
        group = self.group
        group.shared.round = self.round
        rows, figures = buffered_round(self) if group.asynchronous else self._synchronous_round(lr, test_before)
        privacy = self.args.group.privacy
        if privacy is None:
            self.log('train', {**scores.pooled(rows), 'lr': lr, **figures})
            self.logger.add_row(scores.client_table('train', self.round, rows))
        else:  # clients' metrics, and even their number, would escape without noise
            rate, rounds = self.args.client.sample_rate, self.round + 1
            spent = epsilon(privacy.noise_multiplier, rate, rounds, privacy.delta, privacy.accountant)
            self.log('train', {'epsilon': spent, 'lr': lr})

    def _synchronous_round(self, lr: float, test_before: bool) -> tuple[list[Row], dict[str, float]]:
        group = self.group
        gathered = None if overrides(group, ParameterServerGroup, 'aggregate', 'sync') else Gathered(group.rules())
        splits = self._splits() if test_before else ()
        with self.undoable():
            sampled = group.sample(self.round)
            download = group.download_bytes(sampled)
            cohort, waited = self.clock.reporting(sampled, download, self.round)
            shared = replace(group.shared, message=group.message_to(cohort))
            rows = self.visit(cohort, 'train', {'lr': lr}, splits, gathered, shared)
            idle = sorted(set(self.everyone) - set(cohort)) if test_before and self.federation.personalized else []
            idle_rows = self.visit(idle, splits=splits)
        for split in splits:
            self.log_clients(f'before_aggregation_{split}', sorted(rows[split] + idle_rows[split], key=lambda x: x[0]))
        upload = self._close_round(cohort, gathered)
        self.memo['time'] = self.memo.get('time', 0) + waited + self.clock.uploading(upload / max(len(cohort), 1))
        figures = {
            'trans_cost(MB)': upload / 1e6,
            'download(MB)': download / 1e6,
            'simulated_time(s)': self.memo['time'],
        }
        return rows['train'], figures | ({'dropped_clients': len(sampled) - len(cohort)} if self.clock.can_drop else {})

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
        group.shared.trained = set(cohort)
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

    def visit(
        self,
        client_ids: Sequence[int],
        task_name: str | None = None,
        keywords: Mapping[str, Any] | None = None,
        splits: Sequence[str] = (),
        gathered: Gathered | None = None,
        shared: Shared | None = None,
    ) -> dict[str, list[Row]]:
        """Have clients do a task and then evaluate; their uploads go to ``gathered``. Rows come in the order of ids."""
        rows: dict[str, list[Row]] = {name: [] for name in (task_name, *splits) if name}
        if not client_ids:
            return rows
        self.federation.clients.put_to_rest()
        sizes = self.federation.roster.train_sets.sizes[list(client_ids)].tolist()
        plan = self.plan if task_name else self.test_plan
        chunks = [[client_ids[position] for position in chunk] for chunk in cut(sizes, plan, bool(task_name))]
        rules, backlog = None if gathered is None else gathered.rules, Backlog(device_of(self.args))
        shared = replace(shared or self.group.shared)
        call = Call(shared, plan, self.runtime, task_name, keywords or {}, splits, rules, backlog)

        def take(more: Mapping[str, list[Row]], states: Mapping[int, bytes]) -> None:
            for name in more:
                rows[name] += more[name]
            for client_id, state in states.items():
                self._announce_disk(len(state))
                self.store.put(client_id, state)

        tasks = ([(client_id, self.store.get(client_id)) for client_id in chunk] for chunk in chunks)
        for done, reply in enumerate(self.launcher.map(run_chunk, call, tasks, len(chunks), self.runtime.threads), 1):
            backlog.add(functools.partial(take, reply.rows, reply.states))
            if gathered is not None and reply.bundle is not None:
                gathered.add(reply.bundle)
            if task_name == 'train':
                self.progress.advance(self.round + done / len(chunks))
        backlog.clear()
        return {name: sorted(some, key=lambda row: row[0]) for name, some in rows.items()}

    def score_global(self, weights: Weights) -> dict[str, float]:
        """The server's metrics for these weights. Unless its class has its own ``test``, the workers share the work."""
        server = self.group.server
        if overrides(server, BaseServer, 'test'):
            return server.test(instantiate(self.group.shared.blueprint.model, weights)) or {}
        size, batch = len(server.test_dataset), self.args.learn.test_batch_size
        length = batch * max(_SLICE_BATCHES, math.ceil(size / batch / _SLICES))
        bounds = [(start, min(start + length, size)) for start in range(0, size, length)]
        server._drop_caches()
        stackable = self.group.shared.blueprint.model if self.plan.scores_alone else None
        common = (type(server), {**vars(server), 'glob_dict': {}, '_stackable': stackable}, weights, self.runtime)
        results = self.launcher.map(score_slice, common, bounds, len(bounds), self.runtime.threads)
        return scores.pooled([(0, stop - start, x) for (start, stop), x in zip(bounds, results, strict=True)])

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

    def _announce_disk(self, state_bytes: int) -> None:
        """Once the first client's state is known: what all that will ever be sampled are going to take."""
        if self._disk_announced:
            return
        self._disk_announced = True
        client = self.args.client
        sampled = client.client_num * (1 - (1 - client.sample_rate) ** self.args.learn.global_eps)
        need, free = state_bytes * max(sampled, 1), shutil.disk_usage(self.folder.path).free
        self.logger.logging(
            f'Each client keeps {state_bytes / 1e6:.3g} MB: about {need / 1e6:,.1f} MB on disk in the end, and up to '
            f'twice that before then; {free / 1e6:,.0f} MB are free{"" if 2 * need < free else ", too few"}.'
        )

    def _say_summary(self) -> None:
        early = ', as validation had stopped improving' if self.round < self.args.learn.global_eps else ''
        self.logger.logging(f'Finished after {self.round} rounds{early} ({self.progress.elapsed()}).')
        for prefix, figures in self.latest.items():
            shown = {name: x for name, x in figures.items() if name.startswith(('test_', 'val_'))}
            shown = {name: x for name, x in shown.items() if '_loss_' not in name}
            if shown:
                self.logger.logging(f'  {prefix}: {describe(shown)}')
        self.logger.logging(f'See the curves with: tensorboard --logdir {shlex.quote(str(self.folder.path))}')
