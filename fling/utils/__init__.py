"""Registries, config, random streams, logging, and the pieces that a hand-written pipeline is made of."""

from fling.utils.lazy import exports

_HOMES = {
    'LRScheduler': 'fling.utils.scheduler',
    'Logger': 'fling.utils.logger',
    'BaseOptions': 'fling.utils.options',
    'VariableMonitor': 'fling.utils.monitor',
    'Weights': 'fling.utils.weights',
    'client_sampling': 'fling.utils.streams',
    'compile_config': 'fling.config',
    'get_data_transform': 'fling.dataset',
    'get_launcher': 'fling.runtime.launch',
    'get_optimizer': 'fling.utils.optimizer',
    'get_weights': 'fling.utils.selectors',
    'seed_everything': 'fling.utils.streams',
}
__all__ = list(_HOMES)
__getattr__ = exports(__name__, _HOMES)
