"""The models in a run's folder."""

import contextlib
import tempfile
from typing import TYPE_CHECKING, Any

from torch import nn

from fling.component.client import BaseClient
from fling.component.scoring import overrides
from fling.component.shared import initial_model, load_weights
from fling.config.dicts import merge
from fling.config.resolve import resolve_config
from fling.config.source import load_code, recorded_config, with_paths
from fling.engine import loop
from fling.engine.modules import instantiate
from fling.pipeline.federation import Federation
from fling.pipeline.store import FILE, Store
from fling.utils.errors import DataError
from fling.utils.folders import MODEL
from fling.utils.logger import Logger

if TYPE_CHECKING:
    from fling.pipeline.run import Run


def _resolved(run: 'Run', config: dict[str, Any], **other: Any) -> Any:
    here = {'learn': {'device': 'cpu'}, 'other': other}
    return resolve_config({**merge(config, here), 'launcher': {}}, run.record['seed'])


def global_model(run: 'Run') -> nn.Module:
    if not (run.path / MODEL).exists():
        raise DataError(f'{run.path} has no {MODEL}: it stopped before its first checkpoint')
    load_code(run.record)
    model = initial_model(_resolved(run, with_paths(run.record), resume_path=None))
    private = load_weights(model, run.path / MODEL, "the run's model")
    if private:
        raise DataError(f'{run.path} has no global model, as {private[0]} is private; use run.client_model(client_id)')
    return model.eval()


class SavedClients:
    """A run's clients as of its last checkpoint. The folder is only read."""

    def __init__(self, run: 'Run') -> None:
        self._path = run.path
        if not (run.path / FILE).exists():
            raise DataError(f'{run.path} has no checkpoint')
        self._federation = Federation(
            _resolved(run, recorded_config(run.record), logging_path=run.path), personalized=run.record['personalized']
        )

    def client_model(self, client_id: int) -> nn.Module:
        federation = self._federation
        if client_id not in range(federation.args.client.client_num):
            raise DataError(f'{self._path} has clients 0 to {federation.args.client.client_num - 1}, not {client_id}')
        with contextlib.closing(Store(self._path, 0)) as store, tempfile.TemporaryDirectory() as scratch:
            snapshot = store.run_state()
            if snapshot is None:
                raise DataError(f'{self._path} stopped before its first checkpoint')
            federation.assemble(Logger(scratch, quiet=True), store)
            federation.restore(snapshot)
            return _scored_model(federation.clients[client_id]).eval()


def _scored_model(client: BaseClient) -> nn.Module:
    """Go through the client's evaluation, which may adapt or choose a model first, up to its last pass."""
    weights = (client.eval_weights() if isinstance(client, BaseClient) else None) or client._weights
    scored = instantiate(client._architecture(), weights)
    if not overrides(client, BaseClient, 'test'):
        testing, outcome = client._testing(), None
        with contextlib.suppress(StopIteration):
            while True:
                job = testing.send(outcome)  # type: ignore[arg-type]
                outcome = loop.run(job)
                scored = instantiate(job.model, outcome.weights)
    return scored
