"""Off the CPU, results stay on their device and the host seldom waits. Meta tensors have no values to wait for."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from fling.aggregation import Mean, compression, privacy, robust, server_optimizers
from fling.utils.streams import torch_stream

UPDATE = {
    'w': torch.empty(30, 7, device='meta'),
    'n': torch.empty((), dtype=torch.int64, device='meta'),
    'half': torch.empty(5, dtype=torch.bfloat16, device='meta'),
}


def kinds(tensors):
    return [(name, tensor.shape, tensor.dtype, tensor.device) for name, tensor in tensors.items()]


class Waits(TorchFunctionMode):
    """Answers two ways of reading a value, and counts them. Any other fails on a meta tensor."""

    count = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.Tensor.tolist, torch.Tensor.__bool__) and args[0].is_meta:
            self.count += 1
            return func(torch.zeros_like(args[0], device='cpu'))
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize(
    ('rule', 'waits'),
    [
        (Mean(), 0),
        (robust.Median(), 1),
        (robust.TrimmedMean(), 1),
        (robust.MultiKrum(), 1),
        (robust.GeometricMedian(iterations=20), 1 + 2),
    ],
)
def test_rules_wait_only_to_find_bad_updates_and_to_stop_iterating(rule, waits):
    with Waits() as seen:
        for _ in range(6):
            rule.add(UPDATE, 2)
        result = rule.finish()
    assert (kinds(result), seen.count) == (kinds(UPDATE), waits)


@pytest.mark.parametrize('codec', [compression.TopK(0.01), compression.TopK(0.5), compression.Quantize(3)])
def test_the_way_of_an_upload_never_waits(codec):
    _, residual = codec.send(UPDATE, None, torch_stream(0))
    received = codec.decode(codec.send(UPDATE, residual, torch_stream(0))[0])
    noised = privacy.add_noise(privacy.clip(received, 1), 0.1, torch_stream(0))
    optimizer = server_optimizers.ServerYogi()
    optimizer.load_state_dict({'u/w': torch.zeros(30, 7)})
    assert kinds(optimizer.step(noised)) == kinds(UPDATE)


def test_the_geometric_median_ends_where_it_converged_though_the_host_looks_later(monkeypatch):
    def median(**options):
        rule = robust.GeometricMedian(**options)
        for point in ([0.0, 0], [1, 0], [0, 1]):
            rule.add({'w': torch.tensor(point, dtype=torch.float64)})
        return rule.finish()['w'].tolist()

    on_time, later = median(tolerance=0.2), median(tolerance=0, iterations=robust.STEPS_A_WAIT)
    monkeypatch.setattr(torch.Tensor, 'is_cpu', False)
    assert median(tolerance=0.2) == on_time != later


def test_the_code_for_other_devices_gives_what_numpy_does_on_the_cpu():
    class Elsewhere(torch.Tensor):
        is_cpu = False

    vector = torch.randn(100, generator=torch_stream(0))
    largest = sorted(sorted(range(100), key=lambda place: -abs(vector[place]))[:30])
    mask = compression.TopK(0.3).encode({'w': vector}).payload['mask']
    assert compression._largest(vector.as_subclass(Elsewhere), 30).tolist() == largest
    assert compression._marked(mask.as_subclass(Elsewhere), 30).tolist() == largest
