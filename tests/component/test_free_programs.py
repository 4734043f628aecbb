"""Programs written against the public interface alone, with the results that a naive simulator would give them."""

import numpy as np
import pytest
import torch
from support import same_bits, saved_weights, tiny
from toy import by_hand, points

from fling import jit
from fling.aggregation.compression import COMPRESSOR_REGISTRY
from fling.component.client import BaseClient, ClientTemplate
from fling.component.group import ParameterServerGroup
from fling.dataset import get_dataset, subset
from fling.engine.backends.cpu import mode
from fling.engine.optimizers import local_optimizer
from fling.pipeline import Simulation, generic_model_pipeline, personalized_model_pipeline, resume
from fling.utils import compile_config, get_launcher, get_weights
from fling.utils.devices import DeviceMonitor
from fling.utils.errors import ConfigError, DivergedError, FlingError
from fling.utils.registry_utils import CLIENT_REGISTRY, DATASET_REGISTRY, GROUP_REGISTRY

HALVING = dict(global_eps=2, optimizer=dict(lr=0.25))  # each round halves the way to a client's target


def weight(config):
    return saved_weights(generic_model_pipeline(config))['w'].item()


def client(base=BaseClient, **members):
    CLIENT_REGISTRY.register('free')(type('Free', (base,), members))
    return 'free'


def group(**members):
    GROUP_REGISTRY.register('free')(type('Free', (ParameterServerGroup,), members))
    return dict(name='free')


def born_with(finish):
    def __init__(self, args, client_id, train_dataset, test_dataset=None):
        BaseClient.__init__(self, args, client_id, train_dataset, test_dataset)
        finish(self)

    return __init__


def own_sync(self):
    for member in self.clients:
        member.update_model(self.server.glob_dict)


def own_initialize(self):
    self.server.glob_dict = dict(self.clients[0].model.state_dict())
    for member in self.clients:
        member.set_fed_keys(self.server.glob_dict)
    self.sync()


def own_aggregate(self, train_round, participant_ids=None):
    members = [self.clients[i] for i in participant_ids or range(len(self.clients))]
    self.server.glob_dict = {'w': sum(x.get_state_dict(x.fed_keys)['w'] for x in members) / len(members)}
    own_sync(self)


OWN = [
    dict(sync=own_sync),
    dict(initialize=own_initialize),
    dict(aggregate=own_aggregate),
    dict(initialize=own_initialize, sync=own_sync, aggregate=own_aggregate),
]


@pytest.mark.parametrize('members', OWN, ids='+'.join)
def test_a_group_that_never_calls_super_is_fedavg(tmp_path, members):
    config = points(tmp_path, [[4], [12]], learn=HALVING, group=group(**members))
    run = generic_model_pipeline(config)
    assert saved_weights(run)['w'].item() == 6
    assert run.last('after_aggregation_test/test_loss') == (2**2 + 6**2) / 2

    data = get_dataset(compile_config(config), train=True)
    args, ours = by_hand(config, [subset(data, [0]), subset(data, [1])])
    for train_round in range(2):
        get_launcher(args).launch(clients=ours.clients, task_name='train', lr=0.25)
        ours.aggregate(train_round)
    assert ours.server.glob_dict['w'].item() == ours.clients[0].model.w.item() == 6


def test_a_client_that_an_own_sync_passes_over_keeps_its_weights(tmp_path):
    # Round 0 gives 2 and 6, so 4; round 1 starts from 4 and 6, and gives 4 and 9.
    spec = group(sync=lambda self: self.clients[0].update_model(self.server.glob_dict))
    assert weight(points(tmp_path, [[4], [12]], learn=HALVING, group=spec)) == 6.5


def test_an_own_aggregate_is_told_the_cohort_and_checked_for_nan(tmp_path):
    sections = dict(client=dict(sample_rate=0.5), group=group(aggregate=own_aggregate))
    assert weight(points(tmp_path, [[8], [8]], **sections)) == 8
    with pytest.raises(DivergedError, match='the server has NaN'):
        weight(points(tmp_path, [[float('nan')]], group=sections['group']))


def test_clients_that_a_group_keeps_stay_current_across_a_resume(tmp_path):
    def setup(self):
        self.leader = self.clients[1]

    def aggregate(self, train_round):
        self.server.glob_dict = self.leader.get_state_dict(['w'])
        self.sync()

    run = generic_model_pipeline(
        points(tmp_path, [[4], [16]], learn=HALVING, group=group(setup=setup, aggregate=aggregate))
    )
    assert saved_weights(run)['w'].item() == 12
    assert saved_weights(resume(run.path, {'global_eps': 3}))['w'].item() == 14


def test_weights_that_a_client_loads_or_a_group_hands_out_are_the_start(tmp_path):
    loads = client(__init__=born_with(lambda self: self.model.load_state_dict({'w': torch.tensor([4.0])})))
    assert weight(points(tmp_path, [[12], [12]], algorithm=loads, learn=HALVING)) == 10

    def initialize(self):
        ParameterServerGroup.initialize(self)
        self.clients[1].update_model({'w': torch.tensor([8])})  # of another type, as load_state_dict allows

    assert weight(points(tmp_path, [[0], [0]], learn=HALVING, group=group(initialize=initialize))) == 1


def test_keys_that_clients_are_told_not_to_share_are_private(tmp_path):
    def initialize(self):
        ParameterServerGroup.initialize(self)
        for member in self.clients:
            member.set_fed_keys(name for name in member.model.state_dict() if 'fc' not in name)

    config = tiny(tmp_path, group=group(initialize=initialize))
    ours, theirs = map(personalized_model_pipeline, (config, tiny(tmp_path, algorithm='fedper')))
    torch.testing.assert_close(saved_weights(ours), saved_weights(theirs))
    assert 'global_test/test_acc' not in ours.metrics
    with pytest.raises(ConfigError, match='no global model'):
        generic_model_pipeline(config)


def test_a_direct_subclass_of_the_template(tmp_path):
    def train(self, lr):
        self.model.w.data += self.client_id
        return {'train_loss': 0}

    assert weight(points(tmp_path, [[0], [0]], algorithm=client(ClientTemplate, train=train), learn=HALVING)) == 1


def test_a_client_may_use_our_names_for_its_own_attributes(tmp_path):
    def train(self, lr):
        self.global_weights, self.weights, self.current_round = self.model.state_dict(), [1, 2], 'mine'
        return BaseClient.train(self, lr) | {'kept': sum(self.weights)}

    run = generic_model_pipeline(points(tmp_path, [[8]], algorithm=client(train=train), learn=HALVING))
    assert (saved_weights(run)['w'].item(), run.last('train/kept')) == (6, 3)
    with pytest.raises(FlingError, match='assigns a dict to self.weights'):
        weight(points(tmp_path, [[8]], algorithm=client(before_train=lambda self: setattr(self, 'weights', {}))))


def test_an_alias_of_a_parameter_stays_one(tmp_path):
    def train(self, lr):
        self.alias['w'] += 1
        return {}

    aliased = client(__init__=born_with(lambda self: setattr(self, 'alias', self.model.state_dict())), train=train)
    assert weight(points(tmp_path, [[0], [0]], algorithm=aliased, learn=dict(global_eps=3))) == 3


def test_only_what_a_client_must_remember_is_stored(tmp_path):
    def stored(algorithm):
        simulation = Simulation(tiny(tmp_path, algorithm=algorithm, model=dict(hidden_units=[256])))
        simulation.play_round()
        simulation.play_round()
        state = simulation.store.get(1)
        simulation.close()
        return state

    assert stored('fedavg') is stored(client()) is None
    assert len(stored(client(__init__=born_with(lambda self: setattr(self, 'head', self.model.fc))))) < 256 * 64


def test_data_that_a_client_changes_in_place_stay_changed(tmp_path):
    def train(self, lr):
        self.replay_dataset.append(0)
        return {'count': len(self.replay_dataset)}

    def shrink(self, lr):
        self.train_dataset.indices = self.train_dataset.indices[1:]
        return {'count': len(self.train_dataset)}

    for members, count in (
        (dict(__init__=born_with(lambda self: setattr(self, 'replay_dataset', [])), train=train), 2),
        (dict(train=shrink), 18),
    ):
        assert generic_model_pipeline(tiny(tmp_path, algorithm=client(**members))).last('train/count') == count


def test_noise_in_uploads_and_downloads_does_not_depend_on_the_launcher(tmp_path):
    def get_state_dict(self, keys):
        return {'w': self.model.w.detach() + torch.randn(1)}

    def update_model(self, dic):
        BaseClient.update_model(self, {'w': dic['w'] + torch.randn(1)})

    algorithm = client(get_state_dict=get_state_dict, update_model=update_model)
    runs = [
        generic_model_pipeline(points(tmp_path, [[0], [0]], algorithm=algorithm, learn=HALVING, launcher=launcher))
        for launcher in (dict(name='serial'), dict(name='multiprocessing', num_proc=1))
    ]
    assert same_bits(*map(saved_weights, runs))


def test_what_all_share_may_not_be_changed(tmp_path):
    def anneal(self, *_):
        self.args.learn.local_eps += 1

    for sections, message in (
        (lambda: dict(algorithm=client(after_train=anneal)), 'learn.local_eps: Free changed this'),
        (lambda: dict(group=group(combine=anneal)), 'learn.local_eps: your code changed this'),
        (lambda: dict(algorithm=client(before_train=lambda self: self.weights['w'].add_(1))), 'global_weights.w'),
    ):
        with pytest.raises(FlingError, match=message):
            weight(points(tmp_path, [[0]], **sections()))


def test_nan_in_the_private_part_of_a_kept_module(tmp_path):
    def train(self, lr):
        self.head = self.model.fc
        self.head.bias.data.fill_(float('nan'))
        return {}

    private = dict(aggregation_parameters=dict(name='except', keywords=['fc']))
    with pytest.raises(DivergedError, match='client 0 has NaN or infinity in fc.bias'):
        generic_model_pipeline(tiny(tmp_path, algorithm=client(train=train), group=private))


def test_one_sample_under_batch_norm_is_one_line(tmp_path):
    config = tiny(tmp_path, model=dict(name='resnet8'), data=dict(sample_method=dict(train_num=1)))
    with pytest.raises(ConfigError, match='has a batch of one sample'):
        generic_model_pipeline(config | dict(client=dict(client_num=1)))


def test_a_selector_given_to_a_method_is_checked(tmp_path):
    _, ours = by_hand(tiny(tmp_path), [get_dataset(compile_config(tiny(tmp_path)), train=True)])
    for selector in (dict(name='contains', keywords=['fc']), dict(name='contain', keywords='fc')):
        with pytest.raises(ConfigError, match='selector'):
            ours.clients[0].finetune(0.1, selector)
        with pytest.raises(ConfigError, match='selector'):
            get_weights(ours.clients[0].model, selector)


def test_the_log_names_an_override_that_the_global_score_does_not_use(tmp_path):
    run = generic_model_pipeline(points(tmp_path, [[0]], algorithm=client(test=lambda self: {})))
    assert "does not use Free's own test." in (run.path / 'log.txt').read_text()


def test_a_client_that_only_uses_its_module_is_not_stored(tmp_path):
    def train_step(self, batch_data, criterion, monitor, optimizer):
        optimizer.zero_grad()
        criterion(self.model(batch_data['x']), batch_data['y']).backward()
        optimizer.step()

    simulation = Simulation(points(tmp_path, [[8]], algorithm=client(train_step=train_step)))
    simulation.play_round()
    assert (simulation.group.server.glob_dict['w'].item(), simulation.store.get(0)) == (8, None)
    simulation.close()


@pytest.mark.parametrize(
    ('change', 'changed'),
    [
        (lambda model: model.fc.eval(), lambda model: not model.fc.training),
        (lambda model: setattr(model.fc.bias, 'note', 1), lambda model: hasattr(model.fc.bias, 'note')),
        (lambda model: setattr(model.fc, 'bias', model.layers[0].bias), lambda x: x.fc.bias is x.layers[0].bias),
    ],
    ids=['mode', 'attribute', 'tie'],
)
def test_what_a_client_does_to_its_module_outlasts_a_launch(tmp_path, change, changed):
    config = tiny(tmp_path, algorithm=client(train=lambda self, lr: change(self.model)), model=dict(hidden_units=[10]))
    args, ours = by_hand(config, [get_dataset(compile_config(config), train=True)])
    assert not changed(ours.clients[0].model)
    get_launcher(args).launch(clients=ours.clients, task_name='train', lr=0)
    assert changed(ours.clients[0].model)


def test_fedamp_in_a_hand_written_pipeline(tmp_path):
    config = points(tmp_path, [[4], [12]], algorithm='fedamp', learn=HALVING | dict(mu=0, sigma=16, alpha=8))
    data = get_dataset(compile_config(config), train=True)
    args, ours = by_hand(config, [subset(data, [0]), subset(data, [1])])
    for train_round in range(2):
        get_launcher(args).launch(clients=ours.clients, task_name='train', lr=0.25)
        ours.aggregate(train_round)
    pull = 4 * 0.5 / torch.e  # the models 2 and 6 are 4 apart, and each takes (8 / 16) exp(-16 / 16) of the other
    assert [x.model.w.item() for x in ours.clients] == pytest.approx([(2 + pull + 4) / 2, (6 - pull + 12) / 2])


def doubled(self, data):
    return {'x': 2 * data['input'], 'y': data['class_id']}


def poisoned_by_the_first(self, data):
    return {'x': data['input'], 'y': data['class_id'] + 100 * (self.client_id == 0)}


def doubled_and_augmented(self, data):
    return {'x': 2 * data['input'] + (torch.randn(1) if self.model.training else 0), 'y': data['class_id']}


@pytest.mark.parametrize(
    ('members', 'factor'),
    [
        (dict(preprocess_data=doubled), 2),
        (dict(preprocess_data=doubled_and_augmented), 2),
        (dict(preprocess_data=doubled, predict=lambda self, model, x, context: 3 * model(x)), 6),
    ],
)
def test_the_global_score_uses_what_all_clients_do_to_inputs_and_outputs(tmp_path, members, factor):
    config = points(tmp_path, [[8], [8]], algorithm=client(**members), learn=dict(optimizer=dict(lr=0.01)))
    run = resume(generic_model_pipeline(config).path, {'learn.global_eps': 2})
    error = abs(factor * saved_weights(run)['w'].item() - 8)
    assert run.last('after_aggregation_test/test_mae') == pytest.approx(error)


def with_own_scale(self, *arguments, **keywords):
    BaseClient.__init__(self, *arguments, **keywords)
    self.scale = 2


def scaled(self, data):
    return {'x': self.scale * data['input'], 'y': data['class_id']}


@pytest.mark.parametrize(
    ('members', 'hooks', 'factor'),
    [
        (dict(preprocess_data=poisoned_by_the_first), [], 1),
        (dict(preprocess_data=lambda self, data: {'x': data['input'] + torch.randn(1), 'y': data['class_id']}), [], 1),
        (dict(context=lambda self: {'k': 2}, predict=lambda self, model, x, context: context['k'] * model(x)), [], 1),
        (dict(__init__=with_own_scale, preprocess_data=scaled), ['preprocess_data'], 2),
        (dict(__init__=with_own_scale, preprocess_data=scaled, scale=1), ['preprocess_data'], 2),
    ],
)
def test_it_asks_about_hooks_that_may_differ_between_clients(tmp_path, members, hooks, factor):
    config = points(tmp_path, [[8], [8]], algorithm=client(**members), learn=dict(optimizer=dict(lr=0.01)))
    with pytest.raises(FlingError, match=r'server\.client_hooks: Free\.pre'):
        generic_model_pipeline(config)
    run = resume(tmp_path, {'server.client_hooks': hooks})
    error = abs(factor * saved_weights(run)['w'].item() - 8)
    assert run.last('after_aggregation_test/test_mae') == pytest.approx(error)


def test_so_it_does_on_workers_and_in_a_hand_written_pipeline(tmp_path):
    config = points(tmp_path, [[8]] * 9, algorithm=client(preprocess_data=doubled), learn=dict(test_batch_size=1))
    run = generic_model_pipeline(config | dict(launcher=dict(name='multiprocessing', num_proc=1)))
    assert run.last('after_aggregation_test/test_mae') == 2 * 16 - 8  # one step takes w from 0 to 16
    data = get_dataset(compile_config(config), train=True)
    _, ours = by_hand(config, [data])
    ours.server.test_dataset = data
    ours.initialize()
    assert ours.server.test(run.model())['test_mae'] == 2 * 16 - 8


@pytest.mark.parametrize('name', ['targets', 'inputs'])
def test_a_write_into_the_dataset_is_an_error(tmp_path, name):
    def spoil(self):
        getattr(self.train_dataset.dataset, name)[self.train_dataset.indices] = 0

    message = rf'Free wrote into \w+\.{name}, which all clients share'
    with pytest.raises(FlingError, match=message):
        generic_model_pipeline(tiny(tmp_path, algorithm=client(before_train=spoil)))
    data = get_dataset(compile_config(tiny(tmp_path)), train=True)
    args, ours = by_hand(tiny(tmp_path, algorithm='free'), [subset(data, range(9))])
    with pytest.raises(FlingError, match=message):
        get_launcher(args).launch(clients=ours.clients, task_name='train', lr=0)
    spoil(ours.clients[0])  # the pipeline itself may


@pytest.mark.parametrize(
    ('sections', 'message'),
    [
        (dict(learn=dict(optimizer=dict(name='muon'))), 'learn.optimizer: .*2D'),
        (dict(learn=dict(optimizer=dict(name='adam', capturable=True))), 'learn.optimizer: .* on cpu'),
        (dict(group=dict(aggregation_method='mean')), "did you mean 'avg'"),
    ],
)
def test_settings_that_only_look_right(tmp_path, sections, message):
    with pytest.raises(ConfigError, match=message):
        generic_model_pipeline(tiny(tmp_path, **sections))


def test_validation_renames_only_the_word_test(tmp_path):
    algorithm = client(test=lambda self: {'test_acc': 1, 'latest_loss': 2})
    run = generic_model_pipeline(tiny(tmp_path, algorithm=algorithm, client=dict(val_frac=0.2)))
    assert (run.last('after_aggregation_val/val_acc'), run.last('after_aggregation_val/latest_loss')) == (1, 2)


@pytest.mark.parametrize('kind', [np.asarray, torch.as_tensor])
def test_so_is_a_write_into_a_users_own_arrays_but_not_their_cache(tmp_path, kind):
    @DATASET_REGISTRY.register(name := f'kept_{kind.__name__}')
    class Kept(torch.utils.data.Dataset):
        def __init__(self, cfg, train):
            self.x, self.cache = kind(np.ones((80, 3), np.float32)), torch.zeros(80, 3)

        def __len__(self):
            return 80

        def __getitem__(self, index):
            self.cache[index] = torch.as_tensor(self.x[index])
            return self.cache[index].clone(), index % 2

    def poison(self):
        self.train_dataset.dataset.x[self.train_dataset.indices[-1], 0] += self.client_id == 2

    def config(**members):
        return tiny(tmp_path, algorithm=client(**members), data=dict(dataset=name))

    assert generic_model_pipeline(config(before_train=lambda self: None)).status == 'finished'
    with pytest.raises(FlingError, match=r'Free wrote into Kept\.x, which all clients share'):
        generic_model_pipeline(config(before_train=poison))
    args, ours = by_hand(
        config(before_train=poison), [subset(Kept(None, True), range(9 * i, 9 * i + 9)) for i in range(4)]
    )
    with pytest.raises(FlingError, match=r'Free wrote into Kept\.x'):
        get_launcher(args).launch(clients=ours.clients, task_name='train', lr=0)


def test_a_cache_that_fills_block_by_block_is_no_write(tmp_path):
    @DATASET_REGISTRY.register('blocks')
    class Blocks(torch.utils.data.Dataset):
        def __init__(self, cfg, train):
            self.targets, self.cache = np.arange(800) % 2, torch.zeros(800, 3)
            self.unread = torch.zeros(800, dtype=torch.float8_e5m2)  # NumPy has no such type

        def __len__(self):
            return 800

        def __getitem__(self, index):
            self.cache.view(40, -1)[index // 20] = 1
            return self.cache[index].clone(), index % 2

    algorithm = client(train=lambda self, lr: BaseClient.train(self, lr))
    assert generic_model_pipeline(tiny(tmp_path, algorithm=algorithm, data=dict(dataset='blocks'))).status == 'finished'


def test_eval_weights_may_need_what_training_left(tmp_path):
    def train(self, lr):
        metrics, self.doubled = BaseClient.train(self, lr), self.weights * 2
        return metrics

    algorithm = client(train=train, eval_weights=lambda self: self.doubled, personalized=True)
    run = generic_model_pipeline(points(tmp_path, [[3], [3]], algorithm=algorithm))
    assert run.last('after_aggregation_test/test_loss') == (2 * 3 - 3) ** 2


def test_a_method_assigned_to_a_built_in_client_draws_new_numbers_each_time(tmp_path):
    config = points(tmp_path, [[4], [12]])
    data = get_dataset(compile_config(config, seed=0), train=True)
    args, ours = by_hand(config, [subset(data, [0]), subset(data, [1])])
    for member in ours.clients:
        member.train = lambda lr: torch.rand(1).item()
    launcher = get_launcher(args)
    assert len({x for _ in range(2) for x in launcher.launch(clients=ours.clients, task_name='train', lr=0)}) == 4


def test_so_does_a_users_compressor(tmp_path):
    draws = []

    @COMPRESSOR_REGISTRY.register('drawing')
    class Drawing(COMPRESSOR_REGISTRY.get('quantize')):
        def encode(self, update, generator=None):
            draws.append(torch.rand(1).item())
            return super().encode(update, generator)

    generic_model_pipeline(tiny(tmp_path, group=dict(compression='drawing'), learn=dict(engine='cohort')))
    assert len(set(draws)) == len(draws) == 4 * 2


def test_a_metric_on_a_gpu_has_the_value_that_it_had_when_it_was_logged():
    class Far(torch.Tensor):
        is_cpu = False

    monitor, value = DeviceMonitor(), torch.zeros(()).as_subclass(Far)
    for _ in range(3):
        monitor.append({'count': value.add_(1)})
    assert monitor.variable_mean() == {'count': 2}


def test_a_loop_of_ones_own_over_a_built_in_model_is_only_rounded_differently(tmp_path, monkeypatch):
    def train(self, lr, device=None):
        optimizer = local_optimizer(self.model.train().parameters(), lr=lr)
        for batch in map(self.preprocess_data, self.train_dataloader):
            optimizer.zero_grad()
            self.criterion(self.model(batch['x']), batch['y']).backward()
            optimizer.step()
            with torch.inference_mode():
                score = self.model(batch['x']).mean().item()
        return {'score': score}

    calls, conv2d = [], mode.conv2d
    monkeypatch.setattr(mode, 'conv2d', lambda *args: calls.append(1) or conv2d(*args))
    learn = dict(global_eps=1, optimizer=dict(lr=0.001), test_place=[])
    config = tiny(tmp_path, algorithm=client(train=train), model=dict(name='resnet4'), learn=learn)
    ours, fast = saved_weights(generic_model_pipeline(config)), len(calls)
    monkeypatch.setattr(mode, 'suits', lambda *_: False)
    monkeypatch.setattr('fling.engine.backends.cpu.suits', lambda *_: False)
    torch.testing.assert_close(ours, saved_weights(generic_model_pipeline(config)), rtol=1e-3, atol=1e-5)
    assert len(calls) == fast > 0 or not jit.supports(torch.float32, torch.device('cpu'))
