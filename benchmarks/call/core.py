"""``fling.core`` against the same job as a plain torch loop. Tracing is timed in cases of its own."""

import functools
import hashlib
import os
import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, float32, int32, nn
from torch.nn.functional import cross_entropy

import fling.core as fc
from call import Call, case
from fling.core.bridge import FunctionalModel

EXAMPLE = Path(__file__).parents[2] / 'examples' / 'core' / 'mnist_fedavg.py'
CLIENTS = (10, 10_000)
WIDTH = 23
ROW = fc.TensorType(float32, [WIDTH])


def at_clients(member: Any) -> fc.Type:
    return fc.FederatedType(member, fc.CLIENTS)


def at_server(member: Any) -> fc.Type:
    return fc.FederatedType(member, fc.SERVER)


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def rows_of(count: int, width: int = WIDTH) -> list[Tensor]:
    return [row.clone() for row in randn(count, width)]


def agreeing(ours: Call, plain: Call) -> tuple[Call, Call]:
    torch.testing.assert_close(ours(), plain(), rtol=1e-3, atol=1e-3, check_dtype=False)
    return ours, plain


@case('a local computation of three operations', 'the function itself', (7, 3_000_000), 'entries')
def local_call(entries: int, _: Path) -> tuple[Call, Call]:
    def body(x: Tensor, y: Tensor) -> Tensor:
        return (x * y + x).tanh()

    traced, (x, y) = fc.torch_computation(body, *[(float32, [None])] * 2), rows_of(2, entries)
    return agreeing(lambda: traced(x, y), lambda: body(x, y))


def operator_case(name: str, body: Callable[..., Any], plain: Callable[..., Any], against: str = 'plain torch') -> None:
    """Both take each client's row and, if they have a second parameter, a count of its own."""

    @case(name, against, CLIENTS, 'clients')
    def prepare(clients: int, _: Path) -> tuple[Call, Call]:
        used = body.__code__.co_argcount
        program = fc.federated_computation(body, *[at_clients(ROW), at_clients(int32)][:used])
        arguments = [rows_of(clients), [1 + client % 9 for client in range(clients)]][:used]
        return agreeing(lambda: program(*arguments), lambda: plain(*arguments))


def shrink(row: Tensor, count: Any) -> Tensor:
    return row / (row.norm() + count)


def decay(state: Tensor, row: Tensor) -> Tensor:
    return 0.9 * state + row


def centred(rows: Any) -> Any:
    return fc.federated_map(lambda x, mean: x - mean, [rows, fc.federated_broadcast(fc.federated_mean(rows))])


def plain_centred(rows: list[Tensor]) -> list[Tensor]:
    mean = torch.stack(rows).mean(0)
    return [row - mean for row in rows]


operator_case('federated_sum', lambda x: fc.federated_sum(x), lambda x: torch.stack(x).sum(0))
operator_case('federated_max', lambda x: fc.federated_max(x), lambda x: torch.stack(x).amax(0))
operator_case(
    'federated_mean, weighted',
    lambda x, n: fc.federated_mean(x, n),
    lambda x, n: torch.tensor(n, dtype=float32) @ torch.stack(x) / sum(n),
)
operator_case(
    'federated_map and federated_zip',
    lambda x, n: fc.federated_map(shrink, [x, n]),
    lambda x, n: list(map(shrink, x, n)),
)
operator_case('federated_broadcast of a mean', centred, plain_centred, 'plain torch, results that share no memory')
operator_case(
    'federated_reduce',
    lambda x: fc.federated_reduce(x, torch.zeros(WIDTH), decay),
    lambda x: functools.reduce(decay, x, torch.zeros(WIDTH)),
)
operator_case(
    'federated_aggregate',
    lambda x: fc.federated_aggregate(x, torch.zeros(WIDTH), lambda s, row: s + row * row, torch.add, torch.sqrt),
    lambda x: sum(row * row for row in x).sqrt(),
)
operator_case(
    'federated_collect and a median',
    lambda x: fc.federated_map(lambda all: all.stack().median(0).values, fc.federated_collect(x)),
    lambda x: torch.stack(x).median(0).values,
)


@case('federated_secure_sum', 'plain torch, range checked', CLIENTS, 'clients')
def secure_sum(clients: int, _: Path) -> tuple[Call, Call]:
    program = fc.federated_computation(lambda x: fc.federated_secure_sum(x, 99), at_clients((int32, [WIDTH])))
    rows = [row.abs().int() for row in rows_of(clients)]

    def plain() -> Tensor:
        matrix = torch.stack(rows)
        total = matrix.sum(0)
        assert matrix.min() >= 0 and matrix.max() <= 99 and total.max() < 2**31
        return total.int()

    return agreeing(lambda: program(rows), plain)


@case('federated_select', 'indexing, client by client', CLIENTS, 'clients')
def select(clients: int, _: Path) -> tuple[Call, Call]:
    table, keys = randn(300, WIDTH), [(row.abs() * 40).int() for row in rows_of(clients, 4)]

    @fc.federated_computation(at_clients((int32, [4])), at_server((float32, table.shape)))
    def program(keys: Any, table: Any) -> Any:
        return fc.federated_select(keys, fc.federated_value(299, fc.SERVER), table, lambda rows, key: rows[key])

    return agreeing(lambda: program(keys, table), lambda: [list(table[own]) for own in keys])


@case('federated_eval of noise, summed', 'a loop', CLIENTS, 'clients')
def evaluated(clients: int, _: Path) -> tuple[Call, Call]:
    program = fc.federated_computation(
        lambda: fc.federated_sum(fc.federated_eval(lambda: torch.randn(WIDTH), fc.CLIENTS))
    )

    def ours() -> Tensor:
        with fc.execution(num_clients=clients):
            return program()

    return ours, lambda: sum(torch.randn(WIDTH) for _ in range(clients))


@case('map and mean of Python floats', 'a loop over ready-made tensors', (10, 100_000), 'clients')
def scalars(clients: int, _: Path) -> tuple[Call, Call]:
    program = fc.federated_computation(
        lambda x: fc.federated_mean(fc.federated_map(lambda each: each + 0.5, x)), at_clients(float32)
    )
    numbers, tensors = randn(clients).tolist(), list(randn(clients))
    return agreeing(lambda: program(numbers), lambda: torch.stack([tensor + 0.5 for tensor in tensors]).mean())


@case('weighted mean of 700,000 entries a client', 'a running sum, in float64 as well', (5, 200), 'clients')
def large_mean(clients: int, _: Path) -> tuple[Call, Call]:
    program = fc.federated_computation(fc.federated_mean, at_clients((float32, [700_000])), at_clients(int32))
    rows, counts = [row.clone() for row in rows_of(5, 700_000) * (clients // 5)], list(range(1, clients + 1))

    def plain() -> Tensor:
        total = torch.zeros_like(rows[0], dtype=torch.float64)
        for row, count in zip(rows, counts, strict=True):
            total.add_(row, alpha=count)
        return total.div_(sum(counts)).float()

    return agreeing(lambda: program(rows, counts), plain)


@case('map and mean of results of 1,200,000 entries', 'a running sum, in float64 as well', (10, 300), 'clients')
def large_results(clients: int, _: Path) -> tuple[Call, Call]:
    model, factors = randn(1_200_000), randn(clients).tolist()
    program = fc.federated_computation(
        lambda x: fc.federated_mean(fc.federated_map(lambda factor: model * factor, x)), at_clients(float32)
    )

    def plain() -> Tensor:
        total = torch.zeros_like(model, dtype=torch.float64)
        for factor in factors:
            total.add_(model * factor)
        return total.div_(clients).float()

    return agreeing(lambda: program(factors), plain)


@case('sequence_map and sequence_sum of one sequence', 'a loop', (10, 10_000), 'elements')
def one_sequence(length: int, _: Path) -> tuple[Call, Call]:
    program = fc.federated_computation(
        lambda rows: fc.sequence_sum(fc.sequence_map(lambda row: shrink(row, 2), rows)), fc.SequenceType(ROW)
    )
    rows = rows_of(length)
    return agreeing(lambda: program(rows), lambda: sum(shrink(row, 2) for row in rows))


@case('sequence_reduce of 3 to 30 elements a client', 'a loop', (10, 1000), 'clients')
def many_sequences(clients: int, _: Path) -> tuple[Call, Call]:
    zero, data = torch.zeros(WIDTH), [rows_of(3 + client * 11 % 28) for client in range(clients)]
    program = fc.federated_computation(
        lambda data: fc.sequence_reduce(data, fc.federated_value(zero, fc.CLIENTS), decay),
        at_clients(fc.SequenceType(ROW)),
    )
    return agreeing(lambda: program(data), lambda: [functools.reduce(decay, rows, zero) for rows in data])


def perceptron(layers: int) -> nn.Module:
    hidden = [layer for _ in range(layers - 1) for layer in (nn.Linear(45, 45), nn.GELU())]
    return nn.Sequential(*hidden, nn.Linear(45, 6))


def small_convolutions() -> nn.Module:
    features = nn.Conv2d(3, 12, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(12, 20, 3), nn.GroupNorm(4, 20), nn.ReLU()
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(720, 6))


def fedavg_round(module: nn.Module, *sample: int) -> fc.Computation:
    model = FunctionalModel(module)
    batches = fc.SequenceType({'input': (float32, [None, *sample]), 'class_id': (torch.int64, [None])})

    @fc.federated_computation(at_server(model.weights_type), at_clients(batches))
    def one_round(weights: Any, data: Any) -> Any:
        sent = fc.federated_broadcast(weights)
        return fc.federated_mean(fc.sequence_reduce(data, sent, lambda own, batch: model.sgd_step(own, batch, 0.05)))

    return one_round


def training_case(name: str, build: Callable[[], nn.Module], sample: tuple[int, ...], sizes: tuple[int, int]) -> None:
    @case(f'a round of FedAvg on {name}, unequal clients', 'a loop with one module', sizes, 'clients')
    def prepare(clients: int, _: Path) -> tuple[Call, Call]:
        module = build()
        start = {key: tensor.clone() for key, tensor in module.state_dict().items()}
        initialize = fc.federated_computation(lambda: fc.federated_value(start, fc.SERVER))
        process, parameters = fc.IterativeProcess(initialize, fedavg_round(module, *sample)), list(module.parameters())
        data = [
            [{'input': x, 'class_id': torch.arange(len(x)) % 6} for x in randn(30 + own * 17 % 50, *sample).split(12)]
            for own in range(clients)
        ]

        def plain() -> dict[str, Tensor]:
            totals = [torch.zeros_like(tensor) for tensor in parameters]
            values = [tensor.detach() for tensor in parameters]
            for batches in data:
                torch._foreach_copy_(values, list(start.values()))
                for batch in batches:
                    loss = cross_entropy(module(batch['input']), batch['class_id'])
                    torch._foreach_add_(values, torch.autograd.grad(loss, parameters), alpha=-0.05)
                torch._foreach_add_(totals, values)
            return {key: total / clients for key, total in zip(start, totals, strict=True)}

        return agreeing(lambda: process.next(start, data), plain)


training_case('a perceptron', lambda: perceptron(3), (45,), (5, 300))
training_case('convolutions', small_convolutions, (3, 18, 18), (5, 100))


@case("five rounds of the MNIST example's FedAvg, on random pixels", 'a loop', (1000, 10_000), 'images')
def example_rounds(images: int, _: Path) -> tuple[Call, Call]:
    example, pixels = runpy.run_path(str(EXAMPLE)), np.random.default_rng(0).integers(0, 32, (images, 784), np.uint8)
    clients, programs = example['by_digit'](pixels, np.arange(images) % 10), example['define']()
    pairs = [[(batch['x'], batch['y'].long()) for batch in batches] for batches in clients]

    def plain() -> list[float]:
        model, losses = [torch.zeros(784, 10), torch.zeros(10)], []
        for number in range(5):
            totals = [torch.zeros_like(tensor) for tensor in model]
            for batches in pairs:
                weights, bias = own = [tensor.clone().requires_grad_() for tensor in model]
                values = [tensor.detach() for tensor in own]
                for x, y in batches:
                    gradient = torch.autograd.grad(cross_entropy(torch.addmm(bias, x, weights), y), own)
                    torch._foreach_add_(values, gradient, alpha=-0.1 * 0.9**number)
                torch._foreach_add_(totals, values)
            weights, bias = model = [total / len(pairs) for total in totals]
            total = sum(cross_entropy(torch.addmm(bias, x, weights), y) for batches in pairs for x, y in batches)
            losses.append(float(total) / len(pairs))
        return losses

    return agreeing(lambda: example['five_rounds'](programs, clients)[1], plain)


@case('defining a round of FedAvg', "torch's make_fx of its step", (2, 20), 'layers')
def defining(layers: int, _: Path) -> tuple[Call, Call]:
    from torch.fx.experimental.proxy_tensor import make_fx

    module = perceptron(layers)

    def step(weights: dict[str, Tensor], x: Tensor, y: Tensor) -> dict[str, Tensor]:
        gradient = torch.func.grad(lambda own: cross_entropy(torch.func.functional_call(module, own, x), y))(weights)
        return {name: tensor - 0.05 * gradient[name] for name, tensor in weights.items()}

    arguments = dict(module.state_dict()), randn(12, 45), torch.arange(12) % 6
    return lambda: fedavg_round(module, 45), lambda: make_fx(step, tracing_mode='symbolic')(*arguments)


@case('saving and loading a round of FedAvg', '', (2, 20), 'layers')
def stored_program(layers: int, folder: Path) -> tuple[Call, None]:
    program = fedavg_round(perceptron(layers), 45)
    return lambda: (fc.save(program, folder / 'round.fc'), fc.load(folder / 'round.fc')), None


@case(
    'saving and loading constants', 'torch.save, fsync, rename, torch.load and SHA-256', (50_000, 12_000_000), 'entries'
)
def stored_constants(entries: int, folder: Path) -> tuple[Call, Call]:
    tensors = {f'layer{index}': row for index, row in enumerate(rows_of(10, entries // 10))}
    program = fc.federated_computation(lambda: fc.federated_value(tensors, fc.SERVER))

    def plain() -> Any:
        with (folder / 'draft.pt').open('w+b') as file:
            torch.save(tensors, file)
            file.flush()
            os.fsync(file.fileno())
            file.seek(0)
            written = hashlib.file_digest(file, 'sha256').digest()
        with (folder / 'draft.pt').replace(folder / 'start.pt').open('rb') as file:
            assert hashlib.file_digest(file, 'sha256').digest() == written
        return torch.load(folder / 'start.pt')

    return lambda: (fc.save(program, folder / 'start.fc'), fc.load(folder / 'start.fc')), plain
