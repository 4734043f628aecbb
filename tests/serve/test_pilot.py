"""pretrain, serve, join and predict, as a pilot would use them."""

import itertools
import json
import re
import subprocess
from pathlib import Path

import httpx
import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from serve.kit import Api, Clock, serving, set_up, unzip, wait_for, zip_bytes
from torch.nn import functional

from fling import cli
from fling.config import with_overrides
from fling.dataset import get_dataset
from fling.pipeline import generic_model_pipeline
from fling.serve import remote
from fling.serve.join import take_part
from fling.serve.pretrain import pretrain
from fling.serve.remote import Remote
from fling.utils.errors import ConfigError, FlingError
from fling.utils.registry_utils import CLIENT_REGISTRY

CONFIG = {
    'algorithm': 'fedprox',
    'data': {
        'dataset': 'digits',
        'data_path': '/private/place',
        'sample_method': {'name': 'dirichlet_by_class', 'alpha': 2.0},
        'transforms': {'Normalize': {'mean': [0.3], 'std': [0.4]}},
    },
    'model': {'name': 'mlp', 'hidden_units': [32], 'dropout': 0.1},
    'learn': {
        'device': 'cpu',
        'global_eps': 5,
        'local_eps': 1,
        'threads': 1,
        'engine': 'loop',
        'optimizer': {'lr': 0.05, 'momentum': 0.9},
        'scheduler': {'name': 'exp', 'decay_coefficient': 0.9},
    },
    'client': {'client_num': 5},
    'launcher': {'name': 'serial'},
    'other': {'quiet': True},
}
OWN_CLIENT = """
from fling.component.client import BaseClient
from fling.utils.registry_utils import CLIENT_REGISTRY

@CLIENT_REGISTRY.register('talkative_client')
class Talkative(BaseClient):
    def after_train(self, outcome):
        self.send(steps=outcome.steps)
"""
OWN_MODEL = """
import torch
from fling.utils.registry_utils import MODEL_REGISTRY

@MODEL_REGISTRY.register('squashed')
class Squashed(torch.nn.Linear):
    def __init__(self, squash, sizes):
        super().__init__(*sizes + (10,))
        self.squash = squash

    def forward(self, x):
        return self.squash(super().forward(x.flatten(1)))

exp_args = dict(data=dict(dataset='digits'), model=dict(name='squashed', squash=torch.tanh, sizes=(64,)),
                learn=dict(local_eps=1, threads=1), other=dict(quiet=True))
"""
TOKEN = 'correct-horse-battery'


def fling(*arguments):
    return cli.main(list(map(str, arguments)))


def tensors(archive):
    return safetensors.torch.load(unzip(archive)['model.safetensors'])


def logits(archive, x):
    """The network of ``CONFIG``, written out."""
    weights = tensors(archive)
    (hidden,) = {name.removesuffix('.weight') for name in weights if name.endswith('.weight')} - {'fc'}
    x = functional.linear((x.flatten(1) / 255 - 0.3) / 0.4, weights[f'{hidden}.weight'], weights[f'{hidden}.bias'])
    return functional.linear(x.relu(), weights['fc.weight'], weights['fc.bias'])


@pytest.fixture(scope='module')
def digits():
    dataset = get_dataset({'data': {'dataset': 'digits'}}, train=False)
    return torch.tensor(dataset.inputs), torch.tensor(dataset.targets)


@pytest.fixture(scope='module')
def home(tmp_path_factory):
    """A folder with ``pilot.json`` and the weak model that one epoch on 200 samples gives."""
    folder = tmp_path_factory.mktemp('pilot')
    (folder / 'pilot.json').write_text(json.dumps(CONFIG))
    assert fling('pretrain', '-c', folder / 'pilot.json', '-o', folder / 'model', '--epochs', 1, '--samples', 200) == 0
    return folder


@pytest.fixture
def archive(home):
    return (home / 'model/model.zip').read_bytes()


@pytest.fixture(scope='module')
def photos(tmp_path_factory, digits):
    """Large colour pictures of two of the ten classes."""
    folder = tmp_path_factory.mktemp('photos')
    for index, (pixels, label) in enumerate(zip(*digits, strict=True)):
        if label in (3, 8):
            (folder / str(int(label))).mkdir(exist_ok=True)
            image = Image.fromarray(pixels[0].numpy()).resize((64, 64), Image.Resampling.NEAREST).convert('RGB')
            image.save(folder / f'{int(label)}/{index}.png')
    return folder


def test_pretraining_leaves_curves_reveals_no_path_and_overwrites_nothing(home, archive, capsys):
    assert list(home.glob('model/pretraining/events.out.tfevents.*'))
    assert b'/private/place' not in archive and str(home).encode() not in archive
    assert fling('pretrain', '-c', home / 'pilot.json', '-o', home / 'model') == 2
    assert 'model.zip exists' in capsys.readouterr().err
    assert (home / 'model/model.zip').read_bytes() == archive


def test_five_processes_in_five_rounds_match_the_simulator(home, archive, digits, tmp_path, spawn):
    server = spawn('serve', set_up(tmp_path, archive, min_updates=5, layer_index=None))
    clients = [spawn('join', server.url(), '-c', home / 'pilot.json', '--shard', k, '--rounds', 5) for k in range(5)]
    start = {'other.resume_path': str(home / 'model/pretraining/model.ckpt'), 'other.logging_path': tmp_path / 'run'}
    simulated = torch.load(Path(generic_model_pipeline(with_overrides(CONFIG, start)).path) / 'model.ckpt')
    assert [client.finish().count(': sent.') for client in clients] == [5] * 5
    with Api(server.url()) as api:
        api.closed(5)
        final = api.get('model').content
    torch.testing.assert_close(tensors(final), simulated, rtol=0, atol=2e-6)
    before, after = ((logits(model, digits[0]).argmax(1) == digits[1]).float().mean() for model in (archive, final))
    assert before < 0.7 and after > 0.9


def test_the_configs_server_rule_comes_with_the_model(tmp_path):
    config = with_overrides(CONFIG, {'algorithm': 'fedadam', 'client_num': 2, 'global_eps': 2})
    config['model'], config['other']['logging_path'] = {'name': 'logistic'}, tmp_path / 'run'
    pretrain(config, tmp_path / 'model', epochs=1, samples=100)
    start = {'other.resume_path': str(tmp_path / 'model/pretraining/model.ckpt')}
    simulated = generic_model_pipeline(with_overrides(config, start)).model().state_dict()
    with serving(tmp_path, layer_index=None) as api, Remote(api.url) as link:
        for turns in [take_part(link, shard, config) for shard in range(2)] * 2:
            next(turns)
        api.closed(2)
        torch.testing.assert_close(tensors(api.get('model').content), dict(simulated), rtol=0, atol=2e-6)
    with serving(tmp_path, layer_index=None, server_optimizer='None', **{'server_optimizer.lr': 1}) as api:
        assert api.status()['strategy'] == 'avg'


def test_the_documented_curl_commands_play_a_client(archive, tmp_path):
    page = (Path(__file__).parents[2] / 'docs/round-server.md').read_text()
    (script,) = [block for block in re.findall(r'```sh\n(.*?)```', page, re.DOTALL) if 'curl' in block]
    with serving(tmp_path, archive, min_updates=1, layer_index=None) as api:
        script = script.replace('http://127.0.0.1:9997', api.url).replace('curl ', "curl --noproxy '*' ")
        done = subprocess.run(['sh', '-ec', script], cwd=tmp_path, capture_output=True, text=True, check=True)
        assert done.stdout.endswith('true')
        assert api.closed(1)['outcome'] == 'model updated'
        assert api.get('model').content == archive


def test_a_round_on_an_image_folder_trains_the_shared_layer_and_lowers_the_loss(archive, photos, digits, tmp_path):
    own = (digits[1] == 3) | (digits[1] == 8)
    with serving(tmp_path, archive, min_updates=1, layer_index=None, shared='contain fc', max_samples=32) as api:
        options = ('--rounds', 1, '-e', 'local_eps:4', '--save', tmp_path / 'own.zip')
        assert fling('join', api.url, '--images', photos, *options) == 0
        api.closed(1)
        final = api.get('model').content
    before, after = (
        functional.cross_entropy(logits(model, digits[0][own]), digits[1][own]) for model in (archive, final)
    )
    assert after < 0.7 * before
    old, new = tensors(archive), tensors((tmp_path / 'own.zip').read_bytes())
    assert {name for name in old if not torch.equal(old[name], new[name])} == {'fc.weight', 'fc.bias'}


def test_private_layers_stay_on_the_client_and_outlive_its_process(archive, tmp_path):
    config, saved = with_overrides(CONFIG, {'algorithm': 'fedper'}), tmp_path / 'own.zip'
    heads = []
    for name, restart in (('steady', False), ('restarted', True)):
        with serving(tmp_path / name, archive, min_updates=1, layer_index=None, shared='except fc') as api:
            with Remote(api.url) as link:
                turns = take_part(link, 0, config, save=saved)
                next(turns)
                api.closed(1)
                next(take_part(link, 0, config, save=saved) if restart else turns)
            assert torch.equal(tensors(api.get('model').content)['fc.bias'], tensors(archive)['fc.bias'])
        heads.append(tensors(saved.read_bytes())['fc.bias'])
        saved.unlink()
    assert torch.equal(*heads) and not torch.equal(heads[0], tensors(archive)['fc.bias'])


def test_lost_answers_and_a_restart_never_count_twice(archive, tmp_path, monkeypatch):
    uploads = []

    def lossy(transport, request, deliver=httpx.HTTPTransport.handle_request):
        response = deliver(transport, request)
        if request.method == 'POST':
            uploads.append(response.status_code)
            if len(uploads) <= 2:
                response.close()
                raise httpx.ReadTimeout('the answer was lost')
        return response

    monkeypatch.setattr(httpx.HTTPTransport, 'handle_request', lossy)
    monkeypatch.setattr(remote, 'FIRST_WAIT', 0.01)
    with serving(tmp_path, archive, layer_index=None, min_updates=9) as api, Remote(api.url) as link:
        assert [next(take_part(link, shard, CONFIG)).answer for shard in (0, 0, 1)] == ['repeat', 'repeat', 'taken']
        assert (uploads, api.status()['updates']) == ([200] * 5, 2)


def test_sites_with_equally_many_samples_of_their_own_each_count(tmp_path):
    configs = []
    for site in range(2):
        for label, number in itertools.product(range(2), range(5)):
            (folder := tmp_path / f'site{site}/{label}').mkdir(parents=True, exist_ok=True)
            Image.new('L', (2, 2), 100 * site + 10 * label + number).save(folder / f'{number}.png')
        data = {'dataset': 'image_folder', 'data_path': folder.parent}
        configs.append(CONFIG | {'data': data, 'client': {'client_num': 1}})
    pretrain(configs[0], tmp_path / 'model', epochs=1)
    with serving(tmp_path, layer_index=None, min_updates=9) as api, Remote(api.url) as link:
        assert [next(take_part(link, 0, configs[site])).answer for site in (0, 1, 1)] == ['taken', 'taken', 'repeat']


def test_a_users_model_keeps_the_options_that_json_cannot_hold(tmp_path, spawn):
    (tmp_path / 'own.py').write_text(OWN_MODEL)
    Image.new('L', (8, 8)).save(tmp_path / 'black.png')
    spawn('pretrain', '-c', 'own.py', '-o', 'model', '--epochs', 1, '--samples', 64).finish()
    shares = tensors((tmp_path / 'model/model.zip').read_bytes())['bias'].tanh().softmax(0)
    found = json.loads(spawn('predict', 'model', 'black.png', '-c', 'own.py', '--json').finish())['classes']
    assert found == pytest.approx({str(int(k)): float(shares[k]) for k in shares.topk(3).indices})
    with serving(tmp_path, layer_index=None) as api:
        assert ': sent.' in spawn('join', api.url, '-c', 'own.py', '--shard', 0, '--rounds', 1).finish()


@pytest.mark.parametrize(
    ('options', 'cause'),
    [
        (('--patience', 'nan'), '--patience: should be 0 or more'),
        (('--save', 'nowhere/own.zip'), '--save: nowhere is not a folder'),
        (('--ca-cert', __file__), 'not a PEM certificate'),
    ],
)
def test_a_mistyped_option_of_join_is_named_before_any_training(archive, photos, tmp_path, capsys, options, cause):
    with serving(tmp_path, archive, layer_index=None) as api:
        assert fling('join', api.url, '--images', photos, '--rounds', 1, *options) == 2
    assert cause in capsys.readouterr().err


def test_a_client_that_expects_tls_never_goes_without(tmp_path, certificate):
    with serving(tmp_path) as api:
        with pytest.raises(ConfigError, match='is not encrypted'):
            Remote(api.url, TOKEN, certificate['tls_cert'])
        with (
            Remote(api.url.replace('http', 'https'), patience=1) as link,
            pytest.raises(FlingError, match='not use TLS'),
        ):
            link.open_round()


def test_an_update_that_missed_an_empty_round_is_sent_again_without_new_training(archive, tmp_path):
    clock = Clock()
    with serving(tmp_path, archive, clock, layer_index=None, time_window=50) as api, Remote(api.url) as link:

        def late(*arguments, upload=link.upload):
            del link.upload
            clock.now += 1
            return upload(*arguments)

        link.upload = late
        first, second = itertools.islice(take_part(link, 0, CONFIG), 2)
        assert (first.answer, second.answer, api.status()['updates']) == ('stale', 'taken', 1)
        assert first.metrics is second.metrics


def test_a_client_outlasts_a_killed_server_with_tls_and_a_token(archive, photos, certificate, tmp_path, spawn):
    properties = set_up(tmp_path, archive, min_updates=2, layer_index=None, token=TOKEN, **certificate)
    server = spawn('serve', properties)
    join, trust = ('join', server.url(), '--images', photos), ('--ca-cert', certificate['tls_cert'])
    client = spawn(*join, *trust, '--rounds', 2, environment={'FLING_TOKEN': TOKEN})
    assert 'give it with --ca-cert' in spawn(*join).finish(status=2)
    assert 'FLING_TOKEN' in spawn(*join, *trust).finish(status=2)
    wait_for(lambda: 'sent.' in client.output() or not client.alive())
    server.kill()
    wait_for(lambda: 'trying again' in client.output() or not client.alive())
    set_up(tmp_path, min_updates=1, layer_index=None, token=TOKEN, port=httpx.URL(server.url()).port, **certificate)
    spawn('serve', properties)
    assert client.finish().count('sent.') == 2


def test_the_waits_double_until_patience_runs_out(tmp_path, monkeypatch):
    waits, clock = [], type('Time', (), {})()
    clock.monotonic, clock.sleep = lambda: sum(waits), waits.append
    monkeypatch.setattr(remote, 'time', clock)
    with serving(tmp_path) as api, Remote(api.url, patience=200) as link:
        monkeypatch.setattr('fling.serve.app.MAX_UPLOADS', 0)
        with pytest.raises(FlingError, match='gave up .* after 200 s: 0 uploads are in progress'):
            link.upload(b'', 1, api.version(), 'id')
    assert all(0.5 <= wait / min(0.25 * 2**n, 30) <= 1 for n, wait in enumerate(waits[:-1]))
    assert sum(waits) == pytest.approx(200)


@pytest.mark.parametrize(
    ('shard', 'overrides', 'cause'),
    [
        (0, {'algorithm': 'scaffold'}, 'scaffold_client cannot join.*the protocol carries only'),
        (0, {'algorithm': 'fedper'}, "the server shares 'fc.bias', 'fc.weight', which this config keeps private"),
        (0, {'model.hidden_units': [16]}, r'model.hidden_units is \[16\] here, but \[32\] on the server'),
        (0, {'algorithm': 'dpfedavg'}, 'group.privacy: this works only in the simulator'),
        (0, {'group.compression': 'topk'}, 'group.compression: this works only'),
        (0, {'algorithm': 'fedbuff', 'buffer_size': 2}, 'fedbuff_client cannot join'),
        (0, {'client.dropout_rate': 0.5}, 'client.dropout_rate: this works only'),
        (0, {'client.timing.deadline': 5}, 'client.timing: this works only'),
        (5, {}, 'shards 0 to 4, not 5'),
    ],
)
def test_a_client_that_does_not_fit_is_refused(archive, tmp_path, shard, overrides, cause):
    with serving(tmp_path, archive, layer_index=None) as api, Remote(api.url) as link:
        with pytest.raises(ConfigError, match=cause):
            next(take_part(link, shard, CONFIG, overrides))
        assert api.status()['updates'] == 0


def test_the_model_is_scored_after_each_round(home, archive, digits, tmp_path):
    x, y = digits

    def accuracy(archive, rows=slice(None)):
        return pytest.approx((logits(archive, x[rows]).argmax(1) == y[rows]).double().mean().item())

    settings = dict(layer_index=None, min_updates=1)
    with serving(tmp_path, archive, test_config=home / 'pilot.json', **settings) as api, Remote(api.url) as link:
        assert (api.status()['scores']['test_acc'], api.status()['testSamples']) == (accuracy(archive), len(y))
        for number, _ in zip(range(2), take_part(link, 0, CONFIG), strict=False):
            past, served = api.closed(number + 1), api.get('model').content
            assert (past['number'], past['scores']['test_acc']) == (number, accuracy(served))
            assert past['scores']['test_loss'] == pytest.approx(functional.cross_entropy(logits(served, x), y).item())
            assert api.status()['scores'] == past['scores']
    for index in torch.nonzero(y < 2).flatten().tolist():
        (tmp_path / f'images/{int(y[index])}').mkdir(parents=True, exist_ok=True)
        Image.fromarray(x[index, 0].numpy()).save(tmp_path / f'images/{int(y[index])}/{index}.png')
    with serving(tmp_path, test_images='images', **settings) as api:
        status = api.status()
        assert status['scores']['test_acc'] == accuracy(served, y < 2)
        assert status['pastRounds'][-1] == past and status['testSet'] != past['testSet']
        api.rounds._scorer._server.test = lambda model: 1 / 0
        api.upload(api.get('shared').content)
        assert (api.closed(3)['outcome'], api.status()['scores']) == ('model updated', None)


def test_a_test_set_that_would_give_a_wrong_score_is_refused(home, archive, tmp_path, monkeypatch):
    monkeypatch.setattr(CLIENT_REGISTRY, 'own', {})
    own = OWN_CLIENT + '    def preprocess_data(self, data):\n        return data\n'
    for head, config, cause in [
        ('', with_overrides(CONFIG, {'data.transforms.Normalize.mean': [0.9]}), 'data.transforms are not those'),
        (own, CONFIG | {'algorithm': 'talkative'}, 'Talkative has its own preprocess_data'),
    ]:
        (tmp_path / 'test.py').write_text(f'{head}\nexp_args = {config}')
        with (
            pytest.raises(ConfigError, match=cause),
            serving(tmp_path, archive, layer_index=None, test_config='test.py'),
        ):
            pass
    with pytest.raises(ConfigError, match='cannot run it'), serving(tmp_path / 'dl4j', test_config=home / 'pilot.json'):
        pass


def test_privacy_is_refused_by_pretrain_serve_and_join(archive, photos, tmp_path):
    privacy = dict(clip=1.0, noise_multiplier=1.0)
    with pytest.raises(ConfigError, match='^group.privacy: pretraining'):
        pretrain(CONFIG | {'algorithm': 'dpfedavg'}, tmp_path / 'unmade', 1)
    assert not (tmp_path / 'unmade').exists()
    entries = unzip(archive)  # fling 0.3.0 wrote such models
    manifest = json.loads(entries['fling.json'])
    manifest['recipe']['group']['privacy'] = privacy
    private = zip_bytes(entries | {'fling.json': json.dumps(manifest)})
    with (
        pytest.raises(ConfigError, match='^group.privacy: .*privacy = none'),
        serving(tmp_path, private, layer_index=None),
    ):
        pass
    with serving(tmp_path, layer_index=None, privacy='none') as api, Remote(api.url) as link:
        with pytest.raises(ConfigError, match='^group.privacy'):
            next(take_part(link, photos))
        assert next(take_part(link, photos, overrides={'group.privacy': None})).answer == 'taken'


def test_a_client_does_not_save_over_the_served_model(archive, tmp_path):
    with serving(tmp_path, archive, layer_index=None) as api, Remote(api.url) as link:
        with pytest.raises(FlingError, match="is a server's model"):
            next(take_part(link, 0, CONFIG, save=tmp_path / 'model/model.zip'))
        assert (tmp_path / 'model/model.zip').read_bytes() == archive


def test_a_users_client_that_sends_more_than_weights_is_refused(archive, tmp_path, spawn):
    (tmp_path / 'own.py').write_text(f'{OWN_CLIENT}\nexp_args = {CONFIG | {"algorithm": "talkative"}}')
    with serving(tmp_path, archive, layer_index=None) as api:
        assert "also uploads 'steps'" in spawn('join', api.url, '-c', 'own.py', '--shard', 0).finish(status=2)
        assert api.status()['updates'] == 0


def test_a_dl4j_model_is_served_but_not_run(tmp_path, photos, capsys):
    with serving(tmp_path) as api:
        assert fling('join', api.url, '--images', photos) == fling('predict', tmp_path / 'model', 'a.png') == 2
    assert capsys.readouterr().err.count('can serve a DL4J model') == 2


def test_each_of_many_photos_gets_its_own_answer(home, archive, digits, tmp_path, capsys):
    paths = [tmp_path / f'{number}.png' for number in range(70)]
    readable = [number for number in range(70) if number not in (5, 63, 64)]
    for number in readable:
        Image.fromarray(digits[0][number, 0].numpy()).save(paths[number])
    assert fling('predict', home / 'model', *paths, '--json', '-k', 1) == 2
    lines = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    shares, classes = logits(archive, digits[0]).softmax(1).max(1)
    assert lines == [
        {'image': str(paths[k]), 'classes': {str(int(classes[k])): pytest.approx(float(shares[k]), abs=1e-6)}}
        for k in readable
    ]


@pytest.mark.parametrize('source', ['model', 'model/model.zip', 'model/pretraining', 'model/pretraining/model.ckpt'])
def test_predict_applies_the_trainings_preprocessing(home, archive, digits, tmp_path, capsys, source):
    pixels = digits[0][0]
    sideways = Image.fromarray(np.rot90(pixels[0].numpy())).convert('RGB')
    exif = Image.Exif()
    exif[0x0112] = 6  # As a phone marks a picture that must be turned to the right.
    sideways.save(tmp_path / 'photo.png', exif=exif)
    (tmp_path / 'notes.jpg').write_text('not a picture')
    assert fling('predict', home / source, tmp_path / 'notes.jpg', tmp_path / 'photo.png', '--json', '-k', 10) == 2
    out, err = capsys.readouterr()
    expected = dict(zip('0123456789', logits(archive, pixels[None])[0].softmax(0).tolist(), strict=True))
    classes = json.loads(out)['classes']
    assert classes == pytest.approx(expected, abs=1e-6)
    assert list(classes) == sorted(expected, key=expected.get, reverse=True)
    assert 'notes.jpg' in err
