"""The upload chain: steps on each upload, a rule that combines them, and steps on the result."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fling.aggregation.base import Aggregator
from fling.aggregation.compression import COMPRESSOR_REGISTRY
from fling.aggregation.privacy import add_secret_noise, clip
from fling.utils.errors import ConfigError
from fling.utils.options import build_named
from fling.utils.registry_utils import AGGREGATOR_REGISTRY
from fling.utils.streams import seeded, torch_stream
from fling.utils.weights import Weights

_BARE = ''  # the name under which a field that is a single tensor travels as Weights


def wrap(value: Any) -> Weights:
    """A field of an upload as ``Weights``, be it those, a tensor or a number."""
    if isinstance(value, Mapping):
        return value if isinstance(value, Weights) else Weights(value)
    if not isinstance(value, Tensor):
        value = torch.tensor(value, dtype=torch.complex128 if np.iscomplexobj(value) else torch.float64)
    return Weights({_BARE: value})


def unwrap(tensors: Weights) -> Any:
    return tensors[_BARE] if len(tensors) == 1 and _BARE in tensors else tensors


@dataclass
class Upload:
    """What one client sent. ``upload['update']`` gives a field: ``Weights``, or a tensor for a tensor or a number."""

    client_id: int
    samples: int
    """The number of the client's training samples."""
    fields: dict[str, Weights]
    sizes: dict[str, int]
    """The bytes that each field took on its way."""

    @property
    def nbytes(self) -> int:
        return sum(self.sizes.values())

    def __getitem__(self, name: str) -> Any:
        return unwrap(self.fields[name])


@dataclass
class Sender:
    """What a step knows of the client behind an upload."""

    kind: str
    """The name of its class."""
    rng_key: tuple[int, int]
    expected: Weights
    """The parameters that this round's update should cover."""
    kept: dict[str, Any]
    """A step may put here what the client is to keep until its next upload."""


class UploadStep:
    """A link of the chain. It keeps no state, since ``on_upload`` runs wherever the client has trained."""

    bounds_values = False
    """Whether NaN or infinity in an upload is the step's own business, rather than a reason to stop the run."""

    def on_upload(self, upload: Upload, sender: Sender) -> None:
        """Change one upload in place."""

    def on_result(self, update: Weights | None, count: int, like: Weights, key: bytes) -> Weights | None:
        """Change the combined update of ``count`` clients, if any. ``key`` is the round's secret, in a private run."""
        return update


@dataclass(frozen=True)
class Compress(UploadStep):
    compressor: Mapping[str, Any]
    seed: int

    def on_upload(self, upload: Upload, sender: Sender) -> None:
        if 'update' not in upload.fields:
            return
        compressor = build_named(COMPRESSOR_REGISTRY, self.compressor)
        stream = self.seed, 'compression', upload.client_id, *sender.rng_key
        with seeded(*stream, 'global'):
            encoded, residual = compressor.send(upload['update'], sender.kept.get('residual'), torch_stream(*stream))
            upload.fields['update'], upload.sizes['update'] = compressor.decode(encoded), encoded.nbytes
        if residual:
            sender.kept['residual'] = residual


@dataclass(frozen=True)
class Privatize(UploadStep):
    """Client-level privacy: (sum of the clipped updates + noise) / (q N). The divisor must not tell who took part."""

    clip: float
    noise_multiplier: float
    expected_count: float

    bounds_values = True

    def on_upload(self, upload: Upload, sender: Sender) -> None:
        """What the client has left out counts as zero. So does NaN, since an error would tell on the client."""
        update, expected = upload.fields.get('update', Weights()), sender.expected
        if others := [x for x in upload.fields if x != 'update'] + [x for x in update if x not in expected]:
            raise ConfigError(f'group.privacy: {sender.kind} uploads {", ".join(others)}, which would get no noise')
        clipped = clip(update, self.clip)
        bounded = {x: clipped[x].nan_to_num(0) if x in clipped else torch.zeros_like(y) for x, y in expected.items()}
        upload.fields = {'update': Weights(bounded)}

    def on_result(self, update: Weights | None, count: int, like: Weights, key: bytes) -> Weights:
        if not key:
            raise ConfigError('group.privacy: only the built-in train_round has the key to close a private round')
        total = like.zeros() if update is None else update * count
        return add_secret_noise(total, self.noise_multiplier * self.clip, key) / self.expected_count


@dataclass(frozen=True)
class UploadChain:
    """How a group wants its uploads treated. Workers get this; the group itself stays with the driver."""

    rule: Mapping[str, Any]
    """An aggregator's ``name`` and options."""
    steps: tuple[UploadStep, ...] = ()
    by_samples: bool = True
    keep_uploads: bool = False

    def aggregator(self) -> Aggregator:
        aggregator = build_named(AGGREGATOR_REGISTRY, self.rule)
        aggregator.begin()
        return aggregator

    def check_count(self, count: int) -> None:
        """Raise a ``ConfigError`` if the rule cannot work on this many uploads."""
        aggregator = self.aggregator()
        if hasattr(aggregator, 'check_count'):
            aggregator.check_count(count)
