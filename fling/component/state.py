"""A client's state as bytes: its whole ``__dict__``, with the run's large objects left out by name."""

import pickle
from collections import Counter
from typing import Any, TypeVar

from fling.component.client.client_template import ClientTemplate
from fling.component.shared import Blueprint
from fling.utils.errors import FlingError
from fling.utils.pickling import Codec

Client = TypeVar('Client', bound=ClientTemplate)


def root_dataset(dataset: Any) -> Any:
    """The dataset that a shard, or a subset of one, is cut from."""
    while hasattr(dataset, 'dataset') and hasattr(dataset, 'indices'):
        dataset = dataset.dataset
    return dataset


def known_parts(blueprint: Blueprint) -> dict[str, Any]:
    """The blueprint and its classes, so that a copy of the model on a client does not carry their code."""
    classes = {type(module) for module in blueprint.model.modules()}
    own = [(f'class {kind.__qualname__}', kind) for kind in classes if not kind.__module__.startswith('torch.')]
    uses = Counter(name for name, _ in own)
    named = {name: kind for name, kind in own if uses[name] == 1}  # a shared name could mean either after a resume
    return {'blueprint': blueprint, 'architecture': blueprint.model, 'initial': blueprint.initial, **named}


def dump_state(codec: Codec, client: ClientTemplate) -> bytes:
    return dump_attributes(codec, client._stored_state(), f'client {client.client_id}')


def revive(codec: Codec, kind: type[Client], state: bytes) -> Client:
    client = kind.__new__(kind)
    client.__dict__ = codec.loads(state)
    return client


def copy_of(codec: Codec, client: Client) -> Client:
    return revive(codec, type(client), dump_state(codec, client))


def dump_attributes(codec: Codec, attributes: dict[str, Any], owner: str) -> bytes:
    """Pickle an object's attributes, or name the one that cannot be."""
    try:
        return codec.dumps(attributes)
    except (TypeError, pickle.PicklingError):
        for name, value in attributes.items():
            try:
                codec.dumps(value)
            except (TypeError, pickle.PicklingError) as error:
                raise FlingError(f'{owner} keeps self.{name}, which cannot be pickled: {error}') from None
        raise
