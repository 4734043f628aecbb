"""A frozen base, which each machine loads for itself, so that only adapters cross the network."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from fling.component.model_building import initial_model, model_spec_of
from fling.engine.modules import all_tensors, mark_frozen
from fling.engine.sameness import same_bits
from fling.model.adapters import adapters_of
from fling.model.base_weights import check_source, digest_of, is_pretrained, reloadable_names, source_of
from fling.model.build import init_of
from fling.serve.bundle import Base
from fling.utils.errors import ConfigError, DataError

_PLACE = ('path', 'revision')


def find_base(args: Any, trained: Mapping[str, Tensor]) -> tuple[Base | None, set[str]]:
    """What can stand for tensors of a trained model, and their names. ``trained`` is its run's model file."""
    spec = model_spec_of(args)
    if source := source_of(spec.model):
        names = set(spec.frozen).difference(trained)
        return Base(**source) if names else None, names
    if not adapters_of(spec.model) or init_of(args.model):
        return None, set()
    # What is the same in a model that is drawn from another seed has been loaded from somewhere.
    other = all_tensors(initial_model(type(args)({**args, 'other': {'resume_path': None}}), 'another'))
    names = {name for name in spec.frozen if same_bits(other[name].cpu(), trained[name])}
    return Base(name=None, revision=None, digest=digest_of(trained[x] for x in names)) if names else None, names


def adopt_base(model: nn.Module, base: Base, weights: Mapping[str, Tensor]) -> None:
    """Check that a newly built model has the tensors that ``weights`` lack, and have its copies share them."""
    left_out = {name: x for name, x in model.named_parameters() if name not in weights and not x.requires_grad}
    if base.name is not None:
        check_source(model, base.model_dump(), 'the served model')
        left_out = {name: left_out[name] for name in reloadable_names(model) if name in left_out}
    elif digest_of(left_out.values()) != base.digest:
        raise DataError('your code builds the model on other frozen weights than those that it was trained on')
    mark_frozen(model, left_out)


def portable_keys(model: Mapping[str, Any]) -> dict[str, Any]:
    """A ``model`` section less its first weights, and less what a pretrained model leaves to the data."""
    open_keys = ('head', 'pad_id') if is_pretrained(model) else ()
    dropped = [key for key in open_keys if model.get(key) is None] + ['init'] * bool(init_of(model))
    return {key: value for key, value in model.items() if key not in dropped}


def place_here(served: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """The keys of the user's section that say where this machine has the served model's base."""
    if not is_pretrained(served):
        return {}
    if served.get('options') and served['options'] != given.get('options'):  # which may name files and addresses
        raise ConfigError('model.options: these are not taken from a zip; give a config that has them with -c')
    elsewhere = given.get('name') == served['name'] and given.get('path') not in (None, served.get('path'))
    return {key: given.get(key) for key in _PLACE} if elsewhere else {key: served.get(key) for key in _PLACE}
