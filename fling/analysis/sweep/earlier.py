"""Continuing a sweep that was begun before fling gained keys, or changed its default sizes."""

import contextlib
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from fling.analysis.source import Source
from fling.analysis.sweep.grid import Cell, home_name, safe_name
from fling.analysis.tickets import INCIDENTAL, read_ticket, run_folders, within
from fling.config.dicts import as_json, flatten, merge
from fling.utils.errors import ConfigError

_SIZES = {'train_num': 500, 'test_num': 100}
"""The defaults of format 1."""


def keep_earlier_sizes(root: Path, sources: Sequence[Source], cells: Sequence[Cell], version: str) -> list[str]:
    """Give cells without sizes those that their config's runs of format 1 have, so that all stay comparable.

    Runs of another ``version``, and those with validation or privacy, are redone anyway. Returns remarks for the user.
    """
    remarks: dict[str, None] = {}
    for index, source in enumerate(sources):
        folders = (x for home in {safe_name(source.name), home_name(source.name)} for x in run_folders(root / home))
        earlier = [x['config'] for x in map(read_ticket, folders) if x and (x['format'], x['fling']) == (1, version)]
        used = {key: x for key, x in _SIZES.items() if any(c.get(f'data.sample_method.{key}') == x for c in earlier)}
        for cell in (cell for cell in cells if cell.source == index):
            method = cell.resolved.data.sample_method
            sizes = {key: size for key, size in used.items() if method.get(key, 0) is None}
            if sizes and not cell.resolved.client.val_frac and cell.resolved.group.privacy is None:
                method.update(sizes)
                cell.args, cell.earlier_sizes = merge(cell.args, {'data': {'sample_method': sizes}}), True
                shown = ' and '.join(f'{key}={size}' for key, size in sizes.items())
                remarks[f"{source.name} keeps {shown}, as its runs have; another folder (-o) gets today's sizes."] = (
                    None
                )
    return list(remarks)


class Completer:
    """Adds to a stored ticket the keys that fling, or the user's classes, have gained since, with their defaults."""

    def __init__(self, sources: Sequence[Source]) -> None:
        self._sources = {source.name: source for source in sources}
        self._defaults = functools.cache(self._resolve)

    def __call__(self, ticket: dict[str, Any]) -> dict[str, Any]:
        if ticket.get('source') not in self._sources:
            return ticket
        config = {key: x for key, x in ticket['config'].items() if key not in ('seed', 'pipeline', 'data.transforms')}
        return ticket | {'config': self._defaults(ticket['source'], json.dumps(config)) | ticket['config']}

    def _resolve(self, name: str, config: str) -> dict[str, Any]:
        args: dict[str, Any] = {'learn': {'device': 'cpu'}}
        with self._sources[name].installed(), contextlib.suppress(ConfigError):  # as when it held an object
            for key, value in json.loads(config).items():
                args = merge(args, functools.reduce(lambda inner, part: {part: inner}, key.split('.')[::-1], value))
            resolved = flatten(as_json(self._sources[name].resolve(args)))
            return {key: value for key, value in resolved.items() if not within(key, INCIDENTAL)}
        return {}
