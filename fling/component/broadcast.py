"""What the server has last sent to its clients."""

from dataclasses import dataclass, field
from typing import Any

from fling.component.model_spec import ModelSpec
from fling.utils.weights import Weights


@dataclass
class Broadcast:
    """The server's latest broadcast. Every client of a group points at the same one."""

    spec: ModelSpec
    weights: Weights
    """The shared tensors, and the initial values of the private ones."""
    fed_keys: tuple[str, ...]
    message: dict[str, Any] = field(default_factory=dict)
    version: int = -1
    """Counts broadcasts; a client that saw an older one catches up when it is next used."""
    round: int = 0
    repeat: int = 0
    """How often its clients have trained in this round already."""
    active: tuple[str, ...] | None = None
    """If set, the only shared parameters that are trained and uploaded in this round."""
    trained: set[int] = field(default_factory=set)
    """The clients that have trained since the last aggregation."""

    @classmethod
    def at_start(cls, spec: ModelSpec) -> 'Broadcast':
        return cls(spec, spec.initial, tuple(spec.initial))
