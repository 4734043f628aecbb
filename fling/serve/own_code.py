"""Checking and loading the user's code that a trained model needs: its class, its transforms and its hooks."""

import contextlib
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from fling.component.server import BaseServer
from fling.component.server.client_scoring import appoint_stand_in
from fling.config.code import HOOKS, Code, edits
from fling.pipeline.saved import SavedClients
from fling.runtime.federation import Federation
from fling.runtime.pickle_check import check_state
from fling.runtime.store import Store
from fling.utils.errors import ConfigError
from fling.utils.logger import Logger
from fling.utils.overriding import overrides

ALLOW_CODE = 'go on all the same with --allow-changed code'


def code_of(args: Mapping[str, Any], with_hooks: bool) -> Code:
    names = {side: args[side]['name'] for side in ('client', 'server') if with_hooks}
    return Code({'model': args['model'], 'data': {'transforms': args['data']['transforms']}, **names})


def hooks_in(digests: Mapping[str, str], side: str = '') -> list[str]:
    return [hook for hook in HOOKS if hook in digests and hook.startswith(side)]


def check_code(stored: Mapping[str, str], args: Mapping[str, Any], way_out: str = ALLOW_CODE, side: str = '') -> None:
    """Refuse a config whose code is not that of the ``stored`` digests. A ``side`` needs only its own hooks."""
    now = code_of(args, bool(hooks_in(stored))).digests
    for hook in hooks_in(stored, side):
        if hook not in now:
            raise ConfigError(
                f"the model was trained with a {hook.replace('.', ' that has its own ')}, and this config's has none; "
                f"use the model's class, or {way_out}"
            )
    if edited := edits(stored, now):
        raise ConfigError(
            f'the code is not that which the model was trained with ({", ".join(edited[:3])!a} has been edited); '
            f'put back what it was, or {way_out}'
        )


def uses_hooks(server: Any) -> bool:
    """Whether the server tests with a user's ``preprocess_data`` or ``predict``, its own or the clients'."""
    return overrides(server, BaseServer, 'preprocess_data', 'predict') or server.stand_in is not None


def new_server(args: Any) -> Any:
    """The server that a run of this resolved config would begin with. It reads the config's data."""
    federation = Federation(args, personalized=False)
    with tempfile.TemporaryDirectory() as scratch, _assembled(federation, Path(scratch)):
        return federation.group.server


class SavedServer(SavedClients):
    """A run's server as of its last checkpoint."""

    def load(self) -> Any:
        with self._recorded.at_home(), _assembled(self._federation, self._path) as store:
            if snapshot := store.run_state():
                self._federation.restore(snapshot)
            return self._federation.group.server


@contextlib.contextmanager
def _assembled(federation: Federation, folder: Path) -> Iterator[Store]:
    """Set the federation up as a run would. Nothing is committed to the folder's store."""
    with contextlib.closing(Store(folder, 1 << 62, check_state)) as store, tempfile.TemporaryDirectory() as scratch:
        federation.assemble(Logger(scratch, quiet=True), store)
        appoint_stand_in(federation.group.server, federation.factory.kind, lambda: federation.clients.copy_of(0))
        yield store
