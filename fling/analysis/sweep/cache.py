"""A sweep's folder as a cache of runs: which stored runs can be kept, and which are outdated."""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fling import __version__
from fling.analysis.manifests import (
    ERROR,
    FORMAT,
    INCIDENTAL,
    MANIFEST,
    read_manifest,
    run_folders,
    within,
    write_manifest,
)
from fling.analysis.source import ConfigSource
from fling.analysis.sweep.earlier import Completer
from fling.analysis.sweep.grid import Cell, home_name, safe_name, short_hash
from fling.analysis.sweep.inputs import Inputs, named_paths
from fling.config.code import Code
from fling.config.dicts import as_json, flatten
from fling.utils.errors import ConfigError
from fling.utils.folders import holds_run

OUTDATED = '.outdated'
_SHOWN, _HIDDEN = 'tfevents', 'outdated-events'
"""TensorBoard reads every file with the first word in its name, in hidden folders too."""
_INPUTS = {'code': 'your code', 'files': 'a file that they read', 'fling': "fling's version"}


@dataclass
class PlannedRun:
    """One run that the sweep asks for."""

    cell: Cell
    seed: int
    name: str
    """Its folder, within the sweep's."""
    manifest: dict[str, Any]
    code: Code
    found: Path | None = None
    """Where that very run lies now, perhaps under another name or among the outdated."""
    outdated: dict[Path, str] = field(default_factory=dict)
    """The runs that it replaces, and what has changed since; nothing for a manifest whose run never started."""


def plan_runs(sources: Sequence[ConfigSource], cells: Iterable[Cell], seeds: Sequence[int] | None) -> list[PlannedRun]:
    """The sweep's runs, without duplicates. They go seed by seed, so a sweep cut short has tried every config."""
    distinct: dict[str, PlannedRun] = {}
    digests: dict[Any, str] = {}
    inputs, names = Inputs(sources), set()
    for cell in cells:
        source = sources[cell.source]
        config = {key: x for key, x in flatten(as_json(cell.resolved)).items() if not within(key, INCIDENTAL)}
        config |= {'pipeline': source.pipeline_name, 'data.transforms': list(cell.resolved.data.transforms)}
        with source.installed():
            code = Code(cell.resolved, [source.pipeline])
            if (same := (cell.source, *code.entries, *map(id, code.objects))) not in digests:
                digests[same] = code.values_digest()
        manifest: dict[str, Any] = {
            'format': 1 if cell.earlier_sizes else FORMAT,
            'source': source.name,
            'code': digests[same],
            'files': inputs.files_digest(cell, config),
            'fling': __version__,
            'config': config,
        }
        if (identity := _identity(manifest, with_inputs=True)) not in distinct:
            name = '/'.join(filter(None, (home_name(source.name), cell.name)))
            name += f'~{identity[:8]}' * (name in names)  # Two objects, such as lambdas, may be called the same.
            names.add(name)
            distinct[identity] = PlannedRun(cell, source.seed, name, manifest, code)
    if not seeds:
        return [_seeded(plan, plan.seed) for plan in distinct.values()]
    return [_seeded(plan, seed) for seed in seeds for plan in distinct.values()]


def _seeded(plan: PlannedRun, seed: int) -> PlannedRun:
    manifest = {**plan.manifest, 'config': {**plan.manifest['config'], 'seed': seed}}
    return replace(plan, seed=seed, name=f'{plan.name}/seed_{seed}', manifest=manifest, outdated={})


def _identity(manifest: dict[str, Any], with_inputs: bool) -> str:
    config = {key: x for key, x in manifest.get('config', {}).items() if x is not None}  # Unset is as good as absent.
    parts = [config, *(manifest.get(key) for key in ('source', *(_INPUTS if with_inputs else ())))]
    return short_hash(json.dumps(parts, sort_keys=True), 32)


def _change(old: dict[str, Any], new: dict[str, Any]) -> str:
    if not old:
        return 'no sweep made them'
    keys = [key for key in {**old['config'], **new['config']} if old['config'].get(key) != new['config'].get(key)]
    changed = [*keys[:3], *(words for key, words in _INPUTS.items() if old[key] != new[key])]
    return f'{", ".join(changed) or "the config"} changed'


def look_up(root: Path, sources: Sequence[ConfigSource], plans: Sequence[PlannedRun]) -> None:
    """Fill in each plan's ``found`` and ``outdated``. Runs are known by what they were made from, not by name.

    Only the folders of the plans' own configs are searched: whatever else lies in ``root`` is somebody else's.
    """
    inputs, complete = Inputs(sources), Completer(sources)
    homes = {name(source.name): home_name(source.name) for source in sources for name in (safe_name, home_name)}
    known = {_identity(plan.manifest, True) for plan in plans}

    def manifests(folders: Iterable[Path]) -> dict[Path, dict[str, Any]]:
        stored = {folder: read_manifest(folder) for folder in folders}
        return {folder: x if _identity(x, True) in known else complete(x) for folder, x in stored.items()}

    current = manifests(folder for home in homes for folder in run_folders(root / home))
    same: dict[str, list[Path]] = {}
    for folder, manifest in (manifests(run_folders(root / OUTDATED)) | current).items():
        if holds_run(folder):
            same.setdefault(_identity(manifest, True), []).insert(0, folder)
    alike: dict[str, list[Path]] = {}
    for folder, manifest in current.items():
        alike.setdefault(_identity(manifest, False), []).append(folder)
    stale: dict[Path, str] = {}
    for plan in plans:
        for folder in sorted(same.get(_identity(plan.manifest, True), ()), key=(root / plan.name).__ne__):
            stale[folder] = inputs.change_since(folder, plan.cell, plan.seed, plan.code)
            if not stale[folder]:
                plan.found = folder
                break
    kept = {plan.found for plan in plans}
    former = {name: x for x in current if root / (name := _present_name(x.relative_to(root), homes)) != x}
    for plan in plans:
        place = root / plan.name
        for folder in (place, former.get(plan.name, place), *alike.get(_identity(plan.manifest, False), ())):
            if folder not in kept and holds_run(folder):
                plan.outdated[folder] = stale.get(folder) or _change(current.get(folder, {}), plan.manifest)
                kept.add(folder)
            elif folder not in kept and folder in current:
                plan.outdated[folder] = ''
    _check_inputs_stay(root, plans)


def _present_name(folder: Path, homes: dict[str, str]) -> str:
    """Up to 0.3.0, folders were called key=value, and a config's long name had no hyphens."""
    home, *rest = folder.parts
    return '/'.join([homes[home], *rest]).replace('=', '-')


def _check_inputs_stay(root: Path, plans: Sequence[PlannedRun]) -> None:
    leaving = {folder.resolve() for plan in plans for folder, reason in plan.outdated.items() if reason}
    leaving |= {plan.found.resolve() for plan in plans if plan.found and plan.found != root / plan.name}
    for key, path in {item for plan in plans for item in named_paths(plan.manifest['config']).items()}:
        if leaving.intersection(path.resolve().parents):
            raise ConfigError(f'{key}: {path} lies in a run that this sweep would replace; give it another folder (-o)')


def arrange(root: Path, plans: Sequence[PlannedRun]) -> Path:
    """Set the outdated runs aside, bring the found ones to their places, and leave a manifest for each of the others.

    Returns where the outdated ones went.
    """
    aside = root / OUTDATED / time.strftime('%Y-%m-%d_%H-%M-%S')
    while aside.exists():
        aside = aside.with_name(f'{aside.name}+')
    for plan in plans:
        for folder, reason in plan.outdated.items():
            if reason:
                _move(folder, aside / folder.relative_to(root))
            else:
                _withdraw_manifest(folder)
    moving = [plan for plan in plans if plan.found not in (None, root / plan.name)]
    for index, plan in enumerate(moving):  # in two steps, since one may lie where another belongs
        _rename_events(plan.found, _HIDDEN, _SHOWN)  # type: ignore[arg-type]
        plan.found = _move(plan.found, aside / 'moving' / str(index))  # type: ignore[arg-type]
    for plan in moving:
        if (root / plan.name).exists():  # what a failed start, or the user, has left there
            _move(root / plan.name, aside / 'leftovers' / plan.name)
        plan.found = _move(plan.found, root / plan.name)  # type: ignore[arg-type]
    _rename_events(root / OUTDATED, _SHOWN, _HIDDEN)
    for plan in plans:
        if read_manifest(root / plan.name) != plan.manifest:  # A stored one may lack keys that fling has gained.
            write_manifest(root / plan.name, plan.manifest)
    return aside


def _rename_events(folder: Path, old: str, new: str) -> None:
    for file in list(folder.rglob(f'*{old}*')):
        if file.is_file():
            file.rename(file.with_name(file.name.replace(old, new)))


def _move(folder: Path, place: Path) -> Path:
    """Folders that this leaves empty go too."""
    os.renames(folder, place)
    return place


def _withdraw_manifest(folder: Path) -> None:
    for name in (MANIFEST, ERROR):
        (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        os.removedirs(folder)
