"""Runs a program on a fast engine and on the plain one, and says how they differ."""

import contextlib
import dataclasses
import math
import re
import sys
import tempfile
import types
import warnings
from pathlib import Path
from unittest import mock

import torch

from fling.config.dicts import merge
from fling.engine import kernel_steps, loop
from fling.engine.backends import cpu
from fling.engine.backends.cpu import taping
from fling.engine.backends.cpu.recurrent import layers as recurrent
from fling.engine.backends.cpu.tape import write_tape
from fling.engine.cohort import prefix
from fling.engine.cohort.lockstep import Lockstep
from fling.engine.plan import Demotion, Unsupported
from fling.engine.replay import calls, passes
from fling.utils.registry_utils import REGISTRIES

ROUTES = 'stacked', 'taped', 'kernels', 'calls', 'eager', 'in order', 'demoted', 'raised'
"""How a program ran. ``kernels`` are the loop engine's; ``calls`` of the model are replayed or taped within eager
steps; ``demoted``, by the audit, is a failure."""
_TOLERANCE = {torch.float64: 1e-7, torch.float32: 2e-4}
_NOISE = {torch.float64: 1e-14, torch.float32: 1e-6}
"""The relative change of the initial weights that shows what rounding alone does to a program."""
_SENSITIVITY_FACTOR = 10


@dataclasses.dataclass
class Verdict:
    route: str
    failure: str | None = None
    ill_conditioned: bool = False
    error: str | None = None


@dataclasses.dataclass
class _Result:
    module: types.ModuleType
    error: str | None = None
    weights: dict = dataclasses.field(default_factory=dict)
    numbers: dict = dataclasses.field(default_factory=dict)
    """The points of all curves, and the program's shared state."""


def compare(source, taped=False, eager=False):
    """``taped`` sends every model to the loop engine's kernels, and has its steps taped from the second.

    ``eager`` runs each step's Python, as if it were a ``train_step``, so only the calls of the model can be faster.
    """
    with tempfile.TemporaryDirectory(prefix='fling-program-') as folder:
        path = Path(folder, 'generated_program.py')
        path.write_text(source)
        with _watched(eager) as (routes, demotions), _taping_early() if taped else contextlib.nullcontext():
            fast = _run(path, 'loop' if taped or eager else None)
        plain = _run(path, 'plain')
        if unsound := [str(x) for x in demotions if x.engine == 'plain']:
            return Verdict('demoted', unsound[0])
        if fast.error or plain.error:
            # The engines take the clients in other orders, so the batch that fails first may have another size.
            same = len({re.sub(r'Tensor \[\d+', '', str(x.error)) for x in (fast, plain)}) == 1
            failure = None if same else f'{fast.error}; plain: {plain.error}'
            return Verdict('raised', failure, error=plain.error)
        if demotions:
            routes = {'in order' if any(x.in_order for x in demotions) else 'eager'}
        route = next((x for x in ('in order', 'stacked', 'taped', 'kernels', 'calls') if x in routes), 'eager')
        for ours, theirs in ((fast.weights, plain.weights), (fast.numbers, plain.numbers)):
            if ours.keys() != theirs.keys():
                return Verdict(route, f'only one engine has {sorted(ours.keys() ^ theirs.keys())}')
        dtype = plain.module.DTYPE
        gaps = {name: gap for name, gap in _gaps(fast, plain).items() if gap > _TOLERANCE[dtype]}
        suspected = bool(gaps)
        for sign in (1, -1):
            if gaps and not (near := _run(path, 'plain', sign * _NOISE[dtype])).error:
                usual = _gaps(near, plain)
                gaps = {name: gap for name, gap in gaps.items() if not gap < _SENSITIVITY_FACTOR * usual[name]}
        failure = ', '.join(f'{name} by {gap:.1e}' for name, gap in list(gaps.items())[:4])
        return Verdict(route, failure or None, suspected and not gaps)


def _run(path, engine=None, noise=0.0):
    """In a new module, so that the program's state starts afresh."""
    module = sys.modules[path.stem] = types.ModuleType(path.stem)
    module.__file__ = str(path)
    with contextlib.ExitStack() as stack:
        stack.callback(sys.modules.pop, path.stem)
        stack.enter_context(warnings.catch_warnings(action='ignore'))
        for registry in REGISTRIES.values():
            stack.enter_context(mock.patch.dict(registry.own))
        exec(compile(path.read_text(), path, 'exec'), vars(module))
        other = dict(logging_path=str(path.parent / f'{engine}{noise}'), quiet=True)
        changes = dict(learn=dict(engine=engine or module.FAST), model=dict(noise=noise), other=other)
        try:
            weights, curves, state = module.main(merge(module.CONFIG, changes))
        except Exception as error:
            return _Result(module, f'{type(error).__name__}: {error}')
    numbers = {
        f'{tag}[{i}]': x for tag, curve in curves.items() if not tag.startswith('time/') for i, x in curve.items()
    }
    numbers |= {f'{name}[{i}]': x for name in state for i, x in enumerate(torch.as_tensor(state[name]).flatten())}
    return _Result(module, None, weights, {name: float(x) for name, x in numbers.items()})


@contextlib.contextmanager
def _taping_early():
    with (
        mock.patch.object(cpu, 'suits', lambda *_: True),
        mock.patch.object(recurrent, '_MIN_LSTM_WORK', 0),
        mock.patch.multiple(kernel_steps, _PATIENCE=0),
        mock.patch.object(calls, '_MAX_FILTERS', 0),
        mock.patch.object(taping, '_COMPARED_CALLS', 1),
    ):
        yield


@contextlib.contextmanager
def _watched(eager):
    """Yields the fast paths on which training was completed, and the demotions."""
    routes, demotions = set(), []
    start, outcomes, on_kernels = Lockstep.__init__, Lockstep.outcomes, loop._run_on_kernels
    compute = calls._Calls._compute

    def note_start(self, clients, repertoire):
        self.trains_several = clients[0].job.train and len(clients) > 1
        start(self, clients, repertoire)

    def note_outcomes(self, epochs):
        routes.update(['stacked'] * self.trains_several)
        return outcomes(self, epochs)

    def note_call(self, *args):
        routes.add('calls')
        return compute(self, *args)

    def note_kernels(job):
        if eager:
            raise Unsupported('all steps are to be eager')
        outcome = on_kernels(job)
        routes.update(['kernels'] * job.train)
        return outcome

    def note_tape(*args):
        tape = write_tape(*args)
        routes.add('taped')
        return tape

    def fail(text):
        raise Demotion(text)

    with (
        mock.patch.multiple(taping, write_tape=note_tape, supervisor=lambda: types.SimpleNamespace(note=fail)),
        mock.patch.multiple(prefix, _MIN_FLOPS=1, _MIN_SHARE=0, _MIN_LASTING_FLOPS=1, _MIN_LASTING_SHARE=0.3),
        mock.patch.multiple(Lockstep, __init__=note_start, outcomes=note_outcomes),
        mock.patch.object(loop, '_run_on_kernels', note_kernels),
        mock.patch.object(calls._Calls, '_compute', note_call),
        mock.patch.object(passes, '_PATIENCE', 1),
        mock.patch.object(Demotion, '__init__', lambda self, *_: demotions.append(self)),
    ):
        yield routes, demotions


def _gaps(found, plain):
    """For parameters, as a share of how far training moved them; for the rest, of their size or of 1."""
    start = {name: x.detach() for name, x in plain.module.build().named_parameters(remove_duplicate=False)}
    gaps, squares, moved = {}, 0.0, 0.0
    for name, x in plain.weights.items():
        gap = _distance(found.weights[name], x)
        if (first := start.get(name.rpartition('/')[2])) is None:
            gaps[name] = gap / max(1, _distance(x, torch.zeros_like(x)))
        else:
            squares, moved = squares + gap * gap, moved + float((x - first).nan_to_num(0, 0, 0).square().sum())
    gaps = {'the parameters': math.sqrt(squares / (moved or 1)), **gaps}
    for name, x in plain.numbers.items():
        y = found.numbers.get(name, math.inf)
        gaps[name] = 0.0 if repr(x) == repr(y) else abs(x - y) / max(1, abs(x))
    return {name: math.inf if math.isnan(gap) else gap for name, gap in gaps.items()}


def _distance(a, b):
    return float((a.double() - b.double()).masked_fill((a == b) | (a.isnan() & b.isnan()), 0).norm())
