"""The round server under load: its upload rate, its memory, and how long ``available`` waits.

The same uploads of 1.8 MB, the PhotoLabeller app's, go in turn to fling, to a plain server that does the same job, and
to a bare endpoint that only writes and syncs the body. The last upload to fling closes its round, and ``available`` is
asked without pause until the next one is open. ``--folder`` should be on the disk of interest: syncing a tmpfs is free.
"""

import argparse
import asyncio
import json
import statistics
import tempfile
import time
import zipfile
from pathlib import Path

import numpy as np
import psutil
from server.load import Connection, Running, flood, random_update, running, set_up, write_upload

VALUES = 460_864


class Watch:
    """Waits for ``available``, and the server's memory."""

    def __init__(self, server: Running, connection: Connection) -> None:
        self.process, self.connection = psutil.Process(server.pid), connection
        self.waits, self.memory, self.start = [], [], time.perf_counter()

    async def look(self) -> None:
        start = time.perf_counter()
        await self.connection.ask('available')
        self.waits.append(time.perf_counter() - start)
        self.memory.append(self.process.memory_info().rss / 1e6)

    def figures(self) -> dict:
        return {
            'seconds': round(time.perf_counter() - self.start, 3),
            'slowest ms': round(1000 * max(self.waits, default=0), 1),
            'peak MB by quarter': [round(max(quarter, default=0)) for quarter in np.array_split(self.memory, 4)],
        }


async def under_load(server: Running, route: str, body: Path, options: argparse.Namespace) -> dict:
    async with Connection(server.port) as connection:
        watch = Watch(server, connection)
        uploads = asyncio.create_task(flood(server.port, route, options.uploads, options.clients, body))
        while not uploads.done():
            await watch.look()
            await asyncio.wait([uploads], timeout=0.1)
        await uploads
        return watch.figures()


async def while_closing(server: Running, number: int) -> dict:
    async with Connection(server.port) as connection:
        watch = Watch(server, connection)
        while (status := json.loads(await connection.ask('status')))['number'] < number:
            await watch.look()
        return {'averaged': status['pastRounds'][-1]['updates']} | watch.figures()


async def compare(fling: Running, plain: Running, folder: Path, body: Path, options: argparse.Namespace) -> None:
    seconds = {'bare': [], 'plain': [], 'fling': []}
    for number in range(1, options.repeats + 2):  # The first turn warms the disk up, and is dropped.
        for name, taken in seconds.items():
            server = fling if name == 'fling' else plain
            figures = await under_load(server, 'bare' if name == 'bare' else 'model', body, options)
            taken.append(figures['seconds'])
            print(name, f'{options.uploads / taken[-1]:.0f} uploads a second', json.dumps(figures), flush=True)
            for path in (folder / 'plain/currentRound').iterdir():  # As a close does.
                path.unlink()
        print('close', json.dumps(await while_closing(fling, number)), flush=True)
    for name in ('bare', 'plain'):
        ratios = [theirs / ours for theirs, ours in zip(seconds[name], seconds['fling'], strict=True)][1:]
        print(f'fling / {name}: median {statistics.median(ratios):.2f} of', *(f'{ratio:.2f}' for ratio in ratios))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('--uploads', type=int, default=1000)
    parser.add_argument('--clients', type=int, default=50)
    parser.add_argument('--repeats', type=int, default=3)
    parser.add_argument('--aggregation-method', default='avg')
    parser.add_argument('--folder', help='where to write, 2 MB for each upload (default: the temporary folder)')
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.folder) as name:
        folder, update = Path(name), random_update('nd4j', VALUES, 1)
        settings = {'min_updates': options.uploads, 'aggregation_method': options.aggregation_method}
        ours, theirs = (set_up(folder / name, 'nd4j', VALUES, **settings) for name in ('fling', 'plain'))
        with running(ours) as fling, running(theirs, plain=True) as plain:
            asyncio.run(compare(fling, plain, folder, write_upload(folder, update), options))
        with zipfile.ZipFile(ours / 'model.zip') as archive:
            if archive.read('coefficients.bin') != update:
                raise RuntimeError('the mean of equal updates is not that update')


if __name__ == '__main__':
    main()
