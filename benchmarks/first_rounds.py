"""Time the first rounds of a small run against its steady ones. Each workload of peers.py starts in a new process."""

import argparse
import concurrent.futures
import contextlib
import multiprocessing
import statistics
import tempfile
import time

from peer.workloads import WORKLOADS

ROUNDS = 50
STEADY = 20  # the last rounds


def play(name: str, data_path: str) -> tuple[float, list[float]]:
    """The seconds from the config to an open run, and those of each round. Only the first and the last are tested."""
    from peer.export import fling_config

    from fling.pipeline import Simulation

    config, seconds = fling_config(WORKLOADS[name], data_path), []
    with tempfile.TemporaryDirectory() as folder:
        config['learn']['global_eps'] = ROUNDS
        config['other'] = {'test_freq': ROUNDS, 'logging_path': folder, 'quiet': True}
        started = time.perf_counter()
        with contextlib.closing(Simulation(config, 0)) as simulation:
            opening = time.perf_counter() - started
            for _ in range(ROUNDS):
                started = time.perf_counter()
                simulation.play_round()
                seconds.append(time.perf_counter() - started)
    return opening, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('workloads', nargs='*', default=['lenet', 'mlp', 'cnn-bn'], metavar='WORKLOAD')
    parser.add_argument('--fashion-mnist', default='./data/FashionMNIST', metavar='DIR')
    options = parser.parse_args()
    for name in options.workloads:
        with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context('spawn')) as process:
            opening, seconds = process.submit(play, name, options.fashion_mnist).result()
        early, steady = statistics.mean(seconds[1:10]), statistics.median(seconds[-STEADY:])
        print(f'{name}: {opening:.2f} s to open, {opening + sum(seconds):.2f} s in all, {steady:.3f} s a steady round')
        print(
            f'  the second to the tenth take {early / steady:.2f}x that; in ms:',
            *(f'{x * 1e3:.0f}' for x in seconds[:20]),
        )


if __name__ == '__main__':
    main()
