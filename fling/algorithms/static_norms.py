"""Static batch norm: training uses each batch's statistics, and those for tests are measured afterwards."""

import weakref
from typing import Any

import torch

from fling.component.client import BaseClient
from fling.component.client.client_template import loader_of
from fling.component.model_spec import ModelSpec
from fling.engine.modules import instantiate, weights_of
from fling.engine.process import autocast
from fling.utils.selectors import modules_in_role
from fling.utils.weights import Weights

_NAMES: weakref.WeakKeyDictionary[ModelSpec, tuple[str, ...]] = weakref.WeakKeyDictionary()


def statistics_of(spec: ModelSpec) -> tuple[str, ...]:
    """The buffers of batch norms, but for those that the model keeps in evaluation mode while it trains."""
    if spec not in _NAMES:
        (model := instantiate(spec.model, spec.initial)).train()
        norms = {name for name in modules_in_role(model, 'batch_norm') if model.get_submodule(name).training}
        buffers = (name for name in spec.initial if name not in spec.parameters)
        _NAMES[spec] = tuple(name for name in buffers if name.rpartition('.')[0] in norms)
    return _NAMES[spec]


def measure_statistics(client: BaseClient) -> Weights:
    """Batch-norm statistics, averaged over the client's training batches. Other layers are in evaluation mode."""
    names, seen = statistics_of(client.model_spec), 0
    (model := client.build(client.weights)).eval()
    norms: list[Any] = [model.get_submodule(name).train() for name in {x.rpartition('.')[0] for x in names}]
    for batch in map(client.preprocess_data, loader_of(client, client.train_dataset, True)):
        if (count := len(batch['y'])) > 1:
            seen += count
            for norm in norms:
                norm.momentum = count / seen
            with torch.no_grad(), autocast(client.args):
                client.predict(model, batch['x'], {})
    return weights_of(model).only(name for name in names if seen and 'num_batches' not in name)
