"""A client that prepares the inputs and reads the outputs when the server scores the global model.

If all clients normalise in ``preprocess_data``, the global model means nothing on raw inputs. But that method is also
where some clients poison or augment their data, which must not reach the common test set. A trial tells the two apart.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from fling.component.client import ClientTemplate
from fling.component.scoring import overrides
from fling.component.server import BaseServer
from fling.dataset import subset
from fling.dataset.samples import content, own_copy
from fling.utils.registry_utils import is_builtin
from fling.utils.streams import seeded

_SCORING = ('preprocess_data', 'predict', 'score', 'test_step', 'test')
_TRIALS = 16
_PREDICTED = 2  # samples; inputs are cheap to compare on a whole batch, outputs are not


def appoint_stand_in(
    server: Any, kind: type[ClientTemplate], clients: int, copy_of: Callable[[int], ClientTemplate]
) -> list[str]:
    """Give a server without scoring of its own the clients' ``preprocess_data`` and ``predict``, if all agree on them.

    ``copy_of`` gives a client to spoil. Returns the scoring methods of ``kind`` that the server goes without.
    """
    if not isinstance(server, BaseServer) or overrides(server, BaseServer, *_SCORING, 'test_weights'):
        return []
    vars(server).pop('_stand_in', None)
    own = [name for name in _SCORING if not is_builtin(getattr(kind, name, ClientTemplate))]
    # With `beside_global_model`, the client's prediction reads tensors that the global model lacks.
    lent = [name for name in own if name in _SCORING[: 1 if kind.beside_global_model else 2]]
    if lent and server.test_dataset:
        spread = np.unique(np.linspace(0, clients - 1, _TRIALS).astype(int)).tolist()
        if _agree(server, lent, list(map(copy_of, spread))):
            return [name for name in own if name not in lent]
        del server._stand_in
    return own


def _agree(server: BaseServer, lent: list[str], clients: list[ClientTemplate]) -> bool:
    """Whether these methods give one result, whichever client has them and whatever is drawn."""
    model, expected = clients[0].build(clients[0].initial_weights).eval(), None
    data = server._feed(server.test_dataset).first_batch()
    few = server._feed(subset(server.test_dataset, range(min(_PREDICTED, len(server.test_dataset))))).first_batch()
    for trial, client in zip(range(_TRIALS), itertools.cycle(clients), strict=False):
        client.model = model
        server._stand_in = client, lent
        try:
            with seeded(server.args.seed, 'stand-in', trial), torch.no_grad():
                batch = server.preprocess_data(own_copy(data))
                result = content([batch, server.score(model, server.preprocess_data(own_copy(few)), {})])
                same_task = (batch['y'].shape, batch['y'].dtype) == (data['class_id'].shape, data['class_id'].dtype)
        except Exception:  # code written for training alone, such as a prediction that needs the context
            return False
        if not same_task or result != (expected := expected or result):
            return False
    return True
