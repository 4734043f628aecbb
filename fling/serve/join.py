"""``fling join``: the client's loop of waiting for a round, downloading, training and uploading."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fling.component.client.client_template import synced
from fling.config import with_overrides
from fling.serve.bundle import save_tensors, write_bundle
from fling.serve.participant import Participant
from fling.serve.portable import load_bundle, served_config
from fling.serve.remote import Remote
from fling.serve.store import MODEL, ROUND
from fling.utils.errors import DataError, FlingError
from fling.utils.files import replacing


@dataclass(frozen=True)
class Turn:
    """The outcome of one upload."""

    model_version: str
    answer: str
    """``taken``; ``repeat`` if the round had it already; or ``stale`` if the round had closed."""
    samples: int
    metrics: dict[str, float]


def take_part(
    remote: Remote,
    data: int | Path,
    config: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    seed: int | None = None,
    save: Path | None = None,
    only_transforms: bool = False,
) -> Iterator[Turn]:
    """Take part in one round after another, for as long as the caller asks for more.

    Args:
        remote: The server.
        data: The number of a shard of the config's dataset, or a folder with a folder of images for each class.
        config: By default the one that came with the model.
        overrides: Changes to it, by dotted keys.
        seed: By default the model's.
        save: Gets the client's own model after each training. If it exists, the private layers go on from it.
        only_transforms: As for ``Predictor``.

    Example:
        ``with Remote('http://127.0.0.1:9997') as remote: turn = next(take_part(remote, 0, config))``
    """
    if save and save.resolve().name == MODEL and save.resolve().with_name(ROUND).exists():
        raise FlingError(f"--save: {save} is a server's model, which this client's would overwrite; give another name")
    terms = remote.open_round()
    model = remote.download()
    config = with_overrides(config or served_config(model.manifest), overrides or {})
    seed = model.manifest.recipe.seed if seed is None else seed
    participant = Participant(config, data, model, terms, seed, only_transforms)
    if save and save.exists():
        try:
            participant.restore_private(load_bundle(save)[1])
        except DataError as error:
            raise DataError(f'--save: {save} exists, but is not a copy of this model: {error}') from None
    trained_on = None
    while True:
        # A round that closed without changing the model did not use this update, which is then still good.
        if model.digest != trained_on:
            update, metrics = participant.train(model)
            trained_on = model.digest
            if save:
                _write(save, write_bundle(model.manifest, synced(participant.client).weights))
        samples = min(participant.samples, terms.max_samples)
        answer = remote.upload(save_tensors(update), samples, model.model_version, participant.update_id(model))
        yield Turn(model.model_version, answer, samples, metrics)
        terms = remote.open_round(after=model.model_version)
        model = remote.download()


def _write(path: Path, data: bytes) -> None:
    try:
        with replacing(path) as file:
            file.write(data)
    except OSError as error:
        raise FlingError(f'--save: cannot write {path}: {error.strerror}') from None
