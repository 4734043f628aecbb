"""The worker's side of a launcher: its copy of the object store, and the replies that it sends."""

import contextlib
import traceback
from typing import Any

from fling.engine.process import prepare_device
from fling.utils.errors import FlingError
from fling.utils.pickling import Codec, Serialized
from fling.utils.registry_utils import REGISTRIES


class WorkerContext:
    """What a worker keeps between tasks: the stored objects, and the function and common argument of a ``map``."""

    def __init__(self, device: str, inherited: Codec | None = None) -> None:
        prepare_device(device)
        self._codec = inherited or Codec(device=device)
        self._call: tuple[Any, Any] | None = None

    def receive_objects(self, message: Serialized) -> None:
        objects, entries = self._codec.loads(*message, renew=True)
        self._codec = self._codec.knowing(objects)
        for kind, name, entry in entries:
            REGISTRIES[kind].own[name] = entry

    def receive_call(self, message: Serialized) -> None:
        """The function and the common argument of the tasks that follow."""
        self._call = self._codec.loads(*message)

    def run(self, task: Serialized) -> Serialized:
        assert self._call is not None
        function, common = self._call
        return self._codec.serialize((function(self._codec, common, self._codec.loads(*task)), None))


def failure(error: Exception) -> Serialized:
    """A reply that makes the driver raise ``error``, with this process's traceback as its cause."""
    text = ''.join(traceback.format_exception(error))
    with contextlib.suppress(Exception):
        reply = Codec().serialize((error, text))
        Codec().loads(*reply)
        return reply
    return Codec().serialize((RuntimeError(f'{type(error).__name__}: {error}'), text))


class WorkerTraceback(Exception):
    """Where in a worker the error below was raised."""


def read_reply(codec: Codec, reply: Serialized) -> Any:
    value, trace = codec.loads(*reply)
    if trace is not None:
        raise value from (None if isinstance(value, FlingError) else WorkerTraceback(f'\n{trace}'))
    return value
