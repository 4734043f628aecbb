"""Turns torch's OpInfo samples into functions of tensors, with other values for each client."""

import functools
import itertools
import random
import warnings
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from engine.replaying import plainly, record, replay
from torch.utils import _pytree as pytree

from fling.engine.cohort import program, rules
from fling.engine.cohort.graph import flat_results

with warnings.catch_warnings(), torch.random.fork_rng(devices=[]):
    warnings.simplefilter('ignore')
    with mock.patch('torch.backends.disable_global_flags'):  # or no later test could set one
        from torch.testing._internal import common_methods_invocations as database

# Its random operators seed the generator anew at each call, and a step may not.
database.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)

CLIENTS = 3
_LARGEST = 20_000
_TOLERANCES = {torch.float64: 1e-8, torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}
INFOS = {info.full_name: info for info in database.op_db}


class Case(NamedTuple):
    label: str
    function: Callable
    clients: list


def _samples(info, dtype, seed):
    random.seed(0)
    np.random.seed(0)
    torch.default_generator.manual_seed(seed)
    samples = info.sample_inputs_func(info, 'cpu', dtype, dtype.is_floating_point and info.supports_autograd)
    return [pytree.tree_flatten((each.input, each.args, each.kwargs)) for each in samples]


def _form(leaves):
    return [(x.shape, x.dtype) if isinstance(x, torch.Tensor) else repr(x) for x in leaves]


def _different(tensor, first, client):
    """Many samples have fixed values. These are others that are likely to be valid too."""
    if not client or not torch.equal(tensor, first):
        return tensor
    return tensor * (1 - 0.1 * client) if tensor.is_floating_point() else tensor.roll(client)


def _call(op, structure, leaves, wanted, slopes, *tensors):
    """The operator's tensors, and their gradients if ``slopes``, for which ``tensors`` then has further entries."""
    given = iter(tensors)
    leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    variables = [leaves[place].requires_grad_() for place in wanted] if slopes else []
    first, args, kwargs = pytree.tree_unflatten(leaves, structure)
    results = [x for x in pytree.tree_leaves(op(first, *args, **kwargs)) if isinstance(x, torch.Tensor)]
    pairs = [(x, slope) for x, slope in zip(results, given, strict=False) if x.requires_grad]
    if not (pairs and variables):
        return results
    outputs, factors = zip(*pairs, strict=True)
    return results + [x for x in torch.autograd.grad(outputs, variables, factors, allow_unused=True) if x is not None]


def _forms(info):
    """The function, and other ways to call it on the same samples."""
    op, in_place = info.op, info.inplace_variant
    forms = {'': op}
    if in_place:
        forms[' in place'] = lambda x, *args, **kwargs: in_place(x.clone(), *args, **kwargs)
    if isinstance(info, database.BinaryUfuncInfo):
        forms[' with a number'] = lambda x, _, **kwargs: op(x, 3, **kwargs)
        forms[' with a 0-d tensor of a wider type'] = lambda x, y, **kwargs: op(_narrow(x), y.flatten()[0], **kwargs)
    return forms


def _narrow(tensor):
    return tensor.float() if tensor.is_floating_point() else tensor.int()


def cases(info, dtype, most=None):
    """Up to ``most`` of the operator's samples, forward and backward, in each of its forms."""
    drawn = [_samples(info, dtype, seed) for seed in range(CLIENTS)]
    usable = []
    for number, (leaves, _) in enumerate(drawn[0]):
        tensors = [x for x in leaves if isinstance(x, torch.Tensor)]
        if all(x.layout is torch.strided and x.numel() <= _LARGEST for x in tensors):
            usable.append(number)
    if most:  # The same few each time, from all over the list.
        usable = sorted(random.Random(0).sample(usable, min(most, len(usable))))
    for number in usable:
        leaves, structure = drawn[0][number]
        alike = [
            each[number][0] if each[number:] and _form(each[number][0]) == _form(leaves) else leaves for each in drawn
        ]
        places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
        clients = [
            [_different(own[place].detach(), leaves[place].detach(), client) for place in places]
            for client, own in enumerate(alike)
        ]
        wanted = [place for place in places if leaves[place].requires_grad]
        for suffix, op in _forms(info).items():
            call = functools.partial(_call, op, structure, leaves, wanted)
            try:
                results = call(False, *(x.clone() for x in clients[0]))
            except Exception:  # such as broadcasting in place
                continue
            slopes = [[torch.randn_like(x) if x.is_floating_point() else x for x in results] for _ in clients]
            both = [list(itertools.chain(*pair)) for pair in zip(clients, slopes, strict=True)] if wanted else clients
            yield Case(f'{info.full_name}{suffix}, sample {number}', functools.partial(call, bool(wanted)), both)


def scrambled(stack, chance):
    """The same values with their axes in any order in memory, the clients' too, and maybe with gaps."""
    if not isinstance(stack, torch.Tensor):
        return stack if stack is None else [scrambled(each, chance) for each in stack]
    strides, step = [0] * stack.dim(), chance.choice([1, 1, 2])
    for axis in chance.sample(range(stack.dim()), stack.dim()):
        strides[axis], step = step, step * max(1, stack.shape[axis])
    return stack.new_empty_strided(stack.shape, strides).copy_(stack)


def variants(case, chance, thorough):
    """For each variant of the case, its name, its clients, and whether the layouts in the stacks are odd ones."""
    first, count = case.clients[0], len(case.clients[0])
    yield 'own operands', case.clients, False
    choices = [{place} for place in range(count)]
    choices += [set(range(count)) - each for each in choices] if count > 2 else []
    for own in [*chance.sample(choices, min(len(choices), 6 if thorough else 1)), *([set()] if thorough else [])]:
        clients = [[x if place in own else first[place] for place, x in enumerate(each)] for each in case.clients]
        yield f'only operands {own} differ', clients, True
    poisoned = [x * torch.nan if x.is_floating_point() else x for x in first]
    if 'grid_sample' in case.label:  # torch's own backward pass crashes on a grid that holds NaN
        poisoned[1] = first[1]
    yield "the second client's operands are NaN", [first, poisoned, case.clients[2]], True
    if thorough and 'flash_attention' not in case.label:  # That operator misreads rows with gaps, in torch too.
        seed = chance.random()
        yield 'odd layouts', [scrambled(each, random.Random(seed)) for each in case.clients[:2]], True


def _compare(ours, theirs, tolerance):
    """``assert_close`` alone would take most of the time."""
    alike = (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
    if not (alike and ours.allclose(theirs, tolerance, tolerance, equal_nan=True)):
        torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)


def check(case, thorough, patch):
    """Yields each variant's name, its error or ``None``, and the operators that ran on several clients' own values.

    ``patch`` is ``monkeypatch.setattr``. Raises ``Unsupported`` if the recorder refuses the case.
    """
    chance, graphs, ran = random.Random(case.label), {}, set()

    def watched(node):
        function = rules.stacked_form(node)

        def call(*args):
            if any(isinstance(x, torch.Tensor) and len(x) > 1 for x in flat_results(args)):
                ran.add(node.op)
            return arrange(function(*args))

        return call

    def arrange(stack):
        return scrambled(stack, chance) if odd else stack

    patch(program, 'stacked_form', watched)
    for name, clients, odd in variants(case, chance, thorough):  # noqa: B007
        try:
            expected = plainly(case.function, clients)
        except Exception:  # the values are not valid for this operator
            continue
        layouts = tuple(x.stride() for x in clients[0])
        if layouts not in graphs:
            graphs[layouts] = program.Program(record(case.function, clients[0]), split=False)
        ran.clear()
        error = None
        try:
            results = replay(graphs[layouts], clients, arrange)
            tolerance = max([_TOLERANCES.get(x.dtype, 0) for x in expected[0]], default=0)
            for client in (0, 2) if 'NaN' in name else range(len(clients)):
                for ours, theirs in zip(results[client], expected[client], strict=True):
                    _compare(ours, theirs, tolerance if theirs.is_floating_point() else 0)
        except Exception as raised:
            error = raised
        yield name, error, set(ran)
