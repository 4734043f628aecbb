"""Continuing a sweep that was begun before fling gained keys, or changed its default sizes."""

import contextlib
import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fling import __version__
from fling.analysis.manifests import INCIDENTAL, read_manifest, run_folders, within
from fling.analysis.source import ConfigSource
from fling.analysis.sweep.grid import Cell, home_name, safe_name
from fling.config.dicts import as_json, flatten, merge
from fling.utils.errors import ConfigError
from fling.utils.registry_utils import DATASET_REGISTRY

_SIZES = {'train_num': 500, 'test_num': 100}
"""The defaults of format 1."""


def _present_version(manifest: dict[str, Any]) -> str:
    """A run of 0.3.0 counts as this release's, unless it is of a kind that 0.3.0 could get wrong."""
    config = manifest['config']
    dataset = str(config.get('data.dataset'))
    if manifest['fling'] != '0.3.0' or manifest['code'] or dataset not in DATASET_REGISTRY or _is_corrected(config):
        return manifest['fling']
    return __version__


def _is_corrected(config: Mapping[str, Any]) -> bool:
    """Whether a flat config has validation, privacy or the user's files, which 0.3.0 treated otherwise."""
    private = any(within(key, 'group.privacy.') and value is not None for key, value in config.items())
    own_files = getattr(DATASET_REGISTRY[config['data.dataset']], 'own_files', False)
    return bool(config.get('client.val_frac') or private or own_files)


def keep_earlier_sizes(root: Path, sources: Sequence[ConfigSource], cells: Sequence[Cell]) -> list[str]:
    """Give cells without sizes those that their config's runs of format 1 have, so that all stay comparable.

    Runs that are redone anyway do not count. Returns remarks for the user.
    """
    remarks: dict[str, None] = {}
    for index, source in enumerate(sources):
        folders = (x for home in {safe_name(source.name), home_name(source.name)} for x in run_folders(root / home))
        manifests = [x for x in map(read_manifest, folders) if x.get('format') == 1]
        earlier = [x['config'] for x in manifests if _present_version(x) == __version__]
        used = {key: x for key, x in _SIZES.items() if any(c.get(f'data.sample_method.{key}') == x for c in earlier)}
        for cell in (cell for cell in cells if cell.source == index):
            method = cell.resolved.data.sample_method
            with source.installed():
                corrected = _is_corrected(flatten(cell.resolved))
            sizes = {key: size for key, size in used.items() if method.get(key, 0) is None}
            if sizes and not corrected:
                method.update(sizes)
                cell.args, cell.earlier_sizes = merge(cell.args, {'data': {'sample_method': sizes}}), True
                shown = ' and '.join(f'{key}={size}' for key, size in sizes.items())
                remarks[f"{source.name} keeps {shown}, as its runs have; another folder (-o) gets today's sizes."] = (
                    None
                )
    return list(remarks)


class Completer:
    """Brings a stored manifest up to date: its version, and the defaults of the keys that are new since."""

    def __init__(self, sources: Sequence[ConfigSource]) -> None:
        self._sources = {source.name: source for source in sources}
        self._defaults = functools.cache(self._resolve)

    def __call__(self, manifest: dict[str, Any]) -> dict[str, Any]:
        if manifest.get('source') not in self._sources:
            return manifest
        config = {key: x for key, x in manifest['config'].items() if key not in ('seed', 'pipeline', 'data.transforms')}
        config = self._defaults(manifest['source'], json.dumps(config)) | manifest['config']
        return manifest | {'fling': _present_version(manifest), 'config': config}

    def _resolve(self, name: str, config: str) -> dict[str, Any]:
        args: dict[str, Any] = {'learn': {'device': 'cpu'}}
        with self._sources[name].installed(), contextlib.suppress(ConfigError):  # as when it held an object
            for key, value in json.loads(config).items():
                args = merge(args, functools.reduce(lambda inner, part: {part: inner}, key.split('.')[::-1], value))
            resolved = flatten(as_json(self._sources[name].resolve(args)))
            return {key: value for key, value in resolved.items() if not within(key, INCIDENTAL)}
        return {}
