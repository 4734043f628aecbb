"""What is known about libraries: which code need not be traced, and which objects are pure."""

import argparse
import builtins
import collections
import copy
import dataclasses
import functools
import operator
import os
import re
import sys
import sysconfig
import types
from typing import Any

import numpy as np
import torch
import typing_extensions

from fling.utils import torch_internals

_FLING = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_STDLIB = sysconfig.get_path('stdlib') + os.sep
_TORCH_AND_NUMPY = tuple(os.path.dirname(module.__file__ or '') + os.sep for module in (torch, np))
_TRACED = ('algorithms', 'component', 'model', 'analysis', 'utils/losses.py', 'engine/cohort/probe.py')
_TRACED_IN_FLING = tuple(_FLING + os.path.normpath(x) for x in _TRACED)
"""Built-in algorithms, models and losses are admitted as anybody's are."""
_UNTRACED_IN_FLING = tuple(_FLING + os.path.join('model', x) for x in ('features.py', 'outputs.py'))

CONTAINERS = (dict, list, set, collections.deque, tuple, frozenset)
_PLAIN_BASES = {
    *(object, *CONTAINERS, collections.OrderedDict, collections.defaultdict, types.SimpleNamespace, functools.partial),
    *(int, float, str),
}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8

_PURE_BUILTINS = """
abs all any bin bool bytes callable chr classmethod complex dict divmod enumerate filter float format frozenset hex int
isinstance issubclass iter len list map max min next object ord pow property range repr reversed round set slice sorted
staticmethod str sum super tuple type zip
"""
_PURE_IN_TORCH = """
Generator Size Tensor autocast autograd.grad device dtype enable_grad finfo get_autocast_dtype get_default_dtype iinfo
is_autocast_enabled is_grad_enabled is_inference_mode_enabled is_tensor jit.annotate jit.is_scripting jit.is_tracing
compiler.is_compiling cuda.is_available overrides.has_torch_function overrides.has_torch_function_unary sym_int
FloatTensor LongTensor autograd.Variable
"""
BY_COMPUTED_NAME = (
    *(getattr, hasattr, setattr, delattr, vars, operator.attrgetter, operator.methodcaller, copy.copy, copy.deepcopy),
    *(dataclasses.asdict, dataclasses.astuple, dataclasses.replace),
)
"""These read attributes that the code does not name."""
_PURE = {
    id(thing): thing
    for thing in (
        *(getattr(builtins, name) for name in _PURE_BUILTINS.split()),
        *operator.attrgetter(*_PURE_IN_TORCH.split())(torch),
        *(
            functools.partial,
            functools.reduce,
            functools.wraps,
            types.SimpleNamespace,
            types.FunctionType,
            *argparse.Namespace.__mro__,
            *BY_COMPUTED_NAME,
            torch_internals.assertion,
            torch_internals.log_api_usage,
        ),
    )
}
_PURE_MODULES = re.compile(
    r'(math|cmath|_?operator|itertools|_?collections|typing|abc|numbers|enum|contextlib|_?bisect|_?heapq|easydict'
    r'|torch\.(nn|functional|distributions|linalg|fft|special|amp|_tensor|_C\._(nn|linalg|fft|special))'
    r'|torch\.(autograd\.(function|grad_mode)|utils\.checkpoint)'
    r'|numpy\.(linalg|fft|_core)|fling\.(engine\.(job|frozen|replay\.objective)|model\.(features|outputs)|task|utils\.(weights|errors)))(\.|$)'
)
_NUMPY_FILES = re.compile(r'load|save|from(file|regex)|genfromtxt|memmap|empty|ndarray|set|test|show|info')
_DECORATORS = ('decorate_context', 'decorate_autocast', 'helper')
_NAMESPACES = {'torch', 'numpy', 'fling', 'functools', 'copy', 'dataclasses', 'types', 'warnings', 'builtins'}
"""Modules with both pure and impure members."""


@functools.lru_cache(maxsize=4096)
def is_library_file(path: str) -> bool:
    """Whether code in this file is torch's, NumPy's, Python's or fling's machinery. Other code is traced."""
    if path.startswith(_FLING):
        return not path.startswith(_TRACED_IN_FLING) or path in _UNTRACED_IN_FLING
    if path == typing_extensions.__file__:  # It replaces parts of ``typing``, which torch 2.11 runs in a backward pass.
        return True
    return path.startswith(('<frozen ', *_TORCH_AND_NUMPY)) or (path.startswith(_STDLIB) and '-packages' not in path)


def is_fling_file(path: str) -> bool:
    return path.startswith(_FLING)


def file_of_code(code: types.CodeType, namespace: dict[str, Any]) -> str:
    """The methods that ``dataclass`` writes belong to the module of their class, and a named tuple's to Python."""
    if code.co_filename != '<string>':
        return code.co_filename
    of_tuple = namespace.get('__name__', '').startswith('namedtuple_')
    return _STDLIB if of_tuple else namespace.get('__file__') or '<string>'


def file_of(thing: Any) -> str:
    """Where a function, class or module is defined. What is written in C counts as part of Python."""
    if isinstance(thing, types.FunctionType):
        return file_of_code(thing.__code__, thing.__globals__)
    if isinstance(thing, types.ModuleType):
        built_in = thing.__name__.partition('.')[0] in (*sys.builtin_module_names, 'torch')
        return vars(thing).get('__file__') or (_STDLIB if built_in else '<module>')
    if not is_written_in_python(thing):
        return _STDLIB
    home = None if thing.__module__ == '__main__' else sys.modules.get(thing.__module__)
    path = file_of(home) if home else '<class>'
    if vars(home or types).get(thing.__name__) is thing:
        return path
    methods = (file_of(x) for x in vars(thing).values() if isinstance(x, types.FunctionType))
    return next((each for each in methods if not is_library_file(each)), path)


def is_library(thing: Any) -> bool:
    return is_library_file(file_of(thing))


def is_written_in_python(kind: type) -> bool:
    made_by_c = isinstance(vars(kind).get('__new__'), types.BuiltinFunctionType)
    return kind.__flags__ & (_HEAP_TYPE | _IMMUTABLE_TYPE) == _HEAP_TYPE and not made_by_c


@functools.lru_cache(maxsize=1024)
def is_transparent(kind: type) -> bool:
    """Whether all the state of an instance is in its ``__dict__`` and its items."""
    return all(x in _PLAIN_BASES or (is_written_in_python(x) and not vars(x).get('__slots__')) for x in kind.__mro__)


def is_pure(thing: Any) -> bool:
    """Whether a library's function or class depends on its arguments alone, and changes nothing else.

    torch's operators count: the recorder sees what they read, write and draw.
    """
    if id(thing) in _PURE or isinstance(thing, np.ufunc) or (isinstance(thing, type) and issubclass(thing, Exception)):
        return True
    module, name = getattr(thing, '__module__', None) or '', getattr(thing, '__qualname__', '')
    if module == 'numpy':
        return not _NUMPY_FILES.match(name)
    return bool(_PURE_MODULES.match(module)) or name.startswith('_VariableFunctionsClass.') or module == '_warnings'


def is_plain_decorator(function: types.FunctionType) -> bool:
    """Whether it only calls another function, under ``torch.no_grad()`` or the like, or makes a context manager."""
    return '__wrapped__' in vars(function) and function.__code__.co_name in _DECORATORS


def may_be_entered(module: types.ModuleType) -> bool:
    """Whether a library's module has pure members, and no attributes that are computed."""
    name = module.__name__
    listed = name.partition('.')[0] in _NAMESPACES or _PURE_MODULES.match(name)
    return bool(listed) and type(module) is types.ModuleType and not name.startswith('torch.backends')
