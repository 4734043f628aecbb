"""What rounds and pipelines are made of: having clients work or undoing that, scoring the global model, and logging."""

import contextlib
import copy
import functools
import shutil
import sqlite3
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from fling.aggregation.mean import Mean
from fling.aggregation.uploads import Gathered
from fling.component.broadcast import Broadcast
from fling.component.faults.wiring import attack_success
from fling.component.group import ParameterServerGroup
from fling.component.group.participation import seen_clients, unseen_clients
from fling.component.model_spec import ModelSpec
from fling.engine.plan import Demotion
from fling.runtime.callbacks import Progress
from fling.runtime.chunks import Call, Reply
from fling.runtime.clients import Assignment
from fling.runtime.clock import Clock
from fling.runtime.global_test import score_global
from fling.runtime.session import Session
from fling.runtime.supervision import is_audited
from fling.utils.errors import full_disk
from fling.utils.logger import client_table
from fling.utils.monitor import Row, summarize
from fling.utils.overriding import overrides
from fling.utils.scheduler import LRScheduler
from fling.utils.weights import Weights

_NOTABLE_BYTES = 10**8  # on disk, for the log to say so
_SURVEYED = 1024  # clients whose answers are held at once


class Driver(Session):
    """An open run, as round strategies and subclasses of ``Simulation`` use it.

    Attributes:
        args: The resolved config.
        round: The number of rounds played, which is the number of the next one.
        group: The ``ParameterServerGroup``.
        logger: The run's ``Logger``.
        memo: The pipeline's own state, which checkpoints keep.
        scheduler: The ``LRScheduler``.
        everyone: The ids of all clients that may train.
        unseen: The ids of the others.
        latest: What was last logged under each prefix.
        figures: What this round has logged, by tag.
    """

    def __init__(self, args: Mapping[str, Any], seed: int = 0) -> None:
        super().__init__(args, seed)
        self.scheduler = LRScheduler(self.args.learn.optimizer.lr, self.args.learn.scheduler)
        self.everyone, self.unseen = seen_clients(self.args), unseen_clients(self.args).tolist()
        self.splits = ('test', 'val') if self.args.client.val_frac else ('test',)
        self.latest: dict[str, dict[str, float]] = {}
        self.figures: dict[str, float] = {}
        self._disk_announced = self.private  # when it is logged would tell that somebody took part
        self._can_undo = False
        self._log_sizes: dict[str, int] | None = None

    @functools.cached_property
    def clock(self) -> Clock:
        """The simulated clock."""
        return Clock(self.group, self.federation.factory.train_sets.sizes)

    @functools.cached_property
    def progress(self) -> Progress:
        progress = Progress(self.round, self.args.learn.global_eps, self.args.other.quiet)
        self._exit.callback(progress.close)
        return progress

    def visit(
        self,
        client_ids: Sequence[int],
        action: str | None = None,
        keywords: Mapping[str, Any] | None = None,
        splits: Sequence[str] = (),
        gathered: Gathered | None = None,
        broadcast: Broadcast | None = None,
        own_broadcasts: Mapping[int, Broadcast] | None = None,
        own_models: bool = True,
    ) -> dict[str, list[Row]]:
        """Have clients do something, and then evaluate them.

        Args:
            client_ids: Which clients.
            action: ``train`` or ``finetune``; ``None`` to only evaluate.
            keywords: That method's arguments, such as ``{'lr': 0.1}``.
            splits: Where to evaluate afterwards: ``test``, ``val``, or both in that order; or ``train`` alone.
            gathered: Takes their uploads. Without it, the trained weights stay on the clients.
            broadcast: What they start from; by default the group's latest. It may have another model spec.
                If clients have different models, each gets its own in the place of the run's.
            own_broadcasts: For some clients, by id, another one with the same spec.
            own_models: If false, clients with different models all get the run's.

        Returns:
            Under the action's name and each split's, rows of (id, samples, metrics) in the order of ids.
        """
        if not client_ids:
            return {name: [] for name in (action, *splits) if name}
        clients, chain = self.federation.clients, None if gathered is None else gathered.chain
        clients.save()
        broadcast = replace(broadcast or self.group.broadcast)
        before = copy.deepcopy(vars(gathered), {id(chain): chain}) if chain else {}
        sizes = dict(zip(client_ids, clients.factory.train_sets.sizes[list(client_ids)].tolist(), strict=True))
        self.engine_log.round = self.round
        group, by_model = self.group, dict[int, list[int]]()
        model_of = {i: group.model_of(i) for i in client_ids} if broadcast.spec.variants and own_models else {}
        for client_id, index in model_of.items():
            by_model.setdefault(index, []).append(client_id)
        models = [(group.broadcast_of_model(index, broadcast), ids) for index, ids in sorted(by_model.items())]
        own_weights = overrides(group, ParameterServerGroup, 'weights_for') and bool(models or not group.model_specs)

        secret = self.accounts.secret(self.group.round_keys, self.round) if self.accounts else None

        def assignment_of(client_id: int) -> Assignment:
            assignment = clients.assignment(client_id)
            own = own_broadcasts.get(client_id) if own_broadcasts else None
            if own is None and own_weights:
                own = group.broadcast_for(client_id, broadcast)
            return assignment._replace(broadcast=own, model=model_of.get(client_id)) if own or models else assignment

        def take(reply: Reply, done: float) -> None:
            if gathered is not None and reply.partial is not None:
                gathered.add(reply.partial)
            if action == 'train':
                self.progress.advance(self.round + done)

        def attempt() -> dict[str, list[Row]]:
            call = Call(clients.factory, broadcast, action, keywords or {}, splits, chain, secret=secret)
            try:
                with self.store.undone_by(Demotion):
                    return self.dispatcher.visit(
                        call, sizes, assignment_of, lambda _: self.runtime, take, self._save, models, own_weights
                    )
            except Demotion:
                if gathered is not None:
                    gathered.__dict__ = copy.deepcopy(before)
                raise
            finally:
                clients.forget()  # those that the group's `message_for` has looked at

        rows = self.dispatcher.with_fallback(attempt)
        if self.accounts:
            self.accounts.enter(self.memo, rows.get(action or '', ()))
        return rows

    @contextlib.contextmanager
    def undoable(self, logs: bool = False) -> Iterator[None]:
        """Around work that changes only clients, and if ``logs`` also the logs. A signal may cut it short.

        If it fails or is interrupted, it is undone and the run is saved as it was before.
        """
        self._log_sizes = self.folder.log_sizes(synced=False) if logs else None
        self._can_undo = True
        try:
            with self.stops.allowed():
                yield
        except GeneratorExit:  # a signal came just as the block ended, and `Simulation.run` saves the run
            raise
        except BaseException as error:
            self._undo_and_save(error)
            raise
        self._can_undo = False

    def _undo_and_save(self, error: BaseException) -> None:
        can_undo, self._can_undo = self._can_undo, False
        if can_undo and not full_disk(error) and not isinstance(error, sqlite3.Error):
            self.store.drop_round()
            if self._log_sizes is not None:
                self.folder.cut_logs(self._log_sizes)
            self.checkpoint(after_failure=True)

    def survey(self, method: str, broadcast: Broadcast) -> Weights:
        """The mean, by samples, of the ``Weights`` that a method of each client returns, if they are not empty."""
        mean, answered = Mean(), False
        for start in range(0, len(self.everyone), _SURVEYED):
            some = self.everyone[start : start + _SURVEYED]
            for _, samples, tensors in self.visit(some, method, broadcast=broadcast, own_models=False)[method]:
                if tensors:
                    mean.add(Weights(tensors), samples)
                    answered = True
        return mean.finish() if answered else Weights()

    def score_global(self, weights: Weights, spec: ModelSpec | None = None) -> dict[str, float]:
        """The server's metrics on the common test set, for these weights of the run's model or of ``spec``."""
        self.engine_log.round, model = self.round, (spec or self.group.broadcast.spec).model
        figures = score_global(self.dispatcher, self.group.server, model, weights, self.runtime, is_audited(self.round))
        return figures | attack_success(self.group.server, model, weights)

    def log(self, prefix: str, figures: Mapping[str, float], step: int | None = None) -> None:
        """Log each figure under ``prefix/name``, by default at this round."""
        self.latest[prefix] = {name: float(value) for name, value in figures.items()}
        self.figures |= {f'{prefix}/{name}': value for name, value in self.latest[prefix].items()}
        self.logger.add_scalars_dict(prefix, figures, self.round if step is None else step)

    def log_clients(self, prefix: str, rows: Sequence[Row], step: int | None = None) -> None:
        """Log the scores in rows from ``visit``: their summary, and each client's own."""
        step = self.round if step is None else step
        self.log(prefix, summarize(rows), step)
        self.logger.add_row(client_table(prefix, step, rows))

    def _save(self, client_id: int, stored: bytes) -> None:
        """With the first client's state, warn if the states of all that will be sampled will take much disk."""
        if not self._disk_announced:
            self._disk_announced, client = True, self.args.client
            sampled = len(self.everyone) * (1 - (1 - client.sample_rate) ** self.args.learn.global_eps)
            need, free = len(stored) * max(sampled, 1), shutil.disk_usage(self.folder.path).free
            if need > min(_NOTABLE_BYTES, free / 2):
                self.logger.logging(
                    f'Each client keeps {len(stored) / 1e6:.3g} MB: about {need / 1e6:,.0f} MB on disk in the end, '
                    f'at times twice that; {free / 1e6:,.0f} MB are free{"" if 2 * need < free else ", too few"}.'
                )
        self.store.put(client_id, stored)
