"""Each operator's result, and how the executor gets there."""

import gc
import weakref

import pytest
import torch
from torch import float32, int32
from torch.utils._python_dispatch import TorchDispatchMode

import fling.core as fc
from fling.core import CLIENTS, SERVER, SequenceType, federated_computation, torch_computation
from fling.core import FederatedType as F

FLOATS, INTS = F(float32, CLIENTS), F(int32, CLIENTS)
VECTORS = F((float32, [None]), CLIENTS)


@pytest.fixture(params=[0, 150, 2**26], ids=['one by one', 'small blocks', 'one block'])
def blocks(request):
    with fc.execution(block_bytes=request.param):
        yield


def test_placing_and_zipping(blocks):
    @federated_computation(F(int32, SERVER), FLOATS)
    def program(s, c):
        sent = fc.federated_broadcast(s)
        return (
            fc.federated_zip({'a': sent, 'b': [c, fc.federated_value('x', CLIENTS)]}),
            fc.federated_zip([sent]),
            fc.federated_zip([s, fc.federated_eval(lambda: 2, SERVER)]),
            fc.federated_map(torch.neg, sent),
            fc.federated_apply(torch.neg, s),
        )

    assert str(program.type_signature.result) == (
        '<{<a=int32,b=<float32,str>>}@CLIENTS,{<int32>}@CLIENTS,<int32,int32>@SERVER,{int32}@CLIENTS,int32@SERVER>'
    )
    zipped = [{'a': 7, 'b': [1, 'x']}, {'a': 7, 'b': [2, 'x']}]
    assert program(7, [1.0, 2.0]) == (zipped, [[7], [7]], [7, 2], [-7, -7], -7)


def test_entrywise_reductions(blocks):
    @federated_computation(F({'n': int32, 'v': (float32, [2])}, CLIENTS))
    def program(x):
        return fc.federated_sum(x), fc.federated_min(x), fc.federated_max(x), fc.federated_average(x.v, x.n)

    total, low, high, mean = program([(n, [n, -1.0]) for n in (3, 1, 4, 2)])
    assert total['n'].dtype == int32
    assert [(r['n'], r['v'].tolist()) for r in (total, low, high)] == [(10, [10, -4]), (1, [1, -1]), (4, [4, -1])]
    assert mean.tolist() == [3, -1]


def test_sums_do_not_lose_small_terms(blocks):
    program = federated_computation(lambda x: (fc.federated_sum(x), fc.federated_mean(x)), FLOATS)
    assert program([1e8, 1.0, 1.0, -1e8]) == (2, 0.5)


def test_no_clients():
    assert federated_computation(lambda x: fc.federated_sum([x, x]), INTS)([]) == [0, 0]
    assert federated_computation(lambda x: fc.federated_secure_sum(x, 3), INTS)([]) == 0
    assert (
        federated_computation(lambda x: fc.federated_aggregate(x, 5, torch.add, torch.add, torch.neg), INTS)([]) == -5
    )
    assert federated_computation(lambda x: (fc.federated_collect(x), fc.federated_map(torch.neg, x)), INTS)([]) == (
        [],
        [],
    )
    for operator in (fc.federated_mean, fc.federated_min, fc.federated_max):
        with pytest.raises(ValueError, match='no clients'):
            federated_computation(lambda x, operator=operator: operator(x), FLOATS)([])


def test_means_that_do_not_exist(blocks):
    with pytest.raises(ValueError, match=r'test_operators\.py:\d+.*total weight is zero'):
        federated_computation(lambda x, w: fc.federated_mean(x, w), FLOATS, INTS)([1.0, 2.0], [0, 0])
    with pytest.raises(ValueError, match=r'shape \[1\] on client 2, but \[2\]'):
        federated_computation(lambda x: fc.federated_mean(x), VECTORS)([[1, 2], [1, 2], [1]])


def test_aggregate_and_reduce(blocks):
    @federated_computation(INTS)
    def program(x):
        mean = fc.federated_aggregate(
            x,
            {'total': 0, 'count': 0},
            lambda s, v: {'count': s.count + 1, 'total': s.total + v},
            lambda a, b: (a.total + b.total, a.count + b.count),
            lambda s: s.total / s.count,
        )
        wrong_merge = fc.federated_aggregate(x, 0, torch.add, lambda a, b: a * 0 - 1, lambda s: s)
        return mean, wrong_merge, fc.federated_reduce(x, 0, lambda s, v: (10 * s + v) % 1000)

    assert program([4]) == (4, 4, 4)
    assert program([1, 2]) == (1.5, -1, 12)
    assert program([n % 10 for n in range(1, 24)]) == (torch.tensor(96 / 23), -1, 123)


def test_secure_sums(blocks):
    bounded = federated_computation(lambda x: fc.federated_secure_sum({'a': x, 'b': x}, {'b': 4, 'a': 9}), INTS)
    assert bounded([4, 0, 3]) == {'a': 7, 'b': 7}
    bits = federated_computation(lambda x: fc.federated_secure_sum_bitwidth(x, 2), INTS)
    assert bits([3, 3, 3]) == 9
    for program, values in ((bounded, [1, 5]), (bounded, [1, -1]), (bits, [3, 4])):
        with pytest.raises(ValueError, match=f'input {values[1]} on client 1 is outside'):
            program(values)
    for dtype, top in ((torch.uint8, 255), (torch.int64, 2**63 - 1)):
        wide = federated_computation(lambda x, top=top: fc.federated_secure_sum(x, top), F(dtype, CLIENTS))
        assert wide([top - 1, 1]).item() == top
        with pytest.raises(ValueError, match='does not fit'):
            wide([top, top, top])


@pytest.mark.parametrize('operator', [fc.federated_select, fc.federated_secure_select])
def test_select(operator, blocks):
    @federated_computation(F((int32, [2]), CLIENTS), F((float32, [4]), SERVER))
    def rows(keys, table):
        return operator(keys, fc.federated_value(2, SERVER), table, lambda t, key: t[key.long()])

    assert str(rows.type_signature.result) == '{float32*}@CLIENTS'
    assert rows([[2, 0], [1, 1]], [10, 11, 12, 13]) == [[12, 10], [11, 11]]
    with pytest.raises(ValueError, match='key 3 on client 1'):
        rows([[2, 0], [1, 3]], [10, 11, 12, 13])


def test_sequence_operators_on_clients_of_unequal_length(blocks):
    @federated_computation(F(SequenceType(int32), CLIENTS), INTS)
    def program(sequences, start):
        doubled = fc.sequence_map(lambda x: 2 * x, sequences)
        digits = fc.sequence_reduce(sequences, start, lambda s, x: 10 * s + x)
        at_server = fc.sequence_sum(fc.sequence_map(torch.neg, fc.federated_collect(start)))
        return doubled, fc.sequence_sum(fc.sequence_map(torch.neg, doubled)), digits, at_server

    result = program([[1, 2], [], [3, 4, 5], [6], [7, 8, 9]], [1, 2, 3, 4, 5])
    doubled = [[2, 4], [], [6, 8, 10], [12], [14, 16, 18]]
    assert result == (doubled, [-6, 0, -24, -12, -48], [112, 2, 3345, 46, 5789], -15)


def test_captured_values_follow_their_clients_as_others_finish(blocks):
    scaled = torch_computation(
        lambda k, s: s.map(lambda v: k * v.sum()).reduce(k, lambda t, x: t + k * x),
        float32,
        SequenceType(VECTORS.member),
    )
    program = federated_computation(lambda x: fc.federated_map(scaled, x), F(scaled.type_signature.parameter, CLIENTS))
    assert program([(1, [[1]]), (2, [[1, 1], [2]]), (3, []), (4, [[1], [2], [3, 4]])]) == [2, 18, 3, 164]


def test_a_result_used_twice_is_computed_once(blocks):
    calls = []
    noted = fc.eager_computation(lambda x: calls.append(x.item()) or x, float32, result=float32)

    @federated_computation(FLOATS, SequenceType(float32))
    def program(x, sequence):
        values = fc.federated_map(noted, x)
        centred = fc.federated_map(lambda v, m: v - m, [values, fc.federated_broadcast(fc.federated_mean(values))])
        mapped = fc.sequence_map(noted, sequence)
        return fc.federated_max(centred), fc.sequence_sum(mapped), fc.sequence_sum(mapped)

    assert program([1.0, 2.0, 6.0], [7.0]) == (3, 7, 7)
    assert sorted(calls) == [1, 2, 6, 7]


def test_clients_share_no_storage_with_each_other_or_the_arguments(blocks):
    @federated_computation(F((float32, [2]), SERVER), FLOATS)
    def program(model, x):
        sent = fc.federated_broadcast(model)
        return fc.federated_map(lambda m: m, sent), fc.federated_map(lambda m, v: m.add_(v), [sent, x])

    model = torch.zeros(2)
    copies, changed = program(model, [1.0, 2.0])
    assert len({tensor.untyped_storage().data_ptr() for tensor in (model, *copies, *changed)}) == 5
    assert [tensor.tolist() for tensor in (model, *changed)] == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize('draw', [lambda: torch.rand(40), lambda: torch.nn.functional.dropout(torch.ones(40))])
def test_randomness_is_fresh_and_repeatable(draw, blocks):
    program = federated_computation(lambda: fc.federated_eval(draw, CLIENTS))

    def two_calls(seed):
        with fc.execution(num_clients=3, generator=torch.Generator().manual_seed(seed)):
            return torch.stack(program() + program())

    state = torch.get_rng_state()
    assert len(two_calls(0).unique(dim=0)) == 6
    assert torch.equal(two_calls(0), two_calls(0)) and not torch.equal(two_calls(0), two_calls(1))
    assert torch.equal(torch.get_rng_state(), state)


def test_a_failure_names_the_client_and_the_defining_line(blocks):
    table = torch.eye(3)
    for look_up in (lambda i, t: t[i], torch.nn.functional.embedding):
        body = torch_computation(lambda i, k, look_up=look_up: look_up(i, k * table), (int32, [1]), float32)
        program = federated_computation(
            lambda x, body=body: fc.federated_map(body, x), F(body.type_signature.parameter, CLIENTS)
        )
        with pytest.raises(fc.ExecutionError, match=r'test_operators\.py:\d+ failed on client 1: IndexError'):
            program([([0], 1), ([3], 1), ([1], 1)])


def test_the_observer_sees_every_operator(blocks):
    program = federated_computation(lambda x: fc.federated_broadcast(fc.federated_sum(fc.federated_map(abs, x))), INTS)
    events = []
    with fc.execution(observer=events.append):
        assert program([-1, 2]) == 3
    assert [(event.operator, event.inputs[-1], event.output) for event in events] == [
        ('federated_map', [-1, 2], [1, 2]),
        ('federated_sum', [1, 2], 3),
        ('federated_broadcast', 3, 3),
    ]
    assert events[0].where.startswith('test_operators.py:')


class Watch(TorchDispatchMode):
    """Notes the shape of each result of ``sin``, and the most bytes of those results that were alive at once."""

    def __init__(self):
        super().__init__()
        self.shapes, self.results, self.peak = [], [], 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if func is torch.ops.aten.sin.default:
            self.shapes.append(tuple(result.shape))
            self.results.append((weakref.ref(result.untyped_storage()), result.nbytes))
            self.peak = max(self.peak, sum(size for storage, size in self.results if storage() is not None))
        return result


def test_clients_of_equal_shape_run_in_one_call():
    program = federated_computation(lambda x: fc.federated_map(torch.sin, x), VECTORS)
    with Watch() as watch:
        program([torch.zeros(size) for size in (2, 3, 2, 2, 3)])
    assert watch.shapes == [(3, 2), (2, 3)]


def test_results_are_folded_as_they_come(request):
    gc.disable()  # A block must be freed when it ends, not whenever the collector next runs.
    request.addfinalizer(gc.enable)
    update = torch_computation(lambda x: {'model': x.expand(1000).sin(), 'weight': x}, float32)
    train = federated_computation(lambda x: fc.federated_map(update, x), FLOATS)

    @federated_computation(FLOATS)
    def program(x):
        out = train(x)
        return fc.federated_mean(out.model, out.weight), fc.federated_max(out.model)

    with fc.execution(block_bytes=400_000), Watch() as watch:
        assert program([1.0] * 1000)[0][0].item() == pytest.approx(0.841471)
    assert sum(size for _, size in watch.results) == 1000 * 4000
    assert 4000 < watch.peak <= 20 * 4000


def test_sequences_are_streamed():
    order = []

    class Source:
        def __iter__(self):
            for number in range(3):
                order.append('read')
                yield number

    use = fc.eager_computation(lambda s, x: order.append('use') or s + x, int32, int32, result=int32)
    program = federated_computation(
        lambda s: fc.sequence_reduce(fc.sequence_map(torch.neg, s), 0, use), SequenceType(int32)
    )
    assert program(Source()) == -3
    assert order == ['read', 'use'] * 3


def test_processes():
    start = federated_computation(lambda: fc.federated_value(0, SERVER))

    @federated_computation(F(int32, SERVER), FLOATS)
    def step(state, values):
        rounds = fc.federated_map(lambda n: n + 1, state)
        return {'state': rounds, 'result': fc.federated_sum(values), 'measurements': fc.federated_value((), SERVER)}

    for kind in (fc.IterativeProcess, fc.MeasuredProcess, fc.AggregationProcess):
        process = kind(start, step)
        assert str(process.state_type) == 'int32@SERVER'
        assert process.next(process.initialize(), [1.0, 2.0]) == {'state': 1, 'result': 3, 'measurements': ()}
    pair = fc.IterativeProcess(
        torch_computation(lambda: (0, 1)), torch_computation(lambda a, b: (b, a + b), int32, int32)
    )
    assert pair.next(pair.next(pair.initialize())) == (1, 2)


def test_collected_structs_are_stacked_and_listed_in_order(blocks):
    @federated_computation(FLOATS, INTS)
    def program(x, n):
        everyone = fc.federated_collect({'x': x, 'n': n})
        return everyone, fc.federated_map(lambda rows: rows.stack(), everyone)

    rows, stacked = program([number / 2 for number in range(70)], list(range(70)))
    assert rows == [{'x': number / 2, 'n': number} for number in range(70)]
    assert stacked['n'].tolist() == (2 * stacked['x']).tolist() == list(range(70))
