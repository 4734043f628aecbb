"""Parameters with requires_grad=False are held once, and are never sent, noised or stored for a client."""

import random

import pytest
import torch
from support import same_bits, saved_weights, tiny
from torch import nn
from torch.nn import functional as F

from fling.component.client import BaseClient
from fling.dataset import data_sampling, get_dataset
from fling.pipeline import Simulation, generic_model_pipeline, resume
from fling.utils.errors import ConfigError, DataError
from fling.utils.registry_utils import CLIENT_REGISTRY, MODEL_REGISTRY

WIDTH = 2048
BODY_BYTES, HEAD_BYTES = 4 * 65 * WIDTH, 4 * (8 * 10 + 10)


class Backbone(nn.Module):
    def __init__(self, half: bool = False, unseeded: bool = False):
        super().__init__()
        seed = random.SystemRandom().getrandbits(32) if unseeded else 1
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            self.body, self.head = nn.Linear(64, WIDTH).requires_grad_(False), nn.Linear(8, 10)
        self.body.to(torch.bfloat16 if half else torch.float32)

    def forward(self, x):
        features = self.body(x.flatten(1).to(self.body.weight.dtype)).relu().to(x.dtype)
        return self.head(features.unflatten(1, (8, -1)).mean(2))


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(MODEL_REGISTRY.own, 'backbone', Backbone)


def config(folder, model=(), **sections):
    return tiny(folder, model=dict(name='backbone', **dict(model)), **sections)


def own_client(monkeypatch, **methods):
    monkeypatch.setitem(CLIENT_REGISTRY.own, 'own_client', type('Own', (BaseClient,), methods))
    return dict(name='own_client')


@pytest.mark.parametrize('engine', ['plain', 'loop', 'cohort'])
@pytest.mark.parametrize('half', [False, True])
def test_fedavg_is_descent_on_the_head_alone(tmp_path, engine, half):
    learn = dict(engine=engine, batch_size=20, optimizer=dict(lr=1, weight_decay=0.1))
    run = generic_model_pipeline(config(tmp_path, dict(half=half), learn=learn))
    data = [x for shard in data_sampling(get_dataset(run.config, train=True), run.config, 0) for x in shard]
    x, y = torch.stack([each['input'] for each in data]), torch.tensor([int(each['class_id']) for each in data])
    expected = Backbone(half)
    optimizer = torch.optim.SGD(expected.head.parameters(), lr=1, weight_decay=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        F.cross_entropy(expected(x), y).backward()
        optimizer.step()
    torch.testing.assert_close(run.model().state_dict(), expected.state_dict(), atol=1e-3 if half else 1e-6, rtol=0)
    assert run.record['engine'] == engine and 'engine_notes' not in run.record
    assert run.last('train/trans_cost(MB)') == run.last('train/download(MB)') == 4 * HEAD_BYTES / 1e6


class Narrow(nn.Sequential):
    """All in bfloat16, and frozen but for a last layer, which may be float32."""

    def __init__(self, wide_head: bool):
        super().__init__(nn.Flatten(), nn.Linear(64, 8), nn.BatchNorm1d(8), nn.Linear(8, 10))
        self.bfloat16().requires_grad_(False)[3].requires_grad_(True).to(torch.float32 if wide_head else torch.bfloat16)
        self.wide_head = wide_head

    def forward(self, x):
        features = self[2](self[1](self[0](x).to(self[1].weight.dtype)))
        return self[3](features.float() if self.wide_head else features).to(features.dtype)


@pytest.mark.parametrize('wide_head', [False, True])
def test_a_narrow_model_trains_and_its_loss_has_all_digits(tmp_path, monkeypatch, wide_head):
    monkeypatch.setitem(MODEL_REGISTRY.own, 'backbone', Narrow)
    run = generic_model_pipeline(config(tmp_path, dict(wide_head=wide_head)))
    model, data = run.model().eval(), get_dataset(run.config, train=False)
    assert model[1].weight.dtype == (torch.bfloat16 if wide_head else torch.float32)
    x, y = torch.stack([each['input'] for each in data]), torch.tensor([int(each['class_id']) for each in data])
    expected = F.cross_entropy(model(x).double(), y).item()
    assert run.last('after_aggregation_test/test_loss') == pytest.approx(expected, rel=2e-5)


def test_privacy_adds_no_noise_to_them(tmp_path):
    model = generic_model_pipeline(config(tmp_path, algorithm='dpfedavg')).model()
    assert same_bits(model.body.state_dict(), Backbone().body.state_dict())


def test_all_modules_share_their_memory_and_no_client_stores_them(tmp_path, monkeypatch):
    def before_train(self):
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)  # so that the module itself is stored

    simulation = Simulation(config(tmp_path, client=own_client(monkeypatch, before_train=before_train)))
    simulation.play_round()
    places = {client.model.body.weight.data_ptr() for client in simulation.group.clients}
    assert places == {simulation.group.broadcast.spec.model.body.weight.data_ptr()}
    assert (
        list(simulation.group.clients[0].weights)
        == list(simulation.group.server.glob_dict)
        == ['head.weight', 'head.bias']
    )
    run = simulation.run()
    assert (run.path / 'checkpoint/state.sqlite').stat().st_size < BODY_BYTES
    assert run.client_model(1).body.weight.data_ptr() != run.client_model(1).body.weight.data_ptr()


def test_workers_give_the_serial_bits(tmp_path):
    launchers = dict(name='serial'), dict(name='multiprocessing', num_proc=2)
    runs = [generic_model_pipeline(config(tmp_path / x['name'], algorithm='fedmoon', launcher=x)) for x in launchers]
    assert same_bits(*map(saved_weights, runs))


def test_a_resume_takes_them_from_the_run_and_not_from_a_new_draw(tmp_path):
    before = generic_model_pipeline(config(tmp_path, dict(unseeded=True))).model().body.weight
    assert torch.equal(resume(tmp_path, {'global_eps': 3}).model().body.weight, before)
    (tmp_path / 'model.ckpt').unlink()
    with pytest.raises(DataError, match='frozen tensor body'):
        resume(tmp_path, {'global_eps': 4})


def decay(self):
    self.model.body.weight.data.mul_(0.5)


def unfreeze(self):
    self.model.body.requires_grad_(True)


def load_other_values(self):
    self.update_model({'body.bias': torch.zeros(WIDTH)})


@pytest.mark.parametrize('before_train', [decay, unfreeze, load_other_values])
def test_changing_one_is_an_error_that_names_the_key(tmp_path, monkeypatch, before_train):
    client = own_client(monkeypatch, before_train=before_train)
    with pytest.raises(ConfigError, match=r'changes body\..*group.include_frozen'):
        generic_model_pipeline(config(tmp_path / 'a', client=client))
    run = generic_model_pipeline(config(tmp_path / 'b', client=client, group=dict(include_frozen=True)))
    assert not same_bits(run.model().body.state_dict(), Backbone().body.state_dict())


def test_a_whole_state_dict_may_be_loaded_and_a_constructor_may_set_them(tmp_path, monkeypatch):
    def __init__(self, **keywords):
        BaseClient.__init__(self, **keywords)
        self.model.body.bias.data.fill_(0.25)

    def before_train(self):
        self.update_model(self.model.state_dict())
        self.model.load_state_dict(self.get_state_dict(self.model.state_dict()))

    client = own_client(monkeypatch, __init__=__init__, before_train=before_train)
    assert generic_model_pipeline(config(tmp_path, client=client)).model().body.bias.eq(0.25).all()


@pytest.mark.parametrize(
    'name, words', [('contain', 'every parameter that it picks'), ('except', 'all that it leaves')]
)
def test_a_selector_of_nothing_but_frozen_tensors_is_refused(tmp_path, name, words):
    with pytest.raises(ConfigError, match=f'group.aggregation_parameters: {words}'):
        generic_model_pipeline(config(tmp_path, group=dict(aggregation_parameters=dict(name=name, keywords=['body']))))
