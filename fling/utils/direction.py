"""Whether a metric is better when it is higher. This needs no torch, so that reports can use it."""

from fling.utils.errors import ConfigError
from fling.utils.registry_utils import METRIC_REGISTRY

BUILT_IN = dict.fromkeys(('acc', 'top5', 'balanced_acc', 'f1', 'auroc', 'auprc', 'r2', 'dice', 'iou', 'head_acc'), True)
BUILT_IN |= dict.fromkeys(('loss', 'mse', 'mae', 'rmse', 'perplexity'), False)


def own_directions() -> dict[str, bool | None]:
    """For each metric that the user has registered, what ``register`` or its ``higher_is_better`` attribute says."""
    return {name: getattr(entry, 'higher_is_better', None) for name, entry in METRIC_REGISTRY.own.items()}


def higher_is_better(logged: str) -> bool | None:
    """The direction of a logged name such as ``val_acc``; ``None`` if nobody has declared it."""
    return (BUILT_IN | own_directions()).get(logged.partition('_')[2])


def required_direction(logged: str, purpose: str = 'learn.patience') -> bool:
    """As ``higher_is_better``, but an unknown direction is an error that blames ``purpose``."""
    direction = higher_is_better(logged)
    if direction is None:
        raise unknown_direction(logged.partition('_')[2], purpose)
    return direction


def unknown_direction(metric: str, purpose: str) -> ConfigError:
    return ConfigError(
        f'{purpose}: this needs to know which way {metric!r} is better; '
        f'say so with METRIC_REGISTRY.register({metric!r}, higher_is_better=True), or False'
    )
