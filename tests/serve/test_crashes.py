"""Real server processes, killed or left without disk space at each step of storing updates and closing a round."""

import contextlib
import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import numpy as np
import pytest
from serve.kit import Api, array_bytes, dl4j_entries, serving, set_up, tiny_layer, unzip, wait_for, zip_bytes

from fling.utils.errors import FlingError

# With this optimizer a repeated or forgotten step shows, where a repeated mean would not.
MOMENTUM = {'server_optimizer': 'sgd', 'server_optimizer.lr': 0.5, 'server_optimizer.momentum': 0.5}
UPDATES = {'a': ([1, 1], 1), 'b': ([3, 5], 3)}
# The mean is (2.5, 4). From (13, 14): u = (-10.5, -10), and then u = (-5.25, -5) + (-5.25, -5).
START, AFTER_ONE, AFTER_TWO = [13, 14], [7.75, 9], [2.5, 4]


def send(api, name, version):
    return api.upload(*UPDATES[name], modelVersion=version, updateId=name)


def play_round(api, acknowledged, version):
    """Send what has no ``true`` yet, as a client that retries would, and wait for the close."""
    for name in UPDATES:
        while name not in acknowledged:
            response = send(api, name, version)
            assert response.status_code in (200, 409, 507)
            if response.status_code != 507:
                acknowledged.add(name)
    wait_for(lambda: api.layer() in (START, AFTER_ONE, AFTER_TWO) and api.version() != version)


def check_both_rounds(api, folder, acknowledged, version):
    play_round(api, acknowledged, version)
    assert api.layer() == AFTER_ONE
    assert not list(folder.glob('model/currentRound/*.update'))
    play_round(api, set(), api.version())
    assert api.layer() == tiny_layer((folder / 'model/model.zip').read_bytes()) == AFTER_TWO
    assert [past['updates'] for past in api.status()['pastRounds']] == [2, 2]
    left = {str(path.relative_to(folder / 'model')) for path in (folder / 'model').rglob('*') if path.is_file()}
    earlier = {'earlier/round-0-step-0.zip': START, 'earlier/round-1-step-1.zip': AFTER_ONE}
    assert {name: tiny_layer((folder / 'model' / name).read_bytes()) for name in earlier} == earlier
    (moments,) = (name for name in left if re.fullmatch(r'earlier/round-1-step-1\.\w+\.optimizer', name))
    assert left == {'.lock', '.server/optimizer-2.safetensors', 'currentRound.json', 'model.zip', moments, *earlier}


def check_coverage(faults):
    for step in ('rename /currentRound/', 'rename /.server/currentRound.json', 'rename /.server/model-1.zip'):
        assert any(step in fault for fault in faults), faults
    assert sum(fault.endswith('.update') for fault in faults) == 2


def test_kill_at_every_step(tmp_path, spawn):
    faults = []
    for step in itertools.count():
        folder, acknowledged = tmp_path / str(step), set()
        properties = set_up(folder, **MOMENTUM)
        doomed = spawn('serve', properties, fault={'kind': 'kill', 'step': step, 'folder': str(folder / 'model')})
        with Api(doomed.url()) as api:
            version = api.version()
            with contextlib.suppress(httpx.TransportError):
                play_round(api, acknowledged, version)
        doomed.kill()
        if 'FAULT' not in doomed.output():
            break
        faults += re.findall('FAULT (.*)', doomed.output())
        assert tiny_layer((folder / 'model/model.zip').read_bytes()) in (START, AFTER_ONE)
        restarted = spawn('serve', properties)
        with Api(restarted.url()) as api:
            check_both_rounds(api, folder, acknowledged, version)
        restarted.kill()
    check_coverage(faults)


def test_no_space_at_every_step(tmp_path, spawn):
    faults = []
    for step in itertools.count():
        folder, acknowledged = tmp_path / str(step), set()
        fault = {'kind': 'full', 'step': step, 'folder': str(folder / 'model')}
        server = spawn('serve', set_up(folder, **MOMENTUM), fault=fault)
        with Api(server.url()) as api:
            version = api.version()
            play_round(api, acknowledged, version)
            if 'FAULT' not in server.output():
                break
            check_both_rounds(api, folder, acknowledged, version)
        server.kill()
        faults += re.findall('FAULT (.*)', server.output())
        assert 'Traceback' not in server.output()
    check_coverage(faults)


@pytest.fixture
def small_disk(tmp_path):
    """A 4 MB file system, mounted only in a namespace of its own and reached through the process that holds it."""
    (tmp_path / 'disk').mkdir()
    script = 'mount -t tmpfs -o size=4m tmpfs "$0" && echo mounted && exec cat'
    if sys.platform != 'linux' or not shutil.which('unshare'):
        pytest.skip('needs Linux and unshare')
    command = ['unshare', '--map-root-user', '--mount', 'sh', '-c', script, tmp_path / 'disk']
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        if not holder.stdout.readline():
            pytest.skip('this user may not create a mount namespace')
        yield Path(f'/proc/{holder.pid}/root{tmp_path}/disk')


def test_a_folder_that_cannot_be_written_is_named_at_the_start(tmp_path, monkeypatch):
    # No permission stops root, who may be running the tests.
    monkeypatch.setattr(os, 'access', lambda path, mode: Path(path).name != 'currentRound')
    with pytest.raises(FlingError, match='cannot use .*currentRound: it is not writable'), serving(tmp_path):
        pass


def fill(path):
    with open(path, 'wb', buffering=0) as file, pytest.raises(OSError, match='No space'):
        while True:
            file.write(bytes(2**16))


def test_a_disk_that_is_really_full(small_disk, spawn):
    size = 100_000
    values = np.random.default_rng(0).normal(size=size).astype(np.float32)
    archive = zip_bytes(dl4j_entries([{'dense': {'nin': size - 1, 'nout': 1}}], np.zeros(size)))
    server = spawn('serve', set_up(small_disk, archive, layer_index=0, min_updates=100))
    with Api(server.url()) as api:
        taken = 0
        while (response := api.upload(array_bytes(values + taken))).status_code == 200:
            taken += 1
        assert (response.status_code, response.text) == (507, 'false')
        assert api.status()['updates'] == taken > 3
    server.kill()
    # The round is made due on the disk, and then another program takes the space that the server had left free.
    stored = small_disk / 'model/currentRound.json'
    stored.write_text(stored.read_text().replace('"minUpdates": 100', f'"minUpdates": {taken}'))
    fill(small_disk / 'ballast')
    with Api(spawn('serve', small_disk / 'local.properties').url()) as api:
        assert 'No space left on device' in wait_for(lambda: api.status()['problem'])
        assert api.get('model').content == archive
        assert api.upload(array_bytes(values)).status_code == 507
        (small_disk / 'ballast').unlink()
        assert api.closed(1)['updates'] == taken
        served = np.frombuffer(unzip(api.get('model').content)['coefficients.bin'], '>f4', offset=70)
        np.testing.assert_allclose(served, values + (taken - 1) / 2, atol=1e-5)
        assert not os.listdir(small_disk / 'model/currentRound')
