import json
import os
import pty
import re
import subprocess
import sys

import pytest
from support import python

from fling.cli import main
from fling.pipeline import Run

CONFIG = """
from fling.pipeline import generic_model_pipeline, personalized_model_pipeline
exp_args = dict(
    data=dict(dataset='digits', sample_method=dict(train_num=20, test_num=5)), model=dict(name='logistic'),
    learn=dict(global_eps=1, local_eps=1), client=dict(client_num=2), other=dict(logging_path='out'),
)
"""
GUARD = "if __name__ == '__main__':\n    "


@pytest.fixture
def run_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(ending, *arguments):
        (tmp_path / 'my config.py').write_text(CONFIG + ending)
        return main(['run', '-c', 'my config.py', *arguments])

    return run


@pytest.mark.parametrize('start', [GUARD, ''])
def test_the_file_names_its_pipeline_and_seed(run_file, start):
    assert run_file(start + 'personalized_model_pipeline(exp_args, seed=4)') == 0
    assert (Run('out').record['pipeline'], Run('out').record['seed']) == ('personalized_model_pipeline', 4)
    assert not os.path.exists('out_2')


def test_seeds_overrides_and_printing(run_file, capsys):
    assert run_file('', '-p', 'generic', '-s', '1,2', '-e', 'lr:0.5', '-e', 'learn.local_eps=2', '-pc') == 0
    for seed in (1, 2):
        config = Run(f'out/seed_{seed}').config
        assert (config.seed, config.learn.optimizer.lr, config.learn.local_eps) == (seed, 0.5, 2)
    assert json.JSONDecoder().raw_decode(capsys.readouterr().out)[0]['learn']['optimizer']['lr'] == 0.5


def test_the_files_own_pipeline(run_file, capsys):
    assert run_file(f'def my_pipeline(args, seed=0):\n    print("mine", seed)\n{GUARD}my_pipeline(exp_args, 3)') == 0
    assert capsys.readouterr().out == 'mine 3\n'


@pytest.mark.parametrize(
    ('ending', 'arguments', 'message'),
    [
        ('', [], 'cannot tell which pipeline'),
        (
            GUARD + 'for pipeline in (generic_model_pipeline, personalized_model_pipeline): pipeline(exp_args)',
            [],
            'runs 2',
        ),
        ('', ['-p', 'generic_pipelin'], "did you mean 'generic_model_pipeline'"),
        ('', ['-p', 'generic', '-e', 'lr'], 'KEY:VALUE'),
        ('', ['-p', 'generic', '-e', 'lr:fast'], 'learn.optimizer.lr'),
        ('', ['-p', 'generic', '-s', '-1'], 'seed'),
        (GUARD + 'for n in range(3): generic_model_pipeline(exp_args, n + 1)', [], 'cannot tell the seed from `n + 1`'),
        ('cut = dict(', [], 'never closed (my config.py, line 7)'),
        ('exp_args["extra"] = exp_args', ['-p', 'generic'], 'contain itself'),
        ('', ['-p', 'generic', '-e', 'loss:mse', '-e', 'quiet:true'], 'need a target for each output'),
        ('del exp_args', [], 'must define exp_args'),
        ('', ['-c', 'digits/fedav'], "did you mean 'digits/fedavg'"),
    ],
)
def test_a_mistake_is_one_line(run_file, capsys, ending, arguments, message):
    assert run_file(ending, *arguments) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


def test_a_bug_in_the_users_file_keeps_its_traceback(run_file):
    with pytest.raises(ZeroDivisionError):
        run_file('1 / 0')


def test_help_imports_neither_torch_nor_numpy():
    code = (
        'import sys; from fling.cli import build_parser; build_parser(); print({"torch", "numpy"} & set(sys.modules))'
    )
    assert python('-c', code).stdout == 'set()\n'


def test_a_terminal_gets_one_bar_even_in_ascii(tmp_path):
    ours, theirs = pty.openpty()
    command = [sys.executable, '-m', 'fling', 'run', '-c', 'digits/fedavg', '-e', 'logging_path:実験 é']
    environment = {**os.environ, 'PYTHONIOENCODING': 'ascii', 'COLUMNS': '120'}
    subprocess.run(['stty', 'cols', '120', 'rows', '30'], stdin=theirs, check=True)
    process = subprocess.Popen(command, cwd=tmp_path, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    shown = b''
    with open(ours, 'rb', buffering=0) as terminal, pytest.raises(OSError):
        while shown := shown + terminal.read(4096):
            pass
    assert process.wait() == 0
    assert re.search(rb'\rRound \d+/20 +\d+%\|.*left, train_loss [\d.]+, test_acc', shown)
    assert shown.count(b'\n') < 10
    assert b'Finished after 20 rounds' in shown
    assert Run(tmp_path / '実験 é').status == 'finished'


def test_a_seed_that_has_a_name(run_file):
    assert run_file(GUARD + 'chosen = 7; generic_model_pipeline(exp_args, seed=chosen)') == 0
    assert Run('out').record['seed'] == 7


def test_a_config_that_is_not_a_dict(run_file, capsys):
    assert run_file('exp_args = [exp_args]', '-p', 'generic') == 2
    assert 'a config is a dict, not list' in capsys.readouterr().err
