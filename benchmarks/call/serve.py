"""The round server's routes, its close and its restart, and the commands ``pretrain``, ``join`` and ``predict``.

The usual model is the PhotoLabeller app's shared layer, with 460,864 values. The commands are timed as whole processes.
"""

import asyncio
import contextlib
import functools
import itertools
import json
import os
import subprocess
import sys
import uuid

import numpy as np
import torch
from PIL import Image

from call import _plain_participant as plain
from call import _plain_server, case
from call._serve import flood, random_update, running, set_up, write_settings, write_upload
from fling.engine.memory import keep_freed_memory
from fling.serve.pretrain import pretrain
from fling.serve.rounds import Rounds
from fling.serve.settings import load_settings
from fling.serve.store import Update

VALUES = (46_000, 4_600_000)
WIDTHS = (16, 1500)
PLAIN = 'a plain Starlette server'
FLING = (sys.executable, '-m', 'fling')
SCRIPT = (sys.executable, plain.__file__)


@contextlib.contextmanager
def both(folder, kind, values, past_rounds=0):
    """The ports of fling's server and of the plain one."""
    ours, theirs = (set_up(folder / name, kind, values, past_rounds) for name in ('fling', 'plain'))
    with running(ours) as first, running(theirs, plain=True) as second:
        yield first.port, second.port


def requests(port, route, count, clients, body=None):
    return lambda: asyncio.run(flood(port, route, count, clients, body))


def small_route(route, past_rounds, folder):
    with both(folder, 'safetensors', VALUES[0], past_rounds) as ports:
        yield tuple(requests(port, route, 200, 4) for port in ports)


def download(route, values, folder):
    keep_freed_memory()  # Or the client's page faults would take longer than either server.
    with both(folder, 'safetensors', values) as ports:
        yield tuple(requests(port, route, 24, 4) for port in ports)


def upload(kind, values, folder):
    body, count = write_upload(folder, random_update(kind, values, 1)), 24
    with both(folder, kind, values) as (ours, theirs):
        yield requests(ours, 'model', count, 8, body), requests(theirs, 'model', count, 8, body)


def register(name, against, sizes, unit, prepare, *arguments):
    bound = functools.partial(prepare, *arguments)
    bound.__module__ = __name__
    case(name, against, sizes, unit)(bound)


for route in ('available', 'currentRound', 'status', '/'):
    register(f'HTTP: 200 of GET {route}', PLAIN, (1, 100), 'past rounds', small_route, route)
for route in ('model', 'shared'):
    register(f'HTTP: 24 of GET {route}', PLAIN, VALUES, 'values', download, route)
for kind in ('nd4j', 'safetensors'):
    register(f'HTTP: 24 of POST {kind}', PLAIN, VALUES, 'values', upload, kind)


def write_updates(folder, count, values):
    paths = [folder / f'update-{number}' for number in range(count)]
    for number, path in enumerate(paths):
        path.write_bytes(random_update('safetensors', values, number))
    return paths


def link_updates(paths, folder, round_number=0):
    """Store the updates without the time that writing them would take."""
    updates = [Update(round_number, f'{number:032x}', 1 + number) for number in range(len(paths))]
    links = [folder / 'currentRound' / '{}-{}-{}.update'.format(*update) for update in updates]
    (folder / 'currentRound').mkdir(exist_ok=True)
    for path, link in zip(paths, links, strict=True):
        os.link(path, link)
    return dict(zip(updates, links, strict=True))


def close(rule, count, values, folder):
    keep_freed_memory()  # As `fling serve` does. It helps the baseline as much.
    paths = write_updates(folder, count, values)
    ours = set_up(folder / 'fling', 'safetensors', values, min_updates=count, aggregation_method=rule)
    rounds = Rounds(load_settings(ours / 'local.properties'))
    server = _plain_server.Server(set_up(folder / 'plain', 'safetensors', values))

    def close_ours():
        number = rounds.published.round.number
        rounds._updates[number] = {update.id: update for update in link_updates(paths, ours, number)}
        rounds.close_due()

    def close_theirs():
        server.updates = list(link_updates(paths, server.folder).values())
        server.close(getattr(_plain_server, {'avg': 'mean'}.get(rule, rule)))

    yield close_ours, close_theirs
    rounds.store.release()
    torch.testing.assert_close(dict(rounds.published.model.shared), server.weights)


def close_many(rule, count, folder):
    yield from close(rule, count, VALUES[0], folder)


def close_large(rule, values, folder):
    yield from close(rule, 10, values, folder)


for rule in ('avg', 'median', 'krum'):
    register(f'Close a round, {rule}, 46,000 values', 'plain torch', (10, 1000), 'updates', close_many, rule)
    register(f'Close a round, {rule}, 10 updates', 'plain torch', (460_000, VALUES[1]), 'values', close_large, rule)


def command(*arguments):
    return lambda: subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.DEVNULL)


@case('`fling serve`: restart after 100 rounds, to its first answer', PLAIN, (10, 10_000), 'pending updates')
def restart(count, folder):
    def start(*arguments):
        with subprocess.Popen(arguments, stdout=subprocess.PIPE, text=True) as server:
            try:
                requests(int(server.stdout.readline().rpartition(':')[2]), 'status', 1, 1)()
            finally:
                server.kill()

    home = set_up(folder / 'model', 'safetensors', 460_000, past_rounds=100)
    link_updates(write_updates(folder, 1, 460_000) * count, home)
    return (
        lambda: start(*FLING, 'serve', home / 'local.properties'),
        lambda: start(sys.executable, _plain_server.__file__, home),
    )


def write_photos(folder, count, size=(64, 48)):
    rng, paths = np.random.default_rng(0), []
    for number in range(count):
        paths.append(folder / f'{number % plain.CLASSES}/{number}.jpg')
        paths[-1].parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(12, 16, 3), dtype=np.uint8)).resize(size).save(paths[-1])
    return paths


def photo_config(folder, width, count):
    write_photos(folder / 'photos/train', count)
    write_photos(folder / 'photos/test', count // 5)
    return {
        'data': {'dataset': 'image_folder', 'data_path': str(folder / 'photos'), 'image_size': plain.SIDE},
        'model': {'name': 'mlp', 'hidden_units': [width]},
        'learn': {'local_eps': plain.EPOCHS, 'batch_size': plain.BATCH, 'optimizer': {'lr': plain.LR}},
        'other': {'quiet': True},
    }


@case('`fling pretrain`: 3 epochs on 600 photos', 'a plain torch script', WIDTHS, 'hidden units')
def pretraining(width, folder):
    (folder / 'config.json').write_text(json.dumps(photo_config(folder, width, 600)))
    ours = (*FLING, 'pretrain', '-c', folder / 'config.json', '--epochs', plain.EPOCHS, '-o')
    return (
        lambda: command(*ours, folder / uuid.uuid4().hex)(),
        command(*SCRIPT, 'pretrain', folder / 'photos', width, folder / 'plain'),
    )


@case('`fling join`: a round of 3 epochs on 600 photos', 'a plain torch script', WIDTHS, 'hidden units')
def joining(width, folder):
    pretrain(photo_config(folder, width, 600), folder / 'model', epochs=1, samples=20)
    write_settings(folder / 'model')
    photos, numbers = folder / 'photos/train', itertools.count()

    def join(url):
        Image.new('L', (8, 8), next(numbers)).save(photos / '0/0.jpg')  # Or the round would have this update already.
        command(*FLING, 'join', url, '--images', photos, '--rounds', 1)()

    with running(folder / 'model') as server:
        url = f'http://127.0.0.1:{server.port}'
        yield lambda: join(url), command(*SCRIPT, 'join', url, photos)


@case('`fling predict`: 640 x 480 JPEGs, 1,500 hidden units', 'a plain torch script', (1, 1000), 'photos')
def predicting(count, folder):
    archive = pretrain(photo_config(folder, WIDTHS[1], 40), folder / 'model', epochs=1)
    photos = (write_photos(folder / 'new', min(count, 100), (640, 480)) * 10)[:count]
    return command(*FLING, 'predict', archive, *photos), command(*SCRIPT, 'predict', archive, *photos)
