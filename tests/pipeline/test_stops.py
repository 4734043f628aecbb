"""A signal, a full disk or a lack of memory at any point of a run."""

import errno
import os
import signal
import threading
from types import SimpleNamespace

import pytest
import torch
from support import curves, python, same_bits, saved_weights, tiny

from fling.cli import main
from fling.component.client import BaseClient
from fling.component.group import ParameterServerGroup
from fling.pipeline import Run, generic_model_pipeline, personalized_model_pipeline, resume
from fling.runtime.folder import RunFolder
from fling.runtime.store import Store
from fling.utils.errors import ConfigError, FlingError
from fling.utils.registry_utils import CLIENT_REGISTRY, GROUP_REGISTRY

SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
TRAP = {}


def passing(place, train_round):
    if TRAP.get('at') == (place, train_round):
        del TRAP['at']
        TRAP['action']()


@CLIENT_REGISTRY.register('stopped_client')
class Client(BaseClient):
    trainings = 0

    def before_train(self):
        self.trainings += 1
        if self.client_id % 2:
            passing('training', self.current_round)

    def gradient(self, step):
        return step.grad() / self.trainings

    def eval_weights(self):
        if self.client_id == 2:
            passing('test', self.current_round - 1)
        return super().eval_weights()

    def finetune(self, *arguments, **keywords):
        passing('fine-tuning', self.current_round - 1)
        return super().finetune(*arguments, **keywords)


@GROUP_REGISTRY.register('stopped_group')
class Group(ParameterServerGroup):
    turn = steps = 0

    def sample(self, train_round):
        self.turn += 1
        passing('sampling', train_round)
        return sorted((self.turn + i) % 4 for i in range(2))

    def combine(self, gathered):
        self.steps += 1
        passing('aggregation', self.broadcast.round)
        self.apply(gathered['update'] / self.steps, {})


def config(folder, **client):
    return tiny(
        folder,
        client=dict(name='stopped_client', val_frac=0.2, **client),
        group=dict(name='stopped_group'),
        learn=dict(global_eps=4, engine='loop', finetune_eps=1, patience=9),
        other=dict(test_freq=2),
    )


@pytest.fixture(scope='module')
def whole(tmp_path_factory):
    return personalized_model_pipeline(config(tmp_path_factory.mktemp('whole')))


@pytest.fixture(autouse=True)
def ctrl_c():
    """A job in a shell's background starts with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)
    TRAP.clear()


def press_twice():
    os.kill(os.getpid(), signal.SIGINT)
    os.kill(os.getpid(), signal.SIGINT)


def check_continued(folder, whole, kept):
    run = resume(folder)
    assert f'from round {kept}.' in (folder / 'log.txt').read_text()
    assert same_bits(saved_weights(run), saved_weights(whole))
    assert curves(run) == curves(whole)
    assert len(list(run._lines())) == len(list(whole._lines()))


@pytest.mark.parametrize('memory_mb', [0, 512])
@pytest.mark.parametrize(
    ('place', 'train_round', 'kept'),
    [
        ('sampling', 2, 2),
        ('training', 2, 2),
        ('aggregation', 1, 2),
        ('aggregation', 2, 2),
        ('test', 2, 2),
        ('test', 3, 3),
        ('fine-tuning', 3, 4),
    ],
)
def test_ctrl_c_anywhere_changes_no_result(tmp_path, whole, place, train_round, kept, memory_mb):
    handlers = list(map(signal.getsignal, SIGNALS))
    TRAP.update(at=(place, train_round), action=press_twice)
    with pytest.raises(KeyboardInterrupt):
        personalized_model_pipeline(config(tmp_path, memory_mb=memory_mb))
    assert list(map(signal.getsignal, SIGNALS)) == handlers
    assert Run(tmp_path).status == 'unfinished'
    check_continued(tmp_path, whole, kept)


def test_a_checkpoint_is_finished_first(tmp_path, whole, monkeypatch):
    commit = Store.commit
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr('fling.runtime.session._FIRST_CHECKPOINT', 0)
        patch.setattr(Store, 'commit', lambda *arguments: (press_twice(), commit(*arguments)))
        personalized_model_pipeline(config(tmp_path))
    check_continued(tmp_path, whole, 1)


def test_an_error_in_a_test_keeps_its_round(tmp_path, whole):
    TRAP.update(at=('test', 2), action=lambda: open(tmp_path / 'missing'))  # noqa: SIM115
    with pytest.raises(FileNotFoundError):
        personalized_model_pipeline(config(tmp_path))
    with pytest.raises(ConfigError, match='already played'):
        resume(tmp_path, {'global_eps': 2})
    check_continued(tmp_path, whole, 2)


def test_the_programs_own_handler_decides(tmp_path, whole):
    heard = []
    signal.signal(signal.SIGINT, lambda number, frame: heard.append(number))
    TRAP.update(at=('aggregation', 1), action=press_twice)
    assert curves(personalized_model_pipeline(config(tmp_path))) == curves(whole)
    assert heard == [signal.SIGINT] * 2


def test_a_run_on_another_thread(tmp_path):
    thread = threading.Thread(target=generic_model_pipeline, args=[tiny(tmp_path)])
    thread.start()
    thread.join()
    assert Run(tmp_path).status == 'finished'


def test_sigterm_saves_and_then_kills_while_nohup_is_respected(tmp_path):
    script = f"""
import os, signal
from fling.pipeline import Simulation
signal.signal(signal.SIGHUP, signal.SIG_IGN)
simulation = Simulation({tiny(tmp_path, learn=dict(global_eps=9, engine='loop'))})
log = simulation.log
def stopping(prefix, *rest):
    if prefix == 'train' and simulation.round in (1, 4):
        os.kill(os.getpid(), signal.SIGHUP if simulation.round == 1 else signal.SIGTERM)
    log(prefix, *rest)
simulation.log = stopping
simulation.run()
"""
    done = python('-c', script, check=False)
    assert (done.returncode, done.stderr) == (-signal.SIGTERM, '')
    assert resume(tmp_path).status == 'finished'
    assert 'from round 5.' in (tmp_path / 'log.txt').read_text()


def test_a_full_disk_under_torchs_writer(tmp_path, monkeypatch):
    class Full:
        def write(self, data):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        flush = write

    monkeypatch.setattr(RunFolder, 'write_model', lambda self, weights: torch.save(weights, Full()))
    with pytest.raises(FlingError, match='No space left on device.*once there is room'):
        generic_model_pipeline(tiny(tmp_path))


@pytest.mark.parametrize('greedy', [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)])
def test_running_out_of_memory_keeps_the_rounds(tmp_path, whole, greedy):
    TRAP.update(at=('training', 2), action=greedy)
    with pytest.raises(FlingError, match='out of memory.*learn.batch_size'):
        personalized_model_pipeline(config(tmp_path))
    check_continued(tmp_path, whole, 2)


@pytest.mark.parametrize(
    ('override', 'message'), [('client_num=100000', 'client.sample_rate: 100,000'), ('hidden_units=[9999]', 'model: ')]
)
def test_a_run_that_cannot_fit_is_refused_in_a_line(tmp_path, monkeypatch, capsys, override, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr('fling.runtime.capacity.memory_limit', lambda: 10**7)
    monkeypatch.setattr('psutil.swap_memory', lambda: SimpleNamespace(total=0))
    assert main(['run', '-c', 'digits/fedavg', '-e', override]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and not list(tmp_path.iterdir())
