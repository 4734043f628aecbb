"""From the ``model`` section of a config to a module."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import pydantic
import torch
from torch import nn

from fling.dataset import describe, some_targets, training_set
from fling.model.adapters import check_mode, set_mode
from fling.model.base_weights import is_pretrained, loaded_tensors, set_loaded
from fling.model.fedrod import split_head, take_option
from fling.model.frozen_base import DTYPES, check_dtype, check_freeze, freeze, set_dtype
from fling.model.init import check_init, load_init
from fling.model.lora import add_adapters, check_lora
from fling.model.preparing import modes_kept
from fling.model.pretrained import check_inputs, from_data
from fling.model.quantized import SCHEMES, check_scheme, quantize, unwrap_quantized
from fling.utils.errors import ConfigError, first_line, suggest
from fling.utils.options import BaseOptions, check, signature_options
from fling.utils.registry_utils import CLIENT_REGISTRY, DATASET_REGISTRY, MODEL_REGISTRY, is_builtin
from fling.utils.streams import generators_kept

FROM_DATASET = {
    'input_channel': 'images',
    'class_number': 'class labels',
    'input_dim': 'inputs of one size',
    'input_shape': 'inputs of one size',
    'vocab_size': 'text',
}
"""The keys that a config may leave out, and what the dataset must hold to supply each."""
COMMON_KEYS: dict[str, Callable[[Any], Any]] = {
    'init': check_init,
    'lora': check_lora,
    'lora_mode': check_mode,
    'freeze': check_freeze,
    'dtype': check_dtype,
    'quantize': check_scheme,
}
"""The keys that every model takes, each with its check. A factory with a parameter of that name gets it instead."""


def check_model(model: Mapping[str, Any]) -> dict[str, Any]:
    """The ``model`` section, validated without reading data or building anything.

    A built-in model's defaults are filled in. A user's factory keeps just the keys it was given, since its defaults may
    be objects that no config file can hold. Keys that the dataset can supply stay out unless given.
    """
    name, given = _name_and_options(model)
    factory = MODEL_REGISTRY.get(name)
    schema = signature_options(factory)
    common = {key: COMMON_KEYS[key](value) for key, value in _take_common(given, factory).items()}
    if is_builtin(factory) and 'input_channel' not in schema.model_fields:
        given.pop('input_channel', None)  # Valid for every built-in model, so that a config can swap one for another.
    common |= take_option(given, factory, name)
    missing = _left_to_dataset(schema, given)
    options = check(_without_need_for(schema, missing), given, 'model', also=['name', 'fedrod_head', *COMMON_KEYS])
    if not is_builtin(factory):
        return {'name': name, **given, **common}
    kept = {key: value for key, value in options.items() if key not in missing}
    kept = {key: list(value) if isinstance(value, tuple) else value for key, value in kept.items()}
    return {'name': name, **kept, **common}


def _take_common(given: dict[str, Any], factory: Any) -> dict[str, Any]:
    """Remove the ``COMMON_KEYS`` from ``given``; returns those that are set."""
    schema = signature_options(factory)
    own = set(schema.model_fields)
    if schema.model_config['extra'] == 'allow' and not is_builtin(factory):
        own |= {key for key in ('init', 'freeze') if not isinstance(given.get(key), Mapping)}  # as init='xavier'
        own |= {key for key, ours in (('dtype', DTYPES), ('quantize', SCHEMES)) if given.get(key) not in ours}
    common = {key: given.pop(key, None) for key in COMMON_KEYS if key not in own}
    return {key: value for key, value in common.items() if value is not None}


def init_of(model: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """A checked section's ``init``, unless that key is its factory's own."""
    if not model.get('init'):
        return None
    return _take_common(dict(model), MODEL_REGISTRY.get(_name_and_options(model)[0])).get('init')


def resolve_model(args: Mapping[str, Any], against_data: bool = False) -> dict[str, Any]:
    """The checked ``model`` section of ``args``, with the sizes that it leaves out taken from the dataset.

    With ``against_data``, a built-in model must also fit the dataset in the sizes given.
    """
    model = check_model(args['model'])
    schema = signature_options(MODEL_REGISTRY.get(model['name']))
    if is_pretrained(model) and 'data' in args:
        model |= from_data(model, args)
        if model.get('head') == 'causal_lm':  # whose outputs are its own vocabulary
            return model
    missing = _left_to_dataset(schema, model)
    checked = is_builtin(MODEL_REGISTRY.get(model['name'])) and against_data
    if not (missing or checked) or 'data' not in args:
        return model
    sizes = _dataset_sizes(args, model)
    for key in ('input_channel', 'input_dim', 'class_number', 'vocab_size') if checked else ():
        spare_allowed = key in ('class_number', 'vocab_size')
        if key in model and sizes[key] and (model[key] < sizes[key] if spare_allowed else model[key] != sizes[key]):
            dataset = args['data']['dataset']
            raise ConfigError(f'model.{key}: {dataset} needs {sizes[key]}, not {model[key]}; or leave this key out')
    for key in missing:
        if sizes[key] is not None:
            model[key] = sizes[key]
        elif schema.model_fields[key].is_required():
            raise ConfigError(
                f'model.{key}: {model["name"]} needs a dataset with {FROM_DATASET[key]}, which '
                f'{args["data"]["dataset"]} is not; choose another model, or set this key'
            )
    return model


def get_model(args: Mapping[str, Any]) -> nn.Module:
    """A new model as ``args.model`` describes it, initialised from torch's global generator.

    Args:
        args: A config. Sizes that its ``model`` section leaves out are taken from the dataset of its ``data`` section.

    Example:
        >>> model = get_model({'model': dict(name='mlp', input_dim=64, class_number=10)})
        >>> logits = model(torch.rand(5, 64))  # [5, 10]
    """
    given = resolve_model(args)
    name = given.pop('name')
    factory = MODEL_REGISTRY.get(name)
    common = _take_common(given, factory) | take_option(given, factory, name)
    options = check(signature_options(factory), given, 'model')
    try:
        model = factory(**{key: options[key] for key in given})
    except RuntimeError as error:
        if not is_builtin(factory):
            raise
        raise ConfigError(f'model: {name} cannot be built with these sizes: {first_line(error)}') from None
    if not isinstance(model, nn.Module):
        raise ConfigError(f'model.name: {name!r} should return a torch.nn.Module, not {type(model).__name__}')
    if is_pretrained({'name': name}) and given.get('dtype'):  # It has loaded the base in that type.
        common['dtype'] = given['dtype']
    _apply_common(model, common)
    return model


def _apply_common(model: nn.Module, common: Mapping[str, Any]) -> None:
    if 'init' in common:
        load_init(model, common['init'])
    unwrap_quantized(model)
    loaded = loaded_tensors(model).values()
    if common.get('fedrod_head'):
        split_head(model)
    if 'lora' in common:
        add_adapters(model, common['lora'])
    set_loaded(model, loaded)
    del loaded  # so that quantising frees each weight as it goes
    if 'freeze' in common:
        freeze(model, common['freeze'])
    if 'dtype' in common:
        set_dtype(model, common['dtype'])
    if 'quantize' in common:
        quantize(model, common['quantize'])
    if 'lora_mode' in common:
        set_mode(model, common['lora_mode'])


def try_on_data(module: nn.Module, args: Mapping[str, Any]) -> None:
    """Pass a blank sample through a built-in model, unless a user's client may prepare the inputs differently."""
    model, name = args['model'], args['data']['dataset']
    if not all(map(is_builtin, (MODEL_REGISTRY.get(model['name']), CLIENT_REGISTRY.get(args['client']['name'])))):
        return
    if model['name'] == 'huggingface':
        check_inputs(module, args)
    if not (data := describe(args)).input_shape:
        return
    tokens = 'vocab_size' in model or (data.vocab_size and is_builtin(DATASET_REGISTRY.get(name)))
    tokens = tokens or model.get('head') not in (None, 'image_classification')
    like = max(module.parameters(), key=lambda x: (x.is_floating_point(), x.element_size()))
    with modes_kept(module), generators_kept(), torch.no_grad():
        try:
            module.eval()(like.new_zeros(1, *data.input_shape, dtype=torch.int64 if tokens else None))
        except (RuntimeError, AssertionError, ValueError) as error:
            inputs = f'{"token ids" if tokens else "inputs"} of shape {list(data.input_shape)}'
            raise ConfigError(
                f'model: {model.get("arch", model["name"])} cannot take the {inputs} that {name} has '
                f'({first_line(error)}); change the model or its sizes, or resize images with data.transforms'
            ) from None


def _name_and_options(model: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Split the section. The name of one of torchvision's models is short for ``name='torchvision', arch=...``."""
    options = dict(model)
    name = options.pop('name', None)
    if not isinstance(name, str):
        raise ConfigError(f'model.name: give the name of a model: {", ".join(MODEL_REGISTRY.names())}')
    if name in MODEL_REGISTRY:
        return name, options
    from fling.model.vision import torchvision_names

    if name not in torchvision_names():
        hint = suggest(name, [*MODEL_REGISTRY.names(), *torchvision_names()])
        if hint.startswith('choose'):
            hint = f"choose from {', '.join(MODEL_REGISTRY.names())}, or one of torchvision's"
        raise ConfigError(f'model.name: unknown model {name!r}; {hint}')
    return 'torchvision', {**options, 'arch': name}


def _left_to_dataset(schema: type[BaseOptions], given: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(key for key in FROM_DATASET if key in schema.model_fields and key not in given)


@functools.lru_cache(maxsize=64)
def _without_need_for(schema: type[BaseOptions], keys: tuple[str, ...]) -> type[BaseOptions]:
    optional: dict[str, Any] = dict.fromkeys(keys, (Any, None))
    return pydantic.create_model('Options', __base__=schema, **optional) if keys else schema


def _output_width(args: Mapping[str, Any], model: Mapping[str, Any]) -> int:
    """One output for each class, but for each label of a sample that has several, or a single logit if so asked."""
    data, task = describe(args), args['data'].get('task', 'auto')
    if not data.regression and data.class_number > 2 and task != 'multi_label':
        return data.class_number
    shape = some_targets(training_set(args), 1).shape[1:]
    per_sample = task == 'auto' and is_builtin(MODEL_REGISTRY.get(model['name'])) and len(shape) == 1
    if (task == 'multi_label' or per_sample) and math.prod(shape) > 1:
        return shape[0 if len(shape) > 2 else -1]
    one_logit = task == 'segmentation' if data.regression else model.get('class_number') == 1
    return 1 if one_logit else data.class_number


def _dataset_sizes(args: Mapping[str, Any], model: Mapping[str, Any]) -> dict[str, Any]:
    data = describe(args)
    shape = list(data.input_shape or ())
    return {
        'input_channel': shape[0] if len(shape) == 3 else None,
        'class_number': _output_width(args, model),
        'input_dim': math.prod(shape) if shape else None,
        'input_shape': shape or None,
        'vocab_size': data.vocab_size,
    }
