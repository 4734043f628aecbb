"""Which of a model's tensors came from a named source. While they are frozen, that name stands for them."""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from fling.utils.errors import DataError
from fling.utils.hub import Place
from fling.utils.mapped import raw_bytes
from fling.utils.registry_utils import MODEL_REGISTRY

_SOURCE = 'fling_source'  # marks on a module, which checkpoints may hold
_NAMES = 'fling_source_names'


def is_pretrained(model: Mapping[str, Any]) -> bool:
    """Whether a config's ``model`` section names a source."""
    return model.get('name') in ('huggingface', 'timm') and model['name'] not in MODEL_REGISTRY.own


def mark_source(model: nn.Module, place: Place, drawn: Iterable[str]) -> None:
    """Note that all but the ``drawn`` tensors of this new model were loaded from there."""
    drawn = set(drawn)
    loaded = {name: x for name, x in model.named_parameters() if name not in drawn}
    vars(model)[_SOURCE] = place.name, place.revision, digest_of(loaded.values())
    vars(model)[_NAMES] = tuple(loaded)
    vars(model)['new_modules'] = tuple(sorted({name.rpartition('.')[0] for name in drawn} - {''}))


def digest_of(tensors: Iterable[Tensor]) -> str:
    """A digest of the tensors' bits, without their names or order, which libraries change between releases."""
    parts = sorted(hashlib.sha256(raw_bytes(x).cpu().numpy().data).digest() for x in tensors)
    return hashlib.sha256(b''.join(parts)).hexdigest()


def source_of(model: nn.Module) -> dict[str, Any] | None:
    """The ``name``, ``revision`` and ``digest`` of the weights that the model was loaded from."""
    source = vars(model).get(_SOURCE)
    return source and dict(zip(('name', 'revision', 'digest'), source, strict=True))


def check_source(model: nn.Module, expected: Mapping[str, Any] | None, whose: str) -> None:
    """Refuse a model that was loaded from other weights than the ``expected`` ones."""
    found = source_of(model) or {}
    if expected and found.get('digest') != expected['digest']:
        revision = f' at revision {expected["revision"]}' if expected['revision'] else ''
        raise DataError(
            f'{found.get("name", "this model")} does not hold the pretrained weights that {whose} was trained on, '
            f'which came from {expected["name"]}{revision}; put those back'
        )


def loaded_tensors(model: nn.Module) -> dict[str, Tensor]:
    """The parameters that still have the source's values."""
    names = set(vars(model).get(_NAMES, ()))
    return {name: x for name, x in model.named_parameters() if name in names} if names else {}


def set_loaded(model: nn.Module, tensors: Iterable[Tensor]) -> None:
    """Record which tensors still have the source's values, after layers have been renamed or written to."""
    if _SOURCE in vars(model):
        known = set(map(id, tensors))
        vars(model)[_NAMES] = tuple(name for name, x in model.named_parameters() if id(x) in known)


def forget_loaded(model: nn.Module, names: Iterable[str]) -> None:
    """These entries of the state dict have been given other values."""
    if loaded := loaded_tensors(model):
        state = model.state_dict(keep_vars=True)
        changed = {id(state[name]) for name in names}
        set_loaded(model, [x for x in loaded.values() if id(x) not in changed])


def reloadable_names(model: nn.Module) -> frozenset[str]:
    """The entries of the state dict that need not be stored or sent, since building the model gives them."""
    frozen = {id(x) for x in loaded_tensors(model).values() if not x.requires_grad}
    state = model.state_dict(keep_vars=True) if frozen else {}
    return frozenset(name for name, x in state.items() if id(x) in frozen)
