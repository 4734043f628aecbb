"""A round server's folder of every released format opens whole, and goes on to the right weights.

Each archive has two servers, stopped in their second round with one of two updates stored. Both use server momentum
(lr 0.5, momentum 0.5). ``dl4j`` serves the tiny model of the server's tests. ``own`` serves what ``fling pretrain``
made of ``pilot.json``, a FedPer config; its updates came from ``fling join``, and ``client.zip`` is what shard 0 saved.
"""

import json
import zipfile
from pathlib import Path

import pytest
import safetensors.torch
import torch
from PIL import Image
from serve.kit import Api, Clock, unzip

from fling.serve.going_back import go_back
from fling.serve.join import take_part
from fling.serve.predict import Predictor
from fling.serve.remote import Remote
from fling.serve.server import RoundServer
from fling.serve.settings import load_settings

OPEN_ROUND = 'round_20181007_070305_1'


@pytest.fixture(params=sorted(Path(__file__).parent.glob('server-*.zip')), ids=lambda path: path.stem)
def stored(request, tmp_path, monkeypatch):
    monkeypatch.delenv('FLING_TOKEN', raising=False)
    with zipfile.ZipFile(request.param) as files:
        files.extractall(tmp_path)
    return tmp_path


def server_of(folder):
    return RoundServer(load_settings(folder / 'local.properties'), Clock())


def check_resumed(api, folder):
    status, model = api.status(), api.get('model')
    assert (status['modelVersion'], status['updates'], status['timeLeft']) == (OPEN_ROUND, 1, 600_000)
    assert [(past['updates'], past['outcome']) for past in status['pastRounds']] == [(2, 'model updated')]
    assert (model.content, model.headers['fling-step']) == ((folder / 'model/model.zip').read_bytes(), '1')


def tensors(path):
    return safetensors.torch.load(unzip(path.read_bytes())['model.safetensors'])


def test_a_dl4j_model_with_an_nd4j_update(stored):
    with server_of(stored / 'dl4j') as server, Api(server.url) as api:
        check_resumed(api, stored / 'dl4j')
        assert api.layer() == [7.75, 9]
        assert 'fling-repeat' in api.upload([1, 1], modelVersion=OPEN_ROUND, updateId='a').headers
        api.upload([3, 5], 3)
        api.closed(2)
        # With the stored (1, 1) the mean is (2.5, 4), and u = (-10.5, -10) / 2 + (-5.25, -5).
        assert api.layer() == [7.75 - 10.5 / 2, 9 - 10 / 2]


def test_it_goes_back_to_the_model_that_it_was_stored_with(stored):
    before = (stored / 'dl4j/model/model.zip').read_bytes()
    for _ in range(2):
        with server_of(stored / 'dl4j') as server, Api(server.url) as api:
            assert api.get('model').content == before and api.status()['pastRounds'][0]['number'] == 0
            number = api.status()['number']
            for values, samples in [([1, 1], 1), ([3, 5], 3)][api.status()['updates'] :]:
                api.upload(values, samples)
            api.closed(number + 1)
            assert api.layer() == [7.75 - 10.5 / 2, 9 - 10 / 2]
        go_back(load_settings(stored / 'dl4j/local.properties'), 1)


def test_a_pretrained_model_with_a_safetensors_update(stored):
    folder = stored / 'own/model'
    before = tensors(folder / 'model.zip')
    pending = safetensors.torch.load(next(folder.glob('currentRound/*-500.update')).read_bytes())
    moments = safetensors.torch.load((folder / '.server/optimizer-1.safetensors').read_bytes())
    with server_of(stored / 'own') as server, Api(server.url) as api:
        check_resumed(api, stored / 'own')
        api.upload(safetensors.torch.save({name: torch.ones_like(x) for name, x in pending.items()}), 1500)
        api.closed(2)
    expected = dict(before)
    for name in ('layers.0.weight', 'layers.0.bias'):
        change = 0.25 * pending[name] + 0.75 - before[name]
        expected[name] = before[name] + 0.5 * (0.5 * moments[f'sgd/u/{name}'] + change)
    torch.testing.assert_close(tensors(folder / 'model.zip'), expected, rtol=0, atol=1e-6)


def test_a_client_goes_on_from_its_saved_private_layers(stored):
    saved, config = stored / 'own/client.zip', json.loads((stored / 'own/pilot.json').read_text())
    head, served_head = (tensors(path)['fc.weight'] for path in (saved, stored / 'own/model/model.zip'))
    with server_of(stored / 'own') as server, Remote(server.url) as link:
        next(take_part(link, 0, config, {'learn.optimizer.lr': 1e-12}, save=saved))
    torch.testing.assert_close(tensors(saved)['fc.weight'], head, rtol=0, atol=1e-8)
    assert (head - served_head).abs().max() > 1e-3


def test_the_stored_training_settings_serve_a_client_without_a_config(stored):
    (stored / 'photos/3').mkdir(parents=True)
    Image.new('L', (8, 8), 51).save(stored / 'photos/3/grey.png')
    with server_of(stored / 'own') as server, Remote(server.url) as link:
        turn = next(take_part(link, stored / 'photos'))
    assert (turn.model_version, turn.answer, turn.samples) == (OPEN_ROUND, 'taken', 1)


@pytest.mark.parametrize('name', ['own/model/model.zip', 'own/client.zip'])
def test_a_stored_model_predicts(stored, name):
    Image.new('L', (8, 8), 51).save(stored / 'grey.png')
    weights, x = tensors(stored / name), torch.full([64], (0.2 - 0.3) / 0.4)
    hidden = (weights['layers.0.weight'] @ x + weights['layers.0.bias']).relu()
    shares = (weights['fc.weight'] @ hidden + weights['fc.bias']).softmax(0).tolist()
    (found,) = Predictor(stored / name)([stored / 'grey.png'])
    assert dict(found) == pytest.approx(dict(zip('0123456789', shares, strict=True)), abs=1e-6)
