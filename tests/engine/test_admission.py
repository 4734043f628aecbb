"""Whole programs under default settings against hand-written PyTorch: what is stacked, and what must not be."""

import builtins
import collections
import dataclasses
import enum
import functools
import itertools
import math
import pathlib
import re
import signal
import types
import typing

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from engine.by_hand import CLIENTS, EPOCHS, Net, assert_same, run_fling, run_torch
from support import python, same_bits
from torch import nn

from fling.component.client import BaseClient, Phase
from fling.component.group import ParameterServerGroup
from fling.utils.errors import ConfigError, FlingError

HERE = re.escape(__file__) + r':\d+'


def said(run):
    return ' '.join([run.record['engine_reason'], *run.record.get('engine_notes', ())])


def is_stacked(run):
    return run.record['engine'] == 'cohort' and not run.record.get('engine_notes')


# Each of these makes a function that counts its calls, in one kind of place.


@dataclasses.dataclass
class Count:
    n: int = 0


def in_a_namespace(state=None):
    state = state or types.SimpleNamespace(n=0)

    def count():
        state.n += 1
        return state.n

    return count


def in_a_closure():
    n = 0

    def count():
        nonlocal n
        n += 1
        return n

    return count


def in_a_default():
    def count(calls=[]):  # noqa: B006
        calls.append(1)
        return len(calls)

    return count


def on_a_function():
    def count():
        count.n += 1
        return count.n

    count.n = 0
    return count


def on_a_class():
    class Counter:
        n = 0

        def __call__(self):
            type(self).n += 1
            return self.n

    return Counter()


def in_a_global():
    globals()['CALLS'] = 0

    def count():
        global CALLS
        CALLS += 1
        return CALLS

    return count


def in_items(container):
    def count():
        container[0] += 1
        return int(container[0])

    return count


def by_computed_name():
    state = Count()

    def count(name='n'):
        setattr(state, name, getattr(state, name) + 1)
        return getattr(state, name)

    return count


def behind_a_cache():
    held = functools.cache(Count)
    return lambda: in_a_namespace(held())()


COUNTERS = {
    'cache': behind_a_cache,
    'namespace': in_a_namespace,
    'dataclass': lambda: in_a_namespace(Count()),
    'closure': in_a_closure,
    'default argument': in_a_default,
    'function attribute': on_a_function,
    'class attribute': on_a_class,
    'global': in_a_global,
    'list': lambda: in_items([0]),
    'deque': lambda: in_items(collections.deque([0])),
    'defaultdict': lambda: in_items(collections.defaultdict(int)),
    'array': lambda: in_items(np.zeros(1)),
    'tensor': lambda: in_items(torch.zeros(1)),
    'computed name': by_computed_name,
    'iterator': lambda: functools.partial(next, itertools.count(1)),
    'generator': lambda: (n for n in range(1, 10**6)).__next__,
}


@pytest.mark.parametrize('place', COUNTERS)
def test_a_counter_that_all_clients_share_runs_as_written(tmp_path, place):
    """Every fifth step of the run has a penalty, which neither a recording nor the audit would meet."""

    def loss(count, net, x, y, _=None):
        return F.cross_entropy(net(x), y) + (count() % 5 == 0) * net.b.weight.square().sum()

    expected, count = run_torch(loss=functools.partial(loss, COUNTERS[place]())), COUNTERS[place]()

    class Penalised(BaseClient):
        def objective(self, model, batch, context):
            return loss(count, model, batch['x'], batch['y']), {}

    run = run_fling(tmp_path, client=Penalised, launcher='auto')
    assert_same(run, expected)
    assert count() == CLIENTS * EPOCHS + 1
    assert run.record['engine'] == 'loop' and 'in order' in run.log and re.search(HERE, said(run))


def with_a_union(self, hidden):
    return typing.cast(typing.Union[typing.Literal[next(iter(hidden.shape))], Net], hidden)  # noqa: UP007


def test_a_type_that_is_made_during_a_step_is_no_side_effect(tmp_path):
    """torch 2.11's ``autograd.grad`` makes one, and before Python 3.13 that runs code of typing_extensions."""
    assert is_stacked(run_fling(tmp_path, functools.partial(Net, with_a_union)))


def warm_up(self, hidden):
    self.state.n += self.training
    return hidden.detach() if self.state.n <= 3 else hidden


def warm_up_by_tensor(self, hidden):
    self.state = self.state + self.training
    return hidden.detach() if self.state <= 3 else hidden


def centred(self, hidden):
    mean = sum(self.state) / max(1, len(self.state))
    self.state.append(hidden.detach().mean(0))
    return hidden - mean


def damped_by_last(self, hidden):
    factor, self.state = 0.5 if self.state.sum() > 1 else 1.0, hidden.detach().abs()
    return hidden * factor


@pytest.mark.parametrize(
    ('middle', 'state'),
    [
        (warm_up, Count),
        (warm_up_by_tensor, lambda: torch.tensor(0)),
        (centred, lambda: collections.deque(maxlen=3)),
        (centred, list),
        (damped_by_last, lambda: torch.zeros(1)),
    ],
)
def test_state_on_the_model_belongs_to_its_client(tmp_path, middle, state):
    model = functools.partial(Net, middle, lambda self: setattr(self, 'state', state()))
    run = run_fling(tmp_path, model, global_eps=2)
    assert_same(run, run_torch(model, rounds=2))
    assert run.record['engine'] == 'loop' and 'in order' not in run.log and re.search(HERE, said(run))


class Kind(enum.Enum):
    SOFT, HARD = range(2)


Settings = collections.namedtuple('Settings', 'kind scale')
SETTINGS = {'middle': Settings(Kind.SOFT, 0.5), 'offsets': torch.linspace(0, 1, 8)}


def listed(self):
    self.w1, self.w2 = (nn.Parameter(torch.randn(8, 8) * 0.3) for _ in range(2))
    self.ws, self.first = [self.w1, self.w2], lambda x: x @ self.w1


def through_a_list(self, hidden):
    outputs = []
    for weight in self.ws:
        outputs.append((hidden @ weight).tanh())
    return sum(outputs) + self.first(hidden) + getattr(self, f'w{len(outputs)}').mean()


def reading_settings(self, hidden):
    if hidden.dim() != 2:
        raise ValueError(f'not a batch: {hidden.shape}')
    if self.a.in_features > 100:
        print('a branch that never runs')
    kind, scale = SETTINGS['middle']
    return hidden * math.sqrt(scale) + SETTINGS['offsets'] + np.float64(kind is Kind.SOFT).item()


def keeping_features(self, hidden):
    self.features = hidden
    return hidden + self.features.mean()


@pytest.mark.parametrize(
    ('middle', 'setup'), [(through_a_list, listed), (reading_settings, None), (keeping_features, None)]
)
def test_pure_python_is_stacked(tmp_path, middle, setup):
    model = functools.partial(Net, middle, setup)
    run = run_fling(tmp_path, model)
    assert_same(run, run_torch(model))
    assert is_stacked(run), said(run)


ATTACKERS = {1, 4, 7, 10}


@pytest.mark.parametrize(
    ('context', 'attacks', 'stacked'),
    [
        (lambda self: {'id': self.client_id}, lambda self, context: context['id'] in ATTACKERS, False),
        (lambda self: {'bad': int(self.client_id in ATTACKERS)}, lambda self, context: context['bad'] in {1}, True),
        (lambda self: {}, lambda self, context: self.client_id in ATTACKERS, False),
        (lambda self: {}, lambda self, context: self.bad, True),
    ],
)
def test_a_number_stays_a_number(tmp_path, context, attacks, stacked):
    class Flipping(BaseClient):
        def before_train(self):
            self.bad = self.client_id in ATTACKERS

        def context(self):
            return context(self)

        def objective(self, model, batch, context):
            return self.measure(model(batch['x']), 2 - batch['y'] if attacks(self, context) else batch['y'])

    run = run_fling(tmp_path, client=Flipping)
    assert_same(run, run_torch(loss=lambda net, x, y, i: F.cross_entropy(net(x), 2 - y if i in ATTACKERS else y)))
    assert is_stacked(run) == stacked and (stacked or 'differ between clients' in run.log)


@pytest.mark.parametrize('first_writer', [0, 9])
@pytest.mark.parametrize('hook', ['before_train', 'after_train'])
def test_round_hooks_and_steps_take_turns_as_client_by_client(tmp_path, hook, first_writer):
    """Client 9 lies in a later chunk, so the round is half done when the first write is met."""
    heat = {'now': 1.0}

    def write(client):
        if client >= first_writer:
            heat['now'] += 0.25

    class Heated(BaseClient):
        def objective(self, model, batch, context):
            return self.measure(model(batch['x']) / heat['now'], batch['y'])

    setattr(Heated, hook, lambda self, *_: write(self.client_id))
    when = {'start' if hook == 'before_train' else 'end': lambda net, client: write(client)}
    expected = run_torch(loss=lambda net, x, y, _: F.cross_entropy(net(x) / heat['now'], y), rounds=2, **when)
    last, heat['now'] = heat['now'], 1.0
    run = run_fling(tmp_path, client=Heated, global_eps=2, launcher='multiprocessing' if first_writer else 'serial')
    assert_same(run, expected)
    assert heat['now'] == last and run.record['engine'] == 'loop' and "heat['now']" in run.log
    with pytest.raises(ConfigError, match='changes heat'):
        run_fling(tmp_path, client=Heated, engine='cohort')


def test_a_mode_that_a_round_hook_leaves_on_reaches_its_own_client_alone(tmp_path):
    def scaling(client):
        return lambda module, inputs, output: output * (1 + client) if isinstance(module, Net) else None

    class Hooked(BaseClient):
        def phases(self, lr):
            with nn.modules.module.register_module_forward_hook(scaling(self.client_id)):
                yield Phase()

    expected = run_torch(loss=lambda net, x, y, client: F.cross_entropy(net(x) * (1 + client), y))
    assert_same(run_fling(tmp_path, client=Hooked), expected)
    assert not nn.modules.module._global_forward_hooks


def test_what_the_driver_changes_reaches_every_client(tmp_path):
    heat, combine = [1.0], ParameterServerGroup.combine

    class Heated(BaseClient):
        def objective(self, model, batch, context):
            return self.measure(model(batch['x']) / heat[0], batch['y'])

    def warm(net, client):
        heat[0] += client == CLIENTS - 1

    expected = run_torch(loss=lambda net, x, y, _: F.cross_entropy(net(x) / heat[0], y), end=warm, rounds=2)
    heat[0] = 1.0
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ParameterServerGroup, 'combine', lambda *args: combine(*args) or warm(None, CLIENTS - 1))
        run = run_fling(tmp_path, client=Heated, global_eps=2, launcher='multiprocessing')
    assert_same(run, expected)
    assert run.record['engine'] == 'cohort' and 'in one process' in run.record['engine_reason']


def masked(self):
    self.register_buffer('mask', torch.ones(8), persistent=False)


def without_gradient(parameter):
    parameter.grad.zero_()


CHANGES = {
    'a gradient hook': lambda net, _: net.a.weight.register_hook(lambda g: g * (torch.arange(5) % 2)),
    'a hook after accumulation': lambda net, _: net.b.bias.register_post_accumulate_grad_hook(without_gradient),
    'a forward hook': lambda net, client: net.a.register_forward_hook(lambda *args: args[2] + client),
    'a mask': lambda net, client: net.mask[client % 8 :].zero_(),
    'a frozen layer': lambda net, client: net.a.requires_grad_(client % 2 == 0),
    'another function': lambda net, client: setattr(net, 'middle', lambda self, hidden: hidden * client),
}


@pytest.mark.parametrize('change', CHANGES)
@pytest.mark.parametrize('where', ['train', 'before_train'])
def test_what_a_client_does_to_its_model_holds_in_training(tmp_path, change, where):
    model = functools.partial(Net, lambda self, hidden: hidden * self.mask, masked)

    def hook(self, *args, **kwargs):
        CHANGES[change](self.model, self.client_id)
        return getattr(BaseClient, where)(self, *args, **kwargs)

    run = run_fling(tmp_path, model, type('Changing', (BaseClient,), {where: hook}))
    assert_same(run, run_torch(model, start=CHANGES[change]))


def test_self_model_is_the_module_that_trains(tmp_path):
    class Decaying(BaseClient):
        def objective(self, model, batch, context):
            drift = (self.model.b.weight - self.weights['b.weight']).square().sum()
            return F.cross_entropy(model(batch['x']), batch['y']) + drift, {}

        def after_train(self, outcome):
            assert self.model.features.shape == (6, 8)

    def loss(net, x, y, _):
        return F.cross_entropy(net(x), y) + (net.b.weight - net.anchor).square().sum()

    model = functools.partial(Net, keeping_features)
    expected = run_torch(model, loss, start=lambda net, _: setattr(net, 'anchor', net.b.weight.detach().clone()))
    assert_same(run_fling(tmp_path, model, Decaying), expected)


@pytest.mark.parametrize('engine', ['plain', 'loop', 'cohort'])
def test_a_write_into_the_context_reaches_the_clients_tensor(tmp_path, engine):
    class Counting(BaseClient):
        def context(self):
            self.n = getattr(self, 'n', torch.zeros(()))
            return {'n': self.n, 'last': self.weights}

        def gradient(self, step):
            step.context['n'] += 1
            step.log(n=step.context['n'].clone(), moved=(step.weights - step.context['last']).norm().sign())
            step.context['last'] = step.context['last'] | step.weights
            return step.grad()

    curves = run_fling(tmp_path, client=Counting, engine=engine, global_eps=2).metrics
    assert curves['train/n'] == pytest.approx({0: 3.5, 1: 9.5})
    assert curves['train/moved'][0] == pytest.approx(5 / 6)


def wide():
    """The loop engine's kernels suit it."""
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.Tanh(), nn.Conv2d(32, 32, 3, padding=1), nn.Tanh(), nn.Dropout(0.3)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, 3))


def top_tenth(gradient):
    keep = torch.zeros_like(gradient)
    keep.flatten()[: max(1, gradient.numel() // 10)] = 1
    return gradient * keep


def in_memory_order(gradient):
    return gradient * (2 if gradient.is_contiguous() else 0)


def noised(gradient):
    return gradient + 0.01 * torch.randn_like(gradient)


def scaled_by_one_draw(gradient):
    return gradient * torch.distributions.Beta(2.0, 2.0, validate_args=False).sample()


@pytest.mark.parametrize('edit', [None, top_tenth, in_memory_order, noised, scaled_by_one_draw])
def test_user_code_sees_torchs_layouts(tmp_path, edit):
    class Editing(BaseClient):
        def gradient(self, step):
            return step.grad().map(edit) if edit else step.grad()

    options = dict(model=wide, client=Editing, shape=(3, 8, 8), clients=2, precision='float32', local_eps=3)
    fast, plain = (run_fling(tmp_path, engine=engine, **options) for engine in ('loop', 'plain'))
    assert_same(fast, plain.weights, 1e-6)
    assert fast.record['engine'] == 'loop' and ("torch's own kernels" in fast.log) == (
        edit not in (None, scaled_by_one_draw)
    )


@pytest.mark.parametrize('engine', ['plain', 'loop', 'cohort'])
def test_a_parameter_that_the_loss_never_reaches_is_left_alone(tmp_path, engine):
    class Proximal(BaseClient):
        def context(self):
            return {'anchor': self.weights}

        def gradient(self, step):
            return step.grad().add(step.weights - step.context['anchor'], 0.0)

    model = functools.partial(Net, None, lambda self: setattr(self, 'unused', nn.Linear(2, 2)))
    run = run_fling(tmp_path, model, Proximal, engine=engine, optimizer=dict(lr=0.1, weight_decay=0.1))
    assert_same(run, run_torch(model, weight_decay=0.1))


def test_a_gradient_hook_may_move_such_a_parameter(tmp_path):
    class Pushing(BaseClient):
        def gradient(self, step):
            return step.grad() + 1

    def push(net):
        for parameter in net.parameters():
            parameter.grad = torch.ones_like(parameter) + (0 if parameter.grad is None else parameter.grad)

    model = functools.partial(Net, None, lambda self: setattr(self, 'unused', nn.Linear(2, 2)))
    assert_same(run_fling(tmp_path, model, Pushing), run_torch(model, edit=push))


@pytest.mark.parametrize('optimizer', [dict(lr=0.1, momentum=0.8, dampening=0.5), dict(name='adam', lr=0.01)])
def test_a_parameter_whose_first_gradient_comes_late(tmp_path, optimizer):
    model = functools.partial(Net, lambda self, hidden: hidden.detach() if len(hidden) == 4 else hidden)
    auto, plain = (run_fling(tmp_path, model, engine=x, batch_size=4, optimizer=optimizer) for x in ('auto', 'plain'))
    assert_same(auto, plain.weights)
    assert 'for some batch sizes' in auto.log


def test_training_that_nothing_keeps_is_an_error(tmp_path):
    class Dropping(BaseClient):
        def phases(self, lr):
            outcome = yield Phase(self.weights)  # noqa: F841

    class Keeping(BaseClient):
        def phases(self, lr):
            self.last = yield Phase(self.weights)
            self.weights = (yield Phase(self.weights)).weights

    class Misspelt(BaseClient):
        def phases(self, lr):
            yield Phase(trainable=['a.wieght'])

    with pytest.raises(FlingError, match='Dropping trains a Phase'):
        run_fling(tmp_path, client=Dropping)
    with pytest.raises(FlingError, match="no tensor 'a.wieght'.*a.weight"):
        run_fling(tmp_path, client=Misspelt)
    assert_same(run_fling(tmp_path, client=Keeping), run_torch())


def test_a_result_may_be_kept_in_some_rounds_or_in_the_context(tmp_path):
    class Thrifty(BaseClient):
        def phases(self, lr):
            outcome = yield Phase(self.weights)
            if self.current_round > 5:
                self.weights = outcome.weights
            yield Phase(self.weights, {'sum': (total := torch.zeros(()))}, gradient=self.summing)
            assert total == EPOCHS
            yield Phase()

        def summing(self, step):
            step.context['sum'] += 1
            return step.grad()

    assert_same(run_fling(tmp_path, client=Thrifty), run_torch())


def test_self_behind_another_object_has_its_own_values(tmp_path):
    class Holding(BaseClient):
        heat = 1.0

        def before_train(self):
            self.heat = 1.0 + self.client_id % 2

        def objective(self, model, batch, context):
            return self.measure(cooled({'owner': self}, model(batch['x'])), batch['y'])

    def cooled(held, logits):
        return logits / held['owner'].heat

    expected = run_torch(loss=lambda net, x, y, client: F.cross_entropy(net(x) / (1 + client % 2), y))
    run = run_fling(tmp_path, client=Holding)
    assert_same(run, expected)
    assert is_stacked(run)


def test_a_later_phase_finds_what_a_step_left_on_the_model(tmp_path):
    class Peeking(BaseClient):
        def phases(self, lr):
            yield Phase()
            yield Phase(train=False, data=self.train_dataset, objective=self.peek)

        def peek(self, model, batch, context):
            return model.features.sum(), {'left': model.features.sum()}

    model = functools.partial(Net, keeping_features, lambda self: setattr(self, 'features', torch.zeros(1)))
    auto, plain = (run_fling(tmp_path, model, Peeking, engine=x).last('train/left') for x in ('auto', 'plain'))
    assert auto == pytest.approx(plain) and plain


def test_gradients_may_be_clipped_on_the_parameters(tmp_path):
    def clip(net):
        nn.utils.clip_grad_norm_(net.parameters(), 0.3)

    class Clipping(BaseClient):
        def gradient(self, step):
            gradients = step.grad()
            clip(step.model)
            return gradients

    run = run_fling(tmp_path, client=Clipping)
    assert_same(run, run_torch(edit=clip))
    assert '.grad' in run.record['engine_reason']


def test_storing_an_object_of_a_scripts_class_leaves_the_class_alone(tmp_path):
    script = f"""
import pathlib, sys
sys.path.insert(0, {str(pathlib.Path(__file__).parent.parent)!r})
from engine.by_hand import BaseClient, run_fling
SCALE = 1
class Meter:
    def read(self):
        return SCALE
class Keeping(BaseClient):
    def before_train(self):
        self.meter = getattr(self, 'meter', Meter())
run = run_fling(pathlib.Path('.'), client=Keeping, global_eps=2)
SCALE = 2
print(run.record['engine'], Meter().read())
"""
    assert python('-c', script, cwd=tmp_path).stdout.split() == ['cohort', '2']


def test_an_import_hook_is_no_part_of_the_step(tmp_path, monkeypatch):
    """PyCharm's console has one, and torch imports in the middle of a step."""
    usual, names = builtins.__import__, []

    def hook(name, *arguments, **keywords):
        names.append(name)
        return usual(name, *arguments, **keywords)

    monkeypatch.setattr(builtins, '__import__', hook)
    run = run_fling(tmp_path)
    assert is_stacked(run) and 'torch._C' in names
    assert_same(run, run_torch())


@pytest.mark.parametrize('by_name', [True, False])
def test_a_signal_handler_is_no_part_of_the_step(tmp_path, monkeypatch, by_name):
    """Such as a watchdog's, or one for a cluster's warning. This signal comes when the recording is in a layer."""
    seen, sent, linear = [], [], F.linear
    handler = (lambda number, frame: seen.append(number)) if by_name else (lambda *given: seen.append(given[0]))
    code = 'def forward(self, x): return (sent.append(1), send(number), linear(x, self.weight, self.bias))[-1]'
    scope = dict(sent=sent, send=signal.raise_signal, number=signal.SIGUSR1, linear=linear)
    exec(compile(code, nn.modules.linear.__file__, 'exec'), vars(nn.modules.linear) | scope, scope)
    monkeypatch.setattr(nn.Linear, 'forward', scope['forward'])
    usual = signal.signal(signal.SIGUSR1, handler)
    try:
        run = run_fling(tmp_path)
    finally:
        signal.signal(signal.SIGUSR1, usual)
    assert is_stacked(run) and len(seen) == len(sent) > 0


def test_a_class_means_the_same_in_any_module(tmp_path):
    def made(module):
        class Jitter(BaseClient):
            __module__ = module

            def before_train(self):
                self.weights = self.weights * (1 + 0.1 * torch.rand(()))

        return Jitter

    runs = [run_fling(tmp_path, client=made(module)) for module in (__name__, 'fling.algorithms.fedprox')]
    assert same_bits(runs[0].weights, runs[1].weights)


@pytest.mark.parametrize(
    ('gone', 'engine', 'words'),
    [
        ('del torch._C._autograd._top_saved_tensors_default_hooks', 'plain', '_top_saved_tensors_default_hooks'),
        ('sys.modules["llvmlite"] = None', 'cohort', 'llvmlite'),
    ],
)
def test_a_missing_name_costs_only_speed_and_is_said_once(tmp_path, gone, engine, words):
    script = f"""
import pathlib, sys, torch
{gone}
sys.path.insert(0, {str(pathlib.Path(__file__).parent.parent)!r})
from engine.by_hand import assert_same, run_fling, run_torch
run = run_fling(pathlib.Path('.'), global_eps=2)
assert_same(run, run_torch(rounds=2))
print(run.record['engine'], run.log.count({words!r}))
"""
    assert python('-c', script, cwd=tmp_path).stdout.split() == [engine, '1']
