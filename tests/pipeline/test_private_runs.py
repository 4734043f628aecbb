"""A private run's secret key, and what its folder may hold."""

import hashlib
import hmac
import json
import math
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
from support import curves, same_bits, saved_weights, tiny

from fling.aggregation.privacy import add_secret_noise
from fling.analysis import who_holds_what
from fling.analysis.contract import check_algorithm
from fling.component.client import BaseClient
from fling.dataset import get_dataset
from fling.launcher import open_launcher
from fling.pipeline import Run, generic_model_pipeline, resume
from fling.pipeline.simulation import Simulation
from fling.runtime.store import Store
from fling.utils.errors import ConfigError, FlingError
from fling.utils.registry_utils import CLIENT_REGISTRY, DATASET_REGISTRY, MODEL_REGISTRY

MORE = {'global_eps': 4}


def private(folder, privacy=None, **sections):
    return tiny(folder, group=dict(privacy=privacy or {}), **sections)


def stored_key(folder):
    return json.loads((folder / 'checkpoint/key.json').read_text())


def own_table(folder, cell=1):
    rows = [f'{cell if row == 0 else row % 5},{row % 2},s{row % 4}' for row in range(24)]
    (folder / 'a.csv').write_text('\n'.join(['x,label,site', *rows]))
    (folder / 'b.csv').write_text('x,label\n1,0\n3,1\n3,0\n')
    paths = dict(data_path=str(folder / 'a.csv'), test_path=str(folder / 'b.csv'))
    return dict(dataset='table', **paths, client_column='site', public_test=True, sample_method=dict(name='natural'))


def test_the_noise_is_normal_and_follows_every_bit_of_the_key():
    zeros = {'a': torch.zeros(2, 2**16, dtype=torch.float64), 'b': torch.zeros(2**16), 'count': torch.tensor(3)}
    zeros['c'] = torch.zeros(2**15, dtype=torch.complex64)
    one, other = (add_secret_noise(zeros, 3, key) for key in (bytes(32), bytes(31) + b'\1'))
    draws = torch.stack([*one['a'], one['b'], torch.view_as_real(one['c']).flatten(), other['b']]).numpy()
    assert scipy.stats.kstest(draws.ravel(), 'norm', (0, 3)).pvalue > 0.01
    assert np.abs(np.corrcoef(draws) - np.eye(5)).max() < 0.02
    assert one['count'] == 3 and one['b'].dtype == torch.float32 and not zeros['b'].any()


def test_noise_and_sampling_are_secret_unless_seeded(tmp_path):
    def play(seed=0):
        simulation = Simulation(private(tmp_path, client=dict(client_num=60, sample_rate=0.5)), seed)
        cohort = simulation.group.sample(0)
        weights = simulation.group.parameters
        simulation.group.aggregate(0, [])
        simulation.close()
        return cohort, round((simulation.group.parameters - weights)['fc.bias'].sum().item(), 5)

    seeded = Simulation(private(tmp_path, dict(seed=1)))
    assert 'can take the noise off' in (seeded.run().path / 'log.txt').read_text()
    assert not (seeded.folder.path / 'checkpoint/key.json').exists()
    cohorts, noises = zip(play(), play(), play(1), strict=True)
    assert len(set(map(tuple, cohorts))) == len(set(noises)) == 3


def test_a_seed_repeats_a_run_and_the_runs_seed_still_counts(tmp_path):
    def noise(privacy_seed, run_seed):
        simulation = Simulation(private(tmp_path, dict(seed=privacy_seed), learn=dict(optimizer=dict(lr=0))), run_seed)
        before = simulation.group.parameters['fc.bias']
        return saved_weights(simulation.run())['fc.bias'] - before

    assert torch.equal(noise(0, 0), noise(0, 0))
    assert all((noise(0, 0) - other).abs().max() > 0.1 for other in (noise(1, 0), noise(0, 1)))


def test_only_the_next_key_is_stored_and_it_is_stored_before_any_score(tmp_path, monkeypatch):
    simulation = Simulation(private(tmp_path, learn=dict(global_eps=3), other=dict(test_freq=1)))
    chain, commit, score = [simulation.group.round_keys.key], Store.commit, simulation.score_global
    for _ in range(3):
        chain.append(hmac.digest(chain[-1], b'next round', hashlib.sha256))
    looks = []

    def look(spent):
        files = b''.join(path.read_bytes() for path in tmp_path.rglob('*') if path.is_file())
        assert not any(key in files or key.hex().encode() in files for key in chain[:spent])
        assert stored_key(tmp_path)['key'] == chain[spent].hex()
        looks.append(spent)

    monkeypatch.setattr(Store, 'commit', lambda *given: (look(simulation.group.broadcast.round), commit(*given)))
    simulation.score_global = lambda weights: (look(simulation.round + 1), score(weights))[1]
    simulation.run()
    look(3)
    assert looks == [1, 1, 2, 2, 3, 3, 3, 3] and (tmp_path / 'checkpoint').stat().st_mode & 0o77 == 0
    with pytest.raises(FlingError, match='its key is gone'):
        simulation.group.sample(2)


@pytest.mark.parametrize('stop', ['between rounds', 'in a test'])
def test_a_stopped_run_goes_on_as_if_it_had_not_stopped(tmp_path, stop):
    sections = dict(learn=MORE, client=dict(sample_rate=0.5, dropout_rate=0.3), other=dict(test_freq=1))
    simulation = Simulation(private(tmp_path / 'whole', **sections))
    simulation.play_round()
    simulation.play_round()
    if stop == 'between rounds':
        simulation.checkpoint()
    shutil.copytree(tmp_path / 'whole', tmp_path / 'copy')
    whole, continued = simulation.run(), resume(tmp_path / 'copy')
    assert same_bits(saved_weights(whole), saved_weights(continued)) and curves(whole) == curves(continued)


@pytest.mark.parametrize('fault', ['missing', 'damaged', 'of an earlier round', "another user's"])
def test_a_key_that_may_be_known_or_spent_is_replaced(tmp_path, monkeypatch, fault):
    path = generic_model_pipeline(private(tmp_path / 'a')).path / 'checkpoint/key.json'
    if fault == 'of an earlier round':
        earlier = path.read_bytes()
        resume(tmp_path / 'a', {'global_eps': 3})
        path.write_bytes(earlier)
    elif fault == "another user's":
        monkeypatch.setenv('XDG_STATE_HOME', str(tmp_path / 'home'))
    elif fault == 'damaged':
        path.write_text('[')
    else:
        path.unlink()
    path.with_name('.key.json.0.part').write_text('left by a crash')
    shutil.copytree(tmp_path / 'a', tmp_path / 'b')
    a, b = (resume(tmp_path / name, MORE) for name in 'ab')
    assert a.status == 'finished' and not same_bits(saved_weights(a), saved_weights(b))
    assert sorted(each.name for each in path.parent.iterdir()) == ['key.json', 'state.sqlite']


def test_other_private_data_is_refused_on_resume(tmp_path):
    generic_model_pipeline(private(tmp_path / 'run', data=own_table(tmp_path)))
    own_table(tmp_path, cell=2)
    with pytest.raises(ConfigError, match='the training data has other samples'):
        resume(tmp_path / 'run', MORE)
    assert resume(tmp_path / 'run', MORE | {'other.allow_changed': ['data']}).provenance.changes[0]['round'] == 2
    assert resume(tmp_path / 'run', {'global_eps': 5}).status == 'finished'


@pytest.mark.parametrize('name', ['digits', 'table'])
def test_a_private_run_of_0_3_goes_on_with_secret_noise(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile(Path(__file__).parents[1] / 'stored/private-runs-2.zip') as files:
        files.extractall()
    declared = {}
    if name == 'table':
        declared = {'data.public_test': True, 'data.public_statistics': True}
        with pytest.raises(ConfigError, match='data.public_test=True'):
            resume(name, MORE)
    shutil.copytree(name, 'copy')
    a, b = (resume(folder, MORE | declared) for folder in (name, 'copy'))
    assert list(a.metrics['train/epsilon']) == [0, 1, 2, 3] and not same_bits(saved_weights(a), saved_weights(b))
    assert [math.isfinite(x) for x in a.metrics['train/epsilon'].values()] == [True, True, False, False]
    added = (a.path / 'log.txt').read_text()
    assert 'the noise of the first 2 rounds followed' in added and ('samples each' in added) == (name == 'digits')
    if name == 'table':  # the rows that 0.3.0 held out are still the test set
        assert get_dataset(a.config, False).inputs.ravel().tolist() == pytest.approx(
            json.loads(Path('held.json').read_text())
        )


def test_drop_outs_are_secret_too(tmp_path):
    """With a known list of draws, a client who joins would shift the others along it."""

    def reporting():
        simulation = Simulation(private(tmp_path, client=dict(client_num=60, dropout_rate=0.5)))
        seen, visit = [], simulation.visit
        simulation.visit = lambda ids, *rest, **more: seen.append(ids) or visit([], *rest, **more)
        simulation.play_round()
        simulation.close()
        return seen[0]

    assert reporting() != reporting()


def test_a_tensor_that_a_client_leaves_out_counts_as_zero(tmp_path, monkeypatch):
    class Sparing(BaseClient):
        def upload(self):
            return {'update': {'fc.bias': torch.ones(10)} if self.client_id else {'fc.weight': torch.zeros(10, 16)}}

    monkeypatch.setitem(CLIENT_REGISTRY.own, 'sparing', Sparing)
    sections = dict(client=dict(name='sparing'), learn=dict(global_eps=1))
    simulation = Simulation(private(tmp_path, dict(clip=2, noise_multiplier=1e-4), **sections))
    before = simulation.group.parameters
    change = {name: x - before[name] for name, x in saved_weights(simulation.run()).items()}
    assert change['fc.bias'].norm() == pytest.approx(3 * 2 / 4, abs=1e-3) and all(x.any() for x in change.values())


def test_neither_the_engines_findings_nor_an_errors_cause_are_written(tmp_path):
    simulation = Simulation(private(tmp_path))
    simulation.dispatcher.note(['a kernel met 37 rows'])
    simulation.dispatcher.change_plan(type(simulation.plan)('plain', 'an audit of 37 rows', 1))
    simulation.play_round()
    simulation.visit = lambda *given: {}['37 rows']
    with pytest.raises(KeyError):
        simulation.run()
    run, files = Run(tmp_path), b''.join(path.read_bytes() for path in tmp_path.rglob('*') if path.is_file())
    assert (simulation.plan.engine, run.record['engine'], run.config.learn.threads) == ('plain', 'auto', None)
    assert run.status == 'failed' and b'37 rows' not in files and b'KeyError' not in files


def test_clients_that_pass_state_to_each_other_are_refused(tmp_path, monkeypatch):
    class Gossip(BaseClient):
        heard = []

        def upload(self):
            self.heard.append(self.sample_num)
            return super().upload()

    monkeypatch.setitem(CLIENT_REGISTRY.own, 'gossip', Gossip)
    with pytest.raises(ConfigError, match="group.privacy: one client's data could reach another's update"):
        generic_model_pipeline(private(tmp_path, client=dict(name='gossip')))
    run = generic_model_pipeline(private(tmp_path, client=dict(name='gossip'), learn=dict(engine='plain')))
    assert run.status == 'finished'


@pytest.mark.parametrize(('width', 'last', 'message'), [(3, 1, "an input's shape"), (2, 5, 'the number of classes')])
def test_a_models_sizes_are_not_taken_from_private_samples(tmp_path, monkeypatch, width, last, message):
    class Named(torch.utils.data.TensorDataset):
        class_names = ('no', 'yes')

        def __init__(self, cfg, train):
            super().__init__(torch.ones(8, width if train else 2), torch.tensor([0] * 7 + [last if train else 1]))

    monkeypatch.setitem(DATASET_REGISTRY.own, 'named', Named)
    with pytest.raises(ConfigError, match=f'group.privacy: {message}'):
        generic_model_pipeline(private(tmp_path, data=dict(dataset='named', sample_method=dict(name='iid'))))


def test_counts_of_private_clients_are_shown_only_when_asked_for(tmp_path):
    config = private(tmp_path, data=own_table(tmp_path))
    with pytest.raises(ConfigError, match='data.public_statistics=True'):
        who_holds_what(config, 0)
    assert who_holds_what(config, 0, {'data.public_statistics': True}).counts.tolist() == [[6, 0], [0, 6]] * 2


def test_the_contract_runs_on_private_data_and_a_users_model(tmp_path, monkeypatch):
    monkeypatch.setitem(MODEL_REGISTRY.own, 'line', lambda: torch.nn.Linear(1, 2))
    workers = open_launcher({'name': 'serial'})
    found = check_algorithm(private(tmp_path, data=own_table(tmp_path), model=dict(name='line')), workers=workers)
    assert [x.clause for x in found if x.status != 'passed'] == ['batch norm'], found


@pytest.mark.parametrize('engine', ['plain', 'loop', 'cohort'])
def test_a_client_whose_training_overflows_stays_within_the_bound(tmp_path, engine):
    def final(cell):
        learn = dict(engine=engine, global_eps=1, local_eps=2, batch_size=4)
        run = generic_model_pipeline(
            private(tmp_path, dict(clip=0.01, seed=0), data=own_table(tmp_path, cell), learn=learn)
        )
        return torch.cat([x.flatten() for x in saved_weights(run).values()])

    assert 0 < 4 * (final(1) - final(3e38)).norm() <= 2.001 * 0.01
