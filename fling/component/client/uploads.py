"""From trained clients to a partial aggregate."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from fling.aggregation.uploads import PartialAggregate, Sender, Term, Upload, UploadChain, wrap
from fling.component.client.client_template import ClientTemplate, own_randomness
from fling.component.client.state import state_of, tensors_named
from fling.component.client.stored import record_of, take_record
from fling.utils.devices import SyncQueue
from fling.utils.errors import DivergedError
from fling.utils.overriding import overrides
from fling.utils.weights import Row, Weights, first_non_finite


def diverged(train_round: int, client_id: int, what: str) -> DivergedError:
    return DivergedError(
        f'round {train_round}: client {client_id} has NaN or infinity in {what}; a lower learn.optimizer.lr may help'
    )


def fields_of(client: ClientTemplate) -> dict[str, Any]:
    """What the client's ``upload`` gives, on seeded global generators if a user's code has a part in it."""
    state, own = state_of(client), overrides(client, ClientTemplate, 'upload', 'weight_update', 'get_state_dict')
    try:
        with own_randomness(client, 'upload', *state.rng_key) if own else contextlib.nullcontext():
            fields = client.upload()
    except KeyError:
        if state.module is not None:
            tensors_named(state.module, client.fed_keys)  # says so if the client has renamed one
        raise
    state.reset('outbox')
    return {name: value for name, value in fields.items() if value is not None}


def collect(clients: Sequence[ClientTemplate], partial: PartialAggregate, train_round: int, queue: SyncQueue) -> None:
    """Add the uploads of clients that were trained together. They are checked for NaN once ``queue`` is cleared."""
    sizes: dict[tuple[str, ...], int] = {}
    uploads = [_upload_of(client, partial.chain, sizes) for client in clients]
    terms = partial.add(uploads)
    if uploads and not partial.tolerates_bad_values:
        check = functools.partial(
            _check_finite, uploads, terms, state_of(clients[0]).broadcast.spec.initial, train_round
        )
        queue.add(check, sum(upload.nbytes for upload in uploads))


def release_shared(client: ClientTemplate) -> None:
    """After its upload, a client needs only its private tensors, unless its own code takes the next broadcast."""
    if not overrides(client, ClientTemplate, 'update_model'):
        if state_of(client).module is not None:
            take_record(client, record_of(client))
        state_of(client).release_shared()


def _upload_of(client: ClientTemplate, chain: UploadChain, row_sizes: dict[tuple[str, ...], int]) -> Upload:
    state, upload = state_of(client), Upload(client.client_id, client.sample_num, {}, {})
    like = state.broadcast.weights
    for name, value in fields_of(client).items():
        if tensors := wrap(value):
            upload.fields[name] = tensors
            if isinstance(tensors, Row) and tensors.names[0] in like:  # without copying the row out of its stack
                upload.sizes[name] = row_sizes.get(tensors.names) or like.only(tensors.names).nbytes
                row_sizes[tensors.names] = upload.sizes[name]
            else:
                upload.sizes[name] = tensors.nbytes
    if chain.steps:
        expected = like.only(state.broadcast.update_names)
        sender = Sender(type(client).__name__, state.rng_key, expected, dict(state.kept))
        for step in chain.steps:
            step.on_upload(upload, sender)
        state.kept = sender.kept
    return upload


def _check_finite(uploads: Sequence[Upload], terms: Sequence[Term], initial: Weights, train_round: int) -> None:
    if terms and not any(first_non_finite(term.tensors, initial) for term in terms):
        return
    for upload in uploads:
        for name, tensors in upload.fields.items():
            if (bad := first_non_finite(tensors, initial)) is not None:
                raise diverged(train_round, upload.client_id, bad or name)
