"""A run's life around its rounds: starting or continuing it, checkpoints, and closing it."""

import contextlib
import functools
import gc
import json
import time
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

from fling.aggregation.round_keys import SeededKeys
from fling.component.faults.wiring import check_trials
from fling.component.server.client_scoring import appoint_stand_in
from fling.config.code import Code
from fling.config.dicts import as_json
from fling.config.recorded import Recorded
from fling.config.resolve import resolve_config
from fling.config.upstream import over_defaults
from fling.dataset.privacy import is_private, privacy_key
from fling.dataset.upgrade import keep_earlier_split
from fling.engine.heap import keeping_memory, returning_large_tensors
from fling.engine.plan import Plan, cut
from fling.engine.process import Runtime, device_of, devices_of
from fling.launcher import open_launcher, usable_cores
from fling.runtime import inputs
from fling.runtime.accounts import SampleAccounts
from fling.runtime.capacity import check_updates_fit
from fling.runtime.dispatch import Dispatcher
from fling.runtime.engine_log import PrivateEngineLog, RunEngineLog
from fling.runtime.federation import Federation
from fling.runtime.folder import RunFolder
from fling.runtime.guard import KeptDatasets
from fling.runtime.introduction import introduction
from fling.runtime.overview import log_overview
from fling.runtime.pickle_check import check_state
from fling.runtime.private_files import KeyFile, TimelessLogger
from fling.runtime.provenance import Provenance
from fling.runtime.stops import Stops
from fling.runtime.store import FILE, Store
from fling.utils.errors import ConfigError, DataError, need, shortage
from fling.utils.folders import BEST, CONFIG, read_record
from fling.utils.logger import Logger
from fling.utils.registry_utils import GROUP_REGISTRY, is_builtin

_MAX_THREADS = 16
_TURNS_WORTH_WORKERS = 200  # of clients, in the rounds that are left
_SEARCHED = 256  # clients, for one of each model
_CHECKPOINT_SHARE = 0.02  # of the run's time
_FIRST_CHECKPOINT = 1.0  # seconds of work that are not worth one
_PRIVATE_CHECKPOINTS = 10  # rounds from one to the next, since their moments must not follow the clock


class Session:
    """Everything that a run holds open. Once the constructor has returned, the first round can be played."""

    pipeline = 'generic_model_pipeline'
    """The name under which the run is recorded, and by which ``resume`` finds the pipeline."""
    personalized = False
    """Whether each client's model is scored on its own test data, whatever the algorithm."""
    defaults: ClassVar[dict[str, Any]] = {}
    """Config values that apply unless the config has its own."""

    def __init__(self, args: Mapping[str, Any], seed: int = 0) -> None:
        self.args = self.configure(args, seed)
        self._privacy, self._privacy_key = self.args.group.privacy or self.args.learn.privacy, privacy_key(self.args)
        self.private = self._privacy is not None
        """If so, nothing may be written that follows from the clients' data without noise; nor, under
        ``group.privacy``, from who took part."""
        self.round = 0
        """The number of rounds played, which is the number of the next one."""
        self.memo: dict[str, Any] = {}
        """The pipeline's own state, which checkpoints keep."""
        self.stops = Stops()
        self._best_written: int | None = None
        self._exit = contextlib.ExitStack()
        self._exit.enter_context(keeping_memory())
        try:
            self._open()
        except BaseException as error:
            self.close()
            if lack := shortage(error):
                raise lack from None
            raise
        if not gc.get_freeze_count():  # a full collection would walk all of torch, which takes as long as a small round
            gc.freeze()
            self._exit.callback(gc.unfreeze)
        self._next_checkpoint = time.monotonic() + _FIRST_CHECKPOINT

    def configure(self, args: Mapping[str, Any], seed: int) -> Any:
        """The resolved config, over the pipeline's own defaults."""
        config = resolve_config(over_defaults(self.defaults, args), seed)
        needed = self.defaults.get('group', {}).get('name')
        if needed and not issubclass(GROUP_REGISTRY[config.group.name], GROUP_REGISTRY[needed]):
            raise ConfigError(f'group.name: {self.pipeline} needs {needed!r}, not {config.group.name!r}')
        if is_private(config):
            need('dp_accounting', 'privacy'), need('cryptography', 'privacy')
        return config

    def close(self) -> None:
        """End the workers and release the run's folder. It saves no checkpoint."""
        self._exit.close()

    def _open(self) -> None:
        args, other = self.args, self.args.other
        record, earlier = None, False
        if other.resume_path and Path(other.resume_path).is_dir():
            record = read_record(Path(other.resume_path) / CONFIG)
            if not Path(other.resume_path, FILE).exists():
                raise DataError(f'{Path(other.resume_path, FILE)} is damaged or missing, so this run cannot go on')
            first_weights = Recorded(record, Path(other.resume_path)).with_paths()['other'].get('resume_path')
            other.logging_path, other.resume_path = other.resume_path, first_weights
            args.learn.threads = args.learn.threads or record['config'].get('learn', {}).get('threads')
            if earlier := 'provenance' not in record:
                keep_earlier_split(args, record['config'])
        self.federation = Federation(args, self.personalized, earlier)
        if self.federation.factory.start.spec.is_large:
            self._exit.enter_context(returning_large_tensors())
        sizes = self.federation.factory.train_sets.sizes
        self.accounts = None if args.learn.privacy is None else SampleAccounts(args, sizes)
        facts = {
            'pipeline': self.pipeline if is_builtin(type(self)) else type(self).__name__,
            'personalized': self.federation.personalized,
        }
        code, stored = Code(args, [type(self)]), Provenance.of(record or {})
        now = inputs.provenance_of(self.federation, code, complete=bool(record))
        secret = inputs.private_digest(self.federation) if self.private and self._privacy.seed is None else None
        other_data = bool(record and secret and KeyFile(Path(other.logging_path), secret).data_differs())
        changed = inputs.check_same_run(record, args, now, other_data, **facts) if record else {}
        other.allow_changed = None  # it holds for this start alone
        self.folder = RunFolder.reopen(other.logging_path) if record else RunFolder.claim(other.logging_path)
        self._exit.callback(self.folder.release)
        with contextlib.ExitStack() as undo:
            if not record:
                undo.callback(self.folder.discard)
            other.logging_path = str(self.folder.path)
            self.store = Store(self.folder.path, args.client.memory_mb << 20, check_state)
            self._exit.callback(self.store.close)
            undo.callback(self.store.close)  # Windows cannot delete an open file.
            self.store.verify()
            inputs.check_split(other_data or inputs.splits_differ(stored, now), self.store)
            self._key_file = KeyFile(self.folder.path, secret) if secret else None
            self._assemble(record)
            self.provenance = inputs.continued(stored, now, changed, self.round)
            facts |= {'partition': now.split, 'provenance': self.provenance.as_json()}
            shown = self.engine_log.shown(self.plan)
            self.folder.write_record(args, code, **facts, engine=shown.engine, engine_reason=shown.reason)
            undo.pop_all()
        if isinstance(self.logger, TimelessLogger):
            self._exit.callback(self.logger.backdate_files)
        self._file_digests = None if record else inputs.digest_files(self.federation, now.data or {})
        for kind, clauses in changed.items():
            self.logger.logging(f'From round {self.round} on the {kind} differs: {"; ".join(clauses)}.')
        self._introduce()
        if 'plan' in self.memo:
            self.dispatcher.change_plan(Plan(**self.memo['plan']))
        if 'notes' in self.memo:
            self.folder.amend_record(engine_notes=self.memo['notes'])
        if self.private:
            self._introduce_privacy(record)

    def _assemble(self, record: Mapping[str, Any] | None) -> None:
        args, federation = self.args, self.federation
        self.logger = (TimelessLogger if self.private else Logger)(self.folder.path, args.other.quiet)
        federation.assemble(self.logger, self.store)
        self.group = federation.group
        if args.client.faults is not None:
            check_trials(args, self.group.server.test_dataset)
        check_updates_fit(self.group)
        self.engine_log = (PrivateEngineLog if self.private else RunEngineLog)(args, self.logger, self.folder)
        self._choose_engine(record or {})
        clients = federation.clients
        with self.runtime.applied(device_of(args)):  # before `restore`, so that a continued run finds the same
            self._unused = appoint_stand_in(self.group.server, federation.factory.kind, lambda: clients.copy_of(0))
        snapshot = self.store.run_state()
        if snapshot is None:
            clients.save()
            self.store.keep_round()
        progress: Any = federation.restore(snapshot, True) if snapshot else {'round': 0, 'memo': {}, 'logs': {}}
        self.round, self.memo = progress['round'], progress['memo']
        self.engine_log.round, self.engine_log.memo = self.round, self.memo
        can_end = self.memo.get('tested') == self.round and 'untested' not in self.memo  # a last round has its test
        if self.round >= args.learn.global_eps + can_end:
            raise ConfigError(f'learn.global_eps: that run has already played {self.round} rounds')
        if args.group.privacy is not None:
            self.memo.pop('time', None)  # which 0.3.0 kept
        if self.private:
            file, played = self._key_file, self.round + ('untested' in self.memo)
            self.group.round_keys = file.open(played) if file else SeededKeys(self._privacy.seed, args.seed)
        if record:
            self.folder.cut_logs(progress['logs'], spare=self.logger.events_file)
        self.dispatcher.launcher.objects.put(federation.objects)
        self.dispatcher.watch_from_now()
        if (args.learn.global_eps - self.round) * self.group.cohort_size() >= _TURNS_WORTH_WORKERS:
            self.dispatcher.launcher.expect_work(may_fork=federation.has_data_in_memory())
        self.kept_datasets = KeptDatasets(federation.train_set, federation.test_set)
        self._exit.callback(self.kept_datasets.close)

    def _choose_engine(self, record: Mapping[str, Any]) -> None:
        """Fix the engine and the threads from the config and the partition alone, or as the run's record has them."""
        args, sizes, count = self.args, self.federation.factory.train_sets.sizes, self.group.cohort_size()
        some = sorted(range(0, len(sizes), len(sizes) // count), key=lambda client_id: sizes[client_id])[:count]
        launcher = open_launcher(args.launcher, devices_of(args))
        self._exit.callback(launcher.close)
        self._exit.callback(launcher.objects.release)
        probe = functools.partial(self.federation.clients.copy_of, some[count // 2])
        self.dispatcher = Dispatcher(launcher, probe, self.engine_log)
        same_device = record and record['config']['learn']['device'] == args.learn.device
        if same_device and (record.get('engine'), self.plan.engine) == ('loop', 'cohort'):
            self.dispatcher.plan = Plan('loop', record.get('engine_reason', 'as before'), 1)
        if self.group.model_specs:
            candidates = [*range(min(len(sizes), _SEARCHED))][::-1] + some[: count // 2 + 1]
            typical = sorted({self.group.model_of(client_id): client_id for client_id in candidates}.items())
            self.dispatcher.plan_models({index: self.federation.clients.copy_of(i) for index, i in typical})
        tasks = len(cut([int(sizes[client_id]) for client_id in some], self.plan))
        self.runtime = Runtime(args.learn.threads or min(max(1, usable_cores() // tasks), _MAX_THREADS))
        if not self.private:  # where it would tell of the clients' sizes
            args.learn.threads = self.runtime.threads

    @property
    def plan(self) -> Plan:
        """The engine that training runs on, and why."""
        return self.dispatcher.plan

    def _introduce(self) -> None:
        args, say = self.args, self.logger.logging
        if args.other.print_config:
            print(json.dumps(as_json(args), indent=2))
        say(f'Continuing {self.folder.path} from round {self.round}.' if self.round else f'Run: {self.folder.path}')
        shown = self.engine_log.shown(self.plan)
        for line in introduction(self.federation, shown, self.dispatcher.model_plans, self._unused):
            say(line)
        log_overview(self.logger, args, self.federation.factory.train_sets)

    def _introduce_privacy(self, record: Mapping[str, Any] | None) -> None:
        say, earlier = self.logger.logging, record and self.round and record['config']['group'].get('privacy')
        if self.accounts:
            noise, delta = self.accounts.noise_multiplier, self.accounts.delta
            say(f'Privacy: DP-SGD with noise multiplier {noise:.4g}; epsilon holds at delta {delta:.3g}.')
        if self._privacy.seed is not None:
            say(f'Privacy: whoever knows {self._privacy_key}.seed can take the noise off; use public data.')
        elif earlier and 'seed' not in earlier:
            self.memo['guessable noise'] = True
            say(
                f"Privacy: the noise of the first {self.round} rounds followed from the run's seed, so epsilon is "
                'logged as infinite. From here on the noise is secret; train again for a guarantee.'
            )

    def checkpoint(self, after_failure: bool = False) -> None:
        """Save the rounds played so far."""
        started = time.monotonic()
        if not after_failure:  # then a write was part of the work that has been undone
            self.kept_datasets.check(all_of_them=True)
        progress = {'round': self.round, 'memo': self.memo, 'logs': self.folder.log_sizes()}
        snapshot = self.federation.snapshot(progress)
        if self._key_file:
            self._key_file.save(self.group.round_keys)
        self.store.commit(*snapshot)
        spec = self.group.broadcast.spec
        self.folder.write_model(spec.state_dict(self.federation.saved_weights()))
        if self.memo.get('best weights') is not None and self.memo['best round'] != self._best_written:
            self.folder.write_model(spec.state_dict(self.memo['best weights']), BEST)
            self._best_written = self.memo['best round']
        self.record_file_digests(wait=False)
        now = time.monotonic()
        self._next_checkpoint = now + (now - started) / _CHECKPOINT_SHARE

    def record_file_digests(self, wait: bool) -> None:
        """Add the digests of streamed files to the record, if they are ready."""
        if self._file_digests and (wait or self._file_digests.done()):
            self.provenance = replace(self.provenance, data=self._file_digests.result())
            self._file_digests = None
            self.folder.amend_record(provenance=self.provenance.as_json())

    def checkpoint_if_due(self) -> None:
        if self.round % _PRIVATE_CHECKPOINTS == 0 if self.private else time.monotonic() >= self._next_checkpoint:
            self.checkpoint()
