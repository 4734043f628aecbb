"""Fling's datasets as federated values, and modules as functions that a local computation can train."""

import contextlib
import copy
import dataclasses
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fling.core.checks import mismatch
from fling.core.convert import infer_type
from fling.core.errors import CoreValueError, brief
from fling.core.types import StructType, TensorType
from fling.dataset.batches import Loader
from fling.engine.modules import weights_of
from fling.utils.streams import batch_seed
from fling.utils.weights import Weights

Loss = Callable[[Tensor, Tensor], Tensor]


def batch_type(dataset: Any, dtype: torch.dtype = torch.float32) -> StructType:
    """``<input=...,class_id=...>`` for a dataset or a shard, with ``?`` as the batch size."""
    batch = next(Loader(dataset, 1, 0, train=False, dtype=dtype).epoch(0), None)
    if batch is None:
        raise CoreValueError('batch_type needs a dataset with at least one sample')
    return StructType({name: TensorType(value.dtype, [None, *value.shape[1:]]) for name, value in batch.items()})


@dataclasses.dataclass(frozen=True)
class _Epochs:
    feed: Loader
    count: int

    def __iter__(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(map(self.feed.epoch, range(self.count)))


def client_batches(
    shards: Sequence[Any],
    batch_size: int,
    *,
    seed: int = 0,
    round: int = 0,
    epochs: int = 1,
    clients: Iterable[int] | None = None,
    **feed_options: Any,
) -> list[Iterable[Any]]:
    """A partition from ``data_sampling`` as a ``{B*}@CLIENTS`` value, read lazily.

    Each client gets the batches that the simulator would give it in that round of a run with that seed. ``clients``
    picks a cohort. ``feed_options`` are those of ``Loader``: ``train``, ``shuffle``, ``dtype`` and ``merge_single``.
    """
    batch_size, epochs = _whole('batch_size', batch_size, 1), _whole('epochs', epochs)
    seed, round = _whole('seed', seed), _whole('round', round)
    chosen = range(len(shards)) if clients is None else [_whole('a client', client) for client in clients]
    if chosen and max(chosen) >= len(shards):
        raise CoreValueError(f'client_batches: there is no client {max(chosen)} among {len(shards)} shards')
    return [
        _Epochs(Loader(shards[client], batch_size, batch_seed(seed, client, round), **feed_options), epochs)
        for client in chosen
    ]


def _whole(name: str, value: Any, least: int = 0) -> int:
    """Seeds come from a number's text, so 1.0 or a tensor would name another stream than 1."""
    with contextlib.suppress(TypeError):
        if operator.index(value) >= least:
            return operator.index(value)
    raise CoreValueError(f'client_batches: {name} must be a whole number, {least} or more, got {brief(repr(value))}')


class FunctionalModel:
    """A copy of a module whose weights are passed in and out, for use inside local computations.

    The weights are its floating parameters and buffers, so that ``federated_mean`` takes them whole. Integer buffers,
    such as batch normalisation's count of batches, stay as they were when the module was copied.
    """

    def __init__(self, module: nn.Module) -> None:
        if not isinstance(module, nn.Module):
            raise mismatch('FunctionalModel', 'a torch module', repr(module))
        self._module = copy.deepcopy(module).cpu()
        self._trainable = [name for name, tensor in self._module.named_parameters() if tensor.requires_grad]
        self._initial = {
            name: tensor for name, tensor in weights_of(self._module).items() if tensor.is_floating_point()
        }
        self.weights_type = infer_type(self._initial)

    def initial_weights(self) -> dict[str, Tensor]:
        return dict(Weights(self._initial).clone())

    def _forward(self, weights: dict[str, Tensor], inputs: Tensor, train: bool) -> tuple[Tensor, dict[str, Tensor]]:
        buffers = {name: weights.get(name, tensor).clone() for name, tensor in self._module.named_buffers()}
        outputs = torch.func.functional_call(self._module.train(train), weights | buffers, (inputs,))
        return outputs, {name: tensor for name, tensor in buffers.items() if name in weights}

    def predict(self, weights: Any, inputs: Tensor) -> Tensor:
        """The module's output in evaluation mode."""
        return self._forward(dict(weights), inputs, train=False)[0]

    def gradient(self, weights: Any, batch: Any, loss: Loss = cross_entropy) -> tuple[Tensor, Weights, Weights]:
        """One pass in training mode: the loss, the trainable parameters' gradient, and the buffers after the pass."""
        weights = dict(weights)

        def objective(trainable: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
            outputs, buffers = self._forward(weights | trainable, batch['input'], train=True)
            return loss(outputs, batch['class_id']), buffers

        trainable = {name: weights[name] for name in self._trainable}
        gradient, (value, buffers) = torch.func.grad_and_value(objective, has_aux=True)(trainable)
        return value, Weights(gradient), Weights(buffers)

    def sgd_step(self, weights: Any, batch: Any, lr: Any, loss: Loss = cross_entropy) -> dict[str, Tensor]:
        """The weights after one step of plain SGD."""
        _, gradient, buffers = self.gradient(weights, batch, loss)
        return {**weights, **buffers, **{name: weights[name] - lr * step for name, step in gradient.items()}}
