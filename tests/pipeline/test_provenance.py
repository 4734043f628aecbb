"""A run knows its data and code, wherever its project goes, and executes nothing of somebody else's unasked."""

import json
import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import same_bits, saved_weights, tiny

from fling.cli import main
from fling.pipeline import Provenance, Run, generic_model_pipeline, resume, run_config
from fling.utils.errors import ConfigError, DataError
from fling.utils.registry_utils import REGISTRIES
from fling.utils.trust import UntrustedError

FILES = {
    'train.py': '''
from fling.component.client import BaseClient
from fling.pipeline import generic_model_pipeline
from fling.utils.registry_utils import CLIENT_REGISTRY, MODEL_REGISTRY
from study_parts.nets import Net

MODEL_REGISTRY.register('study_net')(Net)
DAMPED = True
if DAMPED:
    FACTOR = 0.5
args = dict(rounds=2)

@CLIENT_REGISTRY.register('study_client')
class Mine(BaseClient):
    """Half steps."""
    def gradient(self, step):
        from study_parts.late import sign
        args = float(open('scale.txt').read())  # a comment
        return step.grad() * FACTOR * args * sign()

@CLIENT_REGISTRY.register('study_other_client')
class Other(BaseClient):
    unused = 1

if __name__ == '__main__':
    generic_model_pipeline(dict(
        algorithm='study', model=dict(name='study_net'), client=dict(client_num=2), launcher=dict(name='serial'),
        data=dict(dataset='table', data_path='rows.csv', test_path='held.csv', sample_method=dict(train_num=0)),
        learn=dict(global_eps=args['rounds'], local_eps=1, engine='plain'),
        other=dict(logging_path='logs/run', quiet=True),
    ))
''',
    'study_parts/__init__.py': '',
    'study_parts/late.py': 'def sign():\n    return 1\n',
    'study_parts/layers.py': 'import torch\nsquash = torch.tanh\nspare = 1\n',
    'study_parts/nets.py': """
import torch
from .layers import squash
open('executed', 'w').close()
class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = torch.nn.Linear(1, 2)
    def forward(self, x):
        return self.fc(squash(x))
""",
    'scale.txt': '1',
    'rows.csv': 'age,label\n' + ''.join(f'{i % 50},{("ill", "well")[i % 50 >= 25]}\n' for i in range(60)),
    'held.csv': 'age,label\n3,ill\n40,well\n',
}
MORE = {'global_eps': 3}


def forget():
    """As a new process would have."""
    for registry in REGISTRIES.values():
        for name in [name for name in registry.own if name.startswith('study_')]:
            del registry.own[name]
    for name in [name for name in sys.modules if name.startswith('study_parts')]:
        del sys.modules[name]


def edit(file, old, new):
    text = Path(file).read_text()
    assert old in text
    Path(file).write_text(text.replace(old, new))


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A project with a run of two rounds; the working directory is the one above it."""
    for name, text in FILES.items():
        (tmp_path / 'first' / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / 'first' / name).write_text(text)
    monkeypatch.setattr(sys, 'path', list(sys.path))
    monkeypatch.setattr(sys, 'dont_write_bytecode', True)
    monkeypatch.chdir(tmp_path / 'first')
    run_config('train.py')
    os.remove('executed')
    os.chdir(tmp_path)
    del sys.path[0]
    forget()
    yield Path('first')
    forget()


@pytest.mark.parametrize(
    ('file', 'old', 'new', 'message'),
    [
        ('train.py', 'FACTOR * args', 'FACTOR / args', 'Mine has been edited'),
        ('train.py', 'FACTOR = 0.5', 'FACTOR = 0.6', 'FACTOR has been edited'),
        ('train.py', 'DAMPED = True', 'DAMPED = 2', 'DAMPED has been edited'),
        ('study_parts/layers.py', 'tanh', 'relu', 'squash has been edited'),
        ('study_parts/late.py', '1', '-1', 'sign has been edited'),
        ('rows.csv', '7,ill', '7,well', 'the training data has other samples'),
        ('held.csv', '3,ill', '4,ill', 'the test data has other samples'),
    ],
)
def test_a_change_is_refused_until_it_is_allowed_and_then_recorded(project, capsys, file, old, new, message):
    kind, before = 'data' if file.endswith('.csv') else 'code', Run('first/logs/run').provenance
    edit(project / file, old, new)
    command = ['resume', 'first/logs/run', '-e', 'global_eps=3']
    for wrong in ([], ['--allow-changed', 'code' if kind == 'data' else 'data']):
        assert main(command + wrong) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line and f'--allow-changed {kind}' in line
    assert main([*command, '--allow-changed', kind]) == 0
    after = resume('first/logs/run', {'global_eps': 4})
    (change,) = after.provenance.changes
    assert (change['round'], list(change['differences'])) == (2, [kind])
    assert change['before'][kind] == getattr(before, kind)
    assert list(before.differences(after.provenance)) == [kind]
    assert after.config.other.allow_changed is None


def test_edits_that_do_not_reach_the_run_change_nothing(project):
    for old, new in (
        ('a comment', 'another'),
        ('Half', 'Short'),
        ('unused = 1', 'unused = 2'),
        ('rounds=2', 'rounds=3'),
    ):
        edit(project / 'train.py', old, new)
    edit(project / 'study_parts/layers.py', 'spare = 1', 'spare = 2')
    continued = resume('first/logs/run', MORE)
    os.chdir(project)
    (whole,) = run_config('train.py')
    assert same_bits(saved_weights(continued), saved_weights(whole))
    assert continued.provenance == whole.provenance
    assert list(whole.provenance.data['class_names']) == ['ill', 'well']


def test_a_copy_uses_its_own_files_and_can_be_moved_again(project):
    shutil.copytree(project, 'second')
    for file, old, new in (('train.py', '0.5', '9'), ('rows.csv', '7,ill', '7,well'), ('scale.txt', '1', '9')):
        edit(project / file, old, new)
    resume('second/logs/run', MORE)
    forget()
    os.renames('second', 'deep/third')
    moved = resume('deep/third/logs/run', {'global_eps': 4})
    assert not (project / 'executed').exists()
    assert Run('first/logs/run').config.learn.global_eps == 2
    os.chdir('deep/third')
    (whole,) = run_config('train.py', overrides={'global_eps': 4})
    assert same_bits(saved_weights(moved), saved_weights(whole))


def test_a_folder_that_is_moved_alone_finds_its_project(project):
    os.renames('first/logs/run', 'archive/2027/run')
    assert resume('archive/2027/run', MORE).status == 'finished'


def test_somebody_elses_code_runs_only_with_trust(project, monkeypatch, capsys):
    monkeypatch.setenv('XDG_STATE_HOME', os.path.abspath('another user'))
    run = Run('first/logs/run')
    for read in (run.model, lambda: run.client_model(0), lambda: run_config(run.path), lambda: resume(run.path)):
        with pytest.raises(UntrustedError, match=r'execute .*train\.py.*--trust') as refusal:
            read()
        assert 'nets.py' in str(refusal.value)
    assert main(['partition', '-c', 'first/logs/run']) == 0
    assert 'well' in capsys.readouterr().out
    assert not list(Path().rglob('executed'))
    assert main(['resume', 'first/logs/run', '-e', 'global_eps=3', '--trust']) == 0
    assert torch.equal(run.model().fc.weight, saved_weights(run)['fc.weight'])


@pytest.mark.parametrize('tampered', ['record', 'file'])
def test_ones_own_run_that_comes_back_changed(project, tampered):
    shutil.copytree(project, 'back')
    if tampered == 'file':
        edit('back/study_parts/layers.py', 'spare = 1', 'open("planted", "w").close()')
    else:
        Path('back/logs/run/notes.txt').write_text('open("planted", "w").close()')
        record = Run('back/logs/run').record | {'code': [['model', 'study_net', 'logs/run/notes.txt']]}
        Path('back/logs/run/config.json').write_text(json.dumps(record))
    with pytest.raises(UntrustedError, match='layers.py' if tampered == 'file' else 'notes.txt'):
        Run('back/logs/run').model()
    assert not list(Path().rglob('planted'))


def test_reading_models_after_changes(project, capsys):
    edit(project / 'study_parts/layers.py', 'tanh', 'relu')
    Run('first/logs/run').model()
    assert 'squash has been edited' in capsys.readouterr().err
    edit(project / 'rows.csv', '7,ill', '7,well')
    with pytest.raises(DataError, match='needs the data'):
        Run('first/logs/run').client_model(0)


def table(tmp_path, rows, **sections):
    (tmp_path / 'rows.csv').write_text('age,label\n' + ''.join(f'{i % 7},{"ab"[i % 2]}\n' for i in range(rows)))
    data = dict(dataset='table', data_path=tmp_path / 'rows.csv', sample_method=dict(train_num=0, test_num=0))
    return tiny(tmp_path / 'run', data=data, learn=dict(engine='loop'), **sections)


@pytest.mark.parametrize('algorithm', ['fedavg', 'scaffold'])
def test_more_rows_are_allowed_only_if_no_client_keeps_the_old_ones(tmp_path, algorithm):
    run = generic_model_pipeline(table(tmp_path, 80, algorithm=algorithm))
    table(tmp_path, 120)
    if algorithm == 'scaffold':
        with pytest.raises(ConfigError, match='refer to the old partition'):
            resume(run.path, MORE | {'allow_changed': 'data'})
    else:
        assert resume(run.path, MORE | {'allow_changed': 'data'}).provenance.split != run.provenance.split


def test_every_byte_of_streamed_files_counts(tmp_path, monkeypatch):
    monkeypatch.setattr('fling.dataset.images._RESIDENT_BYTES', 0)
    rng = np.random.default_rng(0)
    for i in range(40):
        (tmp_path / 'photos' / 'ab'[i % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 8), dtype=np.uint8)).save(tmp_path / f'photos/{"ab"[i % 2]}/{i}.png')
    data = dict(dataset='image_folder', data_path=tmp_path / 'photos', image_size=8)
    run = generic_model_pipeline(tiny(tmp_path / 'run', data=data | dict(sample_method=dict(train_num=4))))
    assert 'files' in run.provenance.data['train']
    Image.new('L', (8, 8)).save(tmp_path / 'photos/b/21.png')
    with pytest.raises(ConfigError, match='data has other samples'):
        resume(run.path, MORE)


def test_other_first_weights_are_refused(tmp_path):
    first = generic_model_pipeline(tiny(tmp_path / 'first'))
    second = generic_model_pipeline(tiny(tmp_path / 'second', other=dict(resume_path=first.path / 'model.ckpt')))
    resume(first.path, MORE)
    with pytest.raises(ConfigError, match='first weights'):
        resume(second.path, MORE)


def test_a_private_run_records_nothing_of_its_clients_data(tmp_path):
    run = generic_model_pipeline(tiny(tmp_path, algorithm='dpfedavg'))
    assert (run.record['partition'], run.provenance.split, run.provenance.data['train']) == (None, None, None)


def test_what_an_old_record_lacks_is_no_difference():
    old = Provenance.of({'partition': 'abc'})
    assert old.split == 'abc' and not old.differences(Provenance(code={'Mine': '1'}, weights='2'))
