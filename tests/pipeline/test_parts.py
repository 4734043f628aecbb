"""Server optimizers, robust rules, faults, compression, privacy, time, and the pipelines that bring their own group."""

import math

import pytest
import torch
from support import same_bits, saved_weights, tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from toy import by_hand, points

from fling.algorithms.fedpart import layer_groups
from fling.component.client import BaseClient
from fling.component.faults import faulty_clients
from fling.component.group import ParameterServerGroup
from fling.config import resolve_config
from fling.dataset import get_dataset, subset
from fling.model import get_model
from fling.pipeline import (
    Simulation,
    asynchronous_pipeline,
    generic_model_pipeline,
    get_pipeline,
    partial_model_pipeline,
    personalized_model_pipeline,
    resume,
)
from fling.utils.errors import ConfigError
from fling.utils.registry_utils import CLIENT_REGISTRY, GROUP_REGISTRY

FLOAT64 = dict(precision='float64')
UNEQUAL = dict(sample_method=dict(name='quantity', alpha=1))
EQUAL_SPEEDS = dict(spread=0, sample_seconds=1, download_mbps=1e300, upload_mbps=1e300)


def weight(config, pipeline=generic_model_pipeline):
    return saved_weights(pipeline(config))['w'].item()


def close(first, second):
    torch.testing.assert_close(saved_weights(first), saved_weights(second), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    'sections',
    [
        dict(algorithm='fedavgm', group=dict(server_optimizer=dict(momentum=0))),
        dict(algorithm='fedadam', group=dict(server_optimizer=dict(beta1=0, beta2=1, lr=0.002))),
        dict(algorithm='fedyogi', group=dict(server_optimizer=dict(beta1=0, beta2=1, lr=0.002))),
        dict(algorithm='fedadagrad', group=dict(server_optimizer=dict(tau=1e7, lr=2e7))),
        dict(algorithm='geometric_median', group=dict(aggregation_method=dict(iterations=0))),
        dict(algorithm='fedpart', learn=dict(rounds_per_group=0, **FLOAT64)),
        dict(group=dict(compression=dict(name='topk', fraction=1))),
    ],
    ids=lambda sections: sections.get('algorithm', 'topk'),
)
def test_settings_under_which_it_is_fedavg(tmp_path, sections):
    plain = dict(data=UNEQUAL, learn=FLOAT64)
    close(*(generic_model_pipeline(tiny(tmp_path, **x)) for x in (plain, plain | sections)))


@pytest.mark.parametrize(
    'sections',
    [
        dict(algorithm='trimmed_mean', group=dict(aggregation_method=dict(beta=0))),
        dict(algorithm='multi_krum', group=dict(aggregation_method=dict(f=0, k=3))),
        dict(algorithm='dpfedavg', group=dict(privacy=dict(noise_multiplier=0, clip=1000))),
        dict(algorithm='fedbuff', learn=dict(buffer_size=3), client=dict(timing=EQUAL_SPEEDS | dict(sample_seconds=0))),
    ],
    ids=lambda sections: sections['algorithm'],
)
def test_settings_under_which_it_is_uniform_fedavg(tmp_path, sections):
    assert weight(points(tmp_path, [[1], [2, 2], [9, 9, 9]], **sections)) == pytest.approx(4)


@pytest.mark.parametrize(
    ('algorithm', 'expected'),
    [('median', 3), ('trimmed_mean', (2 + 3 + 7) / 3), ('krum', 2), ('multi_krum', 13 / 4), ('geometric_median', 3)],
)
def test_robust_rules_ignore_an_outlier(tmp_path, algorithm, expected):
    assert weight(points(tmp_path, [[1], [2], [3], [7], [1000]], algorithm=algorithm)) == pytest.approx(expected, 1e-2)


def test_a_robust_rule_outlives_nan(tmp_path):
    assert weight(points(tmp_path, [[1], [2], [3], [math.nan]], algorithm='median', learn=dict(test_place=[]))) == 2


def adaptive(follow, beta1, lr, tau=1e-3):
    w, u, v = 0.0, 0.0, tau**2
    for _ in range(2):
        u, v = beta1 * u + (1 - beta1) * (1 - w), follow(v, (1 - w) ** 2)
        w += lr * u / (math.sqrt(v) + tau)
    return w


@pytest.mark.parametrize(
    ('algorithm', 'expected'),
    [
        ('fedavgm', 1.9),  # the second update is 0, and momentum still moves
        ('fedadam', adaptive(lambda v, d: 0.99 * v + 0.01 * d, 0.9, 0.01)),
        ('fedyogi', adaptive(lambda v, d: v - math.copysign(0.01 * d, v - d), 0.9, 0.01)),
        ('fedadagrad', adaptive(lambda v, d: v + d, 0, 0.1)),
    ],
)
def test_two_server_steps(tmp_path, algorithm, expected):
    assert weight(points(tmp_path, [[1]], algorithm=algorithm, learn=dict(global_eps=2))) == pytest.approx(expected)


@pytest.mark.parametrize(
    'group',
    [dict(server_optimizer=dict(name='adam', lr=0.1)), dict(compression='quantize'), dict(aggregation_method='median')],
)
def test_buffers_pass_every_part_untouched(tmp_path, group):
    config = tiny(tmp_path, model=dict(name='resnet4'), group=group, client=dict(client_num=2))
    digits = get_dataset(resolve_config(config), train=True)
    _, group = by_hand(config, [subset(digits, range(5))] * 2)
    group.server.glob_dict['pre_bn.running_var'].fill_(0.01)
    group.sync()
    for client, count in zip(group.clients, (3, 4), strict=True):
        client.model.pre_bn.running_var.fill_(0.005)
        client.model.pre_bn.num_batches_tracked.fill_(count)
    group.aggregate(0, [0, 1])
    assert group.server.glob_dict['pre_bn.running_var'].unique().tolist() == pytest.approx([0.005])
    assert torch.equal(group.server.glob_dict['pre_bn.num_batches_tracked'], torch.tensor(4))


def test_faulty_clients(tmp_path):
    flipped = dict(faults=dict(name='sign_flip', fraction=0.25, scale=5))
    assert weight(points(tmp_path, [[4]] * 4, client=flipped)) == (3 * 4 - 20) / 4
    assert weight(points(tmp_path, [[4]] * 4, client=flipped, algorithm='median')) == 4
    noisy = tiny(
        tmp_path, learn=dict(global_eps=1, optimizer=dict(lr=0)), client=dict(faults=dict(name='noise', scale=8))
    )
    assert saved_weights(generic_model_pipeline(noisy))['fc.weight'].std() == pytest.approx(8 / 4, rel=0.2)


def test_flipped_labels_reach_only_the_faulty_clients_training(tmp_path):
    faults = dict(faults=dict(name='label_flip', fraction=0.5))
    honest, mixed = (Simulation(tiny(tmp_path, client=x, algorithm='fedper')) for x in ({}, faults))
    for ours, theirs in zip(honest.group.clients, mixed.group.clients, strict=True):
        a, b = next(iter(ours.train_dataloader)), next(iter(theirs.train_dataloader))
        assert torch.equal(a['input'], b['input'])
        assert torch.equal(
            b['class_id'], 9 - a['class_id'] if ours.client_id in faulty_clients(0, 4, 0.5) else a['class_id']
        )
        assert (ours.test_dataset.targets == theirs.test_dataset.targets).all()
    honest.close()
    mixed.close()
    runs = [
        personalized_model_pipeline(tiny(tmp_path, client=faults, algorithm='fedper', learn=dict(engine=x, **FLOAT64)))
        for x in ('loop', 'cohort')
    ]
    close(*runs)


def test_traffic_is_what_the_compressor_sends(tmp_path):
    entries = 64 * 16 + 16 + 16 * 10 + 10
    sparse = generic_model_pipeline(tiny(tmp_path, group=dict(compression='topk'), client=dict(sample_rate=0.5)))
    assert sparse.last('train/trans_cost(MB)') == 2 * math.ceil(entries / 100) * (4 + 4) / 1e6
    assert sparse.last('train/download(MB)') == 2 * entries * 4 / 1e6
    coarse = generic_model_pipeline(tiny(tmp_path, group=dict(compression=dict(name='quantize', bits=4))))
    assert coarse.last('train/trans_cost(MB)') == 4 * (entries / 2 + 4 * 2 * 4) / 1e6


def test_error_feedback_is_kept_from_round_to_round(tmp_path):
    def run(rounds, feedback):
        group = dict(compression=dict(name='topk', error_feedback=feedback))
        return saved_weights(generic_model_pipeline(tiny(tmp_path, group=group, learn=dict(global_eps=rounds))))

    assert same_bits(run(1, True), run(1, False))
    assert not same_bits(run(2, True), run(2, False))


def test_privacy_clips_and_divides_by_the_expected_cohort(tmp_path):
    sections = dict(group=dict(privacy=dict(noise_multiplier=0, clip=2, seed=0)), client=dict(sample_rate=0.5))
    sizes = set()
    for seed in range(5):
        simulation = Simulation(points(tmp_path, [[9], [50, 50], [7], [3], [4]], **sections), seed)
        sizes.add(joined := len(simulation.group.sample(0)))
        assert saved_weights(simulation.run())['w'].item() == pytest.approx(2 * joined / 2.5)
    assert len(sizes) > 1


@pytest.mark.parametrize('rate', [0.5, 1e-6])
def test_privacy_adds_its_noise_even_to_an_empty_round_and_releases_no_metric(tmp_path, rate):
    group, learn = dict(privacy=dict(noise_multiplier=3, clip=2, seed=0)), dict(global_eps=1, optimizer=dict(lr=0))
    simulation = Simulation(tiny(tmp_path, group=group, learn=learn, client=dict(sample_rate=rate)))
    before = simulation.group.parameters
    run = simulation.run()
    change = torch.cat([(x - before[name]).flatten() for name, x in saved_weights(run).items()])
    assert change.std() == pytest.approx(3 * 2 / (rate * 4), rel=0.07)
    assert {tag for tag in run.metrics if tag.startswith('train/')} == {'train/epsilon', 'train/lr'}
    assert run.client_metrics('train') == {}
    assert not EventAccumulator(str(run.path)).Reload().Tags()['images']


@pytest.mark.parametrize(
    ('sections', 'message'),
    [
        (dict(algorithm='dpfedavg', model=dict(name='resnet4')), 'buffers'),
        (dict(algorithm='dpfedavg', client=dict(val_frac=0.1)), 'without noise'),
        (dict(algorithm='fedper', group=dict(privacy={})), 'without noise'),
        (dict(algorithm='median', group=dict(privacy={})), 'calibrated for a sum'),
        (dict(algorithm='scaffold', group=dict(compression='topk')), 'its own server rule'),
        (dict(algorithm='krum'), 'updates'),
        (dict(algorithm='local', group=dict(name='fedbuff_group'), learn=dict(buffer_size=2)), 'nothing to buffer'),
        (dict(algorithm='fedbuff'), 'at most the 4 clients'),
        (dict(algorithm='fedbuff', learn=dict(buffer_size=2), client=dict(dropout_rate=0.1)), 'synchronous'),
    ],
)
def test_unsound_combinations_are_refused(tmp_path, sections, message):
    with pytest.raises(ConfigError, match=message):
        generic_model_pipeline(tiny(tmp_path, **sections))


def test_simulated_time_and_a_deadline(tmp_path):
    timing = dict(spread=0, sample_seconds=2, download_mbps=64e-6, upload_mbps=32e-6)  # 8 bytes: 1 s down, 2 s up
    targets = [[1], [4, 4], [100] * 5]
    run = generic_model_pipeline(points(tmp_path, targets, client=dict(timing=timing), learn=dict(global_eps=2)))
    assert run.metrics['train/simulated_time(s)'] == pytest.approx({0: 13, 1: 26})
    run = generic_model_pipeline(points(tmp_path, targets, client=dict(timing=timing | dict(deadline=6))))
    assert saved_weights(run)['w'].item() == 3
    assert [run.last(f'train/{x}') for x in ('dropped_clients', 'simulated_time(s)')] == pytest.approx([1, 8])
    assert run.last('train/download(MB)') == 1.5 * run.last('train/trans_cost(MB)')
    slow = timing | dict(straggler_rate=1, straggler_slowdown=3)
    assert generic_model_pipeline(points(tmp_path, targets, client=dict(timing=slow))).last(
        'train/simulated_time(s)'
    ) == pytest.approx(33)


@pytest.mark.parametrize(
    ('algorithm', 'learn', 'samples'),
    [('fedsam', {}, 2 * 3), ('ditto', dict(personal_eps=4), 5 * 3), ('pfedme', {}, 5 * 3), ('centralized', {}, 1 + 3)],
)
def test_simulated_time_counts_all_of_the_work(tmp_path, algorithm, learn, samples):
    config = points(tmp_path, [[1], [2] * 3], algorithm=algorithm, learn=learn, client=dict(timing=EQUAL_SPEEDS))
    assert generic_model_pipeline(config).last('train/simulated_time(s)') == pytest.approx(samples)


@pytest.mark.parametrize('engine', ['loop', 'cohort'])
def test_fedbuff_trains_arrivals_of_several_ages_together(tmp_path, engine):
    # Client 0 arrives at 2 and 4 s, so w = 4. Then come client 1's 30 from w = 0, halved, and client 0's 2 from w = 4.
    learn = dict(global_eps=2, buffer_size=2, staleness_exponent=1, optimizer=dict(lr=0.25), engine=engine)
    run = asynchronous_pipeline(points(tmp_path, [[8] * 2, [60] * 5], learn=learn, client=dict(timing=EQUAL_SPEEDS)))
    assert saved_weights(run)['w'].item() == pytest.approx(4 + (15 + 2) / 2)


def test_drop_outs(tmp_path):
    run = generic_model_pipeline(points(tmp_path, [[1]] * 200, client=dict(dropout_rate=0.3)))
    assert 40 < run.last('train/dropped_clients') == 200 - len(run.client_metrics('train')) < 80
    assert weight(points(tmp_path, [[1]], client=dict(timing=dict(deadline=1e-9)))) == 0


def test_fedbuff_damps_stale_updates(tmp_path):
    # Client 0 takes 2 s and arrives at 2 and 4; client 1 takes 5 s, so its update from w = 0 is two steps old.
    learn = dict(global_eps=3, buffer_size=1, staleness_exponent=1, optimizer=dict(lr=0.25))
    run = asynchronous_pipeline(points(tmp_path, [[8] * 2, [60] * 5], learn=learn, client=dict(timing=EQUAL_SPEEDS)))
    assert run.metrics['train/simulated_time(s)'] == pytest.approx({0: 2, 1: 4, 2: 5})
    assert run.metrics['train/staleness'] == {0: 0, 1: 0, 2: 2}
    assert saved_weights(run)['w'].item() == pytest.approx(4 + 2 + 30 / 3)


def test_fedbuff_in_step_is_fedavg_and_resumes_with_its_running_clients(tmp_path):
    in_step = dict(learn=dict(global_eps=3, buffer_size=4, **FLOAT64), client=dict(timing=EQUAL_SPEEDS))
    close(
        asynchronous_pipeline(tiny(tmp_path, **in_step)),
        generic_model_pipeline(tiny(tmp_path, learn=dict(global_eps=3, **FLOAT64))),
    )
    whole, half = (
        asynchronous_pipeline(tiny(tmp_path, algorithm='fedmoon', learn=dict(global_eps=x, buffer_size=3)))
        for x in (6, 3)
    )
    assert max(whole.metrics['train/staleness'].values()) > 0
    assert same_bits(saved_weights(whole), saved_weights(resume(half.path, {'global_eps': 6})))


def test_layer_groups():
    def groups(**model):
        return layer_groups(get_model({'model': dict(class_number=10, **model)}))

    small = groups(name='resnet8', input_channel=3)
    assert (len(small), len(groups(name='resnet18', input_channel=3))) == (10, 21)
    assert small[5] == [f'layers.1.0.downsample.{name}' for name in ('0.weight', '1.weight', '1.bias')]
    text = groups(name='transformer_classifier', vocab_size=50, n_layers=2)
    assert len(text) == 1 + 2 * 2 + 1
    assert text[-1] == ['classifier.weight', 'classifier.bias']


@pytest.mark.parametrize('engine', ['loop', 'cohort'])
def test_a_partial_round_moves_and_sends_one_group(tmp_path, engine):
    def run(rounds):
        learn = dict(
            global_eps=rounds, full_rounds=1, rounds_per_group=1, engine=engine, optimizer=dict(weight_decay=0.1)
        )
        return partial_model_pipeline(tiny(tmp_path, learn=learn))

    first, second, longest = saved_weights(run(1)), saved_weights(run(2)), run(4)
    assert {name for name in first if torch.equal(first[name], second[name])} == {'fc.weight', 'fc.bias'}
    body, head = 16 * 1040 / 1e6, 16 * 170 / 1e6
    assert list(longest.metrics['train/trans_cost(MB)'].values()) == pytest.approx(
        [body + head, body, head, body + head]
    )
    assert list(longest.metrics['train/download(MB)'].values()) == pytest.approx([body + head, body + head, body, head])


def test_centralized_training_steps_on_the_pooled_data(tmp_path):
    learn = dict(batch_size=2, optimizer=dict(lr=0.25))
    run = generic_model_pipeline(points(tmp_path, [[8, 8], [8, 8]], algorithm='centralized', learn=learn))
    assert saved_weights(run)['w'].item() == 6  # two steps, where FedAvg's clients would take one each
    assert run.last('train/trans_cost(MB)') == run.last('train/download(MB)') == 0
    assert weight(points(tmp_path, [[0], [2, 4, 6]], algorithm='centralized')) == 3


def test_a_round_too_small_for_its_robust_rule_changes_nothing(tmp_path):
    sections = dict(algorithm='krum', client=dict(dropout_rate=0.2), other=dict(test_freq=1))
    run = generic_model_pipeline(
        points(tmp_path, [[8]] * 5, learn=dict(global_eps=8, optimizer=dict(lr=0.25)), **sections)
    )
    full = sum(not dropped for dropped in run.metrics['train/dropped_clients'].values())
    assert 0 < full < 8
    assert saved_weights(run)['w'].item() == 8 - 8 / 2**full


def test_privacy_is_refused_where_its_epsilon_would_not_hold(tmp_path):
    @GROUP_REGISTRY.register('picks')
    class Picks(ParameterServerGroup):
        def sample(self, train_round):
            return [0]

    with pytest.raises(ConfigError, match='has its own sample'):
        generic_model_pipeline(tiny(tmp_path, group=dict(name='picks', privacy={})))
    with pytest.raises(ConfigError, match='landscape .* would escape'):
        get_pipeline('generic_model_visualization')(tiny(tmp_path, algorithm='dpfedavg'))


def test_an_error_under_fedbuff_keeps_the_finished_rounds(tmp_path):
    failing = [2]

    @CLIENT_REGISTRY.register('fails_once')
    class FailsOnce(BaseClient):
        def before_train(self):
            if self.current_round in failing:
                raise KeyError

    sections = dict(algorithm='fails_once', learn=dict(global_eps=4, buffer_size=2))
    with pytest.raises(KeyError):
        asynchronous_pipeline(tiny(tmp_path / 'cut', **sections))
    failing.clear()
    whole, continued = asynchronous_pipeline(tiny(tmp_path / 'whole', **sections)), resume(tmp_path / 'cut')
    assert 'from round 2' in (continued.path / 'log.txt').read_text()
    assert same_bits(saved_weights(whole), saved_weights(continued))
