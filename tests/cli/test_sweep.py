import subprocess
import sys
import time

import psutil
from support import curves, same_bits, saved_weights, tiny

from fling.analysis import run_sweep
from fling.cli import main
from fling.pipeline import Run

FILE = """
import os, time
from fling.component.client import BaseClient
from fling.pipeline import generic_model_pipeline
from fling.utils.registry_utils import CLIENT_REGISTRY

@CLIENT_REGISTRY.register('mine')
class Mine(BaseClient):
    def before_train(self):
        while self.args.seed == 0 and self.current_round == 1 and 'STALL' in os.environ:
            time.sleep(0.05)

exp_args = {args!r}
generic_model_pipeline(exp_args)
"""


def test_a_stalled_run_holds_up_no_other_and_a_killed_sweep_goes_on(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / 'my idea.py').write_text(FILE.format(args=tiny('unused', algorithm='mine')))
    command = ['sweep', '-c', 'my idea.py', '-g', 'lr=0.1', '-s', ','.join(map(str, range(11))), '-o', 'out é']
    workers = ['-e', 'launcher.name=auto', '-e', 'launcher.num_proc=2']
    with monkeypatch.context() as patch:
        patch.setenv('STALL', '1')
        process = subprocess.Popen([sys.executable, '-m', 'fling', *command, *workers], stderr=subprocess.DEVNULL)
    try:
        deadline = time.monotonic() + 300
        while not any(b'"finished"' in x.read_bytes() for x in tmp_path.glob('out é/*/*/seed_10/metrics.jsonl')):
            assert process.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        children = psutil.Process(process.pid).children()
    finally:
        process.kill()
        process.wait()
    assert len(children) == 2
    psutil.wait_procs(children, timeout=1)

    assert main(command) == 0
    out, err = capsys.readouterr()
    assert '11 runs in out é: 1 to be resumed, 10 to be kept.' in err
    assert '(11)' in out and "fling report 'out é' -o report" in out
    for clean in run_sweep('my idea.py', seeds=[0, 10], path='clean').runs:
        (folder,) = tmp_path.glob(f'out é/*/*/{clean.path.name}')
        assert same_bits(saved_weights(Run(folder)), saved_weights(clean)) and curves(Run(folder)) == curves(clean)


def test_a_dry_run_writes_nothing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(['sweep', '-c', 'digits/fedavg', 'digits/fedper', '-g', 'alpha=0.1,1', '-n']) == 0
    assert (
        capsys.readouterr().out.splitlines()[-1] == 'started  logging/sweep_digits_fedavg/digits_fedper/alpha-1/seed_0'
    )
    assert not list(tmp_path.iterdir())


def test_mistakes_are_one_line_and_bugs_keep_their_traceback(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for wrong in (
        ['-g', 'alfa=1,2'],
        ['-g', 'lr'],
        ['-g', 'lr=1', '-g', 'lr=2'],
        ['-s', '-1'],
        ['-g', 'lr=1', '-e', 'lr=2'],
    ):
        assert main(['sweep', '-c', 'digits/fedavg', *wrong]) == 2
        assert len(capsys.readouterr().err.splitlines()) == 1
    assert not list(tmp_path.iterdir())
    buggy = FILE.replace('while self', '1 / 0\n        while self').format(args=tiny('unused', algorithm='mine'))
    (tmp_path / 'buggy.py').write_text(buggy)
    assert main(['sweep', '-c', 'buggy.py', '-g', 'algorithm=mine,fedavg']) == 1
    out, err = capsys.readouterr()
    assert 'buggy.py", line' in err and 'ZeroDivisionError' in err and '1 failed, 1 finished' in out


def test_a_seed_that_the_file_loops_over_must_be_given(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    looping = f'from fling import pipeline\nfor n in (6, 7): pipeline.generic_model_pipeline({tiny(tmp_path)!r}, n)'
    (tmp_path / 'own.py').write_text(looping)
    for command in (['sweep', '-n'], ['partition']):
        assert main([*command, '-c', 'own.py']) == 2
        assert 'cannot tell the seed' in capsys.readouterr().err
        assert main([*command, '-c', 'own.py', '-s', '7']) == 0
