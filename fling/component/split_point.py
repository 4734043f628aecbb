"""Where split learning cuts a model: which tensors lie before the cut, and what crosses it."""

import functools
import itertools
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.flop_counter import FlopCounterMode

from fling.component.model_spec import ModelSpec
from fling.dataset.batches import Loader
from fling.engine.modules import instantiate
from fling.engine.process import autocast, device_of, dtype_of
from fling.engine.trees import leaves_of, replace_leaves
from fling.task.scorer import scorer_of
from fling.utils.errors import ConfigError, suggest
from fling.utils.streams import seeded
from fling.utils.weights import nbytes_of

_KEY = 'group.topology.cut'
_SAMPLES = 64  # whose shapes are compared


def find_split(args: Any, spec: ModelSpec, dataset: Any) -> dict[str, Any]:
    """The config's cut, or else the earliest after a trained layer. It is found by passing a sample through the model.

    Returns:
        ``cut``, the module's name; ``front``, the names of the clients' tensors; ``activation_bytes`` and
        ``label_bytes`` for one sample; and ``work``, the front's share of the model's operations.
    """
    with seeded(args.seed, 'split'):
        loader = Loader(dataset, 1, seed=0, train=False, device=device_of(args), dtype=dtype_of(args))
        samples = list(itertools.islice(loader, _SAMPLES))
        if len({nbytes_of(sample['input']) for sample in samples}) > 1:
            raise ConfigError("group.topology: 'split' needs inputs of one shape, to count what crosses the cut")
        cut, layers = args.group.topology.cut, dict(spec.model.named_modules())
        if cut is not None and (not cut or cut not in layers):
            raise ConfigError(f'{_KEY}: the model has no module {cut!r}; {suggest(cut, filter(None, layers))}')
        if cut is not None:
            return _Pass(args, spec, samples[0], cut).split()
        for name in _Pass(args, spec, samples[0], None).before:
            if any(x.requires_grad for x in layers[name].parameters()):
                try:
                    return _Pass(args, spec, samples[0], name).split()
                except ConfigError:
                    continue
    raise ConfigError(f'{_KEY}: no module of this model has trained layers both before and after it')


class _Pass:
    """A forward pass in which the back gets a detached copy of the cut's output, as a server would."""

    def __init__(self, args: Any, spec: ModelSpec, sample: dict[str, Any], cut: str | None) -> None:
        self._spec, self._cut, self._labels = spec, cut, sample['class_id']
        self._model, task = instantiate(spec.model, spec.initial).eval(), scorer_of(args).task
        self.before: list[str] = []
        """The modules that end no later than the cut, in that order."""
        self._sources: list[Tensor] = []  # what the front has made without any trained tensor
        self._crossing: list[list[Tensor]] = []
        self._counter, self._flops = FlopCounterMode(display=False), 0
        for name, module in self._model.named_modules():
            if name and not isinstance(module, torch.jit.ScriptModule):
                module.register_forward_hook(functools.partial(self._ended, name))
        with torch.enable_grad(), autocast(args), self._counter:
            self._prediction = task.prediction(task.forward(self._model, self._traced(sample['input'])))

    def _traced(self, value: Any) -> Any:
        """``value``, with each floating tensor replaced by a copy that requires a gradient."""
        leaves = leaves_of(value, ()).items()
        new = {path: x.detach().requires_grad_() for path, x in leaves if x.is_floating_point() and not x.requires_grad}
        self._sources += new.values()
        return replace_leaves(value, (), {path: x.clone() for path, x in new.items()}) if new else value

    def _ended(self, name: str, module: nn.Module, inputs: Any, output: Any) -> Any:
        if name == self._cut:
            leaves = leaves_of(output, ())
            self._crossing.append(list(leaves.values()))
            self._flops = self._counter.get_total_flops()
            self.before.append(name)
            return replace_leaves(output, (), {path: x.detach().clone() for path, x in leaves.items()})
        if self._crossing:
            return None
        self.before.append(name)
        return self._traced(output)

    def split(self) -> dict[str, Any]:
        if len(self._crossing) != 1:
            raise ConfigError(f'{_KEY}: {self._cut!r} should run once in a pass, not {len(self._crossing)} times')
        parameters = {name: x for name, x in self._model.named_parameters() if x.requires_grad}
        tensors = parameters | {str(place): x for place, x in enumerate(self._sources)}
        front, back = _reached(self._crossing[0], tensors), _reached([self._prediction], tensors)
        if front & back:
            raise ConfigError(f'{_KEY}: later layers use more of the earlier ones than the output of {self._cut!r}')
        if not (front & parameters.keys() and back & parameters.keys()):
            raise ConfigError(f'{_KEY}: there should be trained layers both up to {self._cut!r} and after it')
        ran, initial, total = set(self.before), self._spec.initial, self._counter.get_total_flops()
        names = [x for x in initial if x in front or (x not in back and x.rpartition('.')[0] in ran)]
        return {
            'cut': self._cut,
            'front': names,
            'activation_bytes': nbytes_of(self._crossing[0]),
            'label_bytes': nbytes_of(self._labels),
            'work': self._flops / total if total else initial.only(names).nbytes / initial.nbytes,
        }


def _reached(outputs: list[Tensor], tensors: dict[str, Tensor]) -> set[str]:
    """The names of those that the outputs depend on."""
    sums = [x.abs().sum() for x in outputs if x.requires_grad]
    found = torch.autograd.grad(sums, list(tensors.values()), retain_graph=True, allow_unused=True) if sums else ()
    return {name for name, gradient in zip(tensors, found, strict=False) if gradient is not None}
