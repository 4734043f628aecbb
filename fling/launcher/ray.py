"""Tasks on a Ray cluster. Its nodes need fling and the same torch, but neither the user's script nor a shared disk."""

import itertools
import logging
import sys
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from fling.launcher.base import LOOK_AHEAD, Function, Launcher, usable_cores
from fling.launcher.context import WorkerContext, failure, read_reply
from fling.utils.environment import default_variables
from fling.utils.errors import FlingError, need
from fling.utils.options import PositiveInt
from fling.utils.pickling import Serialized
from fling.utils.registry_utils import LAUNCHER_REGISTRY

_RETRIES = 5
_VARIABLES = {'RAY_USAGE_STATS_ENABLED': '0'}
"""Ray reads them when it is imported, and the processes that it starts must see the same."""


class _Cached:
    """What a Ray worker keeps between tasks: the object store of the run that it served last."""

    run: str | None = None
    context: WorkerContext
    received: int
    call: Any


def _for_ray(message: Serialized) -> Serialized:
    """Ray stores NumPy's arrays without pickling them."""
    return Serialized(message.data, [np.frombuffer(x, np.uint8) for x in message.buffers])


def _run_task(run: str, device: str, entries: list[Any], call: list[Any], task: bytes) -> Serialized:
    """``entries`` and ``call`` are references inside lists, so that Ray fetches them only if this worker lacks them."""
    import ray

    if _Cached.run != run:
        _Cached.run, _Cached.context, _Cached.received, _Cached.call = run, WorkerContext(device), 0, None
    missing = ray.get(entries[_Cached.received :])
    common = ray.get(call[0]) if _Cached.call != call[0].hex() else None
    try:
        for objects in missing:
            _Cached.context.receive_objects(objects)
            _Cached.received += 1
        if common is not None:
            _Cached.context.receive_call(Serialized(common))
            _Cached.call = call[0].hex()
        return _Cached.context.run(Serialized(task))
    except Exception as error:
        return failure(error)


def _remote_entry(run: str, device: str, entries: list[Any], call: list[Any], task: bytes) -> Serialized:
    """Ray sends this function by value; what it calls is imported on the node, and so keeps its state there."""
    return _for_ray(_run_task(run, device, entries, call, task))


@LAUNCHER_REGISTRY.register('ray')
class RayLauncher(Launcher):
    """Joins the cluster at ``address``, or starts one on loopback. ``num_proc`` caps the tasks under way."""

    def __init__(self, address: str | None = None, num_proc: PositiveInt | None = None) -> None:
        super().__init__()
        if address is None and 'ray' not in sys.modules:
            _VARIABLES['RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER'] = '0'  # Ray's switch for "loopback only"
        self.objects.same_machine = False
        with default_variables(_VARIABLES):
            self._ray = need('ray', 'ray')
        self._address, self._num_proc = address, num_proc
        self._run = uuid.uuid4().hex
        self._serialized: list[Any] = []
        self._remote: Any = None
        self._ours = False

    def map(self, function: Function, common: Any, tasks: Iterable[Any], count: int, threads: int) -> Iterator[Any]:
        ray, codec = self._connect(), self.objects.codec
        for entry in self.objects.serialized()[len(self._serialized) :]:
            self._serialized.append(ray.put(_for_ray(entry)))
        call = ray.put(codec.dumps((function, common)))
        needs = self._needs(threads)
        remote, device = self._remote.options(**needs), 'cuda:0' if needs['num_gpus'] else 'cpu'
        processes = max(1, int(ray.cluster_resources().get('CPU', 1)) // needs['num_cpus'])
        window, tasks = self._num_proc or LOOK_AHEAD * processes, iter(tasks)
        running: dict[Any, Any] = {}
        try:
            while True:
                for task in itertools.islice(tasks, window - len(running)):
                    running[remote.remote(self._run, device, self._serialized, [call], codec.dumps(task))] = task
                if not running:
                    return
                reference = next(iter(running)) if self.ordered else ray.wait(list(running))[0][0]
                task = running.pop(reference)
                try:
                    reply = ray.get(reference)
                except ray.exceptions.RayError as error:
                    cause = str(error).strip().splitlines()[-1]
                    yield self.if_lost(task, FlingError(f'Ray could not finish a task: {cause}'))
                else:
                    yield read_reply(codec, Serialized(reply.data, [x.copy() for x in reply.buffers]))  # writable
        finally:
            for reference in running:
                ray.cancel(reference)

    def close(self) -> None:
        self._serialized.clear()
        if self._ours:
            self._ours = False
            self._ray.shutdown()

    def _needs(self, threads: int) -> dict[str, int]:
        """A task never asks for more than the largest node has, or it would wait for ever."""
        nodes = [node['Resources'] for node in self._ray.nodes() if node['Alive']]
        on_gpu = self.devices != ['cpu']
        if on_gpu and not any(node.get('GPU') for node in nodes):
            raise FlingError("learn.device: no node of this Ray cluster has a GPU; set it to 'cpu'")
        return {'num_cpus': max(1, min(threads, int(max(x.get('CPU', 0) for x in nodes)))), 'num_gpus': int(on_gpu)}

    def _connect(self) -> Any:
        ray = self._ray
        if not ray.is_initialized():
            local = {'num_cpus': usable_cores(), 'include_dashboard': False, '_node_ip_address': '127.0.0.1'}
            try:
                with default_variables(_VARIABLES):
                    ray.init(self._address or 'local', logging_level=logging.ERROR, **({} if self._address else local))
            except (ConnectionError, ValueError) as error:
                raise FlingError(f'launcher.address: cannot join Ray at {self._address}: {error}') from None
            self._ours = True
        if self._remote is None:
            self._remote = ray.remote(max_retries=_RETRIES, max_calls=0)(_remote_entry)
        return ray
