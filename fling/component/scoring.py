"""How a model's output becomes a loss and metrics, for clients and servers alike."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fling.engine.job import Batch, Context
from fling.engine.process import device_of, dtype_of
from fling.engine.step import as_batch
from fling.utils.lazy import from_config
from fling.utils.registry_utils import LOSS_REGISTRY, METRIC_REGISTRY


def overrides(instance: Any, base: type, *methods: str) -> bool:
    """Whether any of these methods is not the one that ``base`` has."""
    kind = type(instance)
    if not vars(instance).keys().isdisjoint(methods):
        return True
    return kind is not base and any(getattr(kind, name, None) is not getattr(base, name) for name in methods)


class Scoring:
    """The hooks that turn a batch into metrics."""

    args: Any

    @from_config
    def options(self) -> Any:
        """``args.learn``, which holds the keys that the class declares in its ``Options``."""
        return self.args.learn

    @from_config
    def device(self) -> str:
        return device_of(self.args)

    @from_config
    def criterion(self) -> Callable[[Tensor, Tensor], Tensor]:
        """The loss that ``learn.loss`` names."""
        return LOSS_REGISTRY.get(self.args.learn.loss)

    @from_config
    def _metric_functions(self) -> dict[str, Callable[[Tensor, Tensor], Tensor]]:
        return {name: METRIC_REGISTRY.get(name) for name in self.args.learn.metrics or ('mae', 'acc')}

    def predict(self, model: Any, x: Tensor, context: Context) -> Tensor:
        """Step hook: the output that is scored. Of a model that returns several, the first."""
        output = model(x)
        return output[0] if isinstance(output, tuple) else output

    def measure(self, output: Tensor, y: Tensor, split: str = 'train') -> tuple[Tensor, dict[str, Tensor]]:
        """The loss, and the config's metrics under names such as ``train_acc`` and ``train_loss``."""
        names = self.args.learn.metrics
        if names is None:
            names = ['mae'] if y.is_floating_point() else ['acc']
        loss = self.criterion(output, y)
        metrics = {f'{split}_{name}': self._metric_functions[name](output.detach(), y) for name in names}
        return loss, {**metrics, f'{split}_loss': loss.detach()}

    def objective(self, model: Any, batch: Batch, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        """Step hook: the loss to minimise on one batch, and 0-d tensors to log."""
        return self.measure(self.predict(model, batch['x'], context), batch['y'])

    def score(self, model: Any, batch: Batch, context: Context) -> tuple[Tensor, dict[str, Tensor]]:
        """Step hook: the loss and metrics of one batch of an evaluation."""
        return self.measure(self.predict(model, batch['x'], context), batch['y'], 'test')

    def preprocess_data(self, data: Mapping[str, Any]) -> Batch:
        """A loader's batch as ``{'x', 'y'}`` on the device."""
        dtype = dtype_of(self.args)
        return {
            key: value.to(self.device, dtype if value.is_floating_point() else None)
            if torch.is_tensor(value)
            else value
            for key, value in as_batch(data).items()
        }

    def _drop_caches(self) -> None:
        """Before pickling: forget what belongs to this process."""
        state = vars(self)
        state.pop('device', None)
        if state.get('options') is self.args.learn:
            del state['options']
        if 'criterion' in state and state['criterion'] is LOSS_REGISTRY.get(self.args.learn.loss):
            del state['criterion']
