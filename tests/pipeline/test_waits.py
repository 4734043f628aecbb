"""Where the host would wait for a GPU. Meta tensors stand in for one: they take every path that is not the CPU's."""

import contextlib
import traceback

import pytest
import torch
from support import curves, saved_weights, tiny
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fling.aggregation.uploads import PartialAggregate
from fling.config import resolve
from fling.pipeline import Simulation, generic_model_pipeline
from fling.runtime import dispatch
from fling.utils import devices, pickling
from fling.utils.errors import DivergedError

aten = torch.ops.aten


class Waits(TorchDispatchMode):
    """Notes each operator that would block on a GPU, and answers reads with ones. Mixing devices fails, as there."""

    def __init__(self, events):
        super().__init__()
        self.events = events

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        devices = {x.device.type for x in tree_leaves(args) if isinstance(x, torch.Tensor) and x.dim()}
        assert len(devices) <= 1, op
        if op is aten._to_copy.default and kwargs.get('device', args[0].device) != args[0].device:
            if args[0].is_meta:
                return self.wait(torch.ones(args[0].shape, dtype=kwargs.get('dtype', args[0].dtype)))
            if not kwargs.get('non_blocking'):
                self.wait(None)
        if op in (aten.equal.default, aten.is_nonzero.default) and args[0].is_meta:
            return self.wait(True)
        if op is aten._local_scalar_dense.default and args[0].is_meta:
            return self.wait(torch.ones((), dtype=args[0].dtype).item())
        return op(*args, **kwargs)

    def wait(self, answer):
        frame = [x for x in traceback.extract_stack() if '/fling/' in x.filename][-1]
        self.events.append(f'{frame.name}: {frame.line}')
        return answer


def on_the_device(raw, dtype, shape, strides, *_, **__):
    return torch.empty_strided(shape, strides, dtype=dtype, device='meta')


def waits_before_the_last_client(folder, monkeypatch, **sections):
    """In the second round, once the data is on the device and the step is recorded."""
    events, add = [], PartialAggregate.add
    monkeypatch.setattr(resolve, '_resolve_device', lambda asked: 'meta')
    monkeypatch.setattr(torch.cuda, 'device', lambda device: contextlib.nullcontext())
    monkeypatch.setattr(pickling, '_tensor', on_the_device)
    monkeypatch.setattr(PartialAggregate, 'add', lambda *args: (add(*args), events.append('trained'))[0])
    with Waits(events), contextlib.closing(Simulation(tiny(folder, **sections))) as run:
        run.play_round()
        events.clear()
        run.play_round()
    last = len(events) - events[::-1].index('trained')
    assert events.count('trained') > 1 and events[last:], 'there are several chunks, and the results do get read'
    return [event for event in events[:last] if event != 'trained']


@pytest.mark.parametrize('engine', ['loop', 'cohort'])
@pytest.mark.parametrize('algorithm', ['fedavg', 'fedmoon', 'scaffold', 'fedproto', 'apfl', 'median'])
def test_no_wait_until_every_client_is_queued(tmp_path, monkeypatch, algorithm, engine):
    learn = dict(engine=engine, test_place=['before_aggregation'])
    assert waits_before_the_last_client(tmp_path, monkeypatch, algorithm=algorithm, learn=learn) == []


def test_augmentation_does_not_wait(tmp_path, monkeypatch):
    transforms = dict(
        horizontal_flip={},
        random_rotation=dict(degree=15),
        color_jitter=dict(brightness=0.2, contrast=0.2),
        Normalize=dict(mean=0.5, std=0.2),
        random_crop=dict(size=8, padding=1),
        random_resized_crop=dict(size=8),
    )
    assert waits_before_the_last_client(tmp_path, monkeypatch, data=dict(transforms=transforms)) == []


def test_a_hook_that_reads_a_metric_waits(tmp_path, monkeypatch):
    assert waits_before_the_last_client(tmp_path, monkeypatch, algorithm='ifca')


def test_results_are_read_early_rather_than_fill_the_device(tmp_path, monkeypatch):
    monkeypatch.setattr(devices, '_QUEUE_BYTES', 1)
    assert waits_before_the_last_client(tmp_path, monkeypatch)


@pytest.mark.parametrize('algorithm', ['fedmoon', 'fedper'])
def test_putting_off_the_reads_changes_no_result(tmp_path, monkeypatch, algorithm):
    def run(lr):
        learn = dict(optimizer=dict(lr=lr), test_place=['before_aggregation', 'after_aggregation'])
        return generic_model_pipeline(tiny(tmp_path, algorithm=algorithm, learn=learn))

    def outcomes():
        with pytest.raises(DivergedError) as error:
            run(1e30)
        finished = run(0.1)
        return str(error.value), curves(finished), {name: x.tolist() for name, x in saved_weights(finished).items()}

    at_once = outcomes()
    monkeypatch.setattr(dispatch, 'SyncQueue', lambda device: devices.SyncQueue('cuda'))
    assert outcomes() == at_once
