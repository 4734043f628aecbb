"""A blueprint's copies and verdicts are those of the general code, which walks through all of a model's objects."""

import gc
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune

from fling.engine.modules import instantiate, live_tensors, mark_frozen, parts_of_copy, same_structure, weights_of
from fling.engine.sameness import Comparison
from fling.utils.reach import parts_of


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 2, 3, bias=False), nn.BatchNorm2d(2), nn.Dropout(0.0))
        self.first, self.second = nn.Linear(2, 2), nn.Linear(2, 2)
        self.gains, self.seen, self.activation, self.last = [1.0, 2], [], F.relu, 1


def walked(model, template):
    return Comparison(live_tensors(model).values()).same(model, template)


CHANGES = {
    'a number': lambda net: setattr(net.body[2], 'p', 0.5),
    'an equal number of another type': lambda net: setattr(net, 'last', True),
    'a new attribute': lambda net: setattr(net, 'more', 1),
    'a renamed attribute': lambda net: setattr(net, 'final', vars(net).pop('last')),
    'an item': lambda net: net.gains.__setitem__(0, 3.0),
    'an item that moves on': lambda net: net.seen.append(net.gains.pop()),
    'a function': lambda net: setattr(net, 'activation', F.elu),
    'a closure': lambda net: setattr(net, 'activation', lambda x: net.first(x)),
    'a class': lambda net: setattr(net.body[2], '__class__', nn.AlphaDropout),
    'a further layer': lambda net: net.body.append(nn.ReLU()),
    'no layer': lambda net: setattr(net, 'second', None),
    'a layer twice': lambda net: setattr(net, 'second', net.first),
    'a hook': lambda net: net.first.register_forward_hook(lambda *_: None),
    'a hook on a weight': lambda net: net.first.weight.register_hook(lambda grad: grad),
    'an attribute of a weight': lambda net: setattr(net.first.weight, 'decays', False),
    'a frozen weight': lambda net: net.first.requires_grad_(False),
    'a tie': lambda net: setattr(net.second, 'weight', net.first.weight),
    'a tie of memory': lambda net: setattr(net.second.weight, 'data', net.first.weight.data),
    'a transposed weight': lambda net: setattr(net.first.weight, 'data', net.first.weight.data.T),
    'a bias': lambda net: setattr(net.body[0], 'bias', nn.Parameter(torch.ones(2))),
    'a dtype': lambda net: net.double(),
    'a constant tensor': lambda net: setattr(net, 'last', torch.ones(1)),
    'a buffer that is not stored': lambda net: net.register_buffer('mask', torch.ones(1), persistent=False),
    'pruning': lambda net: prune.identity(net.first, 'weight'),
    'a parametrization': lambda net: parametrizations.weight_norm(net.first),
}


@pytest.mark.parametrize('change', CHANGES)
def test_a_change_is_seen_on_either_side(change):
    template = Net()
    model, earlier = (instantiate(template, weights_of(template)) for _ in range(2))
    assert parts_of_copy(model, template)
    CHANGES[change](model)
    assert not (parts_of_copy(model, template) or walked(model, template))
    CHANGES[change](template)
    assert not same_structure(earlier, template)
    assert walked(instantiate(template, weights_of(template)), template)


def test_a_copy_has_the_modes_of_now_and_shares_only_frozen_memory():
    template, weights = Net(), weights_of(Net())
    template.second.requires_grad_(False)
    mark_frozen(template)
    instantiate(template, weights)
    template.body.eval()
    model = instantiate(template, weights)
    assert parts_of_copy(model, template) and walked(model, template)
    assert [x.training for x in model.modules()] == [True, False, False, False, False, True, True]
    assert not parts_of(model).keys() & parts_of(template).keys()
    assert model.second.weight.is_set_to(template.second.weight)
    assert model.first.weight.equal(weights['first.weight']) and not model.first.weight.is_set_to(
        weights['first.weight']
    )
    assert parts_of_copy(twin := pickle.loads(pickle.dumps(model)), template)
    twin.second.weight.add_(1)
    assert not same_structure(twin, template)


def test_a_blueprint_does_not_keep_its_model_alive():
    template = Net()
    instantiate(template, weights_of(template))
    references = weakref.ref(template), weakref.ref(template.first.weight)
    del template
    gc.collect()
    assert [each() for each in references] == [None, None]
