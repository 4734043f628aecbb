"""Local workers that start once and take tasks from a common queue."""

import contextlib
import itertools
import queue
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import dataclass, field
from typing import Any

import psutil

from fling.launcher.base import LOOK_AHEAD, Function, Launcher, NotPicklable, usable_cores
from fling.launcher.context import read_reply
from fling.launcher.worker import Inheritance, SharedMemory, Worker
from fling.utils.console import notice
from fling.utils.errors import FlingError
from fling.utils.forking import can_fork
from fling.utils.options import PositiveInt
from fling.utils.pickling import Codec, Serialized
from fling.utils.registry_utils import LAUNCHER_REGISTRY

MAX_WORKERS = 1024
_ATTEMPTS = 3
_SEND_SECONDS = 0.02  # the most seconds that the driver waits for tasks to be sent before it starts its own
_PATIENCE = 0.5  # seconds that tasks must have waited in all before `auto` pays for starting workers
_WORKER_BYTES = 600 << 20  # about what a process with torch and a small model takes


@dataclass
class _Call:
    """One ``map``. Its common argument is pickled when the first worker needs it."""

    codec: Codec
    function: Function
    common: Any
    entries: list[Serialized]
    if_lost: Callable[[Any, FlingError], Any]
    _data: Serialized | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def data(self) -> Serialized:
        with self._lock:
            self._data = self._data or self.codec.serialize((self.function, self.common))
            return self._data


_Queued = tuple[_Call, Any, Future]


class _Pool:
    """The worker processes, each with a thread that sends it tasks and replaces it if it dies."""

    def __init__(self) -> None:
        self.tasks: queue.SimpleQueue[_Queued | None] = queue.SimpleQueue()
        self.workers: dict[int, Worker] = {}
        self._threads: list[threading.Thread] = []
        self._memory: SharedMemory | None = None
        self._lock = threading.Lock()
        self._closed = False
        self._idle: set[int] = set()  # workers that are up and have no task
        self._sending: set[int] = set()
        self._sent = threading.Condition()

    def grow(self, devices: list[str], eager: bool, inherited: Inheritance | None = None) -> None:
        """Have one worker for each of ``devices``. An eager one takes a task before it has started.

        With ``inherited``, they are forks if that is possible now.
        """
        with self._lock:
            new = range(len(self._threads), 0 if self._closed else len(devices))
            for index in new if new and inherited and can_fork() else ():
                self._memory = self._memory or SharedMemory()
                with contextlib.suppress(OSError):  # Without the memory for a fork, a new interpreter may still fit.
                    self.workers[index] = Worker(self._memory, devices[index], inherited)
            for index in new:
                self._threads.append(
                    threading.Thread(target=self._manage, args=(index, devices[index], eager), daemon=True)
                )
                self._threads[-1].start()

    def let_workers_start(self) -> None:
        """Wait until idle workers have their tasks: a busy driver would keep the GIL from the sending threads."""
        with self._sent:
            self._sent.wait_for(lambda: not self._idle or (self.tasks.empty() and not self._sending), _SEND_SECONDS)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        for worker in list(self.workers.values()):
            worker.process.kill()
        for _ in self._threads:
            self.tasks.put(None)
        for thread in self._threads:
            if thread is not threading.current_thread():
                thread.join()
        if self._memory:
            self._memory.close()

    def _manage(self, index: int, device: str, eager: bool) -> None:
        try:
            if not eager:
                self._worker(index, device)
                self._idle.add(index)
            while (queued := self.tasks.get()) is not None:
                call, task, future = queued
                if future.set_running_or_notify_cancel():
                    self._sending.add(index)
                    try:
                        future.set_result(self._run(index, device, call, task))
                    except Exception as error:
                        future.set_exception(error)
                del queued, call, task, future
        except (EOFError, OSError):
            pass  # a worker that could not start; the driver does its share
        finally:
            if index in self.workers:
                self.workers.pop(index).end()

    def _worker(self, index: int, device: str) -> Worker:
        if index not in self.workers:
            with self._lock:
                if self._closed:
                    raise EOFError
                self._memory = self._memory or SharedMemory()
                self.workers[index] = Worker(self._memory, device)
        self.workers[index].wait_until_ready()
        return self.workers[index]

    def _run(self, index: int, device: str, call: _Call, task: Any) -> Any:
        data = call.codec.serialize(task)
        for _ in range(_ATTEMPTS):
            try:
                worker = self._worker(index, device)
                worker.send(call.entries, call.data(), data)
                with self._sent:
                    self._idle.discard(index)
                    self._sending.discard(index)
                    self._sent.notify()
                reply = worker.reply()
                self._idle.add(index)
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
        self._pool = _Pool()
        self._finalizer = weakref.finalize(self, self._pool.close)

    def map(self, function: Function, common: Any, tasks: Iterable[Any], count: int, threads: int) -> Iterator[Any]:
        processes = self._processes(count, threads)
        call = _Call(self.objects.codec, function, common, list(self.objects.serialized()), self.if_lost)
        self._pool.grow(self._devices_of(processes), eager=True)
        return self._results(call, iter(tasks), processes)

    def close(self) -> None:
        self._finalizer()

    def _processes(self, count: int, threads: int) -> int:
        """How many processes compute at once."""
        usual = max(1, self._cores // threads) if self.devices == ['cpu'] else len(self.devices)
        return min(count, self._num_proc or usual, self._most, MAX_WORKERS)

    def _devices_of(self, processes: int) -> list[str]:
        return [self.devices[index % len(self.devices)] for index in range(processes)]

    def _results(self, call: _Call, tasks: Iterator[Any], processes: int) -> Iterator[Any]:
        futures: deque[Future] = deque()
        try:
            while True:
                for task in itertools.islice(tasks, LOOK_AHEAD * processes - len(futures)):
                    futures.append(Future())
                    self._pool.tasks.put((call, task, futures[-1]))
                if not futures:
                    return
                if futures[0].done() or not self._help():
                    if not self.ordered:
                        futures.rotate(-futures.index(wait(futures, return_when=FIRST_COMPLETED).done.pop()))
                    yield futures.popleft().result()
        finally:
            for future in futures:
                future.cancel()

    def _help(self) -> bool:
        """Use the time until the next result is ready; false if there is nothing to do but wait."""
        return False


@LAUNCHER_REGISTRY.register('auto')
class AutoLauncher(MultiprocessingLauncher):
    """This process computes too, so the first step waits for nobody. Workers join if there is enough work."""

    def __init__(self, num_proc: PositiveInt | None = None) -> None:
        super().__init__(num_proc)
        self._patience, self._may_fork = _PATIENCE, False

    def expect_work(self, may_fork: bool) -> None:
        self._patience, self._may_fork = 0, may_fork

    def map(self, function: Function, common: Any, tasks: Iterable[Any], count: int, threads: int) -> Iterator[Any]:
        processes = self._processes(count, threads)
        try:
            entries = list(self.objects.serialized()) if processes > 1 else []
        except NotPicklable as error:
            notice(f'Running in one process, because {str(error).rpartition(";")[0]}.')
            processes = self._most = 1
        if processes <= 1:
            yield from (function(self.objects.codec, common, task) for task in tasks)
            return
        started, devices = time.monotonic(), self._devices_of(processes)[1:]
        timer = threading.Timer(self._patience, self._pool.grow, (devices, False))
        if self._patience > 0:
            timer.start()
        else:
            inherited = Inheritance(self.objects.codec, len(entries), threads) if self._may_fork else None
            self._pool.grow(devices, False, inherited)
        try:
            call = _Call(self.objects.codec, function, common, entries, self.if_lost)
            yield from self._results(call, iter(tasks), processes)
        finally:
            timer.cancel()
            self._patience -= time.monotonic() - started

    def _help(self) -> bool:
        try:
            queued = self._pool.tasks.get_nowait()
        except queue.Empty:
            return False
        assert queued is not None
        call, task, future = queued
        if future.set_running_or_notify_cancel():
            self._pool.let_workers_start()
            try:
                future.set_result(call.function(call.codec, call.common, task))
            except Exception as error:  # raised in its turn, so that the same task fails first on every launcher
                future.set_exception(error)
        return True
