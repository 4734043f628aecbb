"""The models in a run's folder."""

import contextlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from easydict import EasyDict
from torch import nn

from fling.component.client import BaseClient
from fling.component.client.base_client import testing
from fling.component.client.client_template import synced
from fling.component.model_building import initial_model, load_weights, model_spec_of
from fling.config.code import Code, edits
from fling.config.dicts import merge
from fling.config.recorded import Recorded, with_tuples
from fling.config.resolve import resolve_config
from fling.dataset.upgrade import keep_earlier_split
from fling.engine import loop
from fling.engine.modules import independent, instantiate
from fling.model.base_weights import check_source, reloadable_names
from fling.model.build import init_of
from fling.runtime.federation import Federation
from fling.runtime.inputs import provenance_of, splits_differ
from fling.runtime.pickle_check import check_state
from fling.runtime.provenance import Provenance
from fling.runtime.store import FILE, Store
from fling.utils.console import notice
from fling.utils.errors import ConfigError, DataError
from fling.utils.folders import BEST, CONFIG, MODEL
from fling.utils.logger import Logger
from fling.utils.overriding import overrides
from fling.utils.registry_utils import MODEL_REGISTRY


def global_model(folder: Path, record: Mapping[str, Any], best: bool) -> nn.Module:
    if best and not (folder / BEST).exists():
        raise DataError(f'{folder} has no {BEST}: that needs a global model and validation, by client.val_frac')
    if not (folder / MODEL).exists():
        raise DataError(f'{folder} has no {MODEL}: it stopped before its first checkpoint')
    config = record['config']
    by_hand = f"build the model yourself, and call its load_state_dict(torch.load('{folder / MODEL}'))"
    for key in record.get('objects', ()):
        if key.startswith('model.'):
            raise ConfigError(f'{key}: this run had an object here, which {CONFIG} cannot hold; {by_hand}')
    recorded = Recorded(record, folder)
    recorded.load_code([MODEL_REGISTRY.kind])
    _tell_of_edits(folder, record, Code({'model': config['model']}))
    args = EasyDict(seed=record['seed'], learn={**config['learn'], 'device': 'cpu'}, other={'resume_path': None})
    args.group = {'include_frozen': config['group'].get('include_frozen') or 'provenance' not in record}
    args.model = with_tuples(recorded.with_paths()['model'])
    if init_of(args.model):  # The run's own file holds all that came from there.
        del args.model['init']
    try:
        with recorded.at_home():
            model = initial_model(args)
    except (TypeError, AssertionError) as error:
        for key in (key for key, value in args.model.items() if isinstance(value, list)):
            raise ConfigError(
                f'model.{key}: {CONFIG} holds a tuple as a list, and the model failed ({error}); '
                f'annotate that parameter as a tuple, or {by_hand}'
            ) from error
        raise
    try:
        missing = load_weights(model, folder / MODEL, "the run's model")
    except ConfigError:
        if config['group']['aggregation_parameters']['name'] != 'none':
            raise
        missing = list(model.state_dict())  # the file is empty
    if named := () if args.group.include_frozen else reloadable_names(model):
        check_source(model, Provenance.of(record).base, str(folder))
    if private := [name for name in missing if name not in named]:
        raise DataError(f'{folder} has no global model, as {private[0]} is private; use run.client_model(client_id)')
    if best:
        load_weights(model, folder / BEST, "the run's best model")
    return model.eval()


def _tell_of_edits(folder: Path, record: Mapping[str, Any], code: Code) -> None:
    if names := edits(Provenance.of(record).code, code.digests):
        notice(f'The model is built with code that differs from that of {folder}: {", ".join(names)} has been edited.')


class SavedClients:
    """A run's clients as of its last checkpoint. The folder is only read."""

    def __init__(self, folder: Path, record: Mapping[str, Any]) -> None:
        self._path = folder.absolute()
        if not (folder / FILE).exists():
            raise DataError(f'{folder} has no checkpoint')
        self._recorded = Recorded(record, folder)
        with self._recorded.at_home():
            here = {'learn': {'device': 'cpu'}, 'other': {'logging_path': self._path}}
            args = resolve_config({**merge(self._recorded.config(), here), 'launcher': {}}, record['seed'])
            if 'provenance' not in record:
                keep_earlier_split(args, record['config'])
            self._federation = Federation(args, record['personalized'], earlier='provenance' not in record)
            now = provenance_of(self._federation, code := Code(args), complete=False)
            check_source(model_spec_of(args).model, Provenance.of(record).base, str(folder))
        found = Provenance.of(record).differences(now).get('data', [])
        for clause in found + ['the partition differs'] * splits_differ(Provenance.of(record), now):
            raise DataError(f"a client's model needs the data that {folder} had, but {clause}; put that back")
        _tell_of_edits(folder, record, code)

    def client_model(self, client_id: int) -> nn.Module:
        federation = self._federation
        if client_id not in range(federation.args.client.client_num):
            raise DataError(f'{self._path} has clients 0 to {federation.args.client.client_num - 1}, not {client_id}')
        with (
            contextlib.closing(Store(self._path, 0, check_state)) as store,
            tempfile.TemporaryDirectory() as scratch,
            self._recorded.at_home(),
        ):
            snapshot = store.run_state()
            if snapshot is None:
                raise DataError(f'{self._path} stopped before its first checkpoint')
            federation.assemble(Logger(scratch, quiet=True), store)
            federation.restore(snapshot)
            return _scored_model(federation.clients.copy_of(client_id, trained=True)).eval()


def _scored_model(client: BaseClient) -> nn.Module:
    """Go through the client's evaluation, which may adapt or choose a model first, up to its last pass."""
    state = synced(client)
    model, weights = (
        state.architecture,
        (client.eval_weights() if isinstance(client, BaseClient) else None) or state.weights,
    )
    if not overrides(client, BaseClient, 'test'):
        jobs, outcome = testing(client), None
        with contextlib.suppress(StopIteration):
            while True:
                job = jobs.send(outcome)  # type: ignore[arg-type]
                outcome = loop.run(job)
                model, weights = job.model, outcome.weights
    return independent(instantiate(model, weights))
