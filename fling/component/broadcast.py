"""The global weights: as the server holds them, and as it sends them to its clients.

The two are the same tensors, until a user's code asks for ``server.glob_dict``.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from fling.component.model_spec import ModelSpec
from fling.utils.weights import Weights


@dataclass
class Broadcast:
    """The model that clients start a round from, and the message that comes with it.

    A group has one, which it updates in place and which its clients point at. A round may give a client another one.
    """

    spec: ModelSpec
    weights: Weights
    """The shared tensors, and the initial values of the private ones."""
    fed_keys: tuple[str, ...]
    """The names of the shared tensors."""
    message: dict[str, Any] = field(default_factory=dict)
    version: int = -1
    """Counts updates. A client that saw an older version catches up when it is next used."""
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

    @property
    def update_names(self) -> list[str]:
        """The shared parameters that this round trains."""
        trained = set(self.active or self.spec.parameters)
        return [name for name in self.fed_keys if name in trained]


HELD = '_global_weights'


class GlobDict:
    """``server.glob_dict``: a copy that is made when it is first read, and that counts from then on."""

    def __get__(self, server: Any, owner: type | None = None) -> dict[str, Tensor]:
        if server is None:
            return self  # type: ignore[return-value]
        server.glob_dict = dict(vars(server).get(HELD, Weights()).clone())
        return server.glob_dict


def global_weights(server: Any) -> Mapping[str, Tensor]:
    """What ``server.glob_dict`` holds, for reading only."""
    return vars(server).get('glob_dict', vars(server).get(HELD, {}))


def set_global_weights(server: Any, weights: Weights) -> None:
    """Nobody may write into these tensors afterwards."""
    vars(server).pop('glob_dict', None)
    vars(server)[HELD] = weights
