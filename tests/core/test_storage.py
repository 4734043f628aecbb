"""Saved programs give the same results, and bad files are refused."""

import collections
import copy
import hashlib
import json
import pickle
import random
import struct

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import float32, int32

import fling.core as fc
from fling.core import CLIENTS, SERVER, codec
from fling.core import FederatedType as F
from fling.core.types import DTYPES
from fling.utils.errors import DataError, FlingError

FLOATS = F(float32, CLIENTS)


def reloaded(computation, folder):
    fc.save(computation, folder / 'program.fc')
    return fc.load(folder / 'program.fc')


def write(path, nodes, tensors=b'', version=1):
    """A file laid out as the reference describes it."""
    program = nodes if isinstance(nodes, bytes) else json.dumps({'nodes': nodes}).encode()
    lengths = struct.pack('<IQQ', version, len(program), len(tensors))
    path.write_bytes(b'FLINGFC\n' + lengths + hashlib.sha256(program + tensors).digest() + program + tensors)
    return path


@pytest.fixture(scope='module')
def sample(tmp_path_factory):
    """The bytes, nodes and constants of a program with a constant, a capture and an aggregation."""

    @fc.federated_computation(float32, FLOATS)
    def program(scale, values):
        return {'mean': fc.federated_mean(fc.federated_map(lambda x: x * scale + torch.tensor(1.0), values))}

    path = tmp_path_factory.mktemp('sample') / 'sample.fc'
    fc.save(program, path)
    content = path.read_bytes()
    end = 60 + int.from_bytes(content[12:20], 'little')
    return content, json.loads(content[60:end])['nodes'], content[end:]


def broadcast_of(aggregate):
    return lambda v, k: fc.federated_map(lambda x, s: x - s, [v, fc.federated_broadcast(aggregate(v))])


STAGES = {
    'scale': (lambda v, k: fc.federated_map(lambda x: x * k, v), lambda xs, k: [x * k for x in xs]),
    'clamp': (
        lambda v, k: fc.federated_map(lambda x: x.clamp(-float('inf'), 2.0), v),
        lambda xs, k: [min(x, 2) for x in xs],
    ),
    'max': (broadcast_of(fc.federated_max), lambda xs, k: [x - max(xs) for x in xs]),
    'collect': (
        broadcast_of(lambda v: fc.sequence_sum(fc.federated_collect(v))),
        lambda xs, k: [x - sum(xs) for x in xs],
    ),
    'aggregate': (
        broadcast_of(lambda v: fc.federated_aggregate(v, 0.0, torch.add, torch.add, torch.neg)),
        lambda xs, k: [x + sum(xs) for x in xs],
    ),
    'slice': (lambda v, k: fc.federated_zip({'a': fc.federated_value(k, CLIENTS), 'b': v})[1:].b, lambda xs, k: xs),
    'nested': (
        lambda v, k: fc.federated_computation(lambda w: fc.federated_map(lambda x: x + k, w))(v),
        lambda xs, k: [x + k for x in xs],
    ),
}


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(list(STAGES)), max_size=4), st.lists(st.integers(-9, 9), min_size=1, max_size=5))
def test_random_programs_survive_saving(tmp_path_factory, stages, values):
    @fc.federated_computation(FLOATS, float32)
    def program(v, k):
        for name in stages:
            v = STAGES[name][0](v, k)
        return v

    folder, expected = tmp_path_factory.getbasetemp(), values
    for name in stages:
        expected = STAGES[name][1](expected, 3)
    loaded = reloaded(program, folder)
    first = (folder / 'program.fc').read_bytes()
    assert loaded.type_signature == program.type_signature and str(loaded) == str(program)
    assert loaded(values, k=3) == program(values, 3) == expected
    fc.save(loaded, folder / 'program.fc')
    assert (folder / 'program.fc').read_bytes() == first


def test_constants_of_every_dtype_and_containers(tmp_path):
    tensors = [torch.arange(6).to(dtype).reshape(2, 3).T for dtype in DTYPES.values() if dtype is not str]
    tensors += [torch.empty(0, 2), torch.tensor(float('nan'))]
    Pair = collections.namedtuple('Pair', 'text ordered')
    program = fc.federated_computation(lambda: (tensors, Pair('é"\n', collections.OrderedDict(a=1))))
    loaded, pair = reloaded(program, tmp_path)()
    torch.testing.assert_close(loaded, tensors, equal_nan=True, rtol=0, atol=0)
    assert pair.text == pair[0] == 'é"\n' and type(pair.ordered) is collections.OrderedDict


def test_loaded_programs_compose_and_differentiate(tmp_path):
    cube = reloaded(fc.torch_computation(lambda x: x**3, float32), tmp_path)
    slopes = fc.federated_computation(lambda v: fc.federated_map(lambda x: torch.func.grad(cube)(x), v), FLOATS)
    assert reloaded(slopes, tmp_path)([1.0, 2.0]) == [3, 12]


def test_what_cannot_be_saved_leaves_the_old_file(tmp_path):
    path = tmp_path / 'program.fc'
    path.write_bytes(b'old')
    eager = fc.eager_computation(lambda x: x, int32, result=int32)
    for computation, message in (
        (fc.federated_computation(lambda x: fc.federated_map(eager, x), F(int32, SERVER)), 'eager computation'),
        (fc.torch_computation(lambda x: x), 'declared types'),
        (fc.torch_computation(lambda x: x.matrix_exp(), (float32, [2, 2])), 'aten.linalg_matrix_exp'),
    ):
        with pytest.raises(TypeError, match=message):
            fc.save(computation, path)
    assert path.read_bytes() == b'old' and list(tmp_path.iterdir()) == [path]
    with pytest.raises(DataError, match='cannot write'):
        fc.save(fc.federated_computation(lambda: 1), tmp_path / 'missing' / 'program.fc')


def test_the_documented_layout_loads(sample, tmp_path):
    assert fc.load(write(tmp_path / 'f', *sample[1:]))(2.0, [1.0, 3.0]) == {'mean': 5}


def test_damaged_files(sample, tmp_path):
    content, path = sample[0], tmp_path / 'f'
    flipped = [content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :] for at in range(0, len(content), 7)]
    for damaged in (b'', content[:30], content[:-1], content + b'\n', content.replace(b'\n', b'\r\n'), *flipped):
        path.write_bytes(damaged)
        with pytest.raises(DataError, match='damaged|not a computation|version|at most'):
            fc.load(path)
    torch.save({}, path)
    with pytest.raises(DataError, match='not a computation written by'):
        fc.load(path)
    with pytest.raises(DataError, match='cannot read'):
        fc.load(tmp_path / 'missing')
    with pytest.raises(DataError, match='version 2, but this fling reads version 1'):
        fc.load(write(path, *sample[1:], version=2))


def first(nodes, op):
    return next(node for node in nodes if node['op'] == op)


@pytest.mark.parametrize(
    'name',
    [
        'aten.from_file.default',
        'aten._print.default',
        'aten.set_.source_Storage',
        'aten.resize_.default',
        'aten.mul.left_t',
        'aten.add.__class__',
        'aten.__class__.mro',
        'aten.name.upper',
        'prims.add.default',
        'builtins.eval',
    ],
)
def test_forbidden_operators(sample, tmp_path, name):
    nodes = copy.deepcopy(sample[1])
    first(nodes, 'kernel')['attribute']['steps'][0][0] = name
    with pytest.raises(DataError, match=f"operator '{name}' is not allowed"):
        fc.load(write(tmp_path / 'f', nodes, sample[2]))


@pytest.mark.parametrize(
    ('op', 'change', 'message'),
    [
        ('federated_mean', {'op': 'federated_broadcast'}, 'expected a value at SERVER'),
        ('federated_mean', {'op': 'eager'}, 'not allowed'),
        ('federated_mean', {'inputs': [99]}, '99 is not a number'),
        ('federated_mean', {'inputs': [-1]}, '-1 is not a number'),
        ('federated_mean', {'scope': 99}, 'outside its function'),
        ('literal', {'attribute': [['tensor', 'float32', [10**12]], 0]}, 'outside its place'),
        ('literal', {'attribute': [['tensor', 'int32', []], 0]}, 'expected float32, got int32'),
        ('literal', {'attribute': [['tensor', 'float32', [1] * 65], 0]}, '64 axes'),
    ],
)
def test_types_and_structure_are_checked_again(sample, tmp_path, op, change, message):
    nodes = copy.deepcopy(sample[1])
    first(nodes, op).update(change)
    with pytest.raises(DataError, match=message):
        fc.load(write(tmp_path / 'f', nodes, sample[2]))


def test_a_kernel_is_held_to_its_declared_types_and_cannot_change_arguments(sample, tmp_path):
    nodes, scale = copy.deepcopy(sample[1]), torch.tensor(2.0)
    steps = first(nodes, 'kernel')['attribute']['steps']
    steps[0][:2] = 'aten.mul_.Tensor', steps[0][1][::-1]
    assert fc.load(write(tmp_path / 'f', nodes, sample[2]))(scale, [3.0]) == {'mean': 7} and scale == 2
    steps[-1][0] = 'aten.gt.Tensor'
    with pytest.raises(fc.ExecutionError, match='traced as float32 came out as torch.bool'):
        fc.load(write(tmp_path / 'f', nodes, sample[2]))(2.0, [1.0])


def test_limits(sample, tmp_path, monkeypatch):
    def node(op, attribute, *inputs):
        return {'op': op, 'attribute': attribute, 'inputs': inputs, 'scope': 1, 'where': ''}

    path, deep = tmp_path / 'f', ['tensor', 'bool', []]
    scalar = node('parameter', deep)
    for _ in range(40):
        deep = ['struct', [None], None, [deep]]
    for nodes, message in (
        (b'[' * 100_000, 'nests too deeply'),
        ([node('parameter', deep)], 'more than 32 deep'),
        ([scalar, *(node('struct', [[None, None], None], i, i) for i in range(30))], '100000 parts'),
        ([0] * 200_001, '200000 nodes'),
    ):
        with pytest.raises(DataError, match=message):
            fc.load(write(path, nodes))
    path.write_bytes(struct.pack('<8sIQQ32x', b'FLINGFC\n', 1, 2**25 + 1, 0))
    with pytest.raises(DataError, match='32 MiB'):
        fc.load(path)
    for limit, message in (('MAX_TYPE_PARTS', 'types to check'), ('MAX_STEPS', 'tensor operations')):
        with monkeypatch.context() as patch, pytest.raises(DataError, match=message):
            patch.setattr(codec, limit, 1)
            fc.load(write(path, *sample[1:]))


def test_any_altered_program_is_refused_or_runs_or_fails_cleanly(sample, tmp_path):
    def places(item):
        for key in item if isinstance(item, dict) else range(len(item)):
            yield item, key
            if isinstance(item[key], dict | list):
                yield from places(item[key])

    chance, refused = random.Random(0), 0
    for _ in range(600):
        nodes = copy.deepcopy(sample[1])
        holder, key = chance.choice(list(places(nodes)))
        holder[key] = chance.choice([None, True, -1, 0, 1, 2, 5, 1.5, 'x', 'struct', [], [0], {}, {'slot': 0}])
        try:
            loaded = fc.load(write(tmp_path / 'f', nodes, sample[2]))
        except DataError:
            refused += 1
            continue
        try:
            assert str(loaded)
            loaded(2.0, [1.0, 3.0])
        except FlingError:
            pass
    assert 300 < refused < 600


def test_a_loaded_program_can_be_pickled_after_it_has_run(sample, tmp_path):
    program = fc.load(write(tmp_path / 'f', *sample[1:]))
    assert program(2.0, [1.0, 3.0]) == pickle.loads(pickle.dumps(program))(2.0, [1.0, 3.0]) == {'mean': 5}


def test_a_constant_of_one_entry_from_a_column_is_saved(tmp_path):
    entry = torch.arange(6.0).view(2, 3)[1:, 2]
    assert reloaded(fc.federated_computation(lambda: entry), tmp_path)().tolist() == [5]
