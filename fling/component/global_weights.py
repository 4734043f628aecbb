"""The server's weights. They are the broadcast's own tensors until a user's code asks for ``server.glob_dict``."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from fling.utils.weights import Weights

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
