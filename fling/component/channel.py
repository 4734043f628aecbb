"""What happens to an upload between a client's ``upload`` hook and the server's sum: faults, compression, clipping."""

from typing import TYPE_CHECKING

import torch

from fling.aggregation.compression import COMPRESSOR_REGISTRY
from fling.aggregation.privacy import clip
from fling.component.faults import corrupt
from fling.utils.errors import ConfigError
from fling.utils.options import build_named
from fling.utils.streams import seeded, torch_stream
from fling.utils.weights import Weights

if TYPE_CHECKING:
    from fling.component.client import BaseClient


def transmit(client: 'BaseClient', fields: dict[str, Weights]) -> tuple[dict[str, Weights], int | None]:
    """The fields as the server gets them, and the bytes that ``update`` took if it was compressed."""
    args, nbytes = client.args, None
    if args.client.faults is not None:
        fields = {
            name: tensors if name == 'buffers' else corrupt(args, client.client_id, client._moment(), name, tensors)
            for name, tensors in fields.items()
        }
    if args.group.compression is not None and 'update' in fields:
        compressor = build_named(COMPRESSOR_REGISTRY, args.group.compression)
        stream = args.seed, 'compression', client.client_id, *client._moment()
        with seeded(*stream, 'global'):
            encoded, residual = compressor.send(fields['update'], vars(client).get('_residual'), torch_stream(*stream))
            fields, nbytes = {**fields, 'update': compressor.decode(encoded)}, encoded.nbytes
        if residual:
            vars(client)['_residual'] = residual
    if args.group.privacy is not None:
        fields = {'update': _bounded_update(client, fields)}
    return fields, nbytes


def _bounded_update(client: 'BaseClient', fields: dict[str, Weights]) -> Weights:
    """The clipped update, with every tensor of the round: what the client has left out counts as zero."""
    shared, update = client._shared, fields.get('update', Weights())
    trained = set(shared.active or shared.spec.parameters)
    expected = shared.weights.only(name for name in shared.fed_keys if name in trained)
    others = [name for name in fields if name != 'update'] + [name for name in update if name not in expected]
    if others:
        raise ConfigError(
            f'group.privacy: {type(client).__name__} uploads {", ".join(others)}, which would get no noise'
        )
    # Clipping cannot bound NaN, and an error would tell on the client, so such an update counts as zero.
    clipped = clip(update, client.args.group.privacy.clip)  # then all zeros and NaN
    return Weights(
        (name, clipped[name].nan_to_num(0) if name in clipped else torch.zeros_like(x)) for name, x in expected.items()
    )
