"""The variables and attributes that each line of a function names."""

import collections
import dis
import functools
from collections.abc import Sequence
from dataclasses import dataclass, field
from types import CodeType

Chain = list[str]
"""A variable and the attributes taken from it in turn: ``['self', 'options', 'mu']``."""

_ATTRIBUTES = {'LOAD_ATTR', 'LOAD_METHOD', 'STORE_ATTR', 'DELETE_ATTR'}
_GLOBALS = {'LOAD_GLOBAL', 'LOAD_NAME', 'STORE_GLOBAL', 'DELETE_GLOBAL'}
_CALLS = {'PRECALL', 'CALL'}
_NO_EFFECT = {'EXTENDED_ARG', 'PUSH_NULL', 'NOP'}


@dataclass
class Line:
    globals: list[Chain] = field(default_factory=list)
    locals: list[Chain] = field(default_factory=list)
    loose: set[str] = field(default_factory=set)
    """Attributes of anything but a variable, as in ``super().forward`` or ``layers[0].weight``."""
    texts: set[str] = field(default_factory=set)
    """String constants, which may be keys of the config."""
    imports: list[str] = field(default_factory=list)
    stores: set[str] = field(default_factory=set)
    """The names that it assigns to."""


@functools.lru_cache(maxsize=4096)
def _lines(code: CodeType, file: str) -> dict[int, Line]:
    lines: dict[int, Line] = collections.defaultdict(Line)
    instructions = [x for x in dis.get_instructions(code) if x.opname not in _NO_EFFECT or x.is_jump_target]
    chain: Chain | None = None
    number = code.co_firstlineno
    for index, instruction in enumerate(instructions):
        number = (instruction.positions and instruction.positions.lineno) or number
        line, kind, name = lines[number], instruction.opname, instruction.argval
        last, chain = None if instruction.is_jump_target else chain, None
        if kind.startswith('STORE_') and isinstance(name, str):
            line.stores.add(name)
        if kind in _GLOBALS:
            if attribute := _constant_getattr(instructions[index : index + 12]):
                line.loose.add(attribute)
            else:
                line.globals.append(chain := [name])
        elif 'LOAD_FAST' in kind or kind == 'LOAD_DEREF':  # newer Pythons load two at once
            line.locals.append(chain := [name if isinstance(name, str) else name[-1]])
        elif kind in _ATTRIBUTES and last is not None:
            last.append(name)
            chain = last if kind.startswith('LOAD') else None
        elif kind in _ATTRIBUTES or kind in ('LOAD_SUPER_ATTR', 'IMPORT_FROM'):
            line.loose.add(name)
        elif kind == 'IMPORT_NAME':
            line.imports.append(name)
        elif kind == 'LOAD_CONST':
            line.texts.update(x for x in (name if isinstance(name, tuple) else (name,)) if isinstance(x, str))
    return dict(lines)


def lines_of(code: CodeType) -> dict[int, Line]:
    """By line number. Functions and comprehensions inside ``code`` have code objects of their own."""
    return _lines(code, code.co_filename)


def _constant_getattr(instructions: Sequence[dis.Instruction]) -> str | None:
    """The name in ``getattr(a.b, 'name')``, with or without a simple default, or in ``hasattr``."""
    if instructions[0].argval not in ('getattr', 'hasattr'):
        return None
    rest = [x for x in instructions[2:] if x.opname != 'LOAD_ATTR']
    if len(rest) < 3 or not rest[0].opname.startswith('LOAD_CONST') or not isinstance(rest[0].argval, str):
        return None
    default = rest[1].opname.startswith('LOAD_')
    return rest[0].argval if rest[1 + default].opname in _CALLS else None
