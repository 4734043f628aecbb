"""From a config to its dataset, and to the facts that a model needs about it."""

import contextlib
import json
import os
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from easydict import EasyDict

from fling.dataset.base import also_read, reads_in_blocks
from fling.dataset.checksums import checksum
from fling.dataset.collate import column
from fling.dataset.privacy import is_earlier, is_private, undeclared_statistics, undeclared_test
from fling.dataset.samples import FORMAT_KEYS, format_of, peek, remember, with_format
from fling.dataset.shard import largest_class, some_targets
from fling.dataset.stores import caches_of
from fling.dataset.transforms import Chain
from fling.utils.console import notice
from fling.utils.errors import ConfigError, DataError
from fling.utils.losses import IGNORED
from fling.utils.registry_utils import DATASET_REGISTRY, is_builtin
from fling.utils.streams import get_generators


@dataclass(frozen=True)
class Description:
    """What a model has to fit."""

    input_shape: tuple[int, ...]
    """The first sample's, after the evaluation transforms; ``()`` if its input is not one tensor."""
    class_number: int
    """The number of outputs: classes, or regression targets."""
    class_names: tuple[str, ...]
    vocab_size: int | None
    regression: bool
    image_shape: tuple[int, ...] | None = None
    """What ``prepare_image`` fits a photo to before the transforms; ``None`` if the inputs are not images."""


_training_sets: weakref.WeakValueDictionary[tuple[Any, ...], Any] = weakref.WeakValueDictionary()
_descriptions: dict[tuple[Any, ...], Description] = {}
_MAX_DESCRIPTIONS = 32
_preloaded: dict[tuple[str, bool], Any] = {}


def _identity(args: Any) -> tuple[Any, ...]:
    """Equal for two configs that name the same data, until the file or folder changes."""
    path = os.path.expanduser(args['data'].get('data_path', './data'))
    changed = os.stat(path).st_mtime_ns if os.path.exists(path) else None
    factory = DATASET_REGISTRY.get(args['data']['dataset'], 'data.dataset')
    return factory, _settings(args), os.path.abspath(path), changed


def data_key(args: Any) -> str:
    """Equal for two configs from which a built-in dataset would load the same."""
    return f'{_settings(args)} {args.get("client", {}).get("client_num")}'


def _settings(args: Any) -> str:
    data = {key: value for key, value in args['data'].items() if key != 'sample_method'}
    others = also_read(DATASET_REGISTRY.get(data['dataset'], 'data.dataset'), args)
    return json.dumps([data, others, is_private(args), is_earlier(args)], default=repr)


@contextlib.contextmanager
def preloaded(splits: tuple[str, Any, Any] | None) -> Iterator[None]:
    """Given a ``data_key`` with its training and test split, ``get_dataset`` hands those out instead of loading."""
    if splits:
        _preloaded.update({(splits[0], True): splits[1], (splits[0], False): splits[2]})
    try:
        yield
    finally:
        _preloaded.clear()


def _build(args: Any, train: bool) -> Any:
    """A user's dataset is marked if its samples may follow from the run's seed."""
    factory = DATASET_REGISTRY.get(args['data']['dataset'], 'data.dataset')
    if is_builtin(factory):
        return factory(args, train)
    before = checksum(get_generators(), portable=True)
    dataset = factory(args, train)
    code = getattr(getattr(factory, '__init__', None) if isinstance(factory, type) else factory, '__code__', None)
    reads_seed = code is not None and 'seed' in (*code.co_names, *code.co_consts)
    remember(dataset, 'seeded', lambda: reads_seed or checksum(get_generators(), portable=True) != before)
    return dataset


def _check_private(dataset: Any, args: Any, train: bool) -> None:
    """The sources of users' files check themselves. Of a user's class, only the result can be judged."""
    if getattr(dataset, 'own_files', False):
        return

    def declared(key: str) -> bool:
        return args['data'].get(key) or getattr(dataset, key, False)

    if not train and getattr(dataset, 'client_ids', None) is not None and not declared('public_test'):
        raise undeclared_test("the test split is made of the clients' own samples")
    if train and not (is_builtin(type(dataset)) or declared('public_statistics')):
        _check_described_in_public(dataset, _build(args, False))


def _check_described_in_public(train_set: Any, test_set: Any) -> None:
    """The model's sizes are read off the training split, so they must be what the test split would give too."""
    ours = description_of(train_set)
    if not (ours.regression or hasattr(train_set, 'class_number')):
        names = getattr(train_set, 'class_names', None)
        if ours.class_number != (largest_class(test_set) + 1 if names is None else len(names)):
            raise undeclared_statistics('the number of classes', 'give the dataset a class_number, or ')
    if len(test_set) and ours.input_shape != _input_shape(*peek(test_set, [0], dict)):
        raise undeclared_statistics("an input's shape", "give both splits' samples one shape, or ")


def _input_shape(sample: Mapping[str, Any]) -> tuple[int, ...]:
    value = sample['input']
    if isinstance(value, list):
        return tuple(getattr(column('other', [value], None), 'shape', ())[1:])
    return tuple(getattr(value, 'shape', ()))


def _like(args: Any, train: bool, record: Mapping[str, Any]) -> Any:
    """A split whose inputs and labels mean what those of the record do."""
    data = {**args['data'], 'transforms': record['transforms']}
    fitted = getattr(DATASET_REGISTRY.get(data['dataset'], 'data.dataset'), 'own_files', False)
    if fitted:
        return _build({**args, 'data': data, 'data_record': record}, train)
    dataset = get_dataset(EasyDict({**args, 'data': data}), train)
    for key in ('class_names', 'preprocessing'):
        ours = getattr(dataset, key, None)
        if ours is not None and key == 'class_names':
            ours = list(map(str, ours))
        if ours is not None and record[key] is not None and ours != record[key]:
            raise DataError(f"data.dataset: {data['dataset']!r} has other {key} than the model's data; use that data")
    return dataset


def get_dataset(args: Any, train: bool, record: Mapping[str, Any] | None = None) -> Any:
    """Load a split of the dataset that ``args.data.dataset`` names.

    Args:
        args: A resolved config.
        train: ``True`` for the training split, ``False`` for the test split.
        record: A stored ``data_record``. Its classes, columns, scaling and transforms are used instead of being fitted
            anew, and data that does not fit them is refused. Use ``provenance.described(record)`` to describe it.

    Returns:
        A map-style dataset.
    """
    if record is not None:
        return _like(args, train, record)
    name = args['data']['dataset']
    chains = Chain.made
    given = _preloaded.pop((data_key(args), train), None) if _preloaded else None  # A second caller loads its own.
    dataset = _build(args, train) if given is None else given
    if reads_in_blocks(dataset):
        for key in filter(lambda key: args['data'].get(key) is not None, FORMAT_KEYS):
            raise ConfigError(f'data.{key}: {name!r} has one input and one target of a fixed shape; leave the key out')
    elif len(dataset):
        dataset = with_format(dataset, args['data'])
        caches_of(dataset)
    if len(dataset) and is_private(args):
        _check_private(dataset, args, train)
    if train:
        if not len(dataset):
            raise DataError(f'data.dataset: {name!r} has no training samples; check data.data_path')
        if given is None and Chain.made == chains and set(args['data'].get('transforms') or ()) - {'include_default'}:
            notice(
                f'data.transforms has no effect unless {name!r} uses get_data_transform(cfg.data.transforms, train).'
            )
        identity = _identity(args)
        _descriptions.pop(identity, None)
        if hasattr(dataset, '__weakref__'):
            _training_sets[identity] = dataset
    return dataset


def training_set(args: Any) -> Any:
    """The config's training split. It is loaded only if this process does not hold it already."""
    dataset = _training_sets.get(_identity(args))
    return get_dataset(args, train=True) if dataset is None else dataset


def describe(args: Any) -> Description:
    """Describe the config's dataset, from its ``training_set``."""
    identity = _identity(args)
    if identity not in _descriptions:
        description = description_of(training_set(args))
        if len(_descriptions) >= _MAX_DESCRIPTIONS:
            _descriptions.clear()
        _descriptions[identity] = description
    return _descriptions[identity]


def description_of(dataset: Any) -> Description:
    """Describe a training split."""
    (first,) = peek(dataset, [0], dict)
    (target,) = some_targets(dataset, 1)
    regression = target.dtype.kind == 'f'
    names, vocab_size = getattr(dataset, 'class_names', None), getattr(dataset, 'vocab_size', None)
    if regression:
        count = len(target) if target.ndim in (1, 3) else 1
    elif hasattr(dataset, 'class_number'):
        count = int(dataset.class_number)
    elif vocab_size and (format_of(dataset).causal or _is_own_target(first['input'], target)):
        count = vocab_size
    else:
        count = max(0 if names is None else len(names), largest_class(dataset) + 1)
    unnamed_tokens = count == vocab_size and names is not None and not len(names)
    if names is None or (len(names) != count and not unnamed_tokens):
        names = range(count)
    shape = _input_shape(first)
    image_shape = getattr(dataset, 'image_shape', None) or (shape if len(shape) == 3 else None)
    return Description(shape, count, tuple(map(str, names)), vocab_size, regression, image_shape)


def _is_own_target(inputs: Any, target: np.ndarray) -> bool:
    tokens: Any = inputs.get('input_ids') if isinstance(inputs, Mapping) else inputs
    return (
        target.ndim == 1
        and np.shape(tokens) == target.shape
        and bool((target == np.asarray(tokens))[target != IGNORED].all())
    )
