"""Time fling beside a plain loop, a process pool, JAX, pfl and Flower. The contestants take turns, a round each."""

import argparse
import contextlib
import dataclasses
import statistics
import sys
import tempfile
from pathlib import Path

import torch
from peer.arithmetic import best_rate, operations
from peer.commits import unpack
from peer.contestant import CONTESTANTS, CORES, EARLIER, ON_A_GPU, PEERS, Contestant, lacking, takes_part
from peer.export import export
from peer.problem import Problem
from peer.workloads import WORKLOADS

GPU_WORKLOADS = ('lenet', 'mlp', 'fedavg-cnn', 'lora', 'moon')
GPU_ROUNDS = 3


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('workloads', nargs='*', metavar='WORKLOAD', help=', '.join(WORKLOADS))
    about = f'cpu, or a GPU such as cuda:0, where the workloads are by default {", ".join(GPU_WORKLOADS)}'
    parser.add_argument('--device', default='cpu', help=about)
    parser.add_argument('--noise', action='store_true', help="random images in the datasets' shapes; nothing is read")
    parser.add_argument('--cifar100', default='./data/CIFAR100', metavar='DIR')
    parser.add_argument('--fashion-mnist', default='./data/FashionMNIST', metavar='DIR')
    parser.add_argument('--contestants', nargs='+', choices=CONTESTANTS, help='by default all that are installed')
    parser.add_argument('--commit', help='fling as of this commit takes part too, and is what speeds are relative to')
    parser.add_argument('--rounds', type=int, help="timed rounds, after the warm-up (default: the workload's)")
    parser.add_argument(
        '--peers-python', default=sys.executable, metavar='PYTHON', help='one that has JAX, pfl, Flower'
    )
    parser.add_argument('--channels-last', action='store_true', help="also tune the peers' models by hand in this way")
    parser.add_argument('--shrink', action='store_true', help='a few steps only, to check the set-up')
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 1:
        parser.error('--rounds must be at least 1')
    on_gpu = options.device != 'cpu'
    if on_gpu and not (options.device.startswith('cuda') and torch.cuda.is_available()):
        parser.error(f'--device: torch {torch.__version__} finds no {options.device} device')
    if on_gpu:
        options.workloads, options.rounds = options.workloads or GPU_WORKLOADS, options.rounds or GPU_ROUNDS
    if not options.workloads or set(options.workloads) - set(WORKLOADS):
        parser.error(f'name some of these workloads: {", ".join(WORKLOADS)}')
    possible = ON_A_GPU if on_gpu else CONTESTANTS
    if set(options.contestants or ()) - set(possible):
        parser.error(f'--contestants: on a GPU there are only {", ".join(possible)}')
    if options.contestants is None:
        skipped = {name: reason for name in possible if (reason := lacking(name, options.peers_python))}
        print(*(f'Skipping {name}: {reason}.\n' for name, reason in skipped.items()), sep='', end='')
        options.contestants = [name for name in possible if name not in skipped]
    return options


def race(name: str, options: argparse.Namespace, folder: Path) -> None:
    workload = WORKLOADS[name].shrunken() if options.shrink else WORKLOADS[name]
    names = [each for each in dict.fromkeys(options.contestants) if takes_part(each, workload)]
    names += [EARLIER] if options.commit else []
    hardware = f'{CORES} cores' if options.device == 'cpu' else torch.cuda.get_device_name(options.device)
    title = name + ' (shrunken)' * options.shrink + ' (on noise)' * options.noise
    print(f'\n{title}: {hardware}, torch {torch.__version__}', flush=True)
    if not names:
        print('none of these contestants has this workload')
        return
    data_path = vars(options)[workload.dataset]
    if options.noise:
        workload = dataclasses.replace(workload, dataset=f'{workload.dataset}_noise')
    export(workload, data_path, options.channels_last, options.device, folder)
    if options.commit:
        unpack(options.commit, folder / 'commit')
    with contextlib.ExitStack() as stack:
        contestants = [
            stack.enter_context(contextlib.closing(Contestant(each, folder, options.peers_python, options.device)))
            for each in names
        ]
        for contestant in contestants:
            contestant.wait()
        for number in range(workload.warmup + (options.rounds or workload.rounds)):
            if number == workload.warmup:
                for contestant in contestants:
                    contestant.settle()
            for contestant in contestants[:: -1 if number % 2 else 1]:  # A drifting machine then favours nobody.
                contestant.play()
            times = ', '.join(f'{contestant.name} {contestant.seconds[-1]:.3f}' for contestant in contestants)
            print(f'round {number}{" (dropped)" * (number < workload.warmup)}: {times}', flush=True)
    seconds = {contestant.name: contestant.seconds[workload.warmup :] for contestant in contestants}
    report(seconds, Problem(folder, 'cpu'), options.device == 'cpu')


def report(seconds: dict[str, list[float]], problem: Problem, on_cpu: bool) -> None:
    """Speed is the median, over the rounds, of the fastest peer's time divided by the contestant's."""
    medians = {name: statistics.median(times) for name, times in seconds.items()}
    rivals = [EARLIER] if EARLIER in seconds else [name for name in seconds if name in PEERS]
    fastest = min(rivals or seconds, key=medians.__getitem__)
    print(f'{"":12}{"s a round":>10}{"range":>18}{f"speed / {fastest}":>20}{"test loss":>11}{"accuracy":>10}')
    for name, times in seconds.items():
        speed = statistics.median(theirs / ours for theirs, ours in zip(seconds[fastest], times, strict=True))
        loss, accuracy = problem.score(torch.load(problem.folder / f'{name}.pt'))
        spread = f'{min(times):.3f}-{max(times):.3f}'
        print(f'{name:12}{medians[name]:10.3f}{spread:>18}{speed:19.3f}x{loss:11.3f}{accuracy:10.1%}', flush=True)
    if on_cpu:
        count, rate = operations(problem), best_rate()
        work = f'{count / 1e9:,.1f} GFLOP at {rate / 1e9:.0f} a second'
        print(f'{"arithmetic":12}{count / rate:10.3f}{"":18}{medians[fastest] * rate / count:19.3f}x  {work}')


def main() -> None:
    options = parse_options()
    for name in options.workloads:
        with tempfile.TemporaryDirectory() as folder:
            race(name, options, Path(folder))


if __name__ == '__main__':
    main()
