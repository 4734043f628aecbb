"""However clients are stacked, grouped or run one by one, the results are those of a plain loop."""

import math

import pytest
import torch
from torch import float32, int32

import fling.core as fc
from fling.core import CLIENTS, SERVER, folds, interpreter
from fling.core import FederatedType as F


@pytest.fixture(params=[0, 3000, 2**26], ids=['one by one', 'several blocks', 'one block'])
def blocks(request):
    with fc.execution(block_bytes=request.param):
        yield


def test_a_client_of_weight_zero_is_left_out_of_a_mean_whatever_it_holds(blocks):
    mean = fc.federated_computation(fc.federated_mean, F(float32, CLIENTS), F(int32, CLIENTS))
    assert mean([math.nan, 1.0, math.inf, 4.0], [0, 2, 0, 1]) == 2
    assert mean([math.nan, 1.0], [1, 1]).isnan()
    with pytest.raises(fc.CoreValueError, match='total weight is zero'):
        mean([1.0, 2.0], [0, 0])


@pytest.mark.parametrize('width', [3, 200, 2**18], ids=['read as a column', 'stacked', 'never stacked'])
def test_reductions_and_kept_values(blocks, monkeypatch, width):
    monkeypatch.setattr(folds, '_PIECE_BYTES', 8 * 4 * 200)

    @fc.federated_computation(F((float32, [width]), CLIENTS), F(int32, CLIENTS))
    def program(rows, counts):
        centred = fc.federated_map(
            lambda row, top: {'gap': top - row}, [rows, fc.federated_broadcast(fc.federated_max(rows))]
        )
        return fc.federated_mean(rows, counts), fc.federated_sum(centred.gap), centred

    mean, total, centred = program([torch.full([width], float(i)) for i in range(9)], [0, 1, 0, 0, 0, 0, 0, 0, 6])
    assert mean.eq(7).all() and total.eq(36).all() and mean.shape == total.shape == (width,)
    assert all(own['gap'].eq(8 - i).all() for i, own in enumerate(centred)) and len(centred) == 9


def test_results_are_contiguous_and_share_no_memory():
    turn = fc.federated_computation(lambda x: (x, fc.federated_map(torch.t, x)), F((float32, [2, 3]), CLIENTS))
    given = list(torch.arange(18.0).view(3, 2, 3))
    same, turned = turn(given)
    assert all(torch.equal(a.T, b) and b.is_contiguous() for a, b in zip(given, turned, strict=True))
    assert len({tensor.untyped_storage().data_ptr() for tensor in [given[0], *same, *turned]}) == 7


def test_select_shares_the_work_of_a_key_but_never_a_draw(blocks):
    @fc.federated_computation(F((int32, [2]), CLIENTS))
    def program(keys):
        top, base = fc.federated_value(9, SERVER), fc.federated_value(100.0, SERVER)
        functions = lambda x, key: x + key, lambda x, key: torch.rand(())
        return [fc.federated_select(keys, top, base, function) for function in functions]

    fixed, drawn = program([[1, 1], [5, 1], [7, 8]])
    assert fixed == [[101, 101], [105, 101], [107, 108]] and fixed[0][0] is not fixed[0][1]
    assert len({float(draw) for own in drawn for draw in own}) == 6


def test_clients_of_equal_shapes_share_one_call(monkeypatch):
    """A failure to vectorise is caught and ends in a loop, so nothing else would show it."""
    done, vectorised = [], interpreter._vectorised
    monkeypatch.setattr(interpreter, '_vectorised', lambda *args: (vectorised(*args), done.append(args[2]))[0])
    program = fc.federated_computation(lambda x: fc.federated_map(torch.sum, x), F((float32, [None]), CLIENTS))
    assert program([[1.0], [1.0, 2.0], [4.0], [3.0, 4.0], [5.0]]) == [1, 3, 4, 7, 5]
    assert done == [3, 2]


X = torch.arange(1.0, 10).view(3, 3)


def test_results_share_no_memory():
    def body(x):
        new = (x + 1).tanh()
        return new, x * 2, new, new.view(-1), x

    given = X.clone()
    for count in range(1, 6):
        results = fc.torch_computation(lambda x, count=count: body(x)[:count], (float32, [3, 3]))(given)
        assert all(torch.equal(ours, plain) for ours, plain in zip(results, body(X), strict=False))
        assert len({tensor.untyped_storage().data_ptr() for tensor in (given, *results)}) == count + 1
    for reduce in (fc.federated_sum, fc.federated_max, fc.federated_mean):
        for body in (lambda x, f=reduce: f([x, x]), lambda x, f=reduce: [f(x)] * 2):
            results = fc.federated_computation(body, F((float32, [3, 3]), CLIENTS))([given])
            assert len({tensor.untyped_storage().data_ptr() for tensor in (given, *results)}) == 3


def test_a_value_that_is_read_twice_is_not_overwritten():
    def body(x, n):
        twice, viewed = x * 2, x * 3
        return x.neg(), twice.exp() + twice, viewed.t().neg() + viewed, (n + 1).sqrt()

    given = X.clone(), X.int()
    torch.testing.assert_close(fc.torch_computation(body)(*given), body(X, X.int()))
    assert torch.equal(given[0], X)


@pytest.mark.parametrize(
    ('own', 'shared'),
    [(X, X), (X, X[0]), (X[0], X), (X[0, 0], X[0]), (X[0, 0], X[0, 0]), (X[0, 0], X[0, 0].double() / 3)],
)
@pytest.mark.parametrize('body', [lambda x, s: x * s + x, lambda x, s: (x - s, s * s)])
def test_broadcasting_never_mixes_clients(own, shared, body):
    types = F((own.dtype, own.shape), CLIENTS), F((shared.dtype, shared.shape), CLIENTS, all_equal=True)
    program = fc.federated_computation(lambda x, s: fc.federated_map(body, [x, s]), *types)
    rows = [own, own + 1, own * 3]
    torch.testing.assert_close(program(rows, shared), [body(row, shared) for row in rows], rtol=0, atol=0)


@pytest.mark.parametrize('odd', [torch.ones(2).half(), torch.ones(3), torch.ones(0), 1.0, None, 'ab'])
def test_one_odd_client_among_many_is_named(odd):
    total = fc.federated_computation(lambda x: fc.federated_sum(x), F((float32, [2]), CLIENTS))
    rows = [torch.ones(2, requires_grad=True)] * 1100
    assert total(rows).tolist() == [1100, 1100] and not total(rows).requires_grad
    with pytest.raises(fc.CoreTypeError, match='client 1100'):
        total([*rows, odd])


@pytest.mark.parametrize(('dtype', 'odd'), [(int32, 2**31), (int32, 1.0), (float32, 1e39), (float32, None)])
def test_one_odd_number_is_named(dtype, odd):
    total = fc.federated_computation(lambda x: fc.federated_sum(x), F(dtype, CLIENTS))
    with pytest.raises(fc.CoreTypeError, match='client 1'):
        total([1 if dtype is int32 else 1.0, odd])


def test_the_users_own_code_can_take_gradients():
    def slope(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(x * x, x)[0]

    class Slopes:
        def __iter__(self):
            yield slope(torch.tensor(3.0))

    assert fc.federated_computation(lambda s: fc.sequence_sum(s), fc.SequenceType(float32))(Slopes()) == 6
    eager, floats = fc.eager_computation(slope, float32, result=float32), F(float32, CLIENTS)
    assert fc.federated_computation(lambda x: fc.federated_map(eager, x), floats)([3.0]) == [6]
    given = fc.federated_computation(fc.federated_map, eager.type_signature, floats)
    assert given(eager, [3.0]) == [6] and given(fc.torch_computation(torch.neg, float32), [3.0]) == [-3]
    total, seen = fc.federated_computation(lambda x: fc.federated_sum(x), floats), []
    with fc.execution(observer=lambda event: seen.append(slope(event.output))):
        assert slope(total([3.0])) == 6 and seen == [6]


def test_torchs_default_device_plays_no_part(blocks):
    @fc.federated_computation(F(float32, CLIENTS), F((int32, [1]), CLIENTS), fc.SequenceType(float32))
    def program(x, keys, sequence):
        mean = fc.federated_mean(fc.federated_map(lambda own: own + torch.ones(()), x))
        return (
            mean,
            fc.federated_select(keys, fc.federated_value(9, SERVER), mean, lambda base, key: base + key),
            fc.sequence_sum(sequence),
        )

    with torch.device('meta'):
        results = program([1.0, 3.0], [[1], [2]], [1, 2.0])
    assert results == (3, [[4], [5]], 3)
