"""A sweep's folder of format 1, as fling 0.1.0 left it when it was interrupted in the third of four runs."""

import json
import zipfile
from pathlib import Path

import pytest
import torch
from support import saved_weights

from fling.analysis import Report, run_sweep
from fling.utils.errors import DataError

CONFIG = dict(
    data=dict(dataset='digits', sample_method=dict(name='dirichlet', alpha=0.5, train_num=20, test_num=100)),
    model=dict(name='logistic'),
    learn=dict(global_eps=3, local_eps=1, batch_size=10, threads=1, device='cpu', optimizer=dict(lr=0.3)),
    client=dict(client_num=3),
    launcher=dict(name='serial'),
)


@pytest.fixture(autouse=True)
def study(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile(Path(__file__).with_name('sweep-1.zip')) as files:
        files.extractall()


def sweep(path='study'):
    return run_sweep(CONFIG, {'algorithm': ['fedavg', 'fedprox'], 'mu': [0.5]}, [0, 1], path)


def test_it_is_reported():
    report = Report('study')
    assert [(x['method'], round(x['mean'] * 355)) for x in report.records()] == [('FedAvg', 64), ('FedProx', 62)]
    assert report.notes == [
        'FedAvg: seed 1 was stopped or is still going, and is left out.',
        'FedProx: seed 1 has not started, and is left out.',
    ]


def test_the_same_version_goes_on_where_it_stopped(monkeypatch):
    monkeypatch.setattr('fling.analysis.sweep.cache.__version__', '0.1.0')
    continued = sweep()
    assert [result.action for result in continued.results] == ['kept', 'kept', 'resumed', 'started']
    torch.testing.assert_close(
        saved_weights(continued.runs[2]), saved_weights(sweep('fresh').runs[2]), rtol=0, atol=1e-5
    )


def test_another_version_sets_its_runs_aside_whole(monkeypatch):
    before = {file.read_bytes() for file in Path('study/config').glob('*/seed_0/*.*')}
    monkeypatch.setattr('fling.analysis.sweep.cache.__version__', '9.9')
    assert [result.action for result in sweep().results] == ['redone', 'redone', 'redone', 'started']
    assert {file.read_bytes() for file in Path('study/.outdated').glob('*/config/*/seed_0/*.*')} == before


def test_runs_under_their_former_names_are_outdated_by_a_new_setting():
    run_sweep(CONFIG, {'algorithm': ['fedavg', 'fedprox'], 'mu': [0.5]}, [0, 1], 'study', overrides={'lr': 0.1})
    assert Report('study').counted == '4 runs: 4 finished.' and not list(Path('study/.outdated').rglob('*tfevents*'))


def test_a_newer_format_is_refused():
    manifest = Path('study/config/algorithm=fedavg/seed_0/sweep.json')
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {'format': 3}))
    with pytest.raises(DataError, match='has format 3'):
        sweep()


@pytest.mark.parametrize('val_frac', [0, 0.2])
def test_built_in_runs_of_the_release_before_go_on_unless_they_had_validation(val_frac):
    for file in Path('study').glob('*/*/*/sweep.json'):
        manifest = json.loads(file.read_text())
        manifest['config']['client.val_frac'] = float(val_frac)
        file.write_text(json.dumps(manifest | {'fling': '0.3.0'}))
    grid, overrides = {'algorithm': ['fedavg', 'fedprox'], 'mu': [0.5]}, {'val_frac': val_frac}
    continued = run_sweep(CONFIG, grid, [0, 1], 'study', overrides=overrides)
    expected = ['redone'] * 3 if val_frac else ['kept', 'kept', 'resumed']
    assert [result.action for result in continued.results] == [*expected, 'started']
    assert [record['seeds'] for record in Report('study').records()] == [2, 2]
