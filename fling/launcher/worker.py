"""A local worker process, and the driver's handle on it.

It is a fresh interpreter that never imports the user's script, so it needs no main guard. Arrays reach it through
memory that all workers map (see ``fling.utils.mapped``), so it needs no ``/dev/shm`` either. Where that is known to be
safe, it is a fork instead, which has the driver's modules, kernels and stored objects already.
"""

import functools
import gc
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import psutil
import torch

from fling.engine.heap import keep_freed_memory
from fling.launcher import logs
from fling.launcher.channel import (
    CALL,
    LOGGERS,
    OBJECTS,
    RECORD,
    REPLY,
    TASK,
    channel_ends,
    inherited_end,
    receive,
    send,
)
from fling.launcher.context import WorkerContext, failure
from fling.utils.forking import Fork
from fling.utils.mapped import Mapping, Source, mappings, named_block, private_view
from fling.utils.pickling import ALIGNMENT, Codec, Serialized

_PRELOADED = tuple(f'fling.{x}' for x in ('algorithms', 'component', 'dataset', 'engine', 'model', 'runtime', 'task'))
_START = (
    'import gc, sys; gc.disable(); sys.path[:] = sys.argv[5:]; '
    'from fling.launcher.worker import start; start(*sys.argv[1:5])'
)
_BLOCK_BYTES = 1 << 20


class SharedMemory:
    """The object store's arrays, for all workers to map: in one growing file, or on Windows in a series of blocks.

    An array that already lies in such memory, as a frozen base does, stays there.
    """

    def __init__(self) -> None:
        self._files: list[Any] = [named_block(_BLOCK_BYTES) if sys.platform == 'win32' else tempfile.TemporaryFile()]  # noqa: SIM115
        self._mappings = mappings()
        self._messages: list[Serialized] = []
        self._lock = threading.Lock()

    def messages(self, entries: Sequence[Serialized]) -> list[Serialized]:
        """For each entry of the store, its pickle and the places of its arrays."""
        with self._lock:
            for entry in entries[len(self._messages) :]:
                places = [self._place(buffer) for buffer in entry.buffers]
                self._files[-1].flush()
                self._messages.append(Serialized(pickle.dumps((entry.data, places))))
            return self._messages[: len(entries)]

    def sources(self) -> list[Any]:
        return [*map(_source_of, self._files + self._mappings)]

    def close(self) -> None:
        while self._files:
            self._files.pop().close()

    def _place(self, buffer: memoryview) -> tuple[Source, int, int]:
        """Where the array lies, and its start and size."""
        for mapping in self._mappings:
            if (offset := mapping.offset_of(buffer)) is not None:
                return mapping.source, offset, buffer.nbytes
        file = self._files[-1]
        if sys.platform == 'win32' and file.tell() + ALIGNMENT + buffer.nbytes > len(file):
            self._files.append(file := named_block(buffer.nbytes + _BLOCK_BYTES))
        file.write(bytes(-file.tell() % ALIGNMENT))
        return _source_of(file), file.tell(), file.write(buffer)


def _source_of(file: Any) -> Source:
    return file.source if isinstance(file, Mapping) else file.fileno()


def _start_options(channel: Any, memory: SharedMemory) -> dict[str, Any]:
    """For ``Popen``: what a worker inherits, and a process group of its own, since Ctrl-C is for the driver."""
    if sys.platform == 'win32':
        os.set_handle_inheritable(channel.fileno(), True)
        inherited = subprocess.STARTUPINFO(lpAttributeList={'handle_list': [channel.fileno()]})
        return {'startupinfo': inherited, 'creationflags': subprocess.CREATE_NEW_PROCESS_GROUP}
    return {'pass_fds': [channel.fileno(), *memory.sources()], 'process_group': 0}


class Inheritance(NamedTuple):
    """What a forked worker starts with: the store's codec, the number of its entries, and the threads of a task."""

    codec: Codec
    entries: int
    threads: int


class Worker:
    """Starts a process. Its death shows as ``EOFError`` or ``ConnectionError`` from the methods here."""

    def __init__(self, memory: SharedMemory, device: str, inherited: Inheritance | None = None) -> None:
        self._memory, self._ready = memory, False
        self._entries_sent = inherited.entries if inherited else 0
        self._call_sent: Serialized | None = None
        self._loggers_sent: logs.Settings | None = None
        loaded = ','.join(name for name in list(sys.modules) if name.startswith(_PRELOADED))
        self._channel, theirs = channel_ends()
        self.process: Fork | subprocess.Popen
        with theirs:
            if inherited:
                main = functools.partial(_serve, theirs, WorkerContext(device, inherited.codec), os.getpid())
                self.process = Fork(main, inherited.threads, [theirs.fileno()])
                return
            command = sys.executable, '-c', _START, theirs.fileno(), os.getpid(), device, loaded, *sys.path
            options = _start_options(theirs, memory)
            self.process = subprocess.Popen([*map(str, command)], stdin=subprocess.DEVNULL, **options)

    def wait_until_ready(self) -> None:
        self._ready = self._ready or bool(receive(self._channel))

    def send(self, entries: Sequence[Serialized], call: Serialized, task: Serialized) -> None:
        while self._entries_sent < len(entries):
            send(self._channel, OBJECTS, self._memory.messages(entries)[self._entries_sent])
            self._entries_sent += 1
        if call is not self._call_sent:
            send(self._channel, CALL, call)
            self._call_sent = call
            if (loggers := logs.current_settings()) != self._loggers_sent:
                send(self._channel, LOGGERS, Serialized(pickle.dumps(loggers)))
                self._loggers_sent = loggers
        send(self._channel, TASK, task)

    def reply(self) -> Serialized:
        while (message := receive(self._channel))[0] == RECORD:
            logs.handle(message[1].data)
        return message[1]

    def end(self) -> int:
        """Kill the process, which holds no state of the run, and return its exit status."""
        self.process.kill()
        status = self.process.wait()
        self._channel.close()
        return status


def start(channel_descriptor: str, driver: str, device: str, loaded: str) -> None:
    """A fresh interpreter's main function. It first imports what the driver has, so that its first task is not slow."""
    if device.startswith('cuda'):
        torch.cuda.set_device(device)
    context = WorkerContext(device)
    for name in filter(None, loaded.split(',')):
        importlib.import_module(name)
    gc.freeze()  # or each full collection would walk all of torch
    gc.enable()
    _serve(inherited_end(int(channel_descriptor)), context, int(driver))


def _serve(channel: Any, context: WorkerContext, driver: int) -> None:
    threading.Thread(target=_exit_with_driver, args=(driver,), daemon=True).start()
    keep_freed_memory(any_amount=True)
    pending: list[tuple[bytes, Any]] = []
    lock = threading.RLock()

    def send_whole(kind: bytes, message: Serialized) -> None:
        with lock:  # Any thread may log.
            send(channel, kind, message)

    mirror = logs.Mirror(lambda record: send_whole(RECORD, Serialized(record)))
    try:
        send_whole(REPLY, Serialized(b''))
        while True:
            pending.append(receive(channel))
            if pending[-1][0] == TASK:
                reply = _answer(context, mirror, pending)
                sys.stdout.flush()
                send_whole(REPLY, reply)
                del reply
    except (EOFError, ConnectionError):
        os._exit(0)


def _answer(context: WorkerContext, mirror: logs.Mirror, pending: list[tuple[bytes, Any]]) -> Serialized:
    """Take in the messages up to a task, and run it. A message that cannot be loaded stays, and fails every task."""
    _, task = pending.pop()
    try:
        while pending:
            kind, data = pending[0]
            if kind == CALL:
                context.receive_call(data)
            elif kind == LOGGERS:
                mirror.apply(pickle.loads(data.data))
            else:
                data, places = pickle.loads(data.data)
                views = {source: private_view(source) for source in {source for source, _, _ in places}}
                context.receive_objects(
                    Serialized(data, [views[at][start : start + size] for at, start, size in places])
                )
            del pending[0]
        return context.run(task)
    except Exception as error:
        return failure(error)


def _exit_with_driver(driver: int) -> None:
    if sys.platform == 'win32':  # which gives an orphan no new parent
        psutil.Process(driver).wait()
    else:
        parent = os.getppid()
        while os.getppid() == parent:
            time.sleep(0.5)
    os._exit(0)
