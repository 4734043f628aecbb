"""A round of each algorithm, beside a plain FedAvg loop with as many passes through the model as the paper needs.

That loop leaves out the algorithm's own arithmetic and state, so it is quicker than any plain version of the algorithm.
Where the server compares all pairs of clients, the loop does that too.
"""

import functools
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from call import Call, case
from call._federation import EPOCHS, Data, Plain, config, opened
from fling.utils.registry_utils import CLIENT_REGISTRY

ALGORITHMS = [name.removesuffix('_client') for name in CLIENT_REGISTRY.names() if name != 'base_client']
PASSES: dict[str, dict[str, int]] = {
    'apfl': dict(backward=2),
    'ditto': dict(epochs=EPOCHS + 1),
    'fedala': dict(epochs=EPOCHS + 1),
    'fedmoon': dict(forward=2),
    'fedsam': dict(backward=2),
    'perfedavg': dict(backward=2),
    'pfedme': dict(backward=5),
    'pfedsd': dict(forward=1),
}
TESTS = {'ifca': 2, 'qfedavg': 1}
"""Passes over a client's training data before it trains."""
SETTINGS: dict[str, dict[str, Any]] = {
    'dpfedavg': dict(group=dict(privacy=dict(noise_multiplier=0.1))),
    'fedbn': dict(model=dict(name='normed')),
    'fedbuff': dict(learn=dict(buffer_size=8)),
    'fedpart': dict(learn=dict(full_rounds=1, rounds_per_group=1)),
}


def attentive(models: Tensor) -> Tensor:
    shares = (-(torch.cdist(models, models) ** 2) / 100).exp().fill_diagonal_(0) / len(models)
    return (shares + (1 - shares.sum(1)).diag()) @ models


def cautious(models: Tensor) -> Tensor:
    scores = ((models - models[0]) * models).abs()
    marks = (scores > scores.median(1, keepdim=True).values).float()
    overlap = marks @ marks.T
    chosen = (overlap >= overlap.mean()).float()
    return torch.where(marks > 0, chosen @ models / chosen.sum(1, keepdim=True), models.mean(0))


def krum(models: Tensor) -> Tensor:
    return models[(torch.cdist(models, models) ** 2).sort().values[:, : len(models) - 2].sum(1).argmin()]


SERVERS: dict[str, Callable[[Tensor], Tensor]] = dict(fedamp=attentive, fedcac=cautious, krum=krum, multi_krum=krum)


def plain_round(plain: Plain, algorithm: str) -> None:
    models = []

    def train(data: Data) -> Tensor:
        for _ in range(TESTS.get(algorithm, 0)):
            plain.test(data)
        if algorithm == 'fedrep':
            plain.model.layers.requires_grad_(False)
            plain.train(data, epochs=5)
            plain.model.requires_grad_(True)
        scores = plain.train(data, **PASSES.get(algorithm, {}))
        if algorithm in SERVERS:
            models.append(parameters_to_vector(plain.model.parameters()).detach())
        return scores

    plain.round(train)
    if models:
        SERVERS[algorithm](torch.stack(models))


def register(algorithm: str) -> None:
    @case(f'A round of `{algorithm}`', 'plain loop, same passes', (8, 200), 'clients')
    def prepare(size: int, folder: Path) -> Iterator[tuple[Call, Call]]:
        with opened(config(folder, size, algorithm=algorithm, **SETTINGS.get(algorithm, {})), folder) as (ours, plain):
            if algorithm == 'fedala':  # a client's second round, which is dropped next, learns the blend at length
                ours.play_round()
            rounds = size // ours.args.learn.get('buffer_size', size)  # until as many clients have trained
            yield lambda: [ours.play_round() for _ in range(rounds)], functools.partial(plain_round, plain, algorithm)


for name in ALGORITHMS:
    register(name)


@case('A round of `fedamp` with a cohort of 10', 'plain loop, same passes', (30, 1000), 'clients')
def fedamp_cohort(size: int, folder: Path) -> Iterator[tuple[Call, Call]]:
    def cohort_round() -> None:
        cohort = random.sample(plain.clients, 10)
        shares = (-(torch.cdist(models[cohort], models) ** 2) / 100).exp() / size
        shares[range(10), cohort] += 1 - shares.sum(1)
        scores = []
        for client_id, centre in zip(cohort, shares @ models, strict=True):
            vector_to_parameters(centre, plain.model.parameters())
            scores.append(plain.train(plain.train_sets[client_id]))
            models[client_id] = centre
        plain.log(scores)

    with opened(config(folder, size, algorithm='fedamp', client=dict(sample_rate=10 / size)), folder) as (ours, plain):
        models = parameters_to_vector(plain.model.parameters()).detach().repeat(size, 1)
        yield ours.play_round, cohort_round
