"""Configs that fling 0.3.0 or earlier recorded: they keep the rules that their algorithms had then."""

from collections.abc import Mapping
from typing import Any

from fling.utils.registry_utils import CLIENT_REGISTRY

_RECORDED = {
    'learn': {'device', 'test_batch_size', 'loss', 'metrics', 'patience', 'finetune_eps', 'engine', 'threads'},
    'other': {'test_freq', 'logging_path', 'resume_path', 'print_config', 'quiet'},
    'client': {'val_frac', 'dropout_rate', 'faults', 'timing', 'memory_mb'},
}
"""Keys that every record spells out. Those of later releases have ``learn.finetune_lr`` too."""
_EARLIER: dict[str, dict[str, Any]] = {
    'fedbabu_client': {'finetune_lr': None},
    'feddyn_client': {'clip_all': True},
    'fedexp_client': {'eps_factor': 1},
    'fedmoon_client': {'initial_negative': False},
    'qfedavg_client': {'by_size': False},
}
"""The options that an algorithm has gained since, with the values that give its rule of then."""


def is_record(config: Mapping[str, Any]) -> bool:
    return all(keys <= config[name].keys() for name, keys in _RECORDED.items())


def earlier_options(client_class: type) -> dict[str, Any]:
    """What to put under such a record's ``learn``."""
    inherited = [options for name, options in _EARLIER.items() if issubclass(client_class, CLIENT_REGISTRY[name])]
    return {key: value for options in inherited for key, value in options.items()}
