"""What a sweep's folder holds already: which runs stand, and which the user's changes have outdated."""

import contextlib
import json
import os
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fling import __version__
from fling.analysis.source import Source
from fling.analysis.sweep.earlier import Completer
from fling.analysis.sweep.grid import Cell, home_name, safe_name, short_hash
from fling.analysis.sweep.inputs import Inputs, named_paths
from fling.analysis.tickets import ERROR, FORMAT, INCIDENTAL, TICKET, read_ticket, run_folders, within, write_ticket
from fling.config.code import Code
from fling.config.dicts import as_json, flatten
from fling.utils.errors import ConfigError
from fling.utils.folders import holds_run

OUTDATED = '.outdated'
_SHOWN, _HIDDEN = 'tfevents', 'outdated-events'
"""TensorBoard reads every file with the first word in its name, in hidden folders too."""
_INPUTS = {'code': 'your code', 'files': 'a file that they read', 'fling': "fling's version"}


@dataclass
class Order:
    """One run that the sweep asks for."""

    cell: Cell
    seed: int
    name: str
    """Its folder, within the sweep's."""
    ticket: dict[str, Any]
    code: Code
    found: Path | None = None
    """Where that very run lies now, perhaps under another name or among the outdated."""
    outdated: dict[Path, str] = field(default_factory=dict)
    """The runs that it replaces, and what has changed since; nothing for a ticket whose run never started."""


def orders_for(sources: Sequence[Source], cells: Iterable[Cell], seeds: Sequence[int] | None) -> list[Order]:
    """Seed by seed, so that a sweep cut short has tried every config. Cells that come to the same are run once."""
    distinct: dict[str, Order] = {}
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
        ticket: dict[str, Any] = {
            'format': 1 if cell.earlier_sizes else FORMAT,
            'source': source.name,
            'code': digests[same],
            'files': inputs.files_digest(cell, config),
            'fling': __version__,
            'config': config,
        }
        if (identity := _identity(ticket, with_inputs=True)) not in distinct:
            name = '/'.join(filter(None, (home_name(source.name), cell.name)))
            name += f'~{identity[:8]}' * (name in names)  # Two objects, such as lambdas, may be called the same.
            names.add(name)
            distinct[identity] = Order(cell, source.seed, name, ticket, code)
    if not seeds:
        return [_seeded(order, order.seed) for order in distinct.values()]
    return [_seeded(order, seed) for seed in seeds for order in distinct.values()]


def _seeded(order: Order, seed: int) -> Order:
    ticket = {**order.ticket, 'config': {**order.ticket['config'], 'seed': seed}}
    return replace(order, seed=seed, name=f'{order.name}/seed_{seed}', ticket=ticket, outdated={})


def _identity(ticket: dict[str, Any], with_inputs: bool) -> str:
    config = {key: x for key, x in ticket.get('config', {}).items() if x is not None}  # Unset is as good as absent.
    parts = [config, *(ticket.get(key) for key in ('source', *(_INPUTS if with_inputs else ())))]
    return short_hash(json.dumps(parts, sort_keys=True), 32)


def _change(old: dict[str, Any], new: dict[str, Any]) -> str:
    if not old:
        return 'no sweep made them'
    keys = [key for key in {**old['config'], **new['config']} if old['config'].get(key) != new['config'].get(key)]
    changed = [*keys[:3], *(words for key, words in _INPUTS.items() if old[key] != new[key])]
    return f'{", ".join(changed) or "the config"} changed'


def survey(root: Path, sources: Sequence[Source], orders: Sequence[Order]) -> None:
    """Fill in each order's ``found`` and ``outdated``. Runs are known by what they were made from, not by name.

    Only the folders of the orders' own configs are searched: whatever else lies in ``root`` is somebody else's.
    """
    inputs, complete = Inputs(sources), Completer(sources)
    homes = {name(source.name): home_name(source.name) for source in sources for name in (safe_name, home_name)}
    known = {_identity(order.ticket, True) for order in orders}

    def tickets(folders: Iterable[Path]) -> dict[Path, dict[str, Any]]:
        stored = {folder: read_ticket(folder) for folder in folders}
        return {folder: x if _identity(x, True) in known else complete(x) for folder, x in stored.items()}

    current = tickets(folder for home in homes for folder in run_folders(root / home))
    same: dict[str, list[Path]] = {}
    for folder, ticket in (tickets(run_folders(root / OUTDATED)) | current).items():
        if holds_run(folder):
            same.setdefault(_identity(ticket, True), []).insert(0, folder)
    alike: dict[str, list[Path]] = {}
    for folder, ticket in current.items():
        alike.setdefault(_identity(ticket, False), []).append(folder)
    stale: dict[Path, str] = {}
    for order in orders:
        for folder in sorted(same.get(_identity(order.ticket, True), ()), key=(root / order.name).__ne__):
            stale[folder] = inputs.change_since(folder, order.cell, order.seed, order.code)
            if not stale[folder]:
                order.found = folder
                break
    kept = {order.found for order in orders}
    former = {name: x for x in current if root / (name := _present_name(x.relative_to(root), homes)) != x}
    for order in orders:
        place = root / order.name
        for folder in (place, former.get(order.name, place), *alike.get(_identity(order.ticket, False), ())):
            if folder not in kept and holds_run(folder):
                order.outdated[folder] = stale.get(folder) or _change(current.get(folder, {}), order.ticket)
                kept.add(folder)
            elif folder not in kept and folder in current:
                order.outdated[folder] = ''
    _check_inputs_stay(root, orders)


def _present_name(folder: Path, homes: dict[str, str]) -> str:
    """Up to 0.3.0, folders were called key=value, and a config's long name had no hyphens."""
    home, *rest = folder.parts
    return '/'.join([homes[home], *rest]).replace('=', '-')


def _check_inputs_stay(root: Path, orders: Sequence[Order]) -> None:
    leaving = {folder.resolve() for order in orders for folder, reason in order.outdated.items() if reason}
    leaving |= {order.found.resolve() for order in orders if order.found and order.found != root / order.name}
    for key, path in {item for order in orders for item in named_paths(order.ticket['config']).items()}:
        if leaving.intersection(path.resolve().parents):
            raise ConfigError(f'{key}: {path} lies in a run that this sweep would replace; give it another folder (-o)')


def arrange(root: Path, orders: Sequence[Order]) -> Path:
    """Set the outdated runs aside, bring the found ones to their places, and leave a ticket for each of the others.

    Returns where the outdated ones went.
    """
    shelf = root / OUTDATED / time.strftime('%Y-%m-%d_%H-%M-%S')
    while shelf.exists():
        shelf = shelf.with_name(f'{shelf.name}+')
    for order in orders:
        for folder, reason in order.outdated.items():
            if reason:
                _move(folder, shelf / folder.relative_to(root))
            else:
                _withdraw_ticket(folder)
    moving = [order for order in orders if order.found not in (None, root / order.name)]
    for index, order in enumerate(moving):  # in two steps, since one may lie where another belongs
        _rename_events(order.found, _HIDDEN, _SHOWN)  # type: ignore[arg-type]
        order.found = _move(order.found, shelf / 'moving' / str(index))  # type: ignore[arg-type]
    for order in moving:
        if (root / order.name).exists():  # what a failed start, or the user, has left there
            _move(root / order.name, shelf / 'leftovers' / order.name)
        order.found = _move(order.found, root / order.name)  # type: ignore[arg-type]
    _rename_events(root / OUTDATED, _SHOWN, _HIDDEN)
    for order in orders:
        if read_ticket(root / order.name) != order.ticket:  # A found one's may lack keys that fling has gained.
            write_ticket(root / order.name, order.ticket)
    return shelf


def _rename_events(folder: Path, old: str, new: str) -> None:
    for file in list(folder.rglob(f'*{old}*')):
        if file.is_file():
            file.rename(file.with_name(file.name.replace(old, new)))


def _move(folder: Path, place: Path) -> Path:
    """Folders that this leaves empty go too."""
    os.renames(folder, place)
    return place


def _withdraw_ticket(folder: Path) -> None:
    for name in (TICKET, ERROR):
        (folder / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        os.removedirs(folder)
