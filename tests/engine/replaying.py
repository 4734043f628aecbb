"""Records a function on one client, replays it on a stack, and compares with calling it for each client."""

import torch

from fling.engine.cohort.calls import ValueGuard
from fling.engine.cohort.memory import copy_with_strides
from fling.engine.cohort.program import ClientRng, Program
from fling.engine.cohort.recorder import Recorder

CPU = torch.device('cpu')


def record(function, examples):
    """The graph of ``function(*examples)``, which returns a list of tensors."""
    recorder = Recorder(CPU)
    inputs = [recorder.add_input(('input', index), example) for index, example in enumerate(examples)]
    try:
        with recorder, ValueGuard(recorder):
            results = function(*inputs)
    except Exception as error:
        raise recorder.refusal or error from None
    if recorder.refusal:
        raise recorder.refusal
    recorder.graph.outputs = {('output', index): recorder.value_of(x) for index, x in enumerate(results)}
    return recorder.graph


def plainly(function, clients):
    """Each client's results in plain PyTorch, with the client's number as the seed."""
    results = []
    with torch.random.fork_rng(devices=[]):
        for seed, tensors in enumerate(clients):
            torch.default_generator.manual_seed(seed)
            results.append([x.detach() for x in function(*(copy_with_strides(x, x.stride()) for x in tensors))])
    return results


def replay(program, clients, arrange=lambda stack: stack):
    """Each client's results by ``program``. A tensor that is one object for all clients is shared."""
    inputs = {}
    for index, column in enumerate(zip(*clients, strict=True)):
        inputs['input', index] = arrange(torch.stack(column[:1] if all(x is column[0] for x in column) else column))
    before = {path: stack.clone() for path, stack in inputs.items()}
    with torch.inference_mode():
        outputs = program(inputs, [ClientRng(seed, CPU) for seed in range(len(clients))])
    assert all(inputs[path].allclose(before[path], 0, 0, equal_nan=True) for path in inputs), 'an input was written to'
    return [[x[client % len(x)] for x in outputs.values()] for client in range(len(clients))]


def assert_replays(function, clients, tolerance=1e-9):
    """Returns the program, for a look at its graph."""
    program = Program(record(function, clients[0]), split=False)
    expected = plainly(function, clients)
    torch.testing.assert_close(replay(program, clients), expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    return program


def random_clients(*shapes, count=3, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [[torch.randn(shape, generator=generator, dtype=dtype) for shape in shapes] for _ in range(count)]


def with_gradients(function):
    """``function``'s result, and the gradients of a fixed combination of its entries for all floating arguments."""

    def both(*tensors):
        tensors = [x.detach().requires_grad_(x.is_floating_point()) for x in tensors]
        result = function(*tensors)
        factors = torch.arange(result.numel(), dtype=result.dtype).cos().view(result.shape)
        gradients = torch.autograd.grad(result, [x for x in tensors if x.requires_grad], factors)
        return [result, *gradients]

    return both
