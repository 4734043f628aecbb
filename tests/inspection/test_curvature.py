import pytest
import torch
import torch.nn.functional as F
from torch import nn

from fling.analysis.inspection import curvature_by_layer, hessian_eigenvalues
from fling.analysis.inspection.curvature import top_eigenpairs
from fling.model import get_model
from fling.utils.errors import ConfigError, DataError, DivergedError


@pytest.fixture
def net():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Dropout(), nn.Linear(6, 3)).double()
    return model, (torch.randn(20, 4).double(), torch.randint(3, (20,)))


def exact_hessian(model, x, y):
    def loss(flat):
        w1, b1, w2, b2 = flat.split([24, 6, 18, 3])
        return F.cross_entropy(torch.tanh(x @ w1.view(6, 4).T + b1) @ w2.view(3, 6).T + b2, y)

    return torch.autograd.functional.hessian(loss, nn.utils.parameters_to_vector(model.parameters()).detach())


def test_eigenpairs_are_the_exact_hessian_s_over_uneven_batches(net):
    model, (x, y) = net
    hessian = exact_hessian(model, x, y)
    found = hessian_eigenvalues(model, [(x[:3], y[:3]), {'input': x[3:], 'class_id': y[3:]}], 3, tolerance=1e-8)
    assert found.values == pytest.approx(torch.linalg.eigvalsh(hessian).flip(0)[:3].tolist())
    for value, vector in zip(found.values, found.vectors, strict=True):
        flat = torch.cat([part.flatten() for part in vector.values()])
        assert flat.norm().item() == pytest.approx(1)
        torch.testing.assert_close(hessian @ flat, value * flat)
    assert model.training and all(p.grad is None and p.requires_grad for p in model.parameters())


def test_a_layer_s_curvature_is_its_block_without_cross_terms(net):
    model, data = net
    hessian = exact_hessian(model, *data)
    first, last = (torch.linalg.eigvalsh(block)[-1].item() for block in (hessian[:30, :30], hessian[30:, 30:]))
    assert curvature_by_layer(model, data) == pytest.approx({'0': first, '3': last}, rel=1e-4)
    assert hessian_eigenvalues(model, data, layer='0').values == pytest.approx([first], rel=1e-4)


@pytest.mark.parametrize('k', [3, 40])
def test_repeated_eigenvalues_count_twice_and_a_large_negative_one_is_not_the_top(k):
    diagonal = torch.tensor([5.0, 5, -90, *torch.linspace(-1, 2, 37)])
    found = hessian_eigenvalues(
        nn.Linear(40, 1, bias=False),
        (torch.eye(40), diagonal[:, None]),
        k,
        loss=lambda output, scale: (scale * output**2).sum() / 2,
        tolerance=1e-6,
    )
    assert found.values == pytest.approx(diagonal.sort(descending=True).values[:k].tolist(), abs=1e-4)


@pytest.mark.parametrize(('scale', 'dtype'), [(1e-25, torch.float32), (1e22, torch.float32), (1, torch.bfloat16)])
def test_neither_scale_nor_half_precision_nor_inference_mode_changes_the_result(net, scale, dtype):
    model, (x, y) = net
    model.to(dtype)
    with torch.inference_mode():
        found = hessian_eigenvalues(model, (x, y), 2, loss=lambda output, y: F.cross_entropy(output, y) * scale)
    exact = torch.linalg.eigvalsh(exact_hessian(model.double(), x, y)).flip(0)[:2]
    assert [value / scale for value in found.values] == pytest.approx(exact.tolist(), rel=1e-4)


def test_a_flat_loss_has_no_curvature():
    data = torch.ones(2, 3), torch.ones(2)
    assert hessian_eigenvalues(nn.Linear(3, 1), data, loss=lambda output, _: output.mean()).values == [0]


@pytest.mark.parametrize('name', ['gpt', 'transformer_classifier', 'char_lstm'])
def test_text_models_have_a_second_derivative(name):
    torch.manual_seed(0)
    model = get_model({'model': {'name': name, 'vocab_size': 9, 'class_number': 3, 'hidden_dim': 4, 'n_layers': 1}})
    x, y = torch.randint(1, 9, (6, 4)), torch.randint(3, (6,))
    found = hessian_eigenvalues(model, (x, y))
    centre = {key: tensor.clone() for key, tensor in model.double().eval().state_dict().items()}

    def loss(step):
        model.load_state_dict({key: tensor + step * found.vectors[0][key].double() for key, tensor in centre.items()})
        return F.cross_entropy(model(x), y).item()

    assert found.values[0] == pytest.approx((loss(1e-5) - 2 * loss(0) + loss(-1e-5)) / 1e-10, rel=1e-2)


def test_stopping_early_is_announced_and_the_error_bounds_it(net, capsys):
    model, data = net
    found = hessian_eigenvalues(model, data, iterations=3)
    assert 'still uncertain' in capsys.readouterr().err
    assert (torch.linalg.eigvalsh(exact_hessian(model, *data)) - found.values[0]).abs().min() <= found.errors[0]


def test_mistakes(net):
    model, (x, y) = net
    with pytest.raises(ConfigError, match="no layer 'fc'"):
        hessian_eigenvalues(model, (x, y), layer='fc')
    with pytest.raises(ConfigError, match='over 0 parameters'):
        hessian_eigenvalues(model, (x, y), layer='1')
    with pytest.raises(DataError, match='no samples'):
        hessian_eigenvalues(model, (x[:0], y[:0]))
    with pytest.raises(DivergedError):
        hessian_eigenvalues(model, (x * torch.nan, y))
    for key, value in (('tolerance', torch.nan), ('iterations', 0), ('k', 10**6), ('k', 1.5)):
        with pytest.raises(ConfigError, match=f'^{key}: should be'):
            hessian_eigenvalues(model, (x, y), **{key: value})


def test_graphs_are_kept_only_within_their_budget_and_change_nothing(net, monkeypatch):
    model, (x, y) = net
    batches, passes = [(x[:10], y[:10]), (x[10:], y[10:])], []
    model.register_forward_hook(lambda *_: passes.append(None))
    kept = hessian_eigenvalues(model, batches, 2)
    assert len(passes) == 2
    monkeypatch.setattr('fling.analysis.inspection.curvature.GRAPH_BYTES', 1000)
    assert hessian_eigenvalues(model, batches, 2).values == kept.values and len(passes) > 10


def top_of(diagonal, k, tolerance):
    start = torch.randn(k, len(diagonal), generator=torch.Generator().manual_seed(0))
    return top_eigenpairs(lambda rows: rows * diagonal, start, tolerance, 200)


@pytest.mark.parametrize('top', [[7, 7, 7, 7, 7], [9, 7, 7, 7, 5], [9, 8, 7, 7, 7], [7, 7, 6, 5, 4], [9, 8, 7, 6, 6]])
@pytest.mark.parametrize('rest', [torch.zeros(300), torch.linspace(-8, 3, 300)])
def test_every_copy_of_an_eigenvalue_is_found(top, rest):
    diagonal = torch.cat([torch.tensor(top), rest])
    values, vectors, errors = top_of(diagonal, 5, 1e-3)
    assert values.tolist() == pytest.approx(top, abs=0.01)
    torch.testing.assert_close(vectors @ vectors.T, torch.eye(5))
    assert ((vectors * (diagonal - values[:, None])).norm(dim=1) <= 1.05 * errors).all()


def test_float32_finds_close_eigenvalues_among_a_million():
    diagonal = torch.cat([torch.tensor([3, 2.9]), torch.linspace(-1, 1, 10**6)])
    values, vectors, _ = top_of(diagonal, 2, 1e-4)
    assert values.tolist() == pytest.approx([3, 2.9], rel=1e-5)
    torch.testing.assert_close(vectors[:, :2].abs(), torch.eye(2), atol=1e-2, rtol=0)
