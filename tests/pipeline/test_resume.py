import contextlib
import json
import os
import shutil
import sqlite3

import psutil
import pytest
import torch
from support import same_bits, saved_weights, tiny
from toy import points

from fling.pipeline import Run, Simulation, generic_model_pipeline, resume
from fling.runtime.folder import RunFolder, changes
from fling.runtime.store import Store
from fling.utils.errors import ConfigError, DataError
from fling.utils.registry_utils import MODEL_REGISTRY


@pytest.mark.parametrize('algorithm', ['fedadam', 'fedmoon', 'dpfedavg', 'fedpart'])
def test_two_and_two_rounds_are_four(tmp_path, algorithm):
    def config(name, rounds, **other):
        learn = dict(global_eps=rounds, scheduler=dict(name='exp', decay_coefficient=0.8))
        sections = dict(learn=learn, client=dict(sample_rate=0.5), other=other)
        group = dict(privacy=dict(seed=0)) if algorithm == 'dpfedavg' else {}
        return tiny(tmp_path / name, algorithm=algorithm, group=group, **sections)

    whole, half = generic_model_pipeline(config('whole', 4)), generic_model_pipeline(config('half', 2))
    with (half.path / 'metrics.jsonl').open('a') as log:
        log.write('{"prefix":"train","step":2,"val')
    continued = generic_model_pipeline(config('elsewhere', 4, resume_path=str(half.path)))
    assert continued.path == half.path
    assert same_bits(saved_weights(whole), saved_weights(continued))
    rows = [json.loads(line) for line in (half.path / 'metrics.jsonl').read_text().splitlines()]
    assert [row['step'] for row in rows if row.get('prefix') == 'train'] == [0, 1, 2, 3]
    assert [row for row in rows if 'status' in row] == [{'status': 'finished', 'step': 3}]


def test_a_run_that_died_before_its_first_checkpoint_starts_again(tmp_path):
    simulation = Simulation(tiny(tmp_path / 'early'))
    simulation.play_round()
    simulation.close()
    run, whole = resume(tmp_path / 'early'), generic_model_pipeline(tiny(tmp_path / 'whole'))
    assert same_bits(saved_weights(run), saved_weights(whole))
    assert len(list(run.path.glob('events.*'))) == 1


@pytest.mark.parametrize(
    ('overrides', 'message'),
    [
        ({'lr': 0.3}, 'learn.optimizer.lr=0.1, not 0.3'),
        ({'client_num': 5}, 'partition'),
        ({'global_eps': 1}, '2 rounds'),
    ],
)
def test_another_experiment_cannot_continue_a_run(tmp_path, overrides, message):
    run = generic_model_pipeline(tiny(tmp_path))
    before = {path: path.read_bytes() for path in tmp_path.rglob('*') if path.is_file()}
    with pytest.raises(ConfigError, match=message):
        resume(run.path, overrides)
    assert {path: path.read_bytes() for path in before} == before


def test_starting_from_a_weights_file(tmp_path):
    torch.save({'w': torch.tensor([4 + 2e-12], dtype=torch.float64)}, tmp_path / 'good.ckpt')
    torch.save({'v': torch.tensor([4.0])}, tmp_path / 'other.ckpt')
    (tmp_path / 'cut.ckpt').write_bytes((tmp_path / 'good.ckpt').read_bytes()[:200])

    def start(name):
        sections = dict(learn=dict(optimizer=dict(lr=0.25)), other=dict(resume_path=tmp_path / name))
        return generic_model_pipeline(points(tmp_path / 'run', [[8]], **sections))

    assert saved_weights(start('good.ckpt'))['w'].item() == pytest.approx(6 + 1e-12, abs=1e-14)
    for name, message in (
        ('other.ckpt', r'does not fit this model \(v\)'),
        ('cut.ckpt', 'not a file'),
        ('no', 'exist'),
    ):
        with pytest.raises(ValueError, match=message):
            start(name)


def test_damaged_and_newer_files_are_named(tmp_path):
    run = generic_model_pipeline(tiny(tmp_path))
    state = tmp_path / 'checkpoint' / 'state.sqlite'
    database = sqlite3.connect(state)
    database.execute('PRAGMA user_version = 99')
    database.close()
    with pytest.raises(DataError, match='format 99.*upgrade'):
        resume(run.path)
    for size in (40_000, 50, 0):
        os.truncate(state, size)
        with pytest.raises(DataError, match='state.sqlite is damaged'):
            resume(run.path)
    assert Run(tmp_path).status == 'finished'
    (tmp_path / 'config.json').write_text('{"form')
    with pytest.raises(DataError, match='config.json is damaged'):
        resume(run.path)


@pytest.mark.parametrize('budget', [0, 10, 1000])
def test_the_store_keeps_only_what_was_committed(tmp_path, budget):
    store = Store(tmp_path, budget)
    store.put(0, b'first')
    store.put(1, b'first')
    store.keep_round()
    store.put(1, b'dropped')
    store.put(2, b'dropped')
    assert store.get(1) == b'dropped'
    store.drop_round()
    store.commit(b'run')
    store.put(0, b'never committed')
    store.keep_round()
    store.close()
    store = Store(tmp_path, budget)
    assert [store.run_state(), *map(store.get, range(3))] == [b'run', b'first', b'first', None]
    store.close()


def test_a_checkpoint_from_another_config_is_refused(tmp_path):
    ours, theirs = (
        generic_model_pipeline(tiny(tmp_path / str(lr), learn=dict(optimizer=dict(lr=lr)))) for lr in (1, 2)
    )
    shutil.copy(theirs.path / 'checkpoint' / 'state.sqlite', ours.path / 'checkpoint')
    logged = (ours.path / 'metrics.jsonl').read_bytes()
    with pytest.raises(DataError, match='made with learn.optimizer.lr=2.0, and its config.json says 1.0'):
        resume(ours.path, {'global_eps': 3})
    assert (ours.path / 'metrics.jsonl').read_bytes() == logged


def test_a_run_continues_under_another_name_of_its_classes(tmp_path):
    generic_model_pipeline(tiny(tmp_path, algorithm='fedrod'))
    again = dict(group=dict(name='base_group'), learn=dict(global_eps=3), other=dict(resume_path=tmp_path))
    assert 2 in generic_model_pipeline(tiny(tmp_path, algorithm='fedrod', **again)).metrics['global_test/test_acc']


def test_a_finished_run_holds_each_model_once(tmp_path):
    config = tiny(tmp_path, algorithm='pfedsd', model=dict(hidden_units=[2000]), learn=dict(engine='loop'))
    run = resume(generic_model_pipeline(config).path, {'global_eps': 3})
    models = (tmp_path / 'checkpoint' / 'state.sqlite').stat().st_size / (run.path / 'model.ckpt').stat().st_size
    assert 5 < models < 5.9  # four personal ones and the global one


def test_runs_leave_no_file_open(tmp_path):
    counts = []
    for _ in range(3):
        generic_model_pipeline(tiny(tmp_path / 'run', algorithm='fedmoon'))
        counts.append(psutil.Process().num_fds())
    assert counts[2] <= counts[0]


def test_a_run_continues_from_another_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / 'data').mkdir()
    torch.save({'w': torch.tensor([4.0])}, 'start.ckpt')
    generic_model_pipeline(
        points('run', [[8]], learn=dict(optimizer=dict(lr=0.25)), other=dict(resume_path='start.ckpt'))
    )
    monkeypatch.chdir(tmp_path / 'data')
    assert Run('../run').client_model(0).w.item() == 6
    run = resume('../run', {'global_eps': 2})
    assert saved_weights(run)['w'].item() == 7
    assert os.path.samefile(run.config.data.data_path, tmp_path / 'data')


def test_what_the_record_cannot_rebuild_is_not_continued_from_it(tmp_path):
    class Mine(Simulation):
        pass

    with pytest.raises(ConfigError, match='made by your own Mine'):
        resume(Mine(tiny(tmp_path / 'mine')).run().path)
    config = tiny(tmp_path / 'object', extra=dict(squash=torch.tanh, pair=(1, 2)))
    with pytest.raises(ConfigError, match='extra.squash: this run had an object'):
        resume(generic_model_pipeline(config).path)
    config['other']['resume_path'], config['learn']['global_eps'] = str(tmp_path / 'object'), 3
    assert list(generic_model_pipeline(config).metrics['train/lr']) == [0, 1, 2]


def test_cut_and_deleted_files_lose_nothing_more(tmp_path, capsys):
    run = generic_model_pipeline(tiny(tmp_path))
    os.truncate(tmp_path / 'metrics.jsonl', (tmp_path / 'metrics.jsonl').read_bytes().index(b'\n') + 10)
    assert list(resume(run.path, {'global_eps': 3}).metrics['train/lr']) == [0, 2]
    assert 'has been cut short' in capsys.readouterr().err
    os.truncate(tmp_path / 'model.ckpt', 100)
    with pytest.raises(DataError, match='model.ckpt is not a file of weights'):
        run.model()
    for name in ('model.ckpt', 'checkpoint/state.sqlite'):
        (tmp_path / name).unlink()
    with pytest.raises(DataError, match='missing'):
        resume(run.path)
    assert Run(tmp_path).status == 'finished'


def test_a_run_that_fails_to_start_leaves_a_log_that_was_there(tmp_path):
    (tmp_path / 'log.txt').write_text('notes')
    folder = RunFolder.claim(str(tmp_path))
    folder.discard()
    folder.release()
    assert (tmp_path / 'log.txt').read_text() == 'notes'


def test_a_run_cannot_end_on_a_round_that_was_not_tested(tmp_path):
    simulation = Simulation(tiny(tmp_path, learn=dict(global_eps=9)))
    for _ in range(2):
        simulation.play_round()
    simulation.checkpoint()
    simulation.close()
    with pytest.raises(ConfigError, match='already played 2 rounds'):
        resume(tmp_path, {'global_eps': 2})
    assert resume(resume(tmp_path, {'global_eps': 3}).path).status == 'finished'


def test_only_whole_keys_may_change():
    before = {'learn': {'device': 'cpu', 'device_share': 1, 'global_eps_warm': 1}, 'launcher': {'name': 'serial'}}
    after = {'learn': {'device': 'cuda:0', 'device_share': 2, 'global_eps_warm': 2}, 'launcher': {'name': 'ray'}}
    assert [key for key, _, _ in changes(before, after)] == ['learn.device_share', 'learn.global_eps_warm']


@pytest.mark.parametrize(('key', 'what'), [(-1, 'its checkpoint'), (1, 'the stored state of client 1')])
def test_a_damaged_pickle_in_a_sound_file(tmp_path, key, what):
    run = generic_model_pipeline(tiny(tmp_path, algorithm='local'))
    with contextlib.closing(sqlite3.connect(run.path / 'checkpoint/state.sqlite')) as db, db:
        db.execute('UPDATE state SET data = substr(data, 1, 300) WHERE key = ?', (key,))
    with pytest.raises(DataError, match=f'{what} is damaged'):
        resume(run.path, {'learn.global_eps': 3})
    with pytest.raises(DataError, match=f'{what} is damaged'):
        run.client_model(1)


def test_a_model_with_options_that_json_lacks(tmp_path):
    @MODEL_REGISTRY.register('shaped')
    def shaped(shape=(64,), widths=None, activation=None):
        sizes = shape + (widths or ()) + (10,)
        return torch.nn.Sequential(torch.nn.Flatten(), *map(torch.nn.Linear, sizes, sizes[1:]))

    def run(extra=None, **options):
        return generic_model_pipeline(tiny(tmp_path, model=dict(name='shaped', **options), extra={'own': extra}))

    first = run(shape=(64, 5))
    assert resume(first.path, {'learn.global_eps': 3}).model()[1].out_features == 5
    assert run(extra=print).model()[1].out_features == 10
    with pytest.raises(ConfigError, match='model.widths: config.json holds a tuple as a list'):
        run(widths=(5,)).model()
    with pytest.raises(ConfigError, match='model.activation: this run had an object here.*load_state_dict'):
        run(activation=torch.relu).model()


def test_a_key_that_is_newer_than_the_run_may_only_have_its_default(tmp_path):
    stored = generic_model_pipeline(tiny(tmp_path)).record['config']
    older = {**stored, 'learn': {key: x for key, x in stored['learn'].items() if key != 'precision'}}
    assert not list(changes(older, stored))
    assert list(changes(older, {**stored, 'learn': stored['learn'] | {'precision': 'float64'}}))
