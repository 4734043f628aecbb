"""The names that pickles use for fling's own classes and functions, so that a checkpoint outlasts moving them.

These names are part of the checkpoint's format. When something moves, change its place here, and never its name.
"""

import functools
import importlib
import operator
from typing import Any

PREFIX = 'fling:'
PLACES = {
    'Broadcast': 'fling.component.broadcast:Broadcast',
    'Centres': 'fling.algorithms.fedamp:Centres',
    'ClientProxy': 'fling.runtime.clients:ClientProxy',
    'Loader': 'fling.dataset.batches:Loader',
    'NodeModels': 'fling.runtime.node_models:NodeModels',
    'Score': 'fling.utils.monitor:Score',
    'mean statistic': 'fling.utils.monitor:Mean',
    'metric kind': 'fling.task.statistics:OutputsFor',
    'metric state': 'fling.task.statistics:Collected',
    'Shard': 'fling.dataset.shard:Shard',
    'Teacher': 'fling.engine.frozen:Frozen',
    'Upload': 'fling.aggregation.uploads:Upload',
    'VariableMonitor': 'fling.utils.monitor:VariableMonitor',
    'DeviceMonitor': 'fling.utils.devices:DeviceMonitor',
    'flipped labels': 'fling.component.faults.labels:_flipped',
    'Attacker': 'fling.component.faults.base:Attacker',
    'Poison': 'fling.component.faults.wiring:Poison',
    'tensor': 'fling.utils.pickling:_tensor',
    'alias': 'fling.utils.pickling:_view',
    'view': 'fling.utils.recipes:_view_of',
    'tensor extras': 'fling.utils.recipes:set_extras',
    'hook table': 'fling.utils.recipes:hook_table',
    'module state': 'fling.utils.recipes:set_state',
    'module state and methods': 'fling.utils.recipes:_set_state_and_methods',
    'parametrized module': 'fling.utils.recipes:_parametrized',
    'transformer': 'fling.utils.recipes:_transformer',
    'cached function': 'fling.utils.recipes:_cached',
    'script': 'fling.utils.recipes:load_script',
    'script state': 'fling.utils.recipes:set_script_state',
    **{
        f'Server{rule}': f'fling.aggregation.server_optimizers:Server{rule}'
        for rule in ('Adagrad', 'Adam', 'SGD', 'Yogi')
    },
}
"""Anything else goes by the name that users import it by, from one of ``_PUBLIC``."""
_NAMES = {place: name for name, place in PLACES.items()}
_PUBLIC = ('fling', 'fling.algorithms')


@functools.lru_cache(maxsize=1024)
def stored_name(code: Any) -> str | None:
    """For a class or function of fling's. One without a lasting name is pickled by its module, as any other."""
    if name := _NAMES.get(f'{code.__module__}:{code.__qualname__}'):
        return PREFIX + name
    for package in _PUBLIC if code.__module__.startswith(_PUBLIC[1]) else _PUBLIC[:1]:
        if getattr(importlib.import_module(package), name := code.__qualname__, 0) is code:
            return PREFIX + name
    return None


@functools.lru_cache(maxsize=1024)
def find(stored: str) -> Any:
    """What ``stored_name`` has named."""
    name = stored.removeprefix(PREFIX)
    package = _PUBLIC[name not in importlib.import_module('fling').__all__]
    module, _, attribute = PLACES.get(name, f'{package}:{name}').partition(':')
    return operator.attrgetter(attribute)(importlib.import_module(module))
