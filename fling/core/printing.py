"""A program as text that reads like the Python that it was traced from."""

import collections
import itertools
from typing import Any

from fling.core.errors import brief
from fling.core.kernel import Kernel
from fling.core.program import Function, Node
from fling.core.steps import Slot
from fling.core.types import field_path

_INDENT = '    '


class _Printer:
    def __init__(self) -> None:
        self.texts: dict[Node, str] = {}
        self.definitions: list[str] = []
        self.numbers = itertools.count(1)
        self.taken: collections.Counter[str] = collections.Counter()

    def define(self, node: Node) -> list[str]:
        function: Function = node.attribute
        self.taken[function.name] += 1
        self.texts[node] = function.name + (f'_{self.taken[function.name]}' if self.taken[function.name] > 1 else '')
        parameter = ''
        if function.parameter is not None:
            name = function.arguments[0] if len(function.arguments) == 1 else f'{self.texts[node]}_args'
            self.texts[function.parameter], parameter = name, f'{name}: {function.parameter.type}'
        lines = [line for inner in function.body for line in self.statement(inner)]
        lines.append(f'return {self.texts[function.result]}')
        header = f'{"local" if function.local else "federated"} {self.texts[node]}({parameter})'
        return [f'{header} -> {function.type.result}:', *(_INDENT + line for line in lines)]

    def statement(self, node: Node) -> list[str]:
        """The lines that compute a node. Constants, selections and short structs are written where they are used."""
        if node in self.texts:
            return []
        if node.op == 'function':
            lines = self.define(node)
            if node.inputs:
                return lines
            self.definitions.append('\n'.join(lines))
            return []
        inputs = [self.texts.get(source, 'captured') for source in node.inputs]
        if node.op == 'require':
            self.texts[node] = inputs[1]
            return []
        text = self.expression(node, inputs)
        if node.op in ('literal', 'select', 'struct') and len(text) <= 80:
            self.texts[node] = text
            return []
        self.texts[node] = name = f'v{next(self.numbers)}'
        if node.op == 'kernel':
            return [f'{name} = tensor code:', *(_INDENT + line for line in _kernel_lines(node.attribute, inputs))]
        return [f'{name} = {text}  # {brief(node.type, 100)}']

    def expression(self, node: Node, inputs: list[str]) -> str:
        match node.op:
            case 'literal':
                type_, value = node.attribute
                if not hasattr(value, 'numel'):
                    return repr(value)
                return f'{type_}({"..." if value.numel() > 6 else value.tolist()})'
            case 'select' if isinstance(node.attribute, int):
                source: Any = node.inputs[0].type
                names = getattr(source, 'member', source).names
                return field_path(inputs[0], names[node.attribute], node.attribute)
            case 'select':
                return f'{inputs[0]}{list(node.attribute)}'
            case 'struct':
                pairs = zip(node.attribute[0], inputs, strict=True)
                return '<' + ', '.join(text if name is None else f'{name}={text}' for name, text in pairs) + '>'
            case 'call':
                return f'{inputs[0]}({", ".join(inputs[1:])})'
            case 'federated_value' | 'federated_eval':
                inputs = [*inputs, str(node.attribute)]
        return f'{node.op}({", ".join(inputs)})'


def _kernel_lines(kernel: Kernel, inputs: list[str]) -> list[str]:
    def show(argument: Any) -> str:
        if isinstance(argument, Slot):
            return inputs[argument.index] if argument.index < len(inputs) else f't{argument.index}'
        return f'[{", ".join(map(show, argument))}]' if isinstance(argument, list) else repr(argument)

    lines = []
    for step in kernel.steps:
        arguments = [*map(show, step.args), *(f'{name}={show(value)}' for name, value in step.kwargs.items())]
        targets = ', '.join(f't{index}' for index in step.outputs)
        name = step.op.split('.')[1] if step.op.startswith('aten.') else step.op
        lines.append(f'{targets}{" = " if targets else ""}{name}({", ".join(arguments)})')
    return [*lines, f'yield <{", ".join(show(Slot(index)) for index in kernel.outputs)}>']


def render(function: Node) -> str:
    """The function, after each of the self-contained functions that it uses."""
    printer = _Printer()
    main = '\n'.join(printer.define(function))
    return '\n\n'.join([*printer.definitions, main])
