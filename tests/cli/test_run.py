import json
import os
import pty
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import python, tiny

from fling.cli import main
from fling.config import load_config
from fling.pipeline import Run, generic_model_pipeline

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
        ('', ['-p', 'generic_pipelin'], "did you mean 'generic_model_pipeline'"),
        ('', ['-p', 'generic', '-e', 'lr'], 'KEY:VALUE'),
        ('', ['-p', 'generic', '-e', 'lr:fast'], 'learn.optimizer.lr'),
        ('', ['-p', 'generic', '-s', '-1'], 'seed'),
        (GUARD + 'raise SystemExit("needs an argument")', [], "exits with 'needs an argument'"),
        ('cut = dict(', [], 'never closed (my config.py, line 7)'),
        ('exp_args["extra"] = exp_args', ['-p', 'generic'], 'contain itself'),
        ('', ['-p', 'generic', '-e', 'loss:mse', '-e', 'quiet:true'], 'need one output for each target'),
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


def made():
    """Each run in the working directory: its pipeline's first word, algorithm, seed and rate."""
    runs = [Run(path.parent) for path in sorted(Path().rglob('config.json'))]
    return [
        (
            x.record['pipeline'].split('_')[0],
            x.config.client.name.split('_')[0],
            x.config.seed,
            x.config.learn.optimizer.lr,
        )
        for x in runs
    ]


BY_HAND = (
    'from fling.pipeline import Simulation\ndef main(): Simulation(dict(exp_args, algorithm="fedprox"), 2).run()\n'
)


@pytest.mark.parametrize(
    'ending',
    [
        GUARD + 'exp_args["algorithm"] = "fedprox"; generic_model_pipeline(exp_args, 2)',
        GUARD + 'go = generic_model_pipeline; go(seed=1 + 1, args={**exp_args, "algorithm": "fedprox"})',
        'def main(): generic_model_pipeline(dict(exp_args, algorithm="fedprox", seed=2))\n' + GUARD + 'main()',
        'import argparse; parser = argparse.ArgumentParser(); parser.add_argument("--algorithm", default="fedprox")\n'
        'generic_model_pipeline(exp_args | vars(parser.parse_args()), 2)',
        'def make_pipeline(*steps): return "fedprox"\n'
        'generic_model_pipeline(dict(exp_args, algorithm=make_pipeline(1, 2)), 2)',
        BY_HAND + GUARD + 'main()',
    ],
)
def test_the_run_is_that_of_the_script(run_file, ending):
    assert run_file('exp_args["learn"]["engine"] = "loop"\n' + ending, '-e', 'lr=0.5') == 0
    experiment = load_config('my config.py')
    assert (experiment.args['algorithm'], experiment.seed) == ('fedprox', 2)
    assert made() == [('generic', 'fedprox', 2, 0.5)]


LOOPS = """
exp_args['learn']['engine'] = 'loop'
for algorithm in ('fedprox', 'scaffold'):
    for seed in (1, 2):
        generic_model_pipeline(dict(exp_args, algorithm=algorithm, other=dict(logging_path=algorithm)), seed)
open('done', 'w').close()
"""


@pytest.mark.parametrize(('arguments', 'seeds'), [([], (1, 2)), (['-s', '7'], (7,)), (['-s', '7,8'], (7, 8))])
def test_a_script_of_several_runs(run_file, arguments, seeds):
    assert run_file(LOOPS, *arguments) == 0
    assert made() == [('generic', name, seed, 0.02) for name in ('fedprox', 'scaffold') for seed in seeds]
    os.remove('done')
    assert 'cannot tell the seed from `seed`' in load_config('my config.py').seed_problem()
    assert not os.path.exists('done')


def test_a_script_gets_its_run_and_never_another_in_its_place(run_file, capsys):
    ending = 'for seed in (1, 2): print("seed", generic_model_pipeline(exp_args, seed).config.seed)'
    assert run_file(ending, '-s', '5') == 0
    shown = capsys.readouterr()
    assert shown.out == 'seed 5\n' and 'is left out' in shown.err


def test_one_of_the_scripts_pipelines(run_file):
    ending = GUARD + 'for pipeline in (generic_model_pipeline, personalized_model_pipeline): pipeline(exp_args)'
    assert run_file(ending, '-p', 'personalized') == 0
    assert made() == [('personalized', 'base', 0, 0.02)]
    assert len(load_config('my config.py').pipelines) == 2


def test_reading_a_script_starts_neither_its_sweep_nor_itself(run_file):
    sweeping = 'from fling.analysis import run_sweep\n' + GUARD + 'run_sweep(exp_args, {"lr": [1, 2]}, [0], "study")'
    assert run_file(sweeping, '-p', 'generic') == 0
    assert not os.path.exists('study')
    assert run_file('from fling.pipeline import run_config\n' + GUARD + 'run_config(__file__, "generic")') == 0
    assert len(made()) == 2


def test_a_seed_in_the_dict_counts_unless_the_call_has_one(tmp_path):
    config = tiny(tmp_path / 'run', seed=3, learn=dict(global_eps=1, engine='loop'))
    assert [generic_model_pipeline(config, *seed).record['seed'] for seed in ((), (0,))] == [3, 0]
