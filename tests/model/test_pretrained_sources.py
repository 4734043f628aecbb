"""Finding pretrained models, their preprocessing, and what is refused before training."""

import http.server
import socket
import sys
import threading
import time

import huggingface_hub
import pytest
import timm
import torch
import transformers
from PIL import Image
from support import tiny
from tiny_models import tiny_bert, tiny_vit, write_texts
from torchvision.transforms.functional import pil_to_tensor

from fling.config import resolve_config
from fling.dataset import get_data_transform
from fling.model import get_model
from fling.model.base_weights import reloadable_names, source_of
from fling.utils.errors import ConfigError, FlingError


def config_of(name, path, **transforms):
    return resolve_config(tiny('unused', model=dict(name=name, path=path), data=dict(transforms=transforms)))


class Hub(http.server.BaseHTTPRequestHandler):
    """Answers as the Hub does for a model that it does not give out."""

    def do_HEAD(self):
        codes = {'gated': (403, 'GatedRepo'), 'old': (404, 'RevisionNotFound')}
        status, code = codes.get(self.path.split('/')[2], (401, 'RepoNotFound'))
        self.send_response(status)
        self.send_header('X-Error-Code', code)
        self.send_header('Content-Length', '0')
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def hub_at(tmp_path, monkeypatch):
    def point(port):
        url = f'http://127.0.0.1:{port}'
        template = url + '/{repo_id}/resolve/{revision}/{filename}'
        settings = dict(ENDPOINT=url, HUGGINGFACE_CO_URL_TEMPLATE=template, HF_HUB_CACHE=str(tmp_path))
        for key, value in (settings | dict(HF_HUB_OFFLINE=False, HF_HUB_DISABLE_IMPLICIT_TOKEN=True)).items():
            monkeypatch.setattr(huggingface_hub.constants, key, value)
        monkeypatch.setenv('no_proxy', '127.0.0.1')
        huggingface_hub.close_session()
        return url

    yield point
    huggingface_hub.close_session()


@pytest.mark.parametrize('library', ['huggingface', 'timm'])
def test_a_name_that_the_hub_refuses_is_one_line(hub_at, library, capfd):
    causes = {'typo': 'neither a folder nor on the Hub', 'gated': 'is gated', 'old': 'no such revision'}
    with http.server.HTTPServer(('127.0.0.1', 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hub_at(server.server_port)
        try:
            for name, cause in causes.items():
                with pytest.raises(ConfigError, match=rf"^model.path: 'someone/{name}' .*{cause}[^\n]*$"):
                    config_of(library, f'someone/{name}')
        finally:
            server.shutdown()
    assert capfd.readouterr() == ('', '')


def test_no_network_is_one_line(hub_at, monkeypatch, capfd):
    monkeypatch.setattr(time, 'sleep', lambda _: pytest.fail('it waits'))  # as between the library's attempts
    with socket.socket() as closed:
        closed.bind(('127.0.0.1', 0))
        url = hub_at(closed.getsockname()[1])
        with pytest.raises(ConfigError, match=f'has not been downloaded, and {url} cannot be reached'):
            config_of('huggingface', 'someone/model')
    assert capfd.readouterr() == ('', '')


def test_a_downloaded_model_loads_at_once_without_a_network(hub_at, tmp_path, monkeypatch):
    cached, commit = tmp_path / 'models--someone--cached', 'a' * 40
    tiny_bert(cached / 'snapshots' / commit)
    (cached / 'refs').mkdir()
    (cached / 'refs' / 'main').write_text(commit)
    monkeypatch.setattr(time, 'sleep', lambda _: pytest.fail('it waits'))
    with socket.socket() as closed:
        closed.bind(('127.0.0.1', 0))
        hub_at(closed.getsockname()[1])
        data = dict(dataset='text', data_path=write_texts(tmp_path / 'texts.jsonl'))
        model = get_model(resolve_config(dict(data=data, model=dict(name='huggingface', path='someone/cached'))))
    assert source_of(model)['revision'] == commit and model.num_labels == 2


@pytest.mark.parametrize(('name', 'module'), [('huggingface', 'transformers'), ('timm', 'timm')])
def test_a_missing_extra_is_named(name, module, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(FlingError, match=rf'{module} is not installed.*\[pretrained\].*"peft>='):
        config_of(name, 'someone/model')


@pytest.fixture(scope='module')
def bert(tmp_path_factory):
    return tiny_bert(tmp_path_factory.mktemp('bert'))


@pytest.mark.parametrize(
    ('keys', 'cause'),
    [
        (dict(path='./nowhere'), 'is no folder'),
        (dict(head='causal_lm'), 'was not trained to predict each next token'),
        (dict(head='image_classification'), 'is a bert model, which has no head for image_classification'),
        (dict(options=dict(hidden_dropout=0)), "did you mean 'hidden_dropout_prob'"),
        (dict(options=dict(trust_remote_code=True)), "has no 'trust_remote_code'"),
        (dict(options=dict(num_hidden_layers=3)), 'has no weights that fit bert.encoder.layer.2'),
        (dict(dtype='bfloat16'), 'applies to frozen layers'),
        (dict(quantize='int8'), 'applies to frozen layers'),
        (dict(quantize='int4'), 'unknown scheme'),
    ],
)
def test_a_model_that_would_not_be_what_was_meant_is_refused(bert, keys, cause):
    with pytest.raises(ConfigError, match=cause):
        get_model({'model': dict(name='huggingface', path=bert, head='sequence_classification') | keys})


def test_a_folder_of_the_other_library_and_a_mistyped_timm_name(bert):
    with pytest.raises(ConfigError, match="try model.name='huggingface'"):
        config_of('timm', bert)
    with pytest.raises(ConfigError, match="did you mean 'resnet18.a1_in1k'"):
        config_of('timm', 'resnet18.a1_in1')


@pytest.fixture(scope='module')
def photo():
    noise = torch.rand(1, 3, 9, 12, generator=torch.Generator().manual_seed(0))
    pixels = torch.nn.functional.interpolate(noise, (300, 420), mode='bilinear')[0] * 255
    return Image.fromarray(pixels.permute(1, 2, 0).byte().numpy())


def prepared(config, photo):
    return get_data_transform(config.data.transforms, train=False)(pil_to_tensor(photo))


@pytest.mark.parametrize(
    'processor',
    [
        transformers.ViTImageProcessor(size=dict(height=16, width=24), image_mean=[0.1, 0.5, 0.9]),
        transformers.ConvNextImageProcessor(size=dict(shortest_edge=32), crop_pct=0.8, resample=3),
        transformers.BitImageProcessor(size=dict(shortest_edge=40), crop_size=dict(height=32, width=32)),
    ],
)
def test_images_are_prepared_as_the_models_processor_does(tmp_path, photo, processor):
    processor.save_pretrained(tiny_vit(tmp_path))
    theirs = processor(photo, return_tensors='pt').pixel_values[0]
    torch.testing.assert_close(prepared(config_of('huggingface', tmp_path), photo), theirs, rtol=0, atol=0.03)


def test_other_preprocessing_is_left_to_the_user(tmp_path):
    transformers.MobileViTImageProcessor().save_pretrained(tiny_vit(tmp_path))  # which swaps red and blue
    with pytest.raises(ConfigError, match='include_default=False'):
        config_of('huggingface', tmp_path)
    assert config_of('huggingface', tmp_path, include_default=False).data.transforms == {'include_default': False}


def test_the_models_steps_follow_augmentation_and_yield_to_the_users(tmp_path):
    def steps(**own):
        sections = dict(model=dict(name='huggingface', path=tmp_path), data=dict(dataset='cifar100', transforms=own))
        return resolve_config(tiny('unused', **sections)).data.transforms

    tiny_vit(tmp_path)
    augmenting = ['include_default', 'horizontal_flip', 'random_rotation', 'random_crop']
    assert list(steps()) == [*augmenting, 'rgb', 'resize', 'Normalize'] and steps().Normalize.mean == [0.4, 0.5, 0.6]
    assert list(steps(random_resized_crop=dict(size=16))) == [*augmenting, 'random_resized_crop', 'rgb', 'Normalize']
    assert steps(Normalize=dict(mean=0, std=2)).Normalize.std == 2 and 'Normalize' not in steps(Normalize=None)


def test_timms_resnet18_by_name(photo):
    config = config_of('timm', 'resnet18.a1_in1k')
    assert config.model.path == 'timm/resnet18.a1_in1k' and len(config.model.revision) == 40
    ours, theirs = get_model(config).eval(), timm.create_model('resnet18.a1_in1k', pretrained=True).eval()
    x = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))(photo)
    torch.testing.assert_close(prepared(config, photo), x, rtol=0, atol=0.03)
    assert torch.equal(ours.forward_features(x[None]), theirs.forward_features(x[None]))
    assert ours.new_modules == ('fc',) and ours.fc.out_features == 10


def test_minilm_by_name():
    name = 'sentence-transformers/all-MiniLM-L6-v2'
    model = get_model(
        {'model': dict(name='huggingface', path=name, head='sequence_classification', class_number=4, lora={})}
    )
    trained = sum(x.numel() for x in model.parameters() if x.requires_grad)
    assert trained == 6 * 2 * 8 * (384 + 384) + 4 * (384 + 1)
    assert all((key in reloadable_names(model)) != x.requires_grad for key, x in model.named_parameters())
    assert source_of(model)['name'] == name and len(source_of(model)['revision']) == 40
