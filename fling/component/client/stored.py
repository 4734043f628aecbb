"""A client's state as bytes: its whole ``__dict__``, with the run's large objects left out by name."""

import contextlib
import functools
import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, TypeVar

from fling.component.client.client_template import ClientTemplate
from fling.component.model_spec import ModelSpec
from fling.utils.errors import DataError, FlingError
from fling.utils.pickling import Codec
from fling.utils.reach import Outsider

Client = TypeVar('Client', bound=ClientTemplate)
Result = TypeVar('Result')

_ITSELF = 'this client'
"""The name under which a client's state refers to the client, as a method that serves as a hook does."""

Outsider.register(ClientTemplate)


def root_dataset(dataset: Any) -> Any:
    """The dataset that a shard, or a subset of one, is cut from."""
    while hasattr(dataset, 'dataset') and hasattr(dataset, 'indices'):
        dataset = dataset.dataset
    return dataset


def known_parts(spec: ModelSpec) -> dict[str, Any]:
    """The spec and its classes, so that a copy of the model on a client does not carry their code."""
    classes = {type(module) for module in spec.model.modules()}
    own = [(f'class {kind.__qualname__}', kind) for kind in classes if not kind.__module__.startswith('torch.')]
    uses = Counter(name for name, _ in own)
    named = {name: kind for name, kind in own if uses[name] == 1}  # a shared name could mean either after a resume
    return {'blueprint': spec, 'architecture': spec.model, 'initial': spec.initial, **named}


def dump_state(codec: Codec, client: ClientTemplate) -> bytes:
    return pickled(codec.knowing({_ITSELF: client}).dumps, client._stored_state(), f'client {client.client_id}')


def revive(codec: Codec, kind: type[Client], state: bytes) -> Client:
    return restore(codec, kind.__new__(kind), state)


def restore(codec: Codec, client: Client, state: bytes) -> Client:
    """Replace the client's attributes by the stored ones."""
    client.__dict__ = codec.knowing({_ITSELF: client}).loads(state)
    return client


@contextlib.contextmanager
def unpickling(what: str) -> Iterator[None]:
    """Around reading stored state, which can fail in any way at all."""
    try:
        yield
    except FlingError:
        raise
    except Exception as error:
        raise DataError(
            f'{what} is damaged, or needs code that has changed since ({type(error).__name__}: {str(error):.200})'
        ) from error


def copy_of(codec: Codec, client: Client) -> Client:
    twin = type(client).__new__(type(client))
    copy = functools.partial(codec.knowing({_ITSELF: client}).copy, instead={_ITSELF: twin})
    twin.__dict__ = pickled(copy, client._stored_state(), f'client {client.client_id}')
    return twin


def datasets_of(client: ClientTemplate) -> list[Any]:
    """The whole datasets behind the client's own."""
    parts = client.train_dataset, client.val_dataset, client.test_dataset
    return [root_dataset(part) for part in parts if part is not None]


def apart(client: Client) -> Client:
    """A copy that shares the config and the data, and that later broadcasts do not reach."""
    shared = client._shared
    common = client.args, shared, *datasets_of(client), *known_parts(shared.spec).values()
    twin = copy_of(Codec({str(place): part for place, part in enumerate(common)}), client)
    twin._shared = replace(shared, trained=set())
    return twin


def pickled(pickler: Callable[[Any], Result], attributes: dict[str, Any], owner: str) -> Result:
    """Give an object's attributes to a method of a codec, or name the one that cannot be pickled."""
    try:
        return pickler(attributes)
    except (TypeError, pickle.PickleError):
        for name, value in attributes.items():
            try:
                pickler(value)
            except (TypeError, pickle.PickleError) as error:
                raise FlingError(f'{owner} keeps self.{name}, which cannot be pickled: {error}') from None
        raise
