"""A copy of a model, made here or sent through the pickler, trains as a newly built one does."""

import copy
import functools
import subprocess
import sys
import types
import weakref

import numpy as np
import ordinary
import pytest
import torch
from ordinary import MODELS, Closure, Flags, Gate, Listed, Net
from torch import nn
from torch.nn.utils import parametrize
from torch.utils.hooks import RemovableHandle

import fling.pipeline.generic  # noqa: F401
from fling.component.client import BaseClient
from fling.component.client.state import differs_in_weights_only
from fling.component.model_spec import ModelSpec
from fling.engine.modules import instantiate, is_sealed, live_tensors, same_structure, weights_of
from fling.model.preparing import allow_modes
from fling.utils.errors import FlingError
from fling.utils.pickling import Codec
from fling.utils.reach import adopt_hook_owners
from fling.utils.registry_utils import REGISTRIES, is_builtin

pytestmark = pytest.mark.filterwarnings('ignore::FutureWarning', 'ignore::DeprecationWarning')

X = torch.randn(5, 6, generator=torch.Generator().manual_seed(0))


def make(name):
    model = ordinary.make(name)
    allow_modes(model)
    return ModelSpec(model).model


def copied(model):
    return instantiate(model, weights_of(model))


def pickled(model):
    return Codec().loads(Codec().dumps(model))


def train(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(3):
        optimizer.zero_grad()
        with torch.jit.optimized_execution(False):  # as in a run
            model(X).square().mean().backward()
        optimizer.step()
    return model


@pytest.mark.parametrize('name', MODELS)
def test_a_copy_trains_like_a_new_model_and_leaves_the_template_alone(name):
    template, want = make(name), train(make(name)).state_dict()
    start = weights_of(template).clone()
    for way in (copied, pickled, Codec().copy, lambda model: copied(pickled(copied(model)))):
        torch.testing.assert_close(train(way(template)).state_dict(), want, rtol=0, atol=0)
    torch.testing.assert_close(dict(weights_of(template)), dict(start), rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in template.parameters())


@pytest.mark.parametrize('name', MODELS)
def test_a_copy_holds_the_given_weights_and_draws_nothing(name):
    template, trained = make(name), train(make(name))
    state = torch.get_rng_state()
    twin = instantiate(template, weights_of(trained))
    twin.train()
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(twin(X), trained(X))


class CopiesItself:
    def __init__(self, function):
        self.function = function

    def __call__(self, x):
        return self.function(x)

    def __deepcopy__(self, memo):
        return CopiesItself(copy.deepcopy(self.function, memo))


def local_class(layer):
    class Local(nn.Module):
        def forward(self, x):
            return layer(x)

    return Local()


WAYS_TO_REACH = {
    'own __deepcopy__': lambda layer: CopiesItself(lambda x: layer(x)),
    'class in a function': local_class,
    'cache': lambda layer: functools.lru_cache(maxsize=0)(layer.forward),
    'proxy': weakref.proxy,
    'array of objects': lambda layer: functools.partial(lambda array, x: array[0](x), np.array([lambda x: layer(x)])),
    'partial': lambda layer: functools.partial(nn.functional.linear, weight=layer.weight, bias=layer.bias),
    'vmap': torch.vmap,
}


@pytest.mark.parametrize('way', WAYS_TO_REACH)
def test_a_copy_reaches_its_own_layer(way):
    template = make('plain')
    vars(template)['first'] = WAYS_TO_REACH[way](template.a)
    codec, own = Codec({'class': type(template.first)}), copied(template)  # a run's codec knows the model's classes
    for twin in (own, codec.loads(codec.dumps(own)), copied(codec.copy(own))):
        torch.testing.assert_close(train(twin).state_dict(), train(make('plain')).state_dict())


def test_a_scripted_function_can_be_pickled():
    assert torch.equal(pickled(torch.jit.trace(lambda x: 2 * x, X))(X), 2 * X)


def test_what_a_closure_holds_of_the_outside_stays_shared():
    model, seen = Net(), []
    model.a.register_forward_hook(lambda *_: seen.append(model.b))
    twin = copied(model)
    twin(X)
    assert seen == [twin.b]


def test_closures_go_on_sharing_a_variable():
    model = Net()
    layer = model.a

    def switch():
        nonlocal layer
        layer = model.b

    model.switch, model.chosen = switch, lambda: layer
    for twin in (copied(model), pickled(model)):
        assert twin.chosen() is twin.a
        twin.switch()
        assert twin.chosen() is twin.b and model.chosen() is model.a


def test_a_method_of_another_object_stays_bound_to_it():
    class Recorder:
        def note(self, module, inputs, output):
            self.last = output

    model, recorder = Net(), Recorder()
    recorder.model = model
    model.b.register_forward_hook(recorder.note)
    assert copied(model)(X) is recorder.last


def test_a_client_in_a_closure_is_not_copied():
    client, model = BaseClient.__new__(BaseClient), Net()
    client.kept = model
    model.owner = lambda: client
    assert copied(model).owner() is client


def test_an_object_that_a_factory_hooks_in_belongs_to_the_model():
    model = Net()
    model.a.register_forward_hook(Gate(model).hook)
    adopt_hook_owners(model)
    for twin in (copied(model), copied(pickled(model))):
        assert next(iter(twin.a._forward_hooks.values())).__self__.model is twin


def test_removing_a_parametrization_from_a_copy_leaves_the_template_whole():
    template = make('weight_norm')
    before = template(X)
    parametrize.remove_parametrizations(copied(template)[0], 'weight')
    assert torch.equal(template(X), before)


def test_a_new_process_does_not_reuse_the_ids_of_hooks(monkeypatch):
    monkeypatch.setattr(RemovableHandle, 'next_id', 0)
    data = Codec().dumps(make('pruned'))
    RemovableHandle.next_id = 0
    layer = Codec().loads(data)[0]
    layer.register_forward_pre_hook(lambda *_: None)
    assert len(layer._forward_pre_hooks) == 2


def test_a_handle_still_removes_its_hook_after_pickling():
    model = Net()
    model, handle = pickled((model, model.a.weight.register_hook(torch.zeros_like)))
    assert not train(model).a.weight.grad.any()
    handle.remove()
    assert train(model).a.weight.grad.any()


def test_what_cannot_be_copied_is_named():
    model = Net()
    model.numbers = (n for n in range(3))
    with pytest.raises(FlingError, match='holds a generator'):
        copied(model)


# A forward pass changes an attribute of these, or the shape of a buffer.
RECOMPUTED = {'Remembers', 'old_weight_norm', 'old_spectral_norm', 'pruned', 'per_channel'}
OPAQUE = {'scripted', 'scripted_layer', 'traced', 'traced_layer', 'Forgets', 'Counts', 'exported', 'CompiledMethod'}


@pytest.mark.parametrize('name', sorted(MODELS.keys() - OPAQUE))
def test_a_copy_differs_in_weights_only(name):
    template = make(name)
    assert differs_in_weights_only(copied(template), template)
    assert differs_in_weights_only(pickled(copied(template)), template)
    assert differs_in_weights_only(train(copied(template)), template) == (name not in RECOMPUTED)


class Everything(Closure, Listed, Flags):
    def setup(self):
        for kind in Everything.__bases__:
            kind.setup(self)
        self.conv, self.twin = nn.Conv2d(2, 2, 2), nn.Linear(6, 8)
        self.one, self.zero, self.table, self.array = 1, 0.0, torch.zeros(2), np.zeros(2)
        self.settings = types.SimpleNamespace(rates=[1, 2])
        self.times = times(2)


def times(factor):
    return lambda x: x * factor


CHANGES = {
    'gradient hook': lambda m: m.a.weight.register_hook(torch.neg),
    'hook after accumulation': lambda m: m.a.weight.register_post_accumulate_grad_hook(print),
    'forward hook': lambda m: m.a.register_forward_hook(print),
    'attribute of a parameter': lambda m: setattr(m.a.weight, 'mask', 1),
    'non-persistent buffer': lambda m: m.scale.zero_(),
    'persistence': lambda m: m.register_buffer('keep', m.keep, persistent=False),
    'plain tensor': lambda m: m.table.add_(1),
    'array': lambda m: m.array.fill(1),
    'tie': lambda m: setattr(m.twin, 'weight', m.a.weight),
    'tie of memory': lambda m: setattr(m.twin.weight, 'data', m.a.weight.data),
    'tie of layers': lambda m: setattr(m, 'twin', m.a),
    'list of parameters': lambda m: m.plain.__setitem__(1, m.twin.bias),
    'dtype': lambda m: m.a.double(),
    'layout': lambda m: m.conv.to(memory_format=torch.channels_last),
    'frozen': lambda m: m.a.requires_grad_(False),
    'float for int': lambda m: setattr(m, 'one', 1.0),
    'bool for int': lambda m: setattr(m, 'one', True),
    'negative zero': lambda m: setattr(m, 'zero', -0.0),
    'nested state': lambda m: m.settings.rates.append(3),
    'closure value': lambda m: setattr(m, 'times', times(3)),
    'closure over another model': lambda m: setattr(m, 'first', Everything().first),
    'order of layers': lambda m: m._modules.update(a=m._modules.pop('a')),
    'new attribute': lambda m: setattr(m, 'new', None),
}


@pytest.mark.parametrize('change', CHANGES)
def test_any_other_change_is_a_difference(change):
    template = Everything()
    model = copied(template)
    assert same_structure(model, template)
    CHANGES[change](model)
    assert not same_structure(model, template) and not same_structure(template, model)
    assert not same_structure(pickled(model), template)
    assert same_structure(copied(model), model) and live_tensors(copied(model)).keys() == live_tensors(model).keys()


def test_origin_goes_by_the_code_and_not_by_its_claim(monkeypatch):
    class Linear(nn.Linear):
        __module__, __qualname__ = nn.Linear.__module__, 'Linear'

    class Mine(BaseClient):
        __module__, __qualname__ = BaseClient.__module__, 'BaseClient'

    assert is_sealed(nn.Linear(2, 2)) and not is_sealed(Linear(2, 2))
    assert is_builtin(BaseClient) and is_builtin(BaseClient.train) and not is_builtin(Mine)
    assert not is_builtin(functools.wraps(BaseClient.train)(lambda: None))
    layer = nn.TransformerEncoderLayer(4, 1, 4)
    assert is_sealed(layer)
    layer.activation = functools.wraps(torch.nn.functional.relu)(lambda x: x)
    assert not is_sealed(layer)
    hooked = nn.Linear(2, 2)
    hooked.weight.register_hook(torch.neg)
    assert not is_sealed(hooked)
    monkeypatch.setattr(nn.Linear, 'forward', functools.wraps(nn.Linear.forward)(lambda self, x: x))
    assert not is_sealed(nn.Linear(2, 2))


@pytest.mark.parametrize('name', ['scripted_layer', 'traced', 'pruned', 'weight_norm', 'compiled', 'fx'])
def test_a_transformed_model_is_not_sealed(name):
    assert not is_sealed(make(name))


def test_every_registered_built_in_is_known_as_one():
    for registry in list(REGISTRIES.values()):
        assert all(is_builtin(registry.get(name)) for name in registry.names() if name not in registry.own)
        assert not any(map(is_builtin, registry.own.values()))


def test_a_pickled_transformer_still_gives_its_hidden_states():
    """The first such call puts hooks on the layers, which collect into a global of the library's."""
    transformers = pytest.importorskip('transformers')
    config = transformers.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=2, num_attention_heads=2)
    model, tokens = transformers.BertModel(config).eval(), torch.arange(6).view(2, 3)
    expected = model(tokens, output_hidden_states=True).hidden_states
    twin = Codec().copy(model)
    assert len(expected) == 3
    torch.testing.assert_close(twin(tokens, output_hidden_states=True).hidden_states, expected)
    elsewhere = (
        'import sys; from fling.utils.pickling import Codec; model, tokens = Codec().loads(sys.stdin.buffer.read()); '
        'assert len(model(tokens, output_hidden_states=True).hidden_states) == 3'
    )
    subprocess.run([sys.executable, '-c', elsewhere], input=Codec().dumps((twin, tokens)), check=True)
