"""Computations saved in format 1 load, and give the values worked out here by hand."""

import collections
import json
import zipfile
from pathlib import Path

import pytest
import torch

import fling.core as fc
from fling.core.rules import OPERATIONS
from fling.utils.weights import Weights


@pytest.fixture(scope='module')
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp('computations')
    with zipfile.ZipFile(Path(__file__).with_name('computations-1.zip')) as archive:
        archive.extractall(folder)
    return list(folder.iterdir())


@pytest.fixture(scope='module')
def stored(files):
    return {path.stem: fc.load(path) for path in files}


def test_the_files_hold_every_operation_that_can_be_saved(files):
    contents = [path.read_bytes() for path in files]
    programs = [json.loads(content[60 : 60 + int.from_bytes(content[12:20], 'little')]) for content in contents]
    assert {node['op'] for program in programs for node in program['nodes']} == OPERATIONS - {'eager'}


def test_aggregations(stored):
    expected = dict(sum=8, mean=3, weighted=35 / 8, min=1, max=5, secure=8, bits=8, digits=125, product=-12)
    assert stored['aggregations']([1.0, 2.0, 6.0], [1, 2, 5]) == expected | {'collected': [1, 2, 5]}


def test_movements(stored):
    chosen = [[40, 10], [20, 20]]
    assert stored['movements']([1.0, 2.0, 4.0], [[2, 0], [1, 1]], scale=10) == [chosen, chosen, [8, 8], 'all', 7]


def test_sequences(stored):
    squares, digits, local, total = stored['sequences']([[1.0, 2.0, 3.0], [4.0]])
    assert (squares, digits, total) == ([14, 16], [123, 4], 7)
    assert [(backwards.tolist(), product) for backwards, product in local] == [([3, 2, 1], 2 * 3 * 4), ([4], 5)]


def test_functions_and_placements_as_arguments(stored):
    assert stored['twice'](stored['half_frozen'], 2.0, fc.CLIENTS) == (512, fc.CLIENTS, fc.SERVER)


def test_constants(stored):
    tensors, empty, pair, weights = stored['constants']()
    assert len({tensor.dtype for tensor in tensors}) == 12
    assert all(torch.equal(tensor, torch.tensor([[0, 2], [1, 3]]).to(tensor.dtype)) for tensor in tensors)
    assert (empty.shape, pair.text, pair.ordered, dict(weights)) == ((0, 2), 'é"\n', {'a': 1}, {'w': 2})
    assert (type(pair.ordered), type(weights)) == (collections.OrderedDict, Weights)


def test_tensor_code(stored):
    x = torch.tensor([1.0, 5.0, 0.0])
    with fc.execution(generator=torch.Generator().manual_seed(1)):
        result = stored['tensor_code'](x, [2.0, 2.0, 2.0])
    assert torch.equal(result.pop('noise'), torch.rand(2, generator=torch.Generator().manual_seed(1)))
    expected = dict(mean=4, capped=[3, 5, 2], turned=[3, 7, 2], top=1, tail=[7, 2, 2, 2, 2], floor=[1, 3, 1])
    assert {name: tensor.tolist() for name, tensor in result.items()} == expected
    assert x.tolist() == [1, 5, 0]
    with pytest.raises(fc.ExecutionError):
        stored['tensor_code'](x, [2.0, 2.0])


def test_what_stops_a_gradient_is_remembered(stored):
    assert fc.torch_computation(lambda x: torch.func.grad(stored['half_frozen'])(x))(3.0) == 9
    assert stored['custom'](3.0) == 6
    with pytest.raises(fc.CoreTypeError, match='custom'):
        fc.torch_computation(lambda x: torch.func.grad(stored['custom'])(x))(3.0)


def test_a_process(stored):
    """With x = 1, a step of SGD goes half of the way to the batch's mean y."""
    process = fc.IterativeProcess(stored['initialize'], stored['next'])
    data = [[{'x': [1.0, 1.0], 'y': [2.0, 6.0]}, {'x': [1.0], 'y': [8.0]}], [{'x': [1.0], 'y': [2.0]}]]
    first = process.next(process.initialize(), data)
    assert (first, process.next(first, data)) == ((5 + 1) / 2, (5.75 + 2.5) / 2)
