"""Where a config comes from: a Python file, a run's ``config.json``, or a bundled name."""

import ast
import importlib.resources
import inspect
import json
import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle

from fling.config.dicts import merge
from fling.utils.errors import ConfigError, suggest
from fling.utils.folders import CONFIG, read_record
from fling.utils.registry_utils import MODEL_REGISTRY, REGISTRIES

MODULE = 'fling_experiment'
"""The name under which a config file is run, so that its main guard stays shut."""


@dataclass
class Experiment:
    """A config, and what its file says about running it."""

    args: Mapping[str, Any]
    pipelines: list[str | Callable[..., Any]]
    """What the file would run: names of built-in pipelines, or its own functions."""
    seed: int
    path: Path
    unknown_seed: str | None = None
    """The file's expression for the seed, if only running it would tell the value; ``seed`` is then 0."""

    def seed_problem(self) -> str | None:
        """Why a command that is given no seed cannot use the file's own, if it cannot."""
        if self.unknown_seed and 'seed' not in self.args:
            return f'{self.path}: cannot tell the seed from `{self.unknown_seed}`; give one, as -s 0'
        return None


def bundled() -> dict[str, Path]:
    """The configs that come with fling, by names such as ``cifar100/fedmoon``."""
    root = Path(str(importlib.resources.files('fling.argzoo')))
    return {f'{file.parent.name}/{file.stem}': file for file in sorted(root.glob('*/*.py'))}


def load_config(config: str | Path) -> Experiment:
    """Read a config. A Python file is executed, which registers its classes, but its experiment is not started."""
    path = Path(config).expanduser()
    path = path / CONFIG if (path / CONFIG).is_file() else path
    if not path.is_file():
        known = bundled()
        if str(config).removesuffix('.py') not in known:
            hint = suggest(config, known)
            hint = hint if hint.endswith('?') else '`fling list configs` shows the bundled ones'
            raise ConfigError(f'{config}: no such file or bundled config; {hint}')
        path = known[str(config).removesuffix('.py')]
    if not os.access(path, os.R_OK):
        raise ConfigError(f'{path}: you may not read this file')
    experiment = _load_json(path) if path.suffix.lower() == '.json' else _load_python(path.absolute())
    if not isinstance(experiment.args, Mapping):
        raise ConfigError(f'{path}: a config is a dict, not {type(experiment.args).__name__}')
    return experiment


def _load_json(path: Path) -> Experiment:
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ConfigError(f'{path}: not valid JSON: {error}') from None
    if not isinstance(content, dict) or 'config' not in content:
        return Experiment(content, [], 0, path)
    record = read_record(path)
    return Experiment(recorded_config(record), [record['pipeline']], record['seed'], path)


def recorded_config(record: Mapping[str, Any]) -> dict[str, Any]:
    """A run's config, ready to be used again from any directory, with the user's classes registered."""
    for key in record.get('objects', ()):
        raise ConfigError(
            f'{key}: this run had an object here, which {CONFIG} cannot hold; '
            "use its own config, with other.resume_path set to the run's folder to continue it"
        )
    load_code(record)
    config = with_paths(record)
    return config | {'model': with_tuples(config.get('model', {}))}


def with_tuples(model: Mapping[str, Any]) -> dict[str, Any]:
    """A recorded ``model`` section. JSON has made lists of tuples; one is a tuple again if its default is one."""

    def restored(value: Any, like: Any) -> Any:
        if not (isinstance(value, list) and isinstance(like, tuple)):
            return value
        return tuple(restored(item, like[0] if like else None) for item in value)

    factory = MODEL_REGISTRY.own.get(model.get('name', ''))
    defaults = {key: x.default for key, x in inspect.signature(factory).parameters.items()} if factory else {}
    return {key: restored(value, defaults.get(key)) for key, value in model.items()}


def with_paths(record: Mapping[str, Any]) -> dict[str, Any]:
    """A run's config. Relative paths to its data and first weights lead where they did, if that is still there."""
    config, home = merge({}, record['config']), record.get('directory', os.getcwd())
    for section, key in (('data', 'data_path'), ('other', 'resume_path')):
        path = config.get(section, {}).get(key)
        if path and home != os.getcwd() and os.path.exists(os.path.join(home, path)):
            config[section][key] = os.path.join(home, path)
    return config


def load_code(record: Mapping[str, Any]) -> None:
    """Register again the user's classes that a run was made with, from the files that its record names."""
    for kind, name, file in record.get('code', ()):
        if name not in REGISTRIES[kind].own:
            if not file or not Path(file).is_file():
                place = file or 'a notebook or a prompt'
                raise ConfigError(f'this run needs your {kind} {name!r}, from {place}; define it first, in Python')
            _execute(Path(file))


def _load_python(path: Path) -> Experiment:
    module, tree = _execute(path)
    if not hasattr(module, 'exp_args'):
        raise ConfigError(f'{path}: a config file must define exp_args')
    calls = [call for statement in tree.body for call in _experiment_calls(statement)]
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef)}
    looped = [
        name.id
        for loop in ast.walk(tree)
        if isinstance(loop, ast.For) and any(_callee(call) == getattr(loop.target, 'id', None) for call in calls)
        for name in ast.walk(loop.iter)
        if isinstance(name, ast.Name)
    ]
    names = dict.fromkeys(looped or map(_callee, calls))
    pipelines = [getattr(module, name) if name in defined else name for name in names]
    seed, unknown = _seed(calls, tree, module)
    return Experiment(module.exp_args, pipelines, seed, path, unknown)


def _seed(calls: list[ast.Call], tree: ast.Module, module: types.ModuleType) -> tuple[int, str | None]:
    """The first seed that the file passes as a number, or as a name that it gives one; else 0 and what it passes."""
    unknown = None
    assigned = {
        ast.unparse(node.targets[0]): node.value.value
        for node in ast.walk(tree)
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant)
    }
    for call in calls:
        for node in (*call.args[1:2], *(keyword.value for keyword in call.keywords if keyword.arg == 'seed')):
            seed = node.value if isinstance(node, ast.Constant) else (assigned | vars(module)).get(ast.unparse(node))
            if isinstance(seed, int):
                return seed, None
            unknown = ast.unparse(node)
    return 0, unknown


def _execute(path: Path) -> tuple[types.ModuleType, ast.Module]:
    """Run a file without the top-level statements that start its experiment, and without what follows those."""
    try:
        tree = ast.parse(path.read_bytes(), str(path))
    except (SyntaxError, ValueError) as error:
        raise ConfigError(f'{path}: this is neither Python in UTF-8 nor a .json file: {error}') from None
    starts = (i for i, node in enumerate(tree.body) if any(_experiment_calls(node)) and not _is_main_guard(node))
    body = tree.body[: next(starts, None)]
    module = sys.modules[MODULE] = types.ModuleType(MODULE)
    module.__file__ = str(path)
    cloudpickle.register_pickle_by_value(module)
    if str(path.parent) not in sys.path and path not in bundled().values():
        sys.path.insert(0, str(path.parent))
    exec(compile(ast.Module(body, []), str(path), 'exec'), vars(module))
    return module, tree


def _is_main_guard(node: ast.stmt) -> bool:
    return isinstance(node, ast.If) and '__name__' in ast.unparse(node.test)


def _callee(call: ast.Call) -> str:
    return getattr(call.func, 'id', None) or getattr(call.func, 'attr', '')


def _experiment_calls(statement: ast.stmt) -> Iterator[ast.Call]:
    """The calls of anything named ``*pipeline`` in a statement that is not a definition."""
    if not isinstance(statement, ast.FunctionDef | ast.ClassDef):
        yield from (x for x in ast.walk(statement) if isinstance(x, ast.Call) and _callee(x).endswith('pipeline'))
