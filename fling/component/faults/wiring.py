"""Where a fault's hooks meet a run: a client's batches, the upload chain, the cohort and the test."""

import copy
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fling.aggregation.forgery import Forgery
from fling.aggregation.uploads import Sender, Upload, UploadStep
from fling.component.faults.base import Attacker, attacker_of, fault_of, faulty_in
from fling.component.phase import Phase
from fling.dataset.batches import Loader
from fling.dataset.loading import description_of
from fling.dataset.samples import Batch
from fling.engine.modules import instantiate
from fling.engine.process import autocast, device_of, dtype_of
from fling.utils.errors import ConfigError
from fling.utils.registry_utils import CLIENT_REGISTRY
from fling.utils.streams import numpy_stream, seeded
from fling.utils.weights import Weights


@dataclass(frozen=True)
class Poison:
    """Poisons each batch of an attacker. It serves as a ``Loader.alter``."""

    args: Any
    attacker: Attacker

    def __call__(self, batch: Batch) -> Batch:
        x, y = fault_of(self.args).poison(batch['input'], batch['class_id'], self.attacker)
        return {**batch, 'input': x, 'class_id': y}


def poison_for(args: Any, client_id: int, rng_key: tuple[int, int]) -> Poison | None:
    attacker = attacker_of(args, client_id, rng_key)
    return Poison(args, attacker) if attacker and fault_of(args).has('poison') else None


def check_not_poisoned(client: Any, rng_key: tuple[int, int]) -> None:
    """Refuse to poison a client that makes its own batches: the attack would miss, and the defence look perfect."""
    if poison_for(client.args, client.client_id, rng_key):
        raise ConfigError(
            f"client.faults: {client.args.client.faults.name} poisons the batches of fling's train_dataloader, and "
            f'{type(client).__name__} makes its own'
        )


def attacked_phase(args: Any, client_id: int, rng_key: tuple[int, int], phase: Phase) -> Phase:
    """A phase of training on the client's own data, as that client carries it out in this round."""
    return fault_of(args).phase(phase) if attacker_of(args, client_id, rng_key) else phase


@dataclass(frozen=True)
class Attack(UploadStep):
    """Faulty clients change every field of their uploads but their class's ``honest_fields``."""

    args: Any

    def on_upload(self, upload: Upload, sender: Sender) -> None:
        attacker = attacker_of(self.args, upload.client_id, sender.rng_key)
        if attacker and (fault := fault_of(self.args)).has('corrupt'):
            with seeded(self.args.seed, 'corrupt', upload.client_id, *sender.rng_key):
                honest = CLIENT_REGISTRY.get(self.args.client.name).honest_fields
                for name in [name for name in upload.fields if name.partition(' ')[0] not in honest]:
                    upload.fields[name] = Weights(fault.corrupt(upload.fields[name], name, attacker))


@dataclass(frozen=True)
class _Attackers:
    """The faulty clients' ids as a container that pickles small, since it goes to the workers in each round."""

    args: Any

    def __contains__(self, client_id: object) -> bool:
        return client_id in faulty_in(self.args)


def forgery_for(args: Any, steps: Sequence[UploadStep]) -> Forgery | None:
    """``steps`` are the chain's. A forged update must pass those too, such as compression."""
    if not (fault := fault_of(args)).has('forge'):
        return None
    later = [step for step in steps if not isinstance(step, Attack)]
    return Forgery(_Attackers(args), fault.forge, functools.partial(_sent, later) if later else None)


def _sent(steps: Sequence[UploadStep], client_id: int, update: Weights, train_round: int) -> Weights:
    upload = Upload(client_id, 1, {'update': update}, {})
    for step in steps:
        step.on_upload(upload, Sender('an attacker', (train_round, 0), update, {}))
    return upload.fields['update']


def with_attackers(args: Any, cohort: list[int], train_round: int) -> list[int]:
    """The cohort with those whom the fault puts into this round, each in the place of a random other."""
    if not (ranks := fault_of(args).joining(train_round)):
        return cohort
    ids = list(faulty_in(args))
    joining = {ids[rank] for rank in ranks}
    others = numpy_stream(args.seed, 'displaced', train_round).permutation([x for x in cohort if x not in joining])
    return sorted([*joining, *others[: max(len(cohort) - len(joining), 0)].tolist()])


def _test_batches(args: Any, dataset: Any) -> Loader:
    return Loader(dataset, args.learn.test_batch_size, 0, train=False, device=device_of(args), dtype=dtype_of(args))


def check_trials(args: Any, dataset: Any) -> None:
    """Before training, find out whether the fault suits these samples."""
    if (fault := fault_of(args)).has('trials'):
        batch, classes = _test_batches(args, dataset).first_batch(), description_of(dataset).class_number
        for _, wanted in fault.trials(batch['input'], batch['class_id']).values():
            if wanted.numel() and wanted.max() >= classes:
                raise ConfigError(f'client.faults.target: should be one of the {classes} classes, counted from 0')


def attack_success(server: Any, model: torch.nn.Module, weights: Weights) -> dict[str, float]:
    """For each of the fault's trials on the server's test set, the share that the model answers as it is meant to."""
    args = server.args
    if args.client.faults is None or not (fault := fault_of(args)).has('trials'):
        return {}
    hits, counts, server = Counter[str](), Counter[str](), copy.copy(server)
    server.scored_model = module = instantiate(model, weights).eval()
    with torch.no_grad(), autocast(args):
        for batch in _test_batches(args, server.test_dataset):
            for name, (x, wanted) in fault.trials(batch['input'], batch['class_id']).items():
                if len(wanted):
                    prepared = server.preprocess_data({'input': x, 'class_id': wanted})
                    output = server.predict(module, prepared['x'], {}).reshape(len(wanted), -1)
                    answers = output.argmax(1) if output.shape[1] > 1 else output[:, 0] > 0
                    hits[name] += int((answers == prepared['y'].flatten()).sum())
                    counts[name] += len(wanted)
    return {name: hits[name] / count for name, count in counts.items()}
