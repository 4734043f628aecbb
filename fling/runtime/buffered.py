"""A round without a barrier: clients run on a simulated clock, and the server steps after every few arrivals."""

import heapq
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, cast

import numpy as np

from fling.component.broadcast import Broadcast
from fling.component.exchange import Bundle, Gathered, Part, Rules
from fling.component.group.fedbuff_group import FedBuffGroup
from fling.runtime.chunks import Row
from fling.runtime.population import Staggered
from fling.utils.streams import numpy_stream

if TYPE_CHECKING:
    from fling.pipeline.simulation import Simulation


@dataclass
class Traffic:
    """The clients under way. It is part of checkpoints."""

    now: float = 0.0
    running: list[tuple[float, int, int]] = field(default_factory=list)
    """A heap of (arrival time, client, the round that it started in); a tie goes to the lower id."""
    broadcasts: dict[int, Broadcast] = field(default_factory=dict)
    """What was broadcast in each round that a running client started in."""
    started: int = 0
    upload_bytes: float | None = None
    """The size of the latest uploads, by which the next ones are timed."""


class _Buffer(Gathered):
    """The mean of the arrivals' uploads, each update damped by its own staleness."""

    def __init__(self, rules: Rules) -> None:
        super().__init__(replace(rules, keep_uploads=True))
        self.damping: dict[int, float] = {}

    def add(self, bundle: Bundle) -> None:
        parts = [
            Part(name, tensors * self.damping[upload.client_id] if name == 'update' else tensors, 1.0)
            for upload in bundle.uploads
            for name, tensors in upload.fields.items()
        ]
        super().add(replace(bundle, parts=parts, uploads=[]))


def buffered_round(simulation: 'Simulation') -> tuple[list[Row], dict[str, float]]:
    """One server step; returns the arrivals' training rows and the round's figures.

    A client is trained when it arrives, from the broadcast that it started with, which gives the same result.
    """
    group, now = cast(FedBuffGroup, simulation.group), simulation.round
    before: Traffic = simulation.memo.get('traffic', Traffic())
    broadcasts = {**before.broadcasts, now: replace(group.broadcast, trained=set())}
    traffic = replace(before, running=list(before.running), broadcasts=broadcasts)  # a copy, in case the round fails
    arrivals = _arrivals(simulation, traffic)

    batches: dict[tuple[int, float], dict[int, int]] = {}  # those that can train together, and when each started
    seen: Counter[int] = Counter()
    for client_id, start in arrivals:  # a quick client may arrive twice
        batches.setdefault((seen[client_id], simulation.scheduler.get_lr(start)), {})[client_id] = start
        seen[client_id] += 1
    buffer, rows = _Buffer(group.rules()), []
    with simulation.undoable():
        for (repeat, lr), starts in sorted(batches.items()):
            buffer.damping = {client_id: group.damping(now - start) for client_id, start in starts.items()}
            theirs = {client_id: traffic.broadcasts[start] for client_id, start in starts.items()}
            shared = Staggered(**vars(replace(group.broadcast, round=now, repeat=repeat)), starts=theirs)
            rows += simulation.visit(sorted(starts), 'train', {'lr': lr}, gathered=buffer, shared=shared)['train']
    download = (traffic.started - before.started) * group.download_bytes([0])
    group.close_round(buffer, now)

    traffic.upload_bytes = buffer.nbytes / len(arrivals)
    traffic.broadcasts = {start: traffic.broadcasts[start] for _, _, start in traffic.running}
    simulation.memo['traffic'] = traffic
    return rows, {
        'trans_cost(MB)': buffer.nbytes / 1e6,
        'download(MB)': download / 1e6,
        'simulated_time(s)': traffic.now,
        'client_updates': (now + 1) * len(arrivals),
        'staleness': sum(now - start for _, start in arrivals) / len(arrivals),
    }


def _arrivals(simulation: 'Simulation', traffic: Traffic) -> list[tuple[int, int]]:
    """Run the clock until the buffer is full. Simultaneous arrivals are all taken before anybody starts again."""
    args, group, clock = simulation.args, cast(FedBuffGroup, simulation.group), simulation.clock
    size = group.download_bytes([0])
    upload = clock.uploading(size if traffic.upload_bytes is None else traffic.upload_bytes)
    idle = np.ones(len(group.clients), bool)
    idle[[client_id for _, client_id, _ in traffic.running]] = False
    arrivals: list[tuple[int, int]] = []
    while len(arrivals) < args.learn.buffer_size:
        simultaneous = bool(traffic.running) and traffic.running[0][0] == traffic.now
        while not simultaneous and len(traffic.running) < group.concurrency():
            rng = numpy_stream(args.seed, 'start', traffic.started)
            client_id = _first_idle(rng, idle, len(idle) - len(traffic.running))
            seconds = float(clock.training([client_id], size, traffic.started)[0]) + upload
            heapq.heappush(traffic.running, (traffic.now + seconds, client_id, simulation.round))
            idle[client_id] = False
            traffic.started += 1
        traffic.now, client_id, start = heapq.heappop(traffic.running)
        idle[client_id] = True
        arrivals.append((client_id, start))
    return arrivals


def _first_idle(rng: np.random.Generator, idle: np.ndarray, count: int) -> int:
    """Draw clients until one of the ``count`` idle ones comes up."""
    while True:
        drawn = rng.integers(len(idle), size=len(idle) // count)
        if idle[drawn].any():
            return int(drawn[idle[drawn].argmax()])
