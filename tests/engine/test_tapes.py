"""A tape gives the bits of the Python that it stands for, or is not used."""

import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fling import jit
from fling.dataset.batches import Loader
from fling.engine import kernel_steps, loop
from fling.engine.backends.cpu import taping
from fling.engine.backends.cpu.products import products
from fling.engine.backends.cpu.tape import write_tape
from fling.engine.backends.cpu.taping import Tapes
from fling.engine.frozen import Frozen
from fling.engine.job import Job
from fling.engine.modules import weights_of
from fling.engine.plan import Supervisor, Unsupported

pytestmark = pytest.mark.skipif(
    not jit.supports(torch.float32, torch.device('cpu')), reason='there are no kernels here'
)


def mixed(a, b):
    total = torch.tensor(1.0)
    total += a[1:, ::2].sum()
    product = products(a[None, 1:], b.T[None, :, 2:])[0]
    values, places = product.relu_().unsqueeze_(0).max(1)
    return {'total': total, 'best': (values, places), 'views': [a.T[2], product[0, 1:]], 'name': 'as it was'}


def test_a_tape_follows_its_inputs_to_other_places_in_memory():
    shared = torch.randn(2, 5, 7)
    tape = write_tape(mixed, [shared[1], shared[1]])
    for offset in (0, 3):
        a, b = (torch.randn(40)[offset : offset + 35].view(5, 7) for _ in range(2))
        found, product = tape(a, b), (a[1:] @ b[2:].T).relu()
        assert found.pop('name') == 'as it was'
        best = tuple(product[None].max(1))
        torch.testing.assert_close(
            found, {'total': 1 + a[1:, ::2].sum(), 'best': best, 'views': [a[:, 2], product[1:]]}
        )


@pytest.mark.parametrize(
    'function',
    [
        lambda x: x * x[0].item(),
        lambda x: x * x.tolist()[0],
        lambda x: torch.from_numpy(x.numpy() + 1),
        lambda x: x[x > 0],
        lambda x: x.nonzero(),
        lambda x: x.view(torch.int32) + 1,
        lambda x: torch.add(x, 1, out=torch.empty(0)),
        lambda x: torch.fft.fft(x),
    ],
)
def test_what_a_tape_could_not_repeat_is_refused(function):
    with pytest.raises(Unsupported):
        write_tape(function, [torch.randn(4)])


def test_draws_and_writes_happen_once_in_each_call():
    def function(total, x):
        calls.append(1)
        return total.add_(x * torch.rand(3)).clone()

    calls, tapes, total, x = [], Tapes(2, [0]), torch.zeros(3), torch.arange(3.0)
    torch.manual_seed(0)
    found = [tapes(function, [total, x]) for _ in range(8)]
    torch.manual_seed(0)
    expected = torch.stack([x * torch.rand(3) for _ in range(8)]).cumsum(0)
    torch.testing.assert_close(torch.stack(found), expected)
    assert len(calls) == 5  # two at first, two to compare with, and one to write the tape
    assert tapes(function, [torch.zeros(3, dtype=torch.float64), x]).dtype is torch.float64 and len(calls) == 6


def test_a_tape_that_gives_other_bits_is_dropped():
    factors, tapes, watch = [1.0], Tapes(0), Supervisor()
    with watch.applied():
        for factors[0] in (1.0, 2.0, 3.0, 4.0):
            assert tapes(lambda x: x * factors[0], [torch.ones(1)]).item() == factors[0]
    assert 'without a tape' in ''.join(watch.notes)


class Net(nn.Module):
    def __init__(self, tail=lambda model, x: x):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32)
        self.second, self.fc = nn.Conv2d(32, 32, 3, padding=1), nn.Linear(32, 5)
        self.unused, self.tail = nn.Parameter(torch.ones(3)), tail
        self.register_buffer('level', torch.ones(()))

    def forward(self, x):
        x = F.dropout(self.second(F.relu6(self.norm(self.first(x)), inplace=True)), 0.3, self.training)
        return self.tail(self, self.fc(x.mean((2, 3))) * self.level)


def distilling(_, model, batch, context):
    output = model(batch['x'].mul_(2))
    loss = F.cross_entropy(output, batch['y']) + F.mse_loss(output, context['teacher'](batch['x']) + context['shift'])
    return loss, {'loss': loss.detach(), 'one': 1.0}


def new_buffer_for_short_batches(model, x):
    if model.training and len(x) < 8:
        model.level = model.level * 0.9
    return x


def new_buffer(model, x):
    if model.training:
        model.level = model.level * 0.9
    return x


def new_data_at_the_end(model, x):
    """The value stays as it is while a tape would be compared."""
    if model.training:
        model.level.data = torch.where(model.norm.num_batches_tracked > 6, 0.5, model.level)
    return x


CALLS = []


def effect_for_long_batches(model, x):
    if len(x) > 2 and model.training:
        CALLS.append(len(x))
    return x


def two_clients(model):
    """Each has its own weights, teacher and data: two batches of 8 and one of 3 in an epoch."""
    outcomes = []
    for seed in range(2):
        torch.manual_seed(seed)
        data = [{'input': torch.randn(3, 8, 8), 'class_id': index % 5} for index in range(19)]
        context = {'teacher': Frozen(model, weights_of(Net())), 'shift': torch.randn(5)}
        job = Job(model, weights_of(Net()), Loader(data, 8, seed=seed), None, distilling, context, seed)
        names = tuple(name for name, _ in model.named_parameters())
        outcome = loop.run(dataclasses.replace(job, epochs=3, trainable=names, optimizer={'lr': 0.05, 'momentum': 0.9}))
        outcomes.append((dict(outcome.weights), outcome.metrics))
    return outcomes


@pytest.mark.parametrize(
    ('tail', 'tapes'),
    [
        (lambda _, x: x, 2),
        (new_buffer_for_short_batches, 1),
        (new_buffer, 0),
        (new_data_at_the_end, 0),
        (effect_for_long_batches, 0),
    ],
)
def test_steps_from_a_tape_have_the_bits_of_their_python(monkeypatch, tail, tapes):
    written, watch = [], Supervisor()
    monkeypatch.setattr(kernel_steps, '_PATIENCE', 1000)
    CALLS.clear()
    expected, calls = two_clients(Net(tail)), len(CALLS)
    monkeypatch.setattr(kernel_steps, '_PATIENCE', 1)
    monkeypatch.setattr(taping, 'write_tape', lambda *args: written.append(1) or write_tape(*args))
    with watch.applied():
        torch.testing.assert_close(two_clients(Net(tail)), expected, rtol=0, atol=0)
    assert (len(written), len(CALLS)) == (tapes, 2 * calls) and 'tape' not in ''.join(watch.notes)
