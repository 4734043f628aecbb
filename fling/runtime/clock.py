"""Simulated time, and the clients that a round loses to it or to chance."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from fling.utils.registry_utils import CLIENT_REGISTRY
from fling.utils.streams import numpy_stream

_SPEEDS = 4093  # distinct speeds, dealt round the population so that none is stored for each client


class Clock:
    """The time that clients would take on the devices and links that ``client.timing`` describes."""

    def __init__(self, args: Any, sizes: np.ndarray) -> None:
        self._args, self._timing, self._sizes = args, args.client.timing, sizes
        self._epochs = CLIENT_REGISTRY.get(args.client.name).epochs_of_work(args)
        self.can_drop = bool(args.client.dropout_rate or self._timing.deadline)
        self._slowness = numpy_stream(args.seed, 'slowness').lognormal(0, self._timing.spread, _SPEEDS)

    def training(self, client_ids: Sequence[int], download: float, moment: int, seed: int | None = None) -> np.ndarray:
        """Seconds until each client has downloaded that many bytes and trained.

        ``moment`` and ``seed``, by default the run's, decide who straggles.
        """
        timing, ids = self._timing, np.asarray(client_ids, dtype=np.int64)
        seconds = self._sizes[ids] * self._epochs * timing.sample_seconds * self._slowness[ids % _SPEEDS]
        if timing.straggler_rate:
            rng = numpy_stream(self._args.seed if seed is None else seed, 'stragglers', moment)
            straggles = rng.random(len(ids)) < timing.straggler_rate
            seconds = seconds * np.where(straggles, timing.straggler_slowdown, 1)
        return seconds + download * 8e-6 / timing.download_mbps

    def uploading(self, nbytes: float) -> float:
        return nbytes * 8e-6 / self._timing.upload_mbps

    def reporting(self, cohort: Sequence[int], download: float, train_round: int, seed: int) -> tuple[list[int], float]:
        """Those of a cohort who report, and how long the server waits before their uploads start.

        ``download`` is the whole cohort's. Without a deadline, the server is taken to notice a drop-out at once.
        """
        seconds = self.training(cohort, download / max(len(cohort), 1), train_round, seed)
        deadline, dropout_rate = self._timing.deadline, self._args.client.dropout_rate
        reports = seconds <= (deadline or np.inf)
        if dropout_rate:
            reports &= numpy_stream(seed, 'dropouts', train_round).random(len(cohort)) >= dropout_rate
        waited = deadline if deadline and not reports.all() else seconds[reports].max(initial=0)
        return np.asarray(cohort, dtype=np.int64)[reports].tolist(), float(waited)
