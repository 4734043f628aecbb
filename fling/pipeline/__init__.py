"""Pipelines: each takes ``(args, seed, callbacks)``, leaves ``args`` unchanged, and returns the finished ``Run``."""

from collections.abc import Callable
from typing import Any

from fling.utils.errors import ConfigError, suggest
from fling.utils.lazy import exports

PIPELINES = {
    'generic_model_pipeline': 'fling.pipeline.generic',
    'personalized_model_pipeline': 'fling.pipeline.personalized',
    'partial_model_pipeline': 'fling.pipeline.partial',
    'cross_domain_pipeline': 'fling.pipeline.cross_domain',
    'asynchronous_pipeline': 'fling.pipeline.asynchronous',
    'generic_model_visualization_pipeline': 'fling.pipeline.visualization',
}
_HOMES = {
    **PIPELINES,
    'Callback': 'fling.runtime.callbacks',
    'Provenance': 'fling.runtime.provenance',
    'Run': 'fling.pipeline.run',
    'Simulation': 'fling.pipeline.simulation',
    'resume': 'fling.pipeline.start',
    'run_config': 'fling.pipeline.start',
    'trust': 'fling.utils.trust',
}
__all__ = list(_HOMES)
__getattr__ = exports(__name__, _HOMES)


def get_pipeline(name: str) -> Callable[..., Any]:
    """A built-in pipeline, by its name or by the start of it, such as ``personalized``."""
    for full in (name, f'{name}_pipeline', f'{name}_model_pipeline'):
        if full in PIPELINES:
            return __getattr__(full)
    raise ConfigError(f'unknown pipeline {name!r}; {suggest(name, PIPELINES)}')
