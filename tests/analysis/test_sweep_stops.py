"""A real ``fling sweep`` that gets a signal, or runs out of disk."""

import os
import signal
import subprocess
import sys

import psutil
import pytest
from serve.kit import wait_for
from support import curves, python, same_bits, saved_weights, tiny

from fling.analysis import Report, run_sweep
from fling.pipeline import Run, generic_model_pipeline

FILE = """
import os, pathlib, time
from fling.component.client import BaseClient
from fling.pipeline import generic_model_pipeline
from fling.utils.registry_utils import CLIENT_REGISTRY

@CLIENT_REGISTRY.register('slow')
class Slow(BaseClient):
    def before_train(self):
        while self.args.seed and self.current_round == 3 and os.path.exists('hold'):
            pathlib.Path(f'waiting-{{self.args.seed}}').touch()
            time.sleep(0.02)

exp_args = {args!r}
generic_model_pipeline(exp_args)
"""


@pytest.mark.parametrize(
    ('number', 'launcher', 'to_all'),
    [
        (signal.SIGINT, 'multiprocessing', False),
        (signal.SIGHUP, 'multiprocessing', False),
        (signal.SIGTERM, 'multiprocessing', True),  # as Slurm and systemd send it
        (signal.SIGTERM, 'serial', False),
    ],
)
def test_a_signal_keeps_the_finished_runs_and_rounds(tmp_path, monkeypatch, number, launcher, to_all):
    monkeypatch.chdir(tmp_path)
    config = tiny('whole', algorithm='slow', learn=dict(global_eps=5, engine='loop', threads=1))
    config['launcher'] = dict(name=launcher) | ({'num_proc': 2} if launcher != 'serial' else {})
    (tmp_path / 'slow.py').write_text(FILE.format(args=config))
    (tmp_path / 'hold').touch()
    stopped = [1] if launcher == 'serial' else [1, 2]
    start = 'import signal, sys; from fling.cli import main; signal.signal(2, signal.default_int_handler); '
    start += 'signal.signal(1, signal.SIG_DFL); sys.exit(main())'
    command = [sys.executable, '-c', start, 'sweep', '-c', 'slow.py', '-s', '0,1,2,3', '-o', 'out']
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as sweep:
        try:
            wait_for(lambda: all(os.path.exists(f'waiting-{seed}') for seed in stopped), 120)
            for process in [*psutil.Process(sweep.pid).children() * to_all, sweep]:
                process.send_signal(number)
            said = sweep.communicate(timeout=120)[1]
        finally:
            sweep.kill()
    assert sweep.returncode == (130 if number == signal.SIGINT else -number)
    assert 'the same command continues the sweep' in said and 'Traceback' not in said
    assert Report('out').counted == '4 runs: 1 finished, 3 not done.'
    (tmp_path / 'hold').unlink()
    results = run_sweep('slow.py', seeds=[0, 1, 2], path='out', launcher='serial').results
    assert results[0].action == 'kept'
    for seed in stopped:
        assert 'from round 3' in (results[seed].path / 'log.txt').read_text()
    whole = generic_model_pipeline({**config, 'algorithm': 'fedavg', 'launcher': dict(name='serial')}, 1)
    continued = Run(results[1].path)
    assert same_bits(saved_weights(continued), saved_weights(whole)) and curves(continued) == curves(whole)


def test_a_file_that_cannot_grow_is_one_line_and_spoils_no_earlier_report(write_run, tmp_path):
    Report(write_run([0.5])).save(tmp_path / 'table.html')
    before = (tmp_path / 'table.html').read_bytes()
    start = 'import resource, sys; from fling.cli import main; import matplotlib.font_manager; '
    start += 'resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000)); sys.exit(main())'
    done = python('-B', '-c', start, 'report', write_run([0.7]), '-o', 'table.html', cwd=tmp_path, check=False)
    assert (done.returncode, done.stderr) == (2, 'fling: cannot write table.html: File too large\n')
    assert (tmp_path / 'table.html').read_bytes() == before
