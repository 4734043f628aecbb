import ast
import contextlib
import functools
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.modules import module as modules
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.overrides import TorchFunctionMode
from torch.utils.flop_counter import FlopCounterMode

import fling
from fling.utils import torch_internals as internals

ROOT = Path(fling.__file__).parent
OUR_OWN = {'runtime/migration.py': '_version', 'core/structs.py': '_values'}
"""Attributes of fling's objects that have the name of one of torch's."""


@functools.cache
def private_attributes():
    """Of the kinds of torch's objects that fling handles."""
    x, op = torch.zeros(1, requires_grad=True), torch.ops.aten.add.Tensor
    examples = x, x.untyped_storage(), (x * x).grad_fn, op, op.overloadpacket, nn.Conv2d(1, 1, 1), torch.optim.SGD([x])
    return {name for each in examples for name in dir(each) if is_private(name)} | {'_get_file_writer'}


def is_private(name):
    return re.fullmatch(r'_[A-Za-z]\w*', name) is not None


def is_private_text(text):
    return isinstance(text, str) and (text in private_attributes() or re.match(r'torch(\.\w+)*\._[A-Za-z]', text))


def private_names(source):
    tree, roots = ast.parse(source), {'torch', 'aten'}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                path = [*(getattr(node, 'module', None) or '').split('.'), *alias.name.split('.')]
                if next(filter(None, path)) == 'torch':
                    roots.add(alias.asname or alias.name)
                    yield from filter(is_private, path)
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            owner = ast.unparse(node.value)
            if owner.partition('.')[0] in roots or (owner != 'self' and node.attr in private_attributes()):
                yield node.attr
        elif isinstance(node, ast.Constant) and is_private_text(node.value):
            yield node.value


@pytest.mark.parametrize(
    'source',
    [
        'torch._C.x',
        'from torch.utils._pytree import tree_map',
        'from torch.overrides import _pop_mode',
        'import torch._dynamo',
        'from torch.autograd import forward_ad as f; f._current_level',
        'aten._softmax.default',
        'layer._forward_hooks',
        'op._schema',
        'x.untyped_storage()._cdata',
        'vars(layer)["_modules"]',
    ],
)
def test_the_search_finds_each_way_to_spell_a_private_name(source):
    assert list(private_names(source))


def test_private_names_live_in_one_file():
    found = {str(path.relative_to(ROOT)): set(private_names(path.read_text())) for path in ROOT.rglob('*.py')}
    assert found.pop('utils/torch_internals.py')
    found = {path: names - {OUR_OWN.get(path)} for path, names in found.items()}
    assert {path: names for path, names in found.items() if names} == {}


def test_this_torch_has_every_name():
    assert internals.missing() == ()
    assert all(getattr(internals, name) for name in internals._LAZY)


def nothing(*args):
    return None


@pytest.mark.parametrize(
    'context',
    [
        lambda: modules.register_module_forward_hook(nothing),
        lambda: modules.register_module_forward_pre_hook(nothing),
        lambda: modules.register_module_full_backward_pre_hook(nothing),
        lambda: modules.register_module_buffer_registration_hook(nothing),
        lambda: register_optimizer_step_post_hook(nothing),
        lambda: torch.autograd.graph.saved_tensors_hooks(nothing, nothing),
        lambda: type('Mode', (TorchFunctionMode,), {'__torch_function__': lambda _, f, t, a=(), k=None: f(*a)})(),
        lambda: FlopCounterMode(display=False),
        forward_ad.dual_level,
        torch.autograd.profiler.profile,
    ],
)
def test_ambient_hooks_change_exactly_while_one_is_on(context):
    before = internals.ambient_hooks()
    with context():
        assert before != internals.ambient_hooks() == internals.ambient_hooks()
    assert internals.ambient_hooks() == before


def test_ambient_hooks_show_a_transform():
    seen = []
    torch.vmap(lambda x: seen.extend(internals.ambient_hooks()) or x)(torch.ones(2))
    assert 'a torch.func transform' in dict(seen)


def test_tensor_hooks_are_listed():
    x = torch.ones(1, requires_grad=True)
    assert internals.tensor_hooks(x) == ()
    with contextlib.ExitStack() as stack:
        stack.enter_context(x.register_hook(abs))
        stack.enter_context(x.register_post_accumulate_grad_hook(nothing))
        assert internals.tensor_hooks(x) == (abs, nothing)
    assert internals.tensor_hooks(x) == ()


WITHOUT_NAMES = """
import builtins, sys, torch
from torch import nn
sys.modules['llvmlite'] = None
for name in ['_foreach_add_', '_foreach_copy_', '_foreach_div_', '_foreach_sub', '_foreach_norm', '_fused_adam_']:
    delattr(torch, name)
del torch._C._storage_Use_Count
real = hasattr
builtins.hasattr = lambda x, name: real(x, name) and not (isinstance(x, torch.Tensor | nn.Module) and name[0] == '_')
from fling.utils import torch_internals as t
builtins.hasattr = real

assert {'torch._fused_adam_', 'Tensor._version', 'Module._forward_hooks'} <= set(t.missing())
assert t.aten_op('_no_such.default') != t.aten_op('_no_such.default') and '_no_such' in t.missing()[-1]
x, y = torch.tensor([3.0, 4.0]), torch.ones(2)
version = t.version_of(x)
assert t.foreach_norm([x], 2, torch.float64)[0] == 5 and t.version_of(x) == version
t.foreach_add_((x,), (y,), alpha=3), t.foreach_div_([x], [2 * y]), t.foreach_copy_([y], t.foreach_sub([x], [y]))
assert y.tolist() == [2, 2.5] and t.version_of(x) != version
norm = nn.BatchNorm1d(2)
assert isinstance(norm, t.BatchNorm)
assert list(t.own_parameters(norm)) == ['weight', 'bias']
assert t.has_alias(x) and t.has_hooks(norm) and t.tensor_hooks(x) and t.ambient_hooks() != t.ambient_hooks()

from fling import jit
import fling.engine.backends.cpu.convolution
assert not jit.supports(x.dtype, x.device)
assert jit.unavailable() in (None, 'llvmlite is not installed')
"""


def test_what_a_plain_run_needs_works_without_the_names():
    subprocess.run([sys.executable, '-c', WITHOUT_NAMES], check=True)
