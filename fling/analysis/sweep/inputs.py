"""The data and code that a sweep's runs would have now, to compare with what the stored ones were made from."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from easydict import EasyDict

from fling.analysis.source import ConfigSource
from fling.analysis.sweep.grid import Cell
from fling.config.code import Code, edits, own_code
from fling.config.dependencies import file_digest
from fling.config.dicts import merge
from fling.dataset import get_dataset
from fling.dataset.loading import data_key
from fling.dataset.privacy import is_private
from fling.dataset.provenance import complete_record, data_record
from fling.pipeline import Run
from fling.runtime.provenance import Provenance
from fling.utils.errors import ConfigError, DataError
from fling.utils.streams import seeded
from fling.utils.trust import sign


def named_paths(config: Mapping[str, Any]) -> dict[str, Path]:
    """The paths in a flat config, by key."""
    return {
        key: Path(x).expanduser()
        for key, x in config.items()
        if key.endswith(('_path', 'sample_method.path', 'model.init.path')) and isinstance(x, str)
    }


def record_of(args: Any, with_private: bool = False) -> dict[str, Any] | None:
    """Load a resolved config's data, as its run would, and record it. ``None`` if it cannot be loaded here."""
    with contextlib.suppress(Exception):  # A run that needs it reports the cause; it may be on another machine.
        with seeded(args.seed, 'data'):
            splits = get_dataset(args, train=True), get_dataset(args, train=False)
        seen = merge(args, {'group': {'privacy': None}, 'learn': {'privacy': None}}) if with_private else args
        return complete_record(data_record(seen, *splits), *splits)
    return None


class Inputs:
    """Reads each file and dataset once, and only when it is asked about."""

    def __init__(self, sources: Sequence[ConfigSource]) -> None:
        self._sources = sources
        self._files: dict[Path, str] = {}
        self._records: dict[Any, dict[str, Any] | None] = {}

    def files_digest(self, cell: Cell, config: Mapping[str, Any]) -> str:
        """A digest of the files that the cell's flat config names, even if only the user's code reads them.

        A private run records no digest of the clients' data. So here that counts too, under the user's secret key.
        """
        if os.path.isdir(config['other.resume_path'] or ''):
            raise ConfigError(
                "other.resume_path: a sweep cannot continue one run's folder; give its model.ckpt, or nothing"
            )
        paths = named_paths(config).values()
        self._files |= {path: file_digest(path)[:16] for path in paths if path not in self._files and path.is_file()}
        digests = ''.join(self._files.get(path, '') for path in paths)
        if not is_private(cell.resolved):
            return digests
        return sign(json.dumps([digests, self._data(cell, 0, with_private=True)]).encode())[:16]

    def change_since(self, folder: Path, cell: Cell, seed: int, code: Code) -> str:
        """Why the run in a folder is outdated although its manifest is right; empty if it is not."""
        try:
            run = Run(folder)
        except DataError:  # It has not begun, or the sweep reports it as damaged.
            return ''
        stored = run.provenance
        if edits(stored.code, code.digests):
            return 'your code changed'
        # Another seed's record will do, unless the samples follow from the seed.
        for each in dict.fromkeys([seed] if stored.data and stored.data.get('seed') is not None else [0, seed]):
            found = stored.differences(Provenance(data=stored.data and self._data(cell, each)))
            if not found:
                return ''
        return f'the data changed ({found["data"][0]})'

    def _data(self, cell: Cell, seed: int, with_private: bool = False) -> dict[str, Any] | None:
        source = self._sources[cell.source]
        with source.installed():
            own = {kind for kind, _, _ in own_code(cell.resolved)} & {'dataset', 'transform'}
            key = (id(cell), seed) if own else data_key(cell.resolved)  # A user's dataset may read any key.
            if (key, with_private) not in self._records:
                args = EasyDict(merge(cell.resolved, {'seed': seed}))
                self._records[key, with_private] = record_of(args, with_private)
        return self._records[key, with_private]
