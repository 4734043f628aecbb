"""A Deeplearning4j model zip, of which one layer is shared.

``coefficients.bin`` is one ND4J vector of every layer's parameters, and ``configuration.json`` says how many each layer
has. Other entries may hold Java objects: they are copied and never parsed.
"""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fling.serve import nd4j
from fling.serve.archive import entry_bytes, entry_json, write_zip
from fling.serve.served import ServedModel, check_layer_index
from fling.utils.errors import ConfigError, DataError
from fling.utils.weights import Weights

CONFIGURATION = 'configuration.json'
COEFFICIENTS = 'coefficients.bin'

_CONVOLUTIONS = {'convolution'}
_LINEAR = {'dense', 'output'}
_WITHOUT_PARAMETERS = {
    'subsampling',
    'localresponsenormalization',
    'activation',
    'dropout',
    'globalpooling',
    'zeropadding',
    'loss',
}


class Dl4jModel(ServedModel):
    kind = 'dl4j'

    def __init__(self, entries: Mapping[str, bytes], layer_index: int | None) -> None:
        layers = read_layers(entry_json(entries, CONFIGURATION))
        self._entries = entries
        self._coefficients = nd4j.read_vector(entry_bytes(entries, COEFFICIENTS))
        offsets = [0, *itertools.accumulate(count for _, count in layers)]
        if offsets[-1] != len(self._coefficients.values):
            raise DataError(
                f'{CONFIGURATION} describes {offsets[-1]} parameters, '
                f'but {COEFFICIENTS} holds {len(self._coefficients.values)}'
            )
        if layer_index is None:
            raise ConfigError('layer_index: a DL4J model needs this key; the app trains with layer_index = 3')
        check_layer_index(layer_index, [(kind, count > 0) for kind, count in layers])
        self._name = f'layer {layer_index}'
        self._slice = slice(offsets[layer_index], offsets[layer_index + 1])
        self.shared = Weights({self._name: _native(self._coefficients.values[self._slice])})

    def encode(self) -> bytes:
        return nd4j.write_vector(self.shared[self._name].numpy())

    def archive(self) -> bytes:
        values = self._coefficients.values.copy()
        values[self._slice] = self.shared[self._name].numpy()
        return write_zip({**self._entries, COEFFICIENTS: self._coefficients.with_values(values)}, deflate=True)

    def _parse(self, upload: bytes) -> Mapping[str, Tensor]:
        values, expected = nd4j.read_vector(upload).values, len(self.shared[self._name])
        if len(values) != expected:
            raise DataError(f'wrong length: {len(values)} values, but {self._name} has {expected}')
        return {self._name: _native(values)}


def _native(values: np.ndarray) -> Tensor:
    return torch.from_numpy(values.astype(values.dtype.newbyteorder('=')))


def read_layers(configuration: Any) -> list[tuple[str, int]]:
    """Each layer's kind and number of parameters."""
    confs = configuration.get('confs') if isinstance(configuration, dict) else None
    if not isinstance(confs, list) or not confs:
        raise DataError(f'{CONFIGURATION} lists no layers under "confs"; only a MultiLayerNetwork can be served')
    return [_read_layer(conf, f'{CONFIGURATION}, layer {index}') for index, conf in enumerate(confs)]


def _read_layer(conf: Any, where: str) -> tuple[str, int]:
    match conf:
        case {'layer': {'@class': str(name)} as fields}:  # 1.0.0-beta3 and later
            kind = name.rpartition('.')[2].removesuffix('Layer')
        case {'layer': dict(wrapper)} if list(map(type, wrapper.values())) == [dict]:  # 0.8.0
            ((kind, fields),) = wrapper.items()
        case _:
            raise DataError(f'{where}: not a description of a layer')
    kind = kind.lower()
    if kind in _WITHOUT_PARAMETERS:
        return kind, 0
    if kind not in _LINEAR | _CONVOLUTIONS:
        known = ', '.join(sorted(_LINEAR | _CONVOLUTIONS | _WITHOUT_PARAMETERS))
        raise DataError(f'{where}: cannot count the parameters of a {kind!a:.60} layer; known kinds are {known}')
    kernel = fields.get('kernelSize') if kind in _CONVOLUTIONS else [1, 1]
    sizes = [fields.get('nout'), fields.get('nin'), *(kernel if isinstance(kernel, list) else [])]
    if len(sizes) != 4 or not all(type(size) is int and 0 < size < 2**31 for size in sizes):
        raise DataError(f"{where}: nin, nout and a convolution's two kernel sizes must be positive integers")
    return kind, math.prod(sizes) + (sizes[0] if fields.get('hasBias', True) else 0)
