"""``fling serve --go-back``: making an earlier model the served one."""

import contextlib
import time

from fling.serve.bundle import save_tensors
from fling.serve.history import following
from fling.serve.rounds import fingerprint_of, load_model
from fling.serve.settings import Settings
from fling.serve.store import Store, model_dir_errors
from fling.utils.errors import ConfigError


def go_back(settings: Settings, number: int) -> str:
    """Open a round on the model, step and server optimizer that round ``number`` began with. Says what was done.

    This closes the open round like any other, so its model is kept in turn. Its updates were trained on that model,
    and are dropped. The server must be stopped.
    """
    if not (folder := settings.model_dir).is_dir():
        raise ConfigError(f'model_dir: {folder} is not a folder')
    with model_dir_errors(folder), contextlib.closing(Store(folder, settings.keep_models)) as store:
        store.prepare()
        current, models = store.settle(), {kept.number: kept for kept in store.earlier.models()}
        if number not in models:
            choices = f'those of the rounds {", ".join(map(str, models))}' if models else 'no model'
            raise ConfigError(f'--go-back: the model that round {number} began with is not kept; there is {choices}')
        if current is None:
            raise ConfigError(f'--go-back: {store.round_path} is missing; start the server once to make it')
        kept, dropped, now = models[number], store.updates(), round(time.time() * 1000)
        archive, model = load_model(store.earlier.model_path(kept), settings)
        fingerprint = fingerprint_of(archive, model)
        state = store.earlier.optimizer_path(kept, fingerprint)
        past = current.closed(now, 0, f'went back to the model that round {number} began with')
        # Uploads that came during a close wait under later numbers.
        after = 1 + max([current.number, *(update.round_number for update in dropped)])
        store.stage(current, after, archive, state.read_bytes() if state.exists() else save_tensors({}))
        store.commit(following(current, past, settings, now, number=after, step=kept.step, fingerprint=fingerprint))
        store.settle()
        return (
            f'Round {after} has the model that round {number} began with. Stored updates dropped: {len(dropped)}. '
            f'--go-back {current.number} brings the other model back.'
        )
