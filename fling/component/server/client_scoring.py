"""The clients' ``preprocess_data`` and ``predict``, for a server that scores the global model and has none of its own.

If clients normalise their inputs, the global model means nothing on raw ones. But the same hooks are where a client
poisons or augments its data, which must not reach the common test set. So the server runs them without any client's
attributes and allows no random preprocessing. Hooks that need either are used only if ``server.client_hooks`` says so.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from fling.dataset.checksums import checksum
from fling.utils.errors import ConfigError
from fling.utils.registry_utils import is_builtin
from fling.utils.streams import get_generators

SCORING = ('preprocess_data', 'predict', 'score', 'test_step', 'test')


@dataclass(frozen=True)
class StandIn:
    """Runs the ``hooks`` of a class of clients: as ``client``, or else without the ``attributes`` that clients have."""

    kind: type
    hooks: tuple[str, ...]
    attributes: tuple[str, ...]
    client: Any = None

    def call(self, hook: str, args: Any, model: nn.Module, *arguments: Any) -> Any:
        """``model`` is what the hook finds as ``self.model``."""

        def refuse(name: str, _: Any) -> Any:
            raise self._question(hook, f'reads {"its state" if name.startswith("_") else f"self.{name}"}')

        names = () if self.client else set(self.attributes) - {'args'}
        hidden = {name: property(functools.partial(refuse, name)) for name in names}
        client: Any = object.__new__(type(self.kind.__name__, (self.kind,), {**hidden, 'model': model}))
        vars(client).update(vars(self.client) if self.client else {'args': args})
        if self.client:
            return getattr(client, hook)(*arguments)
        generators = checksum(get_generators())
        try:
            result = getattr(client, hook)(*arguments)
        except (AttributeError, KeyError) as error:
            raise self._question(hook, f'needs what only a client has ({error!r})') from error
        if hook == 'preprocess_data' and checksum(get_generators()) != generators:
            raise self._question(hook, 'draws random numbers')
        return result

    def _question(self, hook: str, cause: str) -> ConfigError:
        return ConfigError(
            f'server.client_hooks: {self.kind.__name__}.{hook} {cause}, so say whether the global test uses it; '
            f"set this key to {list(self.hooks)} for client 0's, or to {[x for x in self.hooks if x != hook]}"
        )


def appoint_stand_in(server: Any, kind: Any, first_client: Callable[[], Any]) -> list[str]:
    """Give the server the hooks that it is to use. Returns the scoring methods of ``kind`` that it goes without.

    ``first_client`` gives a copy of client 0.
    """

    def own(of: type, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if hasattr(of, name) and not is_builtin(getattr(of, name))]

    chosen, theirs = server.args.server.get('client_hooks'), own(kind, SCORING)
    if chosen is None and (
        own(type(server), (*SCORING, 'test_weights')) or not vars(server).keys().isdisjoint(SCORING)
    ):
        return []
    # With `beside_global_model`, the client's prediction reads tensors that the global model lacks.
    wanted = SCORING[: 1 if kind.beside_global_model else 2] if chosen is None else chosen
    vars(server).pop('stand_in', None)
    if hooks := tuple(name for name in theirs if name in wanted):
        client = first_client()
        server.stand_in = StandIn(kind, hooks, tuple(vars(client)), client if chosen else None)
    return [name for name in theirs if name not in hooks and (chosen is None or name in SCORING[2:])]
