"""The model that a run trains: its architecture, its first weights, and the role of each tensor."""

import functools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fling.engine.modules import (
    all_tensors,
    frozen_tensors,
    heed_state_dict_hooks,
    is_placeholder,
    weights_of,
)
from fling.model.adapters import Adapter, adapters_of
from fling.model.base_weights import forget_loaded, reloadable_names
from fling.model.preparing import refuse_lazy
from fling.model.sub_models import Units
from fling.utils.errors import ConfigError, FlingError
from fling.utils.mapped import raw_bytes
from fling.utils.selectors import modules_in_role, select
from fling.utils.weights import Weights, is_large


class ModelSpec:
    """An architecture, which is never trained itself, and what its tensors are.

    Each tensor is *frozen*, if it is in ``frozen``; *shared*, if it is among the broadcast's ``fed_keys``; or else
    *private*. ``Weights`` hold the shared and the private ones.
    """

    strict = True
    """False for a run that fling 0.3.0 or earlier began, whose selectors are checked only as they were then."""
    variants: tuple['ModelSpec', ...] = ()
    """If clients have different models, the spec of each, in the order of the config's list."""
    server: 'ModelSpec | None' = None
    """For one of those, the run's own spec."""
    index: int | None = None
    """For one of those, its place in the list."""
    shared = Weights()
    """For one of those, the initial values of the tensors that its clients share."""
    cost = 1.0
    """The work of a step, as a multiple of that of the run's own model."""
    multiply_adds = 0
    """If clients have different models, those of a forward pass on two samples; 0 if they could not be counted."""
    units: Units | None = None
    """Under ``client.widths``, the hidden units of the run's own model."""

    def __init__(self, model: nn.Module) -> None:
        refuse_lazy(model, 'no sample has passed through it')
        heed_state_dict_hooks(model)
        self.model = model
        weights = weights_of(model)
        self.is_large = is_large(weights.values())
        """Whether its weights, frozen ones aside, are so many that a run holds as few copies of them as it can."""
        self.initial = weights if self.is_large else weights.clone()
        self.frozen = frozen_tensors(model)
        """The parameters that all copies of the model share, and that nobody may change."""
        self.parameters = tuple(name for name, _ in model.named_parameters() if name not in self.frozen)
        self.trainable = tuple(name for name, x in model.named_parameters() if x.requires_grad)
        self.has_batch_norm = bool(modules_in_role(model, 'batch_norm'))
        first_names = {id(tensor): name for name, tensor in all_tensors(model).items()}
        entries = model.state_dict(keep_vars=True).items()
        self.first_name = {name: first_names.get(id(x), name) for name, x in entries if isinstance(x, Tensor)}
        """For each name in the state dict, the one it goes by in ``Weights``; they differ for tied tensors."""
        self.checksums: dict[str, int] = {}
        """Those of the frozen tensors, once the run has begun."""
        self._as_loaded = {name: _checksum(self.frozen[name]) for name in reloadable_names(model) & self.frozen.keys()}
        for name in self.frozen.keys() & self.trainable:
            raise self.changed_error(name)

    @functools.cached_property
    def adapters(self) -> list[Adapter]:
        """The model's LoRA layers."""
        return adapters_of(self.model)

    def canonical(self, names: Iterable[str]) -> tuple[str, ...]:
        """Names from a state dict as ``Weights`` have them: one for tied tensors, and none for a frozen one."""
        return tuple(
            x for x in dict.fromkeys(self.first_name.get(name, name) for name in names) if x not in self.frozen
        )

    def select(self, selector: Mapping[str, Any], where: str = 'selector') -> tuple[str, ...]:
        """The names of the weights that a selector picks."""
        picked = [name for name in select(self.model, selector, where, self.strict) if name in self.first_name]
        names = self.canonical(picked)
        if self.frozen and picked and selector.get('name', 'all') != 'all':
            chosen = set(names).intersection(self.parameters)
            if not chosen and not self.frozen.keys().isdisjoint(map(self.first_name.get, picked)):
                raise ConfigError(f'{where}: every parameter that it picks is frozen (requires_grad=False)')
            if len(names) == len(self.initial) and selector['name'] == 'except':
                raise ConfigError(f'{where}: all that it leaves out is frozen (requires_grad=False) anyway')
        return names

    def without_frozen(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """A state dict less its frozen tensors, which must have their values."""
        frozen = {name: self.frozen[first] for name in tensors if (first := self.first_name.get(name)) in self.frozen}
        for name, ours in frozen.items():
            if tensors[name].shape != ours.shape or not torch.allclose(tensors[name].to(ours), ours, atol=0):
                raise self.changed_error(name)
        return {name: x for name, x in tensors.items() if name not in frozen} if frozen else tensors

    def fitted(self, tensors: Mapping[str, Tensor], source: str, copy: bool = True) -> Weights:
        """A state dict's entries in the model's types and on its device, checked as by ``load_state_dict``."""
        fitted = {}
        for name, tensor in self.without_frozen(tensors).items():
            first = self.first_name.get(name, name)
            like = self.initial.get(first)
            if like is None or not isinstance(tensor, Tensor) or (tensor.shape != like.shape and self._is_sized(first)):
                raise FlingError(f'{source}: {name!r} is not a tensor of the model, by its name or by its shape')
            fitted[first] = tensor.detach().to(like, copy=copy)
        return Weights(fitted)

    def _is_sized(self, name: str) -> bool:
        return name in self.parameters or not is_placeholder(self.initial[name])

    def state_dict(self, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """``weights`` as ``load_state_dict`` takes them: on the CPU, with tied tensors under all their names."""
        return {name: weights[first].cpu() for name, first in self.first_name.items() if first in weights}

    def seal(self) -> None:
        """The frozen tensors have their values now: a client's constructor may have loaded them."""
        self.checksums = {name: _checksum(tensor) for name, tensor in self.frozen.items()}
        if written := [name for name, checksum in self._as_loaded.items() if self.checksums[name] != checksum]:
            forget_loaded(self.model, written)
        for variant in self.variants:
            variant.seal()

    def stored_frozen(self) -> dict[str, Tensor]:
        """The frozen tensors that a file must hold, as building the model does not load them from a named source."""
        named = reloadable_names(self.model)
        return {name: tensor for name, tensor in self.frozen.items() if name not in named}

    def check_frozen(self) -> None:
        """Raise if anybody has written into a frozen tensor since ``seal``. It reads each of them once."""
        for name, checksum in self.checksums.items():
            if _checksum(self.frozen[name]) != checksum:
                raise self.changed_error(name)

    def changed_error(self, name: str) -> ConfigError:
        return ConfigError(
            f'your code changes {name}, which the model builds with requires_grad=False and is therefore held once for '
            'all clients; set group.include_frozen=True to have such parameters copied and sent as any other'
        )


def _checksum(tensor: Tensor) -> int:
    """The sum of its bits, as integers that wrap around."""
    raw = raw_bytes(tensor)
    whole = raw.storage_offset() % 8 == 0 and len(raw) % 8 == 0
    return 0 if raw.is_meta else int((raw.view(torch.int64) if whole else raw).sum())
