"""Mistakes that are easy to make in an algorithm, each on a case that can be worked out on paper."""

import math

import numpy as np
import pytest
import torch
from support import curves, same_bits, saved_weights, tiny
from toy import by_hand, points

from fling.algorithms.fedcac import collaborators, highest
from fling.config import resolve_config
from fling.dataset import get_dataset, subset
from fling.pipeline import Simulation, generic_model_pipeline, personalized_model_pipeline, resume
from fling.utils.errors import ConfigError
from fling.utils.registry_utils import GROUP_REGISTRY
from fling.utils.weights import Weights

FAR = [-1e6]  # under the absolute error, the gradient is then always 1
BATCH_NORM = dict(name='resnet4')
GROUPS = ['scaffold', 'fednova', 'feddyn', 'fedexp', 'qfedavg', 'fedcac']
GROUPS += ['fedbabu', 'pfedme', 'fedproto', 'fedamp', 'ifca']


def constant_gradient(folder, algorithm, targets, client=None, **learn):
    learn = dict(loss='mae', batch_size=1, optimizer=dict(lr=0.1)) | learn
    simulation = Simulation(points(folder, targets, algorithm=algorithm, learn=learn, client=client or {}))
    simulation.run()
    return simulation.group


def one_client(folder, algorithm, **learn):
    """A hand-written set-up on a model with batch norm."""
    config = tiny(folder, algorithm=algorithm, model=BATCH_NORM, learn=learn, client=dict(client_num=1))
    data = subset(get_dataset(resolve_config(config), train=True), range(10))
    _, group = by_hand(config, [data], [data])
    return group, group.clients[0]


def test_fedprox_penalty_is_half_the_squared_norm(tmp_path):
    class Step:
        weights = Weights(dict(a=torch.tensor([4.0]), b=torch.tensor([5.0])))
        context, logged = {'anchor': weights.map(torch.ones_like)}, {}
        grad, log = weights.zeros, logged.update

    gradient = one_client(tmp_path, 'fedprox', mu=0.1)[1].gradient(Step)
    assert [float(x) for x in (*gradient.values(), Step.logged['fedprox_loss'])] == pytest.approx([0.3, 0.4, 1.25])


@pytest.mark.parametrize('engine', ['loop', 'cohort'])
@pytest.mark.parametrize(
    'algorithm, learn, moved',
    [
        ('fedavg', {}, 0.2),
        ('fedprox', dict(mu=0), 0.2),
        ('fedprox', dict(mu=1), 0.19),
        ('fedavg', dict(optimizer=dict(lr=0.1, momentum=0.9)), 0.29),
    ],
)
def test_mu_and_momentum_act_on_the_second_step(tmp_path, engine, algorithm, learn, moved):
    group = constant_gradient(tmp_path, algorithm, [FAR * 2], engine=engine, **learn)
    assert float(group.parameters['w']) == pytest.approx(-moved, abs=1e-12)


@pytest.mark.parametrize('momentum', [0, 0.9])
def test_scaffold_counts_steps_not_epochs(tmp_path, momentum):
    group = constant_gradient(tmp_path, 'scaffold', [FAR * 2], local_eps=2, optimizer=dict(lr=0.1, momentum=momentum))
    assert float(group.variate['w']) == pytest.approx(1, abs=1e-12)


def test_scaffold_divides_by_the_population_and_sends_twice_as_much(tmp_path):
    group = constant_gradient(tmp_path, 'scaffold', [FAR] * 4, dict(sample_rate=0.5))
    assert float(group.variate['w']) == 0.5
    run = generic_model_pipeline(
        tiny(tmp_path / 'b', algorithm='scaffold', model=BATCH_NORM, client=dict(sample_rate=0.5))
    )
    model = run.model()
    parameters, buffers = (sum(x.nbytes for x in tensors) for tensors in (model.parameters(), model.buffers()))
    assert run.last('train/trans_cost(MB)') == run.last('train/download(MB)') == 2 * (2 * parameters + buffers) / 1e6


@pytest.mark.parametrize('algorithm, learn', [('scaffold', {}), ('feddyn', dict(alpha=3))])
def test_drift_correction_reaches_the_joint_optimum_that_fedavg_misses(tmp_path, algorithm, learn):
    """The clients' losses are (w - 1)^2 and (2w + 1)^2, whose sum is least at -0.2."""
    data = [[{'input': torch.tensor([x]), 'class_id': torch.tensor([y])}] for x, y in ((1.0, 1.0), (2.0, -1.0))]

    def end(name, learn):
        _, group = by_hand(points(tmp_path, [[0], [0]], algorithm=name, learn=dict(local_eps=5, **learn)), data)
        for train_round in range(50):
            for client in group.clients:
                client.train(0.05)
            group.aggregate(train_round)
        return float(group.parameters['w'])

    assert end(algorithm, learn) == pytest.approx(-0.2, abs=1e-6)
    assert end('fedavg', {}) == pytest.approx((0.40951 - 0.92224 / 2) / (0.40951 + 0.92224), abs=1e-6)


def test_scaffold_resumes_in_the_middle_of_a_schedule(tmp_path):
    def config(name, rounds):
        learn = dict(global_eps=rounds, scheduler=dict(name='exp', decay_coefficient=0.5))
        return tiny(
            tmp_path / name, algorithm='scaffold', learn=learn, client=dict(sample_rate=0.5), other=dict(test_freq=1)
        )

    whole = generic_model_pipeline(config('whole', 4))
    halves = resume(generic_model_pipeline(config('halves', 2)).path, {'learn.global_eps': 4})
    assert same_bits(saved_weights(whole), saved_weights(halves)) and curves(whole) == curves(halves)
    assert list(halves.metrics['train/lr'].values()) == [0.1, 0.05, 0.025, 0.0125]


@pytest.mark.parametrize('dead_features', [False, True])
def test_moon_teachers_are_only_read(tmp_path, dead_features):
    _, client = one_client(tmp_path, 'fedmoon')
    if dead_features:
        client.weights = client.weights.only(client.parameter_names).zeros()
    client.previous, before = (client.weights,), client.weights.clone()
    teachers = client.context()['teachers']
    batch = client.preprocess_data(next(iter(client.train_dataloader)))
    total, metrics = client.objective(client.model.train(), batch, {'teachers': teachers})
    total.backward()
    assert float(metrics['fedmoon_loss'].detach()) == pytest.approx(math.log(2))
    assert all(parameter.grad.isfinite().all() for parameter in client.model.parameters())
    for teacher in teachers:
        assert same_bits(teacher.weights, before) and not teacher(batch['x']).requires_grad
        torch.testing.assert_close(teacher(batch['x']), client.build(before).eval()(batch['x']).detach())


@pytest.mark.parametrize('algorithm', ['fedsam', 'pfedme', 'perfedavg', 'apfl', 'fedrep'])
def test_extra_passes_leave_batch_norm_statistics_alone(tmp_path, algorithm):
    learn = dict(alpha=0) if algorithm == 'perfedavg' else {}  # its statistics come from the pass after adapting
    clients = [one_client(tmp_path, 'fedavg')[1], one_client(tmp_path, algorithm, **learn)[1]]
    for client in clients:
        client.train(0.0)
    assert int(clients[1].weights['pre_bn.num_batches_tracked']) == 1
    torch.testing.assert_close(*(client.weights['pre_bn.running_mean'] for client in clients))


def test_fedrep_without_body_epochs_moves_only_the_head(tmp_path):
    _, client = one_client(tmp_path, 'fedrep', optimizer=dict(momentum=0.9, weight_decay=0.1))
    client.args.learn.local_eps, before = 0, client.weights
    client.train(0.1)
    assert [name for name in before if not before[name].equal(client.weights[name])] == ['fc.weight', 'fc.bias']


def test_fedbn_keeps_every_batch_norm_layer_and_averages_the_rest(tmp_path):
    config = tiny(tmp_path, algorithm='fedbn', model=dict(name='resnet6'), learn=dict(precision='float64'))
    data = get_dataset(resolve_config(config), train=True)
    _, group = by_hand(config, [subset(data, range(10)), subset(data, range(10, 40))])
    for client in group.clients:
        client.train(0.1)
    first, second = (client.weights for client in group.clients)
    group.aggregate(0)
    private = [name for name in first if 'bn' in name or 'downsample.1' in name]
    assert len(private) == 6 * 5
    for client, trained in zip(group.clients, (first, second), strict=True):
        assert same_bits(client.weights.only(private), trained.only(private))
        for name in first.keys() - private:
            torch.testing.assert_close(client.weights[name], 0.25 * first[name] + 0.75 * second[name])
    with pytest.raises(ConfigError, match='matches nothing'):
        generic_model_pipeline(tiny(tmp_path, algorithm='fedbn'))


def test_fedcac_marks_and_collaborators():
    scores = np.array([[1.0, 3, 1], [0, 1, 0]])
    assert highest(scores, 0.5).tolist() == [True, True, True, False, False, False]
    assert highest(scores, 1).tolist() == [True, True, True, False, True, False]
    assert int(highest(np.arange(1.0, 101), 0.29).sum()) == 29
    alike = torch.full((3, 3), 1.0, dtype=torch.float64) + 9 * torch.eye(3)  # every overlap is 0.1
    assert collaborators(alike, 0.5).all() and collaborators(torch.ones(1, 1), 2).all()


def test_the_final_fine_tuning_starts_from_the_model_that_ifca_chose(tmp_path):
    run = personalized_model_pipeline(tiny(tmp_path, algorithm='ifca', learn=dict(clusters=4, optimizer=dict(lr=0))))
    assert sum(run.last(f'server/cluster_{k}') > 0 for k in range(4)) > 1
    assert run.last('finetune/test_loss') == pytest.approx(run.last('after_aggregation_test/test_loss'))


@pytest.mark.parametrize(
    'algorithm, sections, message',
    [
        ('fednova', dict(learn=dict(optimizer=dict(name='adam'))), "needs 'sgd'"),
        ('fednova', dict(learn=dict(optimizer=dict(momentum=0.9, nesterov=True))), 'nesterov'),
        ('fednova', dict(learn=dict(mu=0.1, optimizer=dict(momentum=0.9))), 'not both'),
        ('fednova', dict(learn=dict(keep_optimizer=True, optimizer=dict(momentum=0.9))), 'keep_optimizer'),
        ('qfedavg', dict(learn=dict(optimizer=dict(momentum=0.9))), 'momentum'),
        ('feddyn', dict(learn=dict(alpha=0)), 'learn.alpha'),
        ('pfedme', dict(learn=dict(lamda=20, personal_lr=0.1)), 'diverges'),
        ('fedamp', dict(learn=dict(sigma=1, alpha=0.5)), 'negative weight'),
        ('fedamp', dict(client=dict(client_num=1001)), 'at most 1,000'),
        ('fedrod', dict(model=dict(fedrod_head=False)), 'two heads'),
        ('ifca', dict(other=dict(resume_path='model.ckpt')), 'start apart'),
        ('scaffold', dict(group=dict(name='base_group')), "needs 'scaffold_group'"),
        ('scaffold', dict(group=dict(aggregation_method='median')), 'own server rule'),
        *(
            (name, dict(group=dict(aggregation_parameters=dict(name='all'))), 'aggregation_parameters')
            for name in ('fedrep', 'fedbabu', 'fedrod', 'local', 'fedproto', 'fedamp')
        ),
        *(('fedavg', dict(group=dict(name=f'{name}_group')), f'algorithm={name!r}') for name in GROUPS),
    ],
)
def test_senseless_pairings_are_refused(tmp_path, algorithm, sections, message):
    with pytest.raises(ConfigError, match=message):
        resolve_config(tiny(tmp_path, algorithm=algorithm, **sections))


@pytest.mark.parametrize('algorithm', ['fedlc', 'fedproto'])
def test_algorithms_for_classes_refuse_regression(tmp_path, algorithm):
    model = dict(name='mlp', class_number=1, input_dim=1)
    with pytest.raises(ConfigError, match='needs class labels'):
        generic_model_pipeline(points(tmp_path, [[1], [2]], algorithm=algorithm) | {'model': model})


@pytest.mark.parametrize('base', ['base', 'pfedme', 'copied'])
def test_a_server_rule_takes_parts_only_if_its_own_class_says_so(tmp_path, monkeypatch, base):
    def resolve(group):
        monkeypatch.setitem(GROUP_REGISTRY.own, 'mine', group)
        algorithm = 'pfedme' if base == 'pfedme' else 'fedavg'
        return resolve_config(tiny(tmp_path, algorithm=algorithm, group=dict(name='mine', compression='topk')))

    rule = {'combine': lambda self, gathered: None}
    copied = type('Copied', (GROUP_REGISTRY['base_group'],), rule | {'plain_update': True})
    parent = copied if base == 'copied' else GROUP_REGISTRY[f'{base}_group']
    assert resolve(type('Same', (parent,), {})).group.compression.name == 'topk'
    with pytest.raises(ConfigError, match='own server rule'):
        resolve(type('Other', (parent,), rule))
