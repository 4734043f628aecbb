"""Between modules and their weights."""

import contextlib
import copy
import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any

from torch import Tensor, nn

from fling.engine.blueprint import Blueprint, NotSimple, Parts, built_like
from fling.engine.sameness import Comparison, same_bits
from fling.utils.copying import copy_model
from fling.utils.mapped import move_to_file
from fling.utils.origin import is_defined_in
from fling.utils.recipes import as_kind, is_dense
from fling.utils.torch_internals import has_hooks, own_parameters, storage_id, tensor_hooks
from fling.utils.weights import Weights

_OWN_NAMES = 'fling_own_state_names'  # marks on a module, which checkpoints may hold
_FROZEN = 'fling_frozen_names'
_BASE = 'fling_shared_base'
_PRETRAINED = ('peft', 'timm', 'transformers')
_BLUEPRINTS = weakref.WeakKeyDictionary[nn.Module, Blueprint | None]()


def all_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The module's own parameters and persistent buffers. A tied tensor appears once, under its first name."""
    names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if isinstance(tensor, Tensor):
            names.setdefault(id(tensor), (name, tensor))
    if _OWN_NAMES in vars(model):
        stated = {name for name, _ in names.values()}
        for name, tensor in (*model.named_parameters(), *model.named_buffers()):
            if id(tensor) in names or name in stated or tensor.requires_grad:
                names[id(tensor)] = name, tensor
    return dict(names.values())


def live_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Those of ``all_tensors`` that are not frozen. ``Weights`` hold these."""
    tensors, frozen = all_tensors(model), vars(model).get(_FROZEN)
    return {name: tensor for name, tensor in tensors.items() if name not in frozen} if frozen else tensors


def frozen_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters that ``mark_frozen`` has found on this module or on its template."""
    frozen = vars(model).get(_FROZEN)
    return {name: x.detach() for name, x in model.named_parameters() if name in frozen} if frozen else {}


class SharedBase(list[Tensor]):
    """A model's frozen parameters. As its first attribute, this has ``copy.deepcopy`` share their memory."""

    def __deepcopy__(self, memo: dict[int, Any]) -> 'SharedBase':
        for x in self:
            if id(x) not in memo:
                memo[id(x)] = copy.deepcopy(x, memo) if x.requires_grad else as_kind(x, type(x), False)
        return SharedBase(memo[id(x)] for x in self)


def mark_frozen(model: nn.Module, among: Collection[str] | None = None) -> None:
    """From now on, copies of the model share the memory of its parameters that have ``requires_grad=False``.

    So do the workers, and for a pretrained model even the copies that ``copy.deepcopy`` makes.
    """
    tensors = {name: x for name, x in all_tensors(model).items() if is_dense(x)}
    fixed = {name for name, x in model.named_parameters() if not x.requires_grad and tensors.get(name) is x}
    fixed = fixed if among is None else fixed.intersection(among)
    moving = {storage_id(x) for name, x in tensors.items() if name not in fixed}
    if frozen := frozenset(name for name in fixed if storage_id(tensors[name]) not in moving):
        state, base = vars(model), SharedBase(x for name, x in tensors.items() if name in frozen)
        state[_FROZEN] = frozen
        move_to_file(base)
        if any(type(x).__module__.partition('.')[0] in _PRETRAINED for x in model.modules()):
            ordered = {_BASE: None} | state | {_BASE: base}
            state.clear()
            state.update(ordered)


def independent(model: nn.Module) -> nn.Module:
    """A copy that shares nothing with the model, and in which nothing counts as frozen."""
    twin = copy_model(model, ((x, x.detach().clone()) for x in vars(model).get(_BASE, ())))
    for mark in (_FROZEN, _BASE):
        vars(twin).pop(mark, None)
    return twin


def heed_state_dict_hooks(model: nn.Module) -> None:
    """If the state dict renames, converts or hides parameters, have ``live_tensors`` give the real ones from now on."""
    tensors = all_tensors(model)
    if any(tensors.get(name) is not x for name, x in model.named_parameters() if x.requires_grad or name in tensors):
        vars(model)[_OWN_NAMES] = True


def is_placeholder(tensor: Tensor) -> bool:
    """Whether it may be a buffer that the first forward pass resizes, as those of a per-channel observer are."""
    return tensor.shape in ((0,), (1,)) and not isinstance(tensor, nn.Parameter)


def set_extra_states(model: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """A tensor from ``get_extra_state`` counts as a buffer. It may be made anew for each call."""
    for name in weights:
        if name.endswith('_extra_state') and (parts := name.rpartition('.'))[2] == '_extra_state':
            model.get_submodule(parts[0]).set_extra_state(weights[name].clone())


def weights_of(model: nn.Module) -> Weights:
    """The module's weights, sharing its memory."""
    return Weights((name, tensor.detach()) for name, tensor in live_tensors(model).items())


def instantiate(
    template: nn.Module, weights: Mapping[str, Tensor], clone: Callable[[Tensor], Tensor] = Tensor.clone
) -> nn.Module:
    """A new module like ``template`` that holds copies of ``weights``, and shares its frozen parameters.

    Its hooks and closures refer to itself.
    """
    frozen, simple = vars(template).get(_FROZEN, ()), _parts_of(template)
    tensors = simple.tensors if simple else all_tensors(template)
    values = (x.detach() if name in frozen else clone(weights[name].detach()) for name, x in tensors.items())
    pairs = zip(tensors.values(), values, strict=True)
    model = built_like(simple, pairs) if simple else copy_model(template, pairs)
    set_extra_states(model, weights)
    if not frozen and any(x.is_cuda for x in itertools.islice(weights.values(), 1)):
        for layer in model.modules():
            if isinstance(layer, nn.RNNBase):  # or cuDNN would copy its weights into one block at each call
                layer.flatten_parameters()
    return model


def _parts_of(template: nn.Module) -> Parts | None:
    """If it is simple. Its blueprint is drawn again if it has changed."""
    blueprint = _BLUEPRINTS.get(template)
    parts = blueprint.parts_of(template) if blueprint else None
    if not parts and (blueprint or template not in _BLUEPRINTS):
        _BLUEPRINTS[template] = None
        with contextlib.suppress(NotSimple):
            _BLUEPRINTS[template] = blueprint = Blueprint(template, all_tensors(template))
            parts = blueprint.parts_of(template)
    return parts


def is_sealed(model: nn.Module) -> bool:
    """Whether no code of a user's runs during the model's forward and backward passes."""
    return all(map(_is_sealed_layer, model.modules()))


def _is_sealed_layer(module: nn.Module) -> bool:
    kind: Any = type(module)
    state = vars(module)
    if not (_is_our_code(kind) and _is_our_code(kind.forward, kind.__call__)) or has_hooks(module):
        return False
    if any(map(callable, state.values())) and not all(  # such as a transformer's activation
        not hasattr(kind, name) and is_defined_in(x, 'torch') for name, x in state.items() if callable(x)
    ):
        return False
    return all(x is None or (type(x) is nn.Parameter and not tensor_hooks(x)) for x in own_parameters(module).values())


@functools.lru_cache(maxsize=1024)
def _is_our_code(*code: Any) -> bool:
    """For a class, and for its methods, since a user may replace one of torch's."""
    return all(is_defined_in(x, 'torch.nn.modules') or is_defined_in(x, 'fling.model') for x in code)


def same_structure(model: nn.Module, template: nn.Module) -> bool:
    """Whether ``model`` is sure to compute what a copy of ``template`` would, with the same weights and mode."""
    if model is template or parts_of_copy(model, template):
        return True
    return Comparison(live_tensors(model).values()).same(model, template)


def parts_of_copy(model: nn.Module, template: nn.Module) -> Parts | None:
    """The model's parts, if a blueprint shows that it has the template's structure. Without them it still may."""
    if not ((simple := _parts_of(template)) and (parts := simple.blueprint.parts_of(model))):
        return None
    frozen = vars(template).get(_FROZEN, ())
    pairs = [(x, simple.tensors[name]) for name, x in parts.tensors.items() if name in frozen] if frozen else ()
    return parts if all(itertools.starmap(same_bits, pairs)) else None
