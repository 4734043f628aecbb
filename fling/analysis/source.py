"""Opening a config for a sweep or a partition table, with the classes that its file registers kept apart."""

import contextlib
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from easydict import EasyDict

from fling.config.dicts import merge
from fling.config.resolve import resolve_config
from fling.config.source import MODULE, bundled, load_config
from fling.config.upstream import over_defaults
from fling.pipeline import get_pipeline
from fling.pipeline.start import pipeline_of
from fling.runtime.session import Session
from fling.utils.registry_utils import REGISTRIES

Config = str | os.PathLike[str] | Mapping[str, Any]
Pipeline = str | Callable[..., Any] | None
Entries = dict[tuple[str, str], Any]
"""Users' registered classes and functions, by kind and name."""


@dataclass
class ConfigSource:
    """A config, its pipeline, and what its file registers. Two files may use one name for different classes."""

    name: str
    args: dict[str, Any]
    pipeline: Callable[..., Any]
    seed: int
    entries: Entries
    file: str | None = None
    seed_problem: str | None = None
    """Why ``seed`` may not be the one that the file would use."""

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """A block in which this file's classes are the registered ones."""
        before, module = _registered(), sys.modules.get(MODULE)
        for (kind, name), entry in self.entries.items():
            REGISTRIES[kind].own[name] = entry
        if self.file and getattr(module, '__file__', None) != self.file:
            sys.modules[MODULE] = types.ModuleType(MODULE)  # A run's record looks here for where a class came from.
            sys.modules[MODULE].__file__ = self.file
        try:
            yield
        finally:
            _put_back(self.entries, before)
            if module:
                sys.modules[MODULE] = module

    def resolve(self, args: Mapping[str, Any], seed: int = 0) -> EasyDict:
        """``args`` as the pipeline will complete them."""
        module = sys.modules.get(self.pipeline.__module__)
        classes = [x for x in getattr(module, '__dict__', {}).values() if type(x) is type and issubclass(x, Session)]
        defaults = next((x.defaults for x in classes if x.pipeline == self.pipeline_name), {})
        return resolve_config(over_defaults(defaults, args), seed)

    @property
    def pipeline_name(self) -> str:
        return getattr(self.pipeline, '__name__', 'own_pipeline')


def open_source(
    config: Config, pipeline: Pipeline = None, name: str | None = None, need_pipeline: bool = True
) -> ConfigSource:
    """Read a config. A dict is run by ``generic_model_pipeline`` unless another is given."""
    if isinstance(config, Mapping):
        chosen = pipeline if callable(pipeline) else get_pipeline(pipeline or 'generic')
        return ConfigSource(name or 'config', merge({}, config), chosen, config.get('seed', 0), {})
    before = _registered()
    experiment = load_config(os.fspath(config))
    new = {key: x for key, x in _registered().items() if x is not before.get(key) and x.__module__ == MODULE}
    _put_back(new, before)
    path = experiment.path.absolute()
    if name is None:
        name = path.parent.name if path.name == 'config.json' else path.stem
        name = f'{path.parent.name}_{name}' if path in bundled().values() else name
    if not need_pipeline and len(experiment.pipelines) != 1:
        pipeline = pipeline or 'generic'
    chosen = pipeline if callable(pipeline) else pipeline_of(experiment, pipeline)
    seed = experiment.args.get('seed', experiment.seed)
    file = str(path) if path.suffix.lower() != '.json' else None
    return ConfigSource(name, merge({}, experiment.args), chosen, seed, new, file, experiment.seed_problem())


def _registered() -> Entries:
    return {(kind, name): entry for kind, registry in REGISTRIES.items() for name, entry in registry.own.items()}


def _put_back(changed: Entries, before: Entries) -> None:
    for kind, name in changed:
        if (kind, name) in before:
            REGISTRIES[kind].own[name] = before[kind, name]
        else:
            REGISTRIES[kind].own.pop(name, None)
