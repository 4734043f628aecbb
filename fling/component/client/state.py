"""All that fling keeps on a client, in one object beside the attributes of the client's class."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fling.component.broadcast import Broadcast
from fling.engine.modules import (
    instantiate,
    is_placeholder,
    live_tensors,
    same_structure,
    set_extra_states,
    weights_of,
)
from fling.utils.errors import FlingError
from fling.utils.recipes import is_dense
from fling.utils.torch_internals import has_alias
from fling.utils.weights import Weights

ATTRIBUTE = '_fling'
STORED = frozenset({'broadcast', 'version', 'own', 'module', 'own_fed_keys', 'trainings', 'outbox', 'kept'})
"""The fields that go to workers and into checkpoints. Their names are part of the checkpoint's format."""
_BEHIND = -2  # a version that no broadcast has


class ClientState:
    """A client's weights and its place in the run.

    The weights are copy-on-write: only the tensors that differ from the broadcast are held, and a module is built only
    if somebody asks for ``client.model``. Fields that have their default take no room.
    """

    version = -1
    """That of the broadcast which the weights have caught up with."""
    own = Weights()
    """The tensors that differ from the broadcast, while there is no ``module``."""
    module: nn.Module | None = None
    """Once somebody has asked for it, it holds all the weights."""
    own_fed_keys: tuple[str, ...] | None = None
    trainings = (-1, 0)
    """A round, and how often the client has trained in it."""
    outbox: Mapping[str, Any] = {}
    """What ``client.send`` got."""
    kept: Mapping[str, Any] = {}
    """What settings carry from round to round: a compressor's residual, an optimizer's state, the steps taken."""

    message: Mapping[str, Any] | None = None
    """This client's own, in the place of the broadcast's."""
    scratch: nn.Module | None = None
    """The module that eager steps have run on, if there is no ``module``."""
    start: Weights | None = None
    """While steps run on a module, the weights that they began with."""
    loaders: Mapping[str, tuple[tuple[int, int], Any]] = {}
    step: Any = None
    """While a free step method runs, its job and its second batch."""

    def __init__(self, broadcast: Broadcast, **fields: Any) -> None:
        self.broadcast = broadcast
        vars(self).update(fields)

    def reset(self, *fields: str) -> None:
        held = self.__dict__
        for name in fields:
            if name in held:
                del held[name]

    def join(self, broadcast: Broadcast) -> None:
        """Follow another broadcast. If that has been sent, it arrives when the client is next used."""
        self.broadcast, self.version = broadcast, -1 if broadcast.version == -1 else _BEHIND

    @property
    def is_blank(self) -> bool:
        """Whether it holds nothing that a new client would lack."""
        return self.module is None and self.own_fed_keys is None and not (self.own or self.outbox or self.kept)

    @property
    def fed_keys(self) -> tuple[str, ...]:
        return self.broadcast.fed_keys if self.own_fed_keys is None else self.own_fed_keys

    @property
    def rng_key(self) -> tuple[int, int]:
        """What sets this training's random streams apart from the client's others: the round, and a count."""
        current = self.broadcast.round
        return self.trainings if self.trainings[0] == current else (current, self.broadcast.repeat)

    @property
    def architecture(self) -> nn.Module:
        """The run's model, unless this client has altered its own."""
        template, own = self.broadcast.spec.model, self.scratch if self.module is None else self.module
        return template if own is None or same_structure(own, template) else own

    @property
    def weights(self) -> Weights:
        """A snapshot. Assigning changes the tensors that are named."""
        if self.module is not None:
            return self._module_weights().clone()
        if not (count := len(self.own)):
            return self.broadcast.weights
        return self.own if count == len(self.broadcast.weights) else self.broadcast.weights | self.own

    @weights.setter
    def weights(self, weights: Weights) -> None:
        if self.module is not None:
            _fill(self.module, weights)
        else:
            self.own = weights if len(weights) == len(self.broadcast.weights) else self.own | weights

    @property
    def _gpu(self) -> torch.device | None:
        first = next(iter(self.broadcast.spec.initial.values()), None)
        return first.device if first is not None and not first.is_cpu else None

    def _module_weights(self) -> Weights:
        """On the run's device, although the client's code may have left its module on the CPU."""
        assert self.module is not None
        weights, gpu = weights_of(self.module), self._gpu
        return weights if gpu is None else weights.map(lambda x: x.to(gpu))

    def bring_module_back(self) -> None:
        """Before built-in code computes with it, move a module that was left on the CPU to the run's GPU."""
        if self.module is not None and (gpu := self._gpu) and all(x.is_cpu for x in self.module.parameters()):
            self.module.to(gpu)

    def set_module(self, module: nn.Module) -> None:
        self.module, self.version = module, self.broadcast.version
        self.reset('own', 'scratch')

    def ensure_module(self) -> nn.Module:
        """``client.model``. In the middle of eager steps, it is the module that they run on."""
        if self.module is None:
            self.set_module(self.scratch if self.start is not None and self.scratch is not None else self._new_module())
        assert self.module is not None
        return self.module

    @contextlib.contextmanager
    def module_for_steps(self, start: Weights) -> Iterator[nn.Module]:
        """The module for eager steps. It becomes ``module``, and is stored, only if somebody asks for that."""
        self.start = start
        if self.module is None:
            self.scratch = self._new_module()
        try:
            yield self.scratch if self.module is None else self.module  # type: ignore[misc]
        finally:
            self.reset('start')

    def _new_module(self) -> nn.Module:
        """One with copies of the weights. That of the latest steps is used again, with whatever they left on it."""
        weights = self.weights
        if self.scratch is None:
            return instantiate(self.broadcast.spec.model, weights)
        for name, tensor in live_tensors(self.scratch).items():
            tensor.data = weights[name].clone()
        return self.scratch

    def mark_trained(self, client_id: int) -> None:
        current, count = self.rng_key
        self.trainings = current, count + 1
        self.broadcast.trained.add(client_id)

    def take_broadcast(self) -> None:
        """Replace the shared tensors by the broadcast's."""
        if self.module is not None:
            _fill(self.module, self.broadcast.weights.only(self.fed_keys))
        else:
            self._keep_private()

    def release_shared(self) -> None:
        """Drop the shared tensors, which the next broadcast replaces anyway.

        A module stays, with those tensors emptied, so that an optimizer on the client still works afterwards. A tensor
        with a layout of its own stays whole, as does one whose memory has another holder.
        """
        self.version = _BEHIND
        if self.module is None:
            return self._keep_private()
        for tensor in tensors_named(self.module, self.fed_keys).values():
            if is_dense(tensor) and tensor.is_contiguous() and not has_alias(tensor):
                tensor.data, tensor.grad = tensor.new_empty(0), None

    def _keep_private(self) -> None:
        if len(self.fed_keys) == len(self.broadcast.weights):
            self.reset('own')
        elif self.own:
            fed = set(self.fed_keys)
            self.own = Weights(self.own.only(x for x in self.broadcast.weights if x not in fed and x in self.own))

    def stored(self, module_is_free: bool) -> dict[str, Any]:
        """The ``STORED`` fields. Of a module that nothing refers to and that can be built again, only the weights."""
        fields, spec = {name: x for name, x in vars(self).items() if name in STORED}, self.broadcast.spec
        rebuildable = module_is_free and self.module is not None and differs_in_weights_only(self.module, spec.model)
        if rebuildable and len(weights := self._module_weights()) == len(spec.initial):  # fewer after a tie
            fields |= {'module': None, 'own': weights}
        return fields


def state_of(client: Any) -> ClientState:
    """A client's state as it is. ``synced`` also brings it up to the latest broadcast."""
    return client.__dict__[ATTRIBUTE]


def differs_in_weights_only(model: nn.Module, template: nn.Module) -> bool:
    """Whether a copy of ``template`` with the model's weights could take its place."""
    return same_structure(model, template) and all(
        ours.training == theirs.training for ours, theirs in zip(model.modules(), template.modules(), strict=True)
    )


def tensors_named(model: nn.Module, names: Iterable[str]) -> dict[str, Tensor]:
    """These tensors of a client's module, which must still have them."""
    tensors = live_tensors(model)
    try:
        return {name: tensors[name] for name in names}
    except KeyError as error:
        raise FlingError(
            f"a client's model no longer has the tensor {error}, which the server knows by that name: pruning, "
            'parametrizations and ties rename tensors. Apply them in the function that builds the model, or undo them '
            'before train returns (prune.remove, parametrize.remove_parametrizations)'
        ) from None


def _fill(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """Copy ``weights`` into the module's tensors, emptied or not."""
    with torch.no_grad():
        for name, tensor in tensors_named(model, weights).items():
            value = weights[name]
            if tensor.shape == value.shape:
                tensor.copy_(value)
            elif tensor.numel() == 0 or is_placeholder(tensor) or is_placeholder(value):
                tensor.data = value.to(tensor, memory_format=torch.contiguous_format, copy=True)
            else:
                raise FlingError(f"a client's {name} has shape {list(tensor.shape)}, and gets {list(value.shape)}")
    set_extra_states(model, weights)
