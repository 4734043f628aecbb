"""A run's folder while the run is going: claiming it, its record, and cutting its logs back to a checkpoint."""

import contextlib
import inspect
import json
import os
import platform
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fling import __version__
from fling.config.dicts import as_json, beyond_json, differences
from fling.utils import folders
from fling.utils.console import notice
from fling.utils.direction import higher_is_better
from fling.utils.errors import ConfigError, FlingError
from fling.utils.files import replacing
from fling.utils.nested import flatten
from fling.utils.registry_utils import CLIENT_REGISTRY, GROUP_REGISTRY, REGISTRIES

_MAY_CHANGE = ('launcher.', 'other.', 'learn.global_eps.', 'learn.device.', 'client.memory_mb.', 'data.data_path.')
"""What a continued run may set anew: these keys, and all below them."""


class RunFolder:
    """A folder that this process alone writes to, until ``release``."""

    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._lock = folders.lock_folder(path)
        self._had_log = (self.path / 'log.txt').exists()

    @classmethod
    def claim(cls, wanted: str) -> 'RunFolder':
        """``wanted``, or its first numbered sibling that is free."""
        return folders.claim_folder(wanted, cls)

    @classmethod
    def reopen(cls, path: str) -> 'RunFolder':
        try:
            return cls(Path(path))
        except TimeoutError:
            raise FlingError(f'{path} is in use: its run is still going in another process') from None

    def release(self) -> None:
        self._lock.release()

    def discard(self) -> None:
        """Take back what a new run wrote before it failed to start."""
        self.cut_logs({})
        shutil.rmtree(self.path / 'checkpoint', ignore_errors=True)
        for name in (folders.CONFIG, folders.LOCK, *([] if self._had_log else ['log.txt'])):
            (self.path / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            self.path.rmdir()

    def write_record(self, args: Mapping[str, Any], **facts: Any) -> None:
        versions = {'fling': __version__, 'python': platform.python_version(), 'torch': torch.__version__}
        record = {
            'format': folders.FORMAT,
            'seed': args['seed'],
            **facts,
            'title': _title(args),
            'higher_is_better': {name: higher_is_better(f'test_{name}') for name in args['learn']['metrics'] or ()},
            'versions': versions | {'numpy': np.__version__},
            'directory': os.getcwd(),
            'code': own_code(args),
            'objects': beyond_json(args),
            'config': as_json(args),
        }
        self._write(record)

    def amend_record(self, **facts: Any) -> None:
        """Change facts that the run has learnt since it began."""
        self._write(folders.read_record(self.path / folders.CONFIG) | facts)

    def _write(self, record: Mapping[str, Any]) -> None:
        with replacing(self.path / folders.CONFIG) as file:
            file.write(json.dumps(record, indent=2).encode() + b'\n')

    def write_model(self, state_dict: dict[str, Tensor]) -> None:
        with replacing(self.path / folders.MODEL) as file:
            torch.save(state_dict, file)

    def log_sizes(self, synced: bool = True) -> dict[str, int]:
        """How long the logs are; if ``synced``, once they are safely on disk."""
        for log in self._logs() if synced else ():
            with log.open('ab') as file:
                os.fsync(file.fileno())
        return {log.name: log.stat().st_size for log in self._logs()}

    def cut_logs(self, sizes: Mapping[str, int], spare: Path | None = None) -> None:
        """Drop what was logged after a checkpoint, since those rounds are about to be played again."""
        for log in self._logs():
            if log.name in sizes and log.stat().st_size < sizes[log.name]:
                notice(f'{log} has been cut short, so it lacks some of the earlier rounds.')
                if log.name == folders.METRICS:  # the next row must not join a part of one
                    os.truncate(log, log.read_bytes().rfind(b'\n') + 1)
            elif log.name in sizes:
                os.truncate(log, sizes[log.name])
            elif log != spare:
                log.unlink()

    def _logs(self) -> list[Path]:
        return [*self.path.glob(folders.METRICS), *self.path.glob(folders.EVENTS)]


def _title(args: Mapping[str, Any]) -> str | None:
    """What reports call the algorithm: the word before the colon if its docstring starts like ``FedProx: ...``."""
    match = re.match(r'\s*([\w+-]{2,24}):', CLIENT_REGISTRY.get(args['client']['name']).__doc__ or '')
    return match[1] if match else None


def own_code(args: Mapping[str, Any]) -> list[tuple[str, str, str | None]]:
    """The user's registered classes and functions that the config names, with the files that define them."""
    values = flatten(args).values()
    named = [name for value in values for name in (value if isinstance(value, list) else [value])]
    words = {name for name in named if isinstance(name, str)} | set(args['data']['transforms'])
    return [
        (kind, name, _file_of(entry))
        for kind, registry in REGISTRIES.items()
        for name, entry in registry.own.items()
        if name in words
    ]


def _file_of(entry: Any) -> str | None:
    members = [entry, *vars(entry).values()] if hasattr(entry, '__dict__') else []
    files = [member.__code__.co_filename for member in members if inspect.isfunction(member)]
    file = files[0] if files else getattr(sys.modules.get(entry.__module__), '__file__', None)
    return os.path.abspath(file) if file and os.path.isfile(file) else None


def check_same_run(record: Mapping[str, Any], args: Mapping[str, Any], **facts: Any) -> None:
    """Refuse to continue a run under a config, or on data, that would make it another experiment."""
    for key, before, now in changes({**record, **record['config']}, {**record, **facts, **as_json(args)}):
        raise ConfigError(
            f'other.resume_path: that run was made with {key}={before!r}, not {now!r}; '
            f'to start a new run from its weights, give its {folders.MODEL}'
        )


def changes(earlier: Mapping[str, Any], later: Mapping[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """The dotted keys, with both values, that make two configs different experiments."""
    for key, (before, now) in differences(earlier, later).items():
        if not f'{key}.'.startswith(_MAY_CHANGE) and not _same_class(key, before, now):
            yield key, before, now


def _same_class(key: str, before: Any, now: Any) -> bool:
    """Whether these are two names of one class, as ``fedavg_client`` and ``base_client`` are."""
    registry = {'client.name': CLIENT_REGISTRY, 'group.name': GROUP_REGISTRY}.get(key)
    return registry is not None and before in registry and registry[before] is registry[now]
