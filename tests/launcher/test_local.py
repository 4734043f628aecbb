import contextlib
import gc
import os
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from support import same_bits, saved_weights, tiny
from toy import by_hand

from fling.component.client import BaseClient
from fling.config import resolve_config
from fling.dataset import data_sampling, get_dataset
from fling.launcher import open_launcher
from fling.pipeline import generic_model_pipeline
from fling.utils import get_launcher
from fling.utils.errors import FlingError
from fling.utils.registry_utils import CLIENT_REGISTRY


def pids(launcher, count, pause=0.0):
    def where(codec, pause, task):
        time.sleep(pause)
        return os.getpid()

    return set(launcher.map(where, pause, range(count), count, 1))


def test_a_scripts_default_timeout_for_sockets_does_not_reach_the_workers():
    socket.setdefaulttimeout(0.01)
    try:
        with contextlib.closing(open_launcher(dict(name='multiprocessing', num_proc=1))) as launcher:
            assert len(pids(launcher, 2, pause=0.05) - {os.getpid()}) == 1
    finally:
        socket.setdefaulttimeout(None)


def test_workers_start_once_map_the_world_and_draw_tasks_as_needed():
    launcher = open_launcher(dict(name='multiprocessing', num_proc=1))
    launcher.objects.put({'table': np.arange(1_000_000)})
    first, drawn = pids(launcher, 3), []

    def look_up(codec, offset, task):
        return int(codec.known['table'][task]) + offset, codec.known['table'].flags.owndata

    tasks = (drawn.append(task) or task for task in range(100))
    for task, result in enumerate(launcher.map(look_up, 5, tasks, 100, 1)):
        assert result == (task + 5, False)
        assert len(drawn) <= task + 5
    launcher.objects.put({'table': np.ones(1)})
    assert [value for value, _ in launcher.map(look_up, 0, [0], 1, 1)] == [1]
    assert pids(launcher, 3) == first != {os.getpid()}
    launcher.close()
    assert not psutil.pid_exists(first.pop())


def test_large_arrays_go_both_ways_with_their_layouts_and_stay_as_they_came():
    def add(codec, common, task):
        common['written'] += 0
        assert common['state'] == b'abc' * 30_000 and type(common['state']) is bytes
        return common['images'] + task, common['images'].data_ptr() % 64, np.full(70_001, task, np.uint8)

    images = torch.randn(9, 33, 11, 11).contiguous(memory_format=torch.channels_last)
    common = {'images': images, 'written': np.ones(2**14), 'state': b'abc' * 30_000, 'by columns': np.ones((99, 99)).T}
    launcher = open_launcher({'name': 'multiprocessing'}, ['cpu'])
    with contextlib.closing(launcher):
        results = list(launcher.map(add, common, range(3), 3, 64))
    for task, (total, misalignment, array) in enumerate(results):
        assert torch.equal(total, images + task) and total.stride() == images.stride()
        assert misalignment == total.data_ptr() % 64 == 0
        assert array.flags.writeable and array.tolist() == [task] * 70_001


def test_uploads_and_states_of_megabytes_give_the_serial_bits(tmp_path):
    sections = dict(algorithm='scaffold', model=dict(hidden_units=[5000]), client=dict(client_num=5))
    serial, workers = (
        generic_model_pipeline(tiny(tmp_path / x['name'], launcher=x, learn=dict(engine='loop', threads=1), **sections))
        for x in (dict(name='serial'), dict(name='multiprocessing', num_proc=1))
    )
    assert same_bits(saved_weights(serial), saved_weights(workers))


def test_auto_starts_workers_only_for_long_work():
    launcher = open_launcher(dict(name='auto', num_proc=2))
    children = psutil.Process().children()
    assert pids(launcher, 20) == {os.getpid()}
    assert psutil.Process().children() == children
    while len(seen := pids(launcher, 4, pause=0.1)) < 2:
        pass
    assert os.getpid() in seen
    launcher.close()


def test_auto_keeps_to_one_process_if_the_data_cannot_travel(capsys):
    launcher = open_launcher(dict(name='auto', num_proc=2))
    launcher.objects.put({'train data': threading.Lock()})
    assert pids(launcher, 4) == {os.getpid()}
    assert 'Running in one process' in capsys.readouterr().err


def test_a_task_that_kills_every_worker_is_an_error_not_a_hang(monkeypatch):
    monkeypatch.setattr('fling.launcher.multiprocessing._ATTEMPTS', 2)
    launcher = open_launcher(dict(name='multiprocessing', num_proc=1))
    with pytest.raises(FlingError, match=r'in a row died on one task \(exit status 3\)'):
        list(launcher.map(lambda *_: os._exit(3), None, [0], 1, 1))
    launcher.close()


def test_an_error_in_a_worker_brings_its_traceback_and_client(tmp_path):
    @CLIENT_REGISTRY.register('raises')
    class Raises(BaseClient):
        def train(self, lr):
            return {'x': 1 / ((self.current_round, self.client_id) != (1, 2))}

    with pytest.raises(ZeroDivisionError) as caught:
        generic_model_pipeline(tiny(tmp_path, algorithm='raises', launcher=dict(name='multiprocessing', num_proc=1)))
    assert caught.value.__notes__ == ['In the train task of client 2, round 1.']
    assert "return {'x': 1 / " in str(caught.value.__cause__)


def test_a_hand_written_pipeline_gives_the_same_bits_and_needs_no_closing(tmp_path):
    def play(launcher):
        config = tiny(tmp_path, algorithm='fedmoon', model=dict(dropout=0.2), launcher=launcher)
        shards = data_sampling(get_dataset(resolve_config(config), train=True), resolve_config(config), 0)
        args, group = by_hand(config, shards, shards)
        launcher = get_launcher(args)
        for train_round in range(3):
            launcher.launch(clients=group.clients[train_round:], task_name='train', lr=0.1)
            group.aggregate(train_round)
            args.learn.mu *= 2
        return group.server.glob_dict, launcher.launch(clients=group.clients, task_name='finetune', lr=0.1)

    children = psutil.Process().children()
    serial, parallel = play(dict(name='serial')), play(dict(name='multiprocessing', num_proc=1))
    assert same_bits(serial[0], parallel[0])
    assert serial[1] == parallel[1]
    gc.collect()
    assert psutil.Process().children() == children


FORKING = """
import logging, os, select, socket, sys, threading
import psutil, torch
from support import same_bits, saved_weights, tiny
from fling.pipeline import generic_model_pipeline
from fling.component.client import BaseClient
from fling.utils.registry_utils import CLIENT_REGISTRY

ours, theirs = socket.socketpair()
over_socket = logging.StreamHandler(theirs.makefile('w'))
logging.basicConfig(filename=f'{sys.argv[1]}/own.log', filemode='w+', format='%(process)d %(message)s', level='INFO')
log = logging.getLogger('study')
log.addHandler(over_socket)
over_socket.setLevel('ERROR')

@CLIENT_REGISTRY.register('counting_client')
class Counting(BaseClient):
    turns = 0

    def after_train(self, outcome):
        self.turns += 1
        self.weights = self.weights * (1 - 0.001 * self.turns)
        log.info('%d %d', self.client_id, self.turns)
        log.debug('unheard')
        if self.turns == 20:
            log.error('%d', self.client_id, extra={'lock': threading.Lock()})

written = open(f'{sys.argv[1]}/own.log')

def play(name, launcher, threads, kill=False):
    seen, (reader, writer) = set(), os.pipe()

    def look(round, figures):
        if round == 10:  # No worker keeps the pipe open.
            os.close(writer)
            assert select.select([reader], [], [], 10)[0]
        for child in psutil.Process().children() if round == 10 else ():
            seen.add('fork' if child.cmdline() == psutil.Process().cmdline() else 'fresh')
            assert not [x for x in child.open_files() if name in x.path and x.mode != 'r']
            if kill:
                child.kill()

    learn, client = dict(global_eps=25, threads=threads), dict(name='counting_client', client_num=8, sample_rate=1)
    config = tiny(f'{sys.argv[1]}/{name}', learn=learn, client=client, launcher=launcher, other=dict(test_freq=25))
    weights = saved_weights(generic_model_pipeline(config, 0, callbacks=[look]))
    assert not psutil.Process().children()
    lines = [line.split() for line in written]
    turns = {(int(x[1]), int(x[2])) for x in lines if len(x) == 3}
    assert turns == {(i, turn + 1) for i in range(8) for turn in range(25)}
    sent = []
    while select.select([ours], [], [], 0)[0]:
        sent += map(int, ours.recv(2**16).split())
    assert set(sent) == {*range(8)} and (kill or (len(sent), len(lines)) == (8, 8 * 26))
    assert kill or seen != {'fork'} or len({x[0] for x in lines}) == 2
    return weights, seen

auto = dict(name='auto', num_proc=2)
for threads in (1, 2):
    torch.set_num_threads(2)
    torch.ones(10**6).sum()  # which starts OpenMP's team
    expected, _ = play(f'serial{threads}', dict(name='serial'), threads)
    weights, seen = play(f'forked{threads}', auto, threads, kill=threads == 2)
    assert 'fork' in seen and same_bits(weights, expected), seen
threading.Thread(target=threading.Event().wait, daemon=True).start()
weights, seen = play('threaded', auto, 2)
assert seen == {'fresh'} and same_bits(weights, expected), seen
play('fresh', dict(name='multiprocessing', num_proc=1), 1)
"""


@pytest.mark.skipif(sys.platform != 'linux' or torch.accelerator.is_available(), reason='workers are never forked here')
def test_a_long_run_forks_its_workers_unless_there_are_threads_and_gives_the_same_bits_and_log(tmp_path):
    environment = os.environ | {'PYTHONPATH': os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, '-c', FORKING, tmp_path], env=environment, check=True, timeout=120)
