import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fling.aggregation.privacy import add_noise, clip
from fling.analysis.inspection import audit_client, audit_leakage, loss_gradient, psnr, reconstruct, recover_labels
from fling.utils.errors import ConfigError, DataError, DivergedError
from fling.utils.streams import torch_stream


def network(bias=True):
    torch.manual_seed(0)
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 40), nn.Sigmoid(), nn.Linear(40, 5, bias=bias))


def pictures(count):
    return (torch.rand(count, 1, 6, 6, generator=torch_stream(7)) * 1.5 - 0.25).clamp(0, 1)


def test_psnr_by_hand():
    errors = torch.tensor([0.1, 0.01, 0]).view(3, 1, 1, 1)
    assert psnr(errors.expand(3, 3, 2, 2), torch.zeros(3, 3, 2, 2)).tolist() == pytest.approx([20, 40, torch.inf])


def test_the_target_is_the_gradient_of_the_hard_label():
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(36, 5)), pictures(1)
    error = (model(x).softmax(1) - F.one_hot(torch.tensor([3]), 5)).detach()
    expected = {'1.weight': error.T @ x.flatten(1), '1.bias': error[0]}
    torch.testing.assert_close(dict(loss_gradient(model, x, torch.tensor([3]))), expected)
    assert model[1].weight.grad is None


@pytest.mark.parametrize('bias', [True, False])
@pytest.mark.parametrize('labels', [[0], [4], [1, 3], [0, 2, 2, 2, 2, 2, 2, 2, 2, 4, 4, 4]])
def test_labels_are_read_off_the_head(bias, labels):
    model = network(bias)
    gradient = loss_gradient(model, pictures(len(labels)), torch.tensor(labels))
    assert recover_labels(model, gradient, torch.rand(8, 1, 6, 6), len(labels)).tolist() == labels


@pytest.mark.parametrize('label', range(5))
def test_one_label_is_exact_though_its_features_point_away_from_the_probes(label):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(6, 4, bias=False), nn.Tanh(), nn.Linear(4, 5, bias=False)), torch.rand(1, 6)
    assert recover_labels(model, loss_gradient(model, x, torch.tensor([label])), -x).tolist() == [label]


def test_a_tied_parameter_is_shared_under_either_name():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight, batch = model[0].weight, (torch.ones(1, 3), torch.tensor([2], dtype=torch.int32))
    with torch.inference_mode():
        gradient = loss_gradient(model, *batch, ['1.weight', '1.bias'])
    assert torch.equal(gradient['1.weight'], loss_gradient(model, *batch)['0.weight'])


@pytest.mark.parametrize('method', ['dlg', 'idlg', 'cosine'])
def test_one_image_is_rebuilt(method):
    audit = audit_leakage(network(), pictures(1), [3], method=method, steps=150)
    assert audit.psnr > 30 and audit.recovered_labels.tolist() == [3]
    assert 0 <= audit.images.min() <= audit.images.max() <= 1


def test_a_normalised_batch_is_rebuilt_paired_and_drawn(tmp_path):
    audit = audit_leakage(network(), pictures(3), [4, 0, 2], normalization={'mean': [0.5], 'std': [0.3]}, steps=200)
    assert audit.psnr.min() > 25 and audit.recovered_labels.tolist() == [4, 0, 2]
    figure = audit.plot(tmp_path / 'audit.png')
    assert [title.get_text()[:7] for title in figure.axes[0].texts] == ['origina'] * 3 + [
        'class 4',
        'class 0',
        'class 2',
    ]
    assert (tmp_path / 'audit.png').read_bytes().startswith(b'\x89PNG')


def test_clipping_does_not_protect_but_noise_does():
    def score(defense):
        return audit_leakage(network(), pictures(1), [3], defense=defense, steps=100).psnr

    assert score(lambda gradient: clip(gradient, 1e-3)) > 30
    assert score(lambda gradient: add_noise(clip(gradient, 1), 1, torch_stream(0))) < 10


def test_a_client_is_audited_on_its_own_pixels_and_on_what_it_shares():
    from fling.component.client import get_client
    from fling.dataset import get_dataset
    from fling.utils import compile_config

    data = {'dataset': 'digits', 'transforms': {'Normalize': {'mean': [0.3], 'std': [0.4]}}}
    args = compile_config({'data': data, 'model': {'name': 'mlp', 'hidden_units': [64]}})
    client = get_client(args, 0, get_dataset(args, train=True))
    client.set_fed_keys(['layers.0.weight', 'layers.0.bias'])
    seen = []
    audit = audit_client(client, defense=lambda gradient: seen.extend(gradient) or gradient, steps=200)
    assert seen == ['layers.0.weight', 'layers.0.bias']
    torch.testing.assert_close(audit.originals[0], get_dataset({'data': {'dataset': 'digits'}}, True)[0]['input'])
    assert audit.psnr > 25


def test_mistakes():
    model, x = network(), pictures(1)
    with pytest.raises(DataError, match='normalization'):
        audit_leakage(model, x - 0.5, [0])
    with pytest.raises(DataError, match='one integer class'):
        audit_leakage(model, x, [0, 1])
    for label in (-1, 5):
        with pytest.raises(DataError, match=f'classes are 0 to 4, not {label}'):
            audit_leakage(model, x, [label])
    with pytest.raises(ConfigError, match='^shape'):
        reconstruct(model, {}, (0, 1, 6, 6))
    with pytest.raises(ConfigError, match="did you mean 'idlg'"):
        audit_leakage(model, x, [0], method='iDLG')
    with pytest.raises(ConfigError, match='no gradient'):
        audit_leakage(model, x, [0], shared=[])
    with pytest.raises(DivergedError, match='norm 0'):
        reconstruct(model, {'3.bias': torch.zeros(5)}, x.shape)
    with pytest.raises(DataError, match=r'shape \[1\], not \[5\]'):
        reconstruct(model, {'3.bias': torch.ones(1)}, x.shape)
    for options, words in [
        (dict(shared=['3.bias', '1.wieght']), "did you mean '1.weight'"),
        (dict(smoothness=torch.nan), 'smoothness'),
        (dict(steps=0.5), 'steps'),
        (dict(normalization={'mean': [0, 0, 0], 'std': 1}), 'for 1 channel'),
        (dict(normalization={'mean': 0, 'std': 0}), 'std above 0'),
        (dict(normalization=(0, 1)), 'should be dict'),
    ]:
        with pytest.raises(ConfigError, match=words):
            audit_leakage(model, x, [0], **options)
