"""From configs and a grid to the distinct, checked configs of a sweep."""

import contextlib
import hashlib
import itertools
import math
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from easydict import EasyDict

from fling.analysis.source import ConfigSource
from fling.analysis.text import Text
from fling.config import schema
from fling.config.dicts import flatten, merge
from fling.config.overrides import parse_value, resolve_key, with_overrides
from fling.config.resolve import algorithm_name
from fling.config.values import without_addresses
from fling.utils.errors import ConfigError
from fling.utils.registry_utils import CLIENT_REGISTRY

MAX_RUNS = 100_000
_MAX_NAME = 120
_UNBROKEN = 16  # characters
_WINDOWS_DEVICE = re.compile(r'(con|prn|aux|nul|com\d|lpt\d)(\.|$)')
_BRACKETED = re.compile(r"""'[^']*'|"[^"]*"|[\[\](){},]""")


def parse_axis(text: str) -> tuple[str, list[Any]]:
    """``lr=0.1,0.01`` or ``hidden_units:[16],[32,32]``: commas inside brackets or quotes do not separate."""
    match = re.fullmatch(r'\s*([\w.]+)\s*[:=](.*)', text, re.DOTALL)
    if not match:
        raise ConfigError(f'cannot read the grid {text!r}; write KEY=VALUE,VALUE, such as lr=0.1,0.01')
    key, rest = match.groups()
    depth, cuts = 0, [-1]
    for token in _BRACKETED.finditer(rest):
        depth += (token[0] in '[({') - (token[0] in '])}')
        if token[0] == ',' and not depth:
            cuts.append(token.start())
    if depth:
        raise ConfigError(f'{key}: the brackets in {rest!r} do not match')
    parts = [rest[start + 1 : stop].strip() for start, stop in itertools.pairwise([*cuts, len(rest)])]
    return key, [part if key.endswith('_path') else parse_value(part) for part in parts if part]


def safe_name(value: Any) -> str:
    """A value as part of a folder's name, on any file system. What had to be changed leaves a hash behind."""
    if not isinstance(value, str | int | float | None):  # An address would differ from one process to the next.
        value = getattr(value, '__name__', None) or Text(without_addresses(value))
    text = value if isinstance(value, str) else repr(value)
    clean = re.sub(r'[^a-z0-9_.+-]+', '_', text.lower()).strip('_.')[:40]
    plain = text == clean == parse_value(text) if isinstance(value, str) else text.lower() == clean
    return clean if plain and clean else f'{clean}~{short_hash(repr(value))}'


def home_name(source: str) -> str:
    """The folder of a config's runs. TensorBoard's run list wraps at hyphens, so a long name gets some."""
    name = safe_name(source)
    if _WINDOWS_DEVICE.match(name):  # which no folder may be called there
        name = f'_{name}'
    if len(name) > _UNBROKEN:
        name = re.sub(rf'[^-]{{{_UNBROKEN}}}(?=[^-])', r'\g<0>-', name.replace('_', '-').replace('~', '-~'))
    return name


def short_hash(text: str, length: int = 6) -> str:
    return hashlib.sha256(text.encode(errors='backslashreplace')).hexdigest()[:length]


@dataclass
class Cell:
    """One config of the sweep, to be run once for each seed."""

    source: int
    """Its place among the sweep's configs."""
    settings: dict[str, Any]
    """Those of the grid's values that apply to it."""
    args: dict[str, Any]
    resolved: EasyDict
    earlier_sizes: bool = False
    """Whether it continues a sweep of 0.3.0, with that release's default sizes."""

    @property
    def name(self) -> str:
        """The folder's name, such as ``algorithm-fedprox,alpha-0.1``. TensorBoard wraps names only at hyphens."""
        name = ','.join(f'{safe_name(key)}-{safe_name(value)}' for key, value in self.settings.items())
        return name if len(name) <= _MAX_NAME else f'{name[:_MAX_NAME]}~{short_hash(name)}'


def expand(
    sources: Sequence[ConfigSource], grid: Mapping[str, Sequence[Any]], fixed: Mapping[str, Any], seeds: int
) -> tuple[list[Cell], list[str]]:
    """Every combination, and remarks for the user.

    A key goes only to the configs that take it: FedProx's ``mu`` is not given to FedAvg, nor an MLP's
    ``hidden_units`` to LeNet. A key that none of them takes is a mistake.
    """
    for key, values in grid.items():
        if isinstance(values, str | Mapping) or not isinstance(values, Collection) or not len(values):
            raise ConfigError(f'{key}: a grid needs a list of values, not {values!r}')
        if key in fixed:
            raise ConfigError(f'{key}: it is both in the grid and an override; give it once')
    if 'seed' in {*grid, *fixed}:
        raise ConfigError("seed: give the seeds with -s 0,1,2; the partition's own is data.sample_method.seed")
    count = len(sources) * seeds * math.prod(len(values) for values in grid.values())
    if count > MAX_RUNS:
        raise ConfigError(f'this sweep has {count:,} runs, and the limit is {MAX_RUNS:,}; make the grid smaller')
    axes = {key: [x.tolist() if hasattr(x, 'tolist') else x for x in values] for key, values in grid.items()}
    axes |= {key: [value] for key, value in fixed.items()}
    cells, taken = [], set()
    remarks: dict[str, None] = {}
    refusals: dict[str, ConfigError] = {}
    for index, source in enumerate(sources):
        with source.installed():
            fitter = _Fitter(source, axes)
            for values in itertools.product(*axes.values()):
                args, resolved, used = fitter.fit(dict(zip(axes, values, strict=True)))
                cells.append(Cell(index, {key: x for key, x in used.items() if key in grid}, args, resolved))
                taken |= set(used)
            fitter.check_own_keys()
        refusals |= fitter.refusals
        remarks |= fitter.remarks
    for key in axes:
        if key not in taken:
            raise refusals.get(key) or ConfigError(f'{key}: no run of this sweep has that algorithm')
    return cells, list(remarks)


def _chooses(key: str) -> bool:
    """Whether a key picks a component, and so decides which other keys exist."""
    return key.rpartition('.')[2] in ('algorithm', 'name', 'dataset')


def _client_class(name: Any) -> Any:
    return next((CLIENT_REGISTRY[x] for x in (str(name), f'{name}_client') if x in CLIENT_REGISTRY), None)


def _class_in(args: Mapping[str, Any]) -> Any:
    return _client_class(args.get('algorithm') or args.get('client', {}).get('name') or 'base_client')


def _remove(args: dict[str, Any], key: str) -> bool:
    *sections, last = key.split('.')
    for section in sections:
        args = args[section] if isinstance(args.get(section), dict) else {}
    return args.pop(last, ...) is not ...


class _Fitter:
    """Applies each combination of the grid to one config, leaving out the keys that it does not take."""

    def __init__(self, source: ConfigSource, axes: Mapping[str, Sequence[Any]]) -> None:
        self._source = source
        self.refusals: dict[str, ConfigError] = {}
        """Why a key of the grid was left out somewhere."""
        self.remarks: dict[str, None] = {}
        self._refused_everywhere: dict[str, ConfigError] | None = None
        self._misfits: dict[str, ConfigError] = {}  # the file's keys that the file itself does not take
        with contextlib.suppress(ConfigError):
            self._resolve(merge({}, source.args), self._misfits)
        self._own_keys = self._keys_of_algorithm()
        variants = [source.args]
        for key in filter(_chooses, axes):
            for value in axes[key]:
                with contextlib.suppress(ConfigError):
                    variants.append(self._resolve(self._apply({key: value}), {}))
        self._keys = {key: self._find(key, variants) for key in axes}
        for place, count in Counter(filter(None, self._keys.values())).items():
            if count > 1:
                raise ConfigError(f'{place[1]}: it is given {count} times, in the grid or as an override; give it once')

    def fit(self, settings: Mapping[str, Any]) -> tuple[dict[str, Any], EasyDict, dict[str, Any]]:
        """The config with these settings, the same resolved, and the settings that it took."""
        found = {tail: place for tail in settings if (place := self._keys[tail])}
        kind = _class_in(self._apply({key: settings[tail] for tail, (_, key) in found.items() if _chooses(key)}))
        keys = {tail: key for tail, (owner, key) in found.items() if owner in (None, kind)}
        winners = {keys[tail]: tail for tail in sorted(keys, key=lambda tail: found[tail][0] is not None)}
        keys = {tail: key for tail, key in keys.items() if winners[key] == tail}  # ``fedprox.mu`` beats ``mu``
        args = self._apply({key: settings[tail] for tail, key in keys.items()})
        dropped: dict[str, ConfigError] = {}
        resolved = self._resolve(args, dropped)
        self.refusals |= {tail: dropped[key] for tail, key in keys.items() if key in dropped}
        before = dropped if self._refused_everywhere is None else self._refused_everywhere
        self._refused_everywhere = {key: error for key, error in before.items() if key in dropped}
        for key in self._source.args.get('learn', {}).keys() - args.get('learn', {}).keys():
            if key in resolved.learn and key not in schema.Learn.model_fields:
                name = algorithm_name(resolved)
                self.remarks[
                    f'learn.{key} in {self._source.name} belongs to its own algorithm; {name} uses its default, '
                    f'{resolved.learn[key]!r}, unless you give -e {name}.{key}=VALUE.'
                ] = None
        return args, resolved, {tail: settings[tail] for tail, key in keys.items() if key not in dropped}

    def check_own_keys(self) -> None:
        """A key of the file that neither it nor any combination takes is misspelt."""
        for key, error in (self._refused_everywhere or {}).items():
            if key in self._misfits:
                raise error

    def _keys_of_algorithm(self) -> list[str]:
        """The file's keys that say how its own algorithm works: its server's side, and those that FedAvg refuses."""
        plain = with_overrides(self._source.args, {'algorithm': 'fedavg'})
        implied = [f'group.{key}' for key in getattr(_class_in(self._source.args), 'defaults', {}).get('group', {})]
        for key in implied:
            _remove(plain, key)
        refused: dict[str, ConfigError] = {}
        with contextlib.suppress(ConfigError):
            self._resolve(plain, refused)
        return [*implied, *(key for key in refused if key not in self._misfits)]

    def _find(self, tail: str, variants: Sequence[Mapping[str, Any]]) -> tuple[Any, str] | None:
        """The dotted key that ``tail`` stands for, and the one algorithm that it is meant for, as in ``fedprox.mu``."""
        first, _, rest = tail.partition('.')
        owner = _client_class(first) if rest and first not in schema.Top.model_fields else None
        if owner:  # Its own ``alpha`` comes before the partition's.
            with contextlib.suppress(ConfigError):
                if rest in self._resolve(self._apply({'algorithm': first}), {}).learn:
                    return owner, f'learn.{rest}'
        keys = set()
        for variant in variants:
            try:
                keys.add(resolve_key(rest if owner else tail, variant))
            except ConfigError as error:
                if ': could be ' in str(error):
                    raise
                self.refusals.setdefault(tail, error)
            if keys and variant is self._source.args:  # As with ``fling run -e``, what the file has comes first.
                break
        if len(keys) > 1:
            raise ConfigError(f'{tail}: could be {" or ".join(sorted(keys))}; give more of the key')
        return (owner, keys.pop()) if keys else None

    def _apply(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The config with these settings. If they choose an unrelated algorithm, the old one's keys are dropped."""
        base = merge({}, self._source.args)
        changed = with_overrides(base, settings)
        old, new = _class_in(base), _class_in(changed)
        if old is None or new is None or issubclass(new, old):
            return changed
        for key in self._own_keys:
            _remove(base, key)
        return with_overrides(base, settings)

    def _resolve(self, args: dict[str, Any], dropped: dict[str, ConfigError]) -> EasyDict:
        """Resolve ``args`` after taking the keys that it does not know out of it, and into ``dropped``."""
        while True:
            try:
                return self._source.resolve(args)
            except ConfigError as error:
                key, _, problem = str(error).partition(': ')
                keys = [key] if problem.startswith('unknown key;') else []
                if key.startswith('group.') and problem.startswith('give the name'):  # options of a part that is off
                    key = key.removesuffix('.name')
                    keys = [x for x in flatten(args) if x.startswith(f'{key}.')]
                if not keys or not _remove(args, key):
                    raise
                dropped |= dict.fromkeys(keys, error)
