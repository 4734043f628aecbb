"""What happens to an upload between a client's ``upload`` hook and the server's sum: faults, compression, clipping."""

from typing import TYPE_CHECKING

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
        if list(fields) != ['update']:
            others = ', '.join(name for name in fields if name != 'update')
            raise ConfigError(f'group.privacy: {type(client).__name__} uploads {others}, which would get no noise')
        # Clipping cannot bound NaN, and an error would tell on the client, so such an update counts as zero.
        clipped = clip(fields['update'], args.group.privacy.clip)  # then all zeros and NaN
        fields = {'update': clipped.map(lambda tensor: tensor.nan_to_num(0))}
    return fields, nbytes
