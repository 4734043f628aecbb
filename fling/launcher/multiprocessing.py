"""Local workers that start once and take tasks from a common queue."""

import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import psutil

from fling.launcher.base import LOOK_AHEAD, Function, Launcher, NotPicklable, Parcel, usable_cores
from fling.launcher.station import read_reply
from fling.launcher.worker import Shelf, Worker
from fling.utils.console import notice
from fling.utils.errors import FlingError
from fling.utils.options import PositiveInt
from fling.utils.pickling import Codec
from fling.utils.registry_utils import LAUNCHER_REGISTRY

MAX_WORKERS = 1024
_ATTEMPTS = 3
_FEEDING = 0.02  # the most seconds that the driver waits for tasks to be sent before it starts its own
_PATIENCE = 0.5  # seconds that tasks must have waited in all before `auto` pays for starting workers
_WORKER_BYTES = 600 << 20  # about what a process with torch and a small model takes


@dataclass
class _Call:
    """One ``map``. Its common argument is pickled when the first worker needs it."""

    codec: Codec
    function: Function
    common: Any
    parcels: list[Parcel]
    if_lost: Callable[[Any, FlingError], Any]
    _data: bytes | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def data(self) -> bytes:
        with self._lock:
            self._data = self._data or self.codec.dumps((self.function, self.common))
            return self._data


_Order = tuple[_Call, Any, Future]


class _Crew:
    """The worker processes, each tended by a thread that feeds it and replaces it if it dies."""

    def __init__(self) -> None:
        self.orders: queue.SimpleQueue[_Order | None] = queue.SimpleQueue()
        self.workers: dict[int, Worker] = {}
        self._threads: list[threading.Thread] = []
        self._shelf: Shelf | None = None
        self._lock = threading.Lock()
        self._closed = False
        self._unfed: set[int] = set()  # workers that are up and have no task
        self._sending: set[int] = set()
        self._fed = threading.Condition()

    def hire(self, devices: list[str], eager: bool) -> None:
        """Have one worker for each of ``devices``. An eager one takes an order before it has started."""
        with self._lock:
            for index in range(len(self._threads), 0 if self._closed else len(devices)):
                self._threads.append(
                    threading.Thread(target=self._tend, args=(index, devices[index], eager), daemon=True)
                )
                self._threads[-1].start()

    def let_workers_start(self) -> None:
        """Wait until idle workers have their tasks: a busy driver would keep the GIL from the sending threads."""
        with self._fed:
            self._fed.wait_for(lambda: not self._unfed or (self.orders.empty() and not self._sending), _FEEDING)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in list(self.workers.values()):
            worker.process.kill()
        for _ in self._threads:
            self.orders.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        if self._shelf:
            self._shelf.file.close()

    def _tend(self, index: int, device: str, eager: bool) -> None:
        try:
            if not eager:
                self._worker(index, device)
                self._unfed.add(index)
            while (order := self.orders.get()) is not None:
                call, task, future = order
                if future.set_running_or_notify_cancel():
                    self._sending.add(index)
                    try:
                        future.set_result(self._run(index, device, call, task))
                    except Exception as error:
                        future.set_exception(error)
                del order, call, task, future
        except (EOFError, OSError):
            pass  # a helper that could not start; the driver does its share
        finally:
            if index in self.workers:
                self.workers.pop(index).end()

    def _worker(self, index: int, device: str) -> Worker:
        if index not in self.workers:
            with self._lock:
                if self._closed:
                    raise EOFError
                self._shelf = self._shelf or Shelf()
                self.workers[index] = Worker(self._shelf, device)
            self.workers[index].wait_until_ready()
        return self.workers[index]

    def _run(self, index: int, device: str, call: _Call, task: Any) -> Any:
        data = call.codec.dumps(task)
        for _ in range(_ATTEMPTS):
            try:
                worker = self._worker(index, device)
                worker.send(call.parcels, call.data(), data)
                with self._fed:
                    self._unfed.discard(index)
                    self._sending.discard(index)
                    self._fed.notify()
                reply = worker.reply()
                self._unfed.add(index)
            except (EOFError, ConnectionError):
                if self._closed:
                    raise
                status = self.workers.pop(index).end()
                notice(f'A worker died (exit status {status}); a new one takes over its task.')
            else:
                return read_reply(call.codec, reply)
        advice = "If memory ran out, lower launcher.num_proc; to debug, use launcher 'serial'"
        problem = f'{_ATTEMPTS} workers in a row died on one task (exit status {status}). {advice}'
        return call.if_lost(task, FlingError(problem))


@LAUNCHER_REGISTRY.register('multiprocessing')
class MultiprocessingLauncher(Launcher):
    """All tasks run in up to ``num_proc`` workers; by default one for each core that this process may use."""

    def __init__(self, num_proc: PositiveInt | None = None) -> None:
        super().__init__()
        self._num_proc = num_proc
        self._cores = usable_cores()
        self._most = num_proc or 1 + psutil.virtual_memory().available // _WORKER_BYTES
        self._crew = _Crew()
        self._finalizer = weakref.finalize(self, self._crew.close)

    def map(self, function: Function, common: Any, tasks: Iterable[Any], count: int, threads: int) -> Iterator[Any]:
        lanes = self._lanes(count, threads)
        call = _Call(self.world.codec, function, common, list(self.world.parcels()), self.if_lost)
        self._crew.hire(self._places(lanes), eager=True)
        return self._results(call, iter(tasks), lanes)

    def close(self) -> None:
        self._finalizer()

    def _lanes(self, count: int, threads: int) -> int:
        """How many processes compute at once."""
        usual = max(1, self._cores // threads) if self.devices == ['cpu'] else len(self.devices)
        return min(count, self._num_proc or usual, self._most, MAX_WORKERS)

    def _places(self, lanes: int) -> list[str]:
        return [self.devices[lane % len(self.devices)] for lane in range(lanes)]

    def _results(self, call: _Call, tasks: Iterator[Any], lanes: int) -> Iterator[Any]:
        futures: deque[Future] = deque()
        try:
            if not self.ordered:
                yield from self._as_finished(call, tasks, futures)
                return
            while True:
                for _, task in zip(range(LOOK_AHEAD * lanes - len(futures)), tasks, strict=False):
                    futures.append(Future())
                    self._crew.orders.put((call, task, futures[-1]))
                if not futures:
                    return
                if futures[0].done() or not self._help():
                    yield futures.popleft().result()
        finally:
            for future in futures:
                future.cancel()

    def _as_finished(self, call: _Call, tasks: Iterator[Any], futures: deque[Future]) -> Iterator[Any]:
        """All tasks are queued at once, so the workers go on even while this process is busy with one."""
        finished: queue.SimpleQueue[Future] = queue.SimpleQueue()
        for task in tasks:
            futures.append(Future())
            futures[-1].add_done_callback(finished.put)
            self._crew.orders.put((call, task, futures[-1]))
        for _ in futures:
            while finished.empty() and self._help():
                pass
            yield finished.get().result()

    def _help(self) -> bool:
        """Use the time until the next result is ready; false if there is nothing to do but wait."""
        return False


@LAUNCHER_REGISTRY.register('auto')
class AutoLauncher(MultiprocessingLauncher):
    """This process computes too, so the first step waits for nobody. Workers join once tasks have kept it busy."""

    def __init__(self, num_proc: PositiveInt | None = None) -> None:
        super().__init__(num_proc)
        self._patience = _PATIENCE

    def map(self, function: Function, common: Any, tasks: Iterable[Any], count: int, threads: int) -> Iterator[Any]:
        lanes = self._lanes(count, threads)
        try:
            parcels = list(self.world.parcels()) if lanes > 1 else []
        except NotPicklable as error:
            notice(f'Running in one process, because {str(error).rpartition(";")[0]}.')
            lanes = self._most = 1
        if lanes <= 1:
            yield from (function(self.world.codec, common, task) for task in tasks)
            return
        started = time.monotonic()
        timer = threading.Timer(self._patience, self._crew.hire, (self._places(lanes)[1:], False))
        if self._patience > 0:
            timer.start()
        else:
            timer.run()
        try:
            call = _Call(self.world.codec, function, common, parcels, self.if_lost)
            yield from self._results(call, iter(tasks), lanes)
        finally:
            timer.cancel()
            self._patience -= time.monotonic() - started

    def _help(self) -> bool:
        try:
            order = self._crew.orders.get_nowait()
        except queue.Empty:
            return False
        assert order is not None
        call, task, future = order
        if future.set_running_or_notify_cancel():
            self._crew.let_workers_start()
            try:
                future.set_result(call.function(call.codec, call.common, task))
            except Exception as error:  # raised in its turn, so that the same task fails first on every launcher
                future.set_exception(error)
        return True
