"""The user's code that a config depends on: its files, and a digest of the source of each definition in it.

From the classes and functions that the config names, it follows names through the user's files. So a comment, another
algorithm in the same file or an edit of ``exp_args`` changes nothing. Installed libraries count by name only.
"""

import contextlib
import dis
import functools
import hashlib
import importlib.machinery
import inspect
import linecache
import os
import sys
import weakref
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from fling.config.definitions import Import, definitions
from fling.config.dicts import beyond_json, flatten
from fling.config.ownership import is_own_file
from fling.config.script import MODULE
from fling.utils.registry_utils import REGISTRIES, is_builtin

HOOKS = ('client.preprocess_data', 'client.predict', 'server.preprocess_data', 'server.predict')
"""The methods that stand between a model and its inputs or outputs."""
_SETTINGS = '', 'settings'


def names_in(args: Mapping[str, Any]) -> set[str]:
    """The words in a config that may name a registered component."""
    return {x for x in _values(args) if isinstance(x, str)} | set(args.get('data', {}).get('transforms') or ())


def _values(value: Any) -> list[Any]:
    value = list(value.values()) if isinstance(value, Mapping) else value
    return [x for item in value for x in _values(item)] if isinstance(value, list | tuple) else [value]


def own_code(args: Mapping[str, Any]) -> list[tuple[str, str, str | None]]:
    """The user's registered classes and functions that the config names, with the files that define them."""
    words = names_in(args)
    return [
        (kind, name, file if os.path.isfile(file := _home_of(entry)[0]) else None)
        for kind, registry in REGISTRIES.items()
        for name, entry in registry.own.items()
        if name in words
    ]


def file_digest(path: str | os.PathLike[str]) -> str:
    with open(path, 'rb') as file:
        return hashlib.file_digest(file, 'sha256').hexdigest()


class Code:
    """The user's code behind a resolved config, and behind ``more`` classes or functions, such as a pipeline."""

    def __init__(self, args: Mapping[str, Any], more: Iterable[Any] = ()) -> None:
        self.entries = own_code(args)
        callables, values, self._more = [*filter(callable, _values(args))], flatten(args), list(more)
        self.objects = [values[key] for key in beyond_json(values) if not hasattr(values[key], 'tolist')]
        """The config's values that JSON knows only by their types."""
        self.registered = [REGISTRIES[kind].own[name] for kind, name, _ in self.entries]
        """The classes and functions of ``entries``."""
        roots = [*self.registered, *filter(_is_own, map(_definer, (*callables, *self._more)))]
        self.readings: Readings = {}
        """For ``as_read``."""
        for root in roots:
            self.readings.setdefault(_label(root), []).extend(_received.get(_label(root)) or [_reading(root)])
        self.readings[_SETTINGS] = _received.get(_SETTINGS) or [_settings_of(callables)]
        readings = [reading for some in self.readings.values() for reading in some]
        texts: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
        for name, file, text in (found for reading in readings for found in reading.texts):
            texts[name][file].add(text)
        for (kind, _, _), entry in zip(self.entries, self.registered, strict=True):
            for hook in HOOKS:
                method = getattr(entry, hook.removeprefix(f'{kind}.'), None)
                if method is not None and not is_builtin(method):
                    texts[hook][''].add(getattr(method, '__qualname__', ''))
        self.digests = {name: '+'.join(sorted({*map(_digest, texts[name].values())})) for name in sorted(texts)}
        """By the name of a class, function or variable, with a part for each file that defines that name.

        Code whose source Python has not kept has none. Each of ``HOOKS`` that the user's classes have has one too.
        """
        self.sources = {file: facts for reading in readings for file, facts in reading.sources.items()}
        """For each file, the name under which it was imported, and the digest of its bytes."""
        self.script = _running_script() if self.entries else None
        if self.script:
            self.sources.setdefault(self.script, {'module': None, 'sha256': file_digest(self.script)})

    def values_digest(self) -> str:
        """Of the same code's present values, and of the config's objects; see ``fling.config.values``."""
        from fling.config.values import values_digest

        return values_digest([*self.registered, *self._more], self.objects)


Readings = dict[tuple[str, str], list['_Reading']]
_received: Readings = {}


@contextlib.contextmanager
def as_read(readings: Readings) -> Iterator[None]:
    """A block in which code counts as another process has read it.

    A worker gets classes without their source, whose file may be on another disk, or have been edited since.
    """
    _received.update(readings)
    try:
        yield
    finally:
        _received.clear()


def edits(before: Mapping[str, str] | None, now: Mapping[str, str]) -> list[str]:
    """The names at which two ``Code.digests`` disagree, if one of them covers only some of the other's components."""
    parts = {name: [{*x[name].split('+')} for x in (before, now)] for name in now if before and name in before}
    return [name for name, (old, new) in parts.items() if not (old <= new or new <= old)]


def _digest(texts: set[str]) -> str:
    return hashlib.sha256(ascii(sorted(texts)).encode()).hexdigest()[:16]


def _settings_of(callables: Iterable[Any]) -> '_Reading':
    """The numbers and texts in a config's ``partial`` objects, closures and instances, which their source lacks."""
    reading = _Reading()
    for value in callables:
        if isinstance(value, functools.partial):
            settings = dict(enumerate(value.args)) | value.keywords
        elif inspect.isfunction(value):
            counters = {x.argval for x in dis.get_instructions(value) if x.opname == 'STORE_DEREF'}
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            settings = {name: _content(cell) for name, cell in cells if name not in counters}
        else:
            attributes = {} if inspect.isclass(value) else getattr(value, '__dict__', {})
            settings = {name: x for name, x in attributes.items() if name[0] != '_' and name != 'training'}
        for key, setting in settings.items():
            if isinstance(setting, int | float | str):
                reading.texts.add((f'{_definer(value).__name__}({key})', '', repr(setting)))
    return reading


def _content(cell: Any) -> Any:
    with contextlib.suppress(ValueError):  # The variable has no value yet.
        return cell.cell_contents


def _definer(value: Any) -> Any:
    """The function or class whose source says what a callable does."""
    value = value.func if isinstance(value, functools.partial) else value
    return value if inspect.isroutine(value) or inspect.isclass(value) else type(value)


def _label(root: Any) -> tuple[str, str]:
    """What a copy in another process is called too."""
    definer = _definer(root)
    return getattr(definer, '__module__', ''), definer.__qualname__


def _running_script() -> str | None:
    for module in (MODULE, '__main__'):
        file = getattr(sys.modules.get(module), '__file__', None) or ''
        if file.endswith('.py') and os.path.isfile(file) and is_own_file(file):
            return os.path.abspath(file)
    return None


def _is_own(entry: Any) -> bool:
    file = '' if is_builtin(entry) else _home_of(entry)[0]
    return bool(file) and not file.startswith('<frozen') and is_own_file(file)


def _home_of(entry: Any) -> tuple[str, Mapping[str, Any]]:
    """The file or notebook cell that defines a class or function, and the globals there."""
    members = [entry, *getattr(entry, '__dict__', {}).values()]
    for member in (inspect.unwrap(x) for x in members if inspect.isfunction(x)):
        if inspect.isfunction(member) and member.__globals__.get('__name__') == getattr(entry, '__module__', None):
            file = member.__code__.co_filename
            if not (file.startswith('<') and '__file__' in member.__globals__):  # as a dataclass's methods have it
                return file if file.startswith('<') else os.path.abspath(file), member.__globals__
    namespace = getattr(sys.modules.get(getattr(entry, '__module__', '')), '__dict__', {})
    return os.path.abspath(namespace['__file__']) if namespace.get('__file__') else '', namespace


_readings: 'weakref.WeakKeyDictionary[Any, _Reading]' = weakref.WeakKeyDictionary()


def _reading(root: Any) -> '_Reading':
    """Made once, since an edit of the file does not change what this process has loaded. Running a cell does."""
    with contextlib.suppress(KeyError, TypeError):
        return _readings[root]
    reading = _Reading()
    reading.take(root)
    if not reading.from_cells:
        with contextlib.suppress(TypeError):
            _readings[root] = reading
    return reading


class _Reading:
    """The definitions that one class or function depends on."""

    def __init__(self) -> None:
        self.texts: set[tuple[str, str, str]] = set()
        """Each a name, its file and a statement that defines it."""
        self.sources: dict[str, dict[str, Any]] = {}
        self.from_cells = False
        self._seen: set[tuple[str, str]] = set()

    def take(self, entry: Any) -> None:
        entry = getattr(entry, 'func', entry)
        entry = inspect.unwrap(entry) if inspect.isroutine(entry) or inspect.isclass(entry) else type(entry)
        for part in (entry, *filter(_is_own, getattr(entry, '__mro__', ())[1:])):
            file, namespace = _home_of(part)
            *outer, name = getattr(part, '__qualname__', '').split('.')
            if name == '<lambda>':
                with contextlib.suppress(OSError):
                    self.texts.add((name, file, inspect.getsource(part).strip()))
                self._follow(file, namespace.get('__name__'), part.__code__.co_names, frozenset(outer), namespace)
            else:
                self._follow(file, namespace.get('__name__'), [name], frozenset(outer), namespace)

    def _follow(
        self,
        file: str,
        module: str | None,
        names: Iterable[str] | None,
        within: frozenset[str] = frozenset(),
        namespace: Mapping[str, Any] | None = None,
    ) -> None:
        """Take these names of a file, or all of them, and what they read."""
        linecache.checkcache(file)
        defined = definitions(''.join(linecache.getlines(file)), within)
        if os.path.isfile(file) and file not in self.sources:
            imported = None if module in (MODULE, '__main__') else module
            self.sources[file] = {'module': imported, 'sha256': file_digest(file)}
        waiting = list(defined if names is None else names)
        while waiting:
            if (file, name := waiting.pop()) in self._seen:
                continue
            self._seen.add((file, name))
            for definition in defined.get(name, ()):
                self.texts.add((name, file, definition.text))
                waiting += definition.reads
                for taken in definition.imports:
                    self._import(file, module or '', taken)
            if name not in defined:
                for star in defined.get('*', ()):
                    self._import(file, module or '', (*star.imports[0][:2], name))
            if namespace and '__file__' not in namespace:
                self._take_from_notebook(name, namespace.get(name))

    def _take_from_notebook(self, name: str, value: Any) -> None:
        """Any cell may have given the name the value that it has now."""
        self.from_cells = True
        if isinstance(value, int | float) and not name.startswith('_'):
            self.texts.add((name, '', repr(value)))
        elif (inspect.isfunction(value) or inspect.isclass(value)) and _is_own(value):
            self.take(value)

    def _import(self, file: str, importer: str, taken: Import) -> None:
        module, level, name = taken
        if level:
            package = importer.split('.') + [''] * file.endswith('__init__.py')
            module = '.'.join(filter(None, (*package[:-level], module)))
        if name and (found := _own_module_file(f'{module}.{name}')):
            self._follow(found, f'{module}.{name}', None)
        elif found := _own_module_file(module):
            self._follow(found, module, None if name is None else [name])


def _own_module_file(module: str) -> str | None:
    """Found without importing it: a function may import a module that no run has needed yet."""
    places: Any = None
    parts, file = module.split('.'), None
    for depth in range(1, len(parts) + 1):
        name = '.'.join(parts[:depth])
        spec = getattr(sys.modules.get(name), '__spec__', None)
        spec = spec or importlib.machinery.PathFinder.find_spec(parts[depth - 1], places)
        if spec is None or (spec.has_location and not is_own_file(spec.origin)):
            return None
        places, file = list(spec.submodule_search_locations or ()), spec.origin
    return os.path.abspath(file) if file and file.endswith('.py') else None
