"""Compare every algorithm's weights and figures between two commits. A change that only moves code changes no bit.

Each side plays three rounds of a tiny problem with batch norm, on the plain engine and on `auto`, in a process of its
own. Results for a commit are kept under .git, so a second comparison with it takes half the time.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from peer.commits import ROOT, unpack
from torch import Tensor, nn

OPTIONS: dict[str, dict[str, Any]] = {
    **dict.fromkeys(('dpfedavg', 'dp_ftrl'), {'model': {'name': 'mlp'}, 'group': {'privacy': {'seed': 1}}}),
    'dp_adaptive_clip': {
        'model': {'name': 'mlp'},
        'group': {'privacy': {'seed': 1, 'adaptive_clip': {'count_noise': 1.0}}},
    },
    'dp_sgd': {'model': {'name': 'mlp'}, 'learn': {'privacy': {'seed': 1}}},
    'bulyan': {'client': {'sample_rate': 1}},
    'fedbuff': {'learn': {'buffer_size': 3}},
    'fedrod': {'model': {'name': 'mlp'}},
    'diloco': {'learn': {'local_steps': 3, 'local_eps': 1, 'warmup_steps': 2}},
    **dict.fromkeys(('fedit', 'ffa_lora', 'fedsa_lora', 'fedex_lora'), {'model': {'lora': {'r': 2}}}),
    **dict.fromkeys(('flora', 'flexlora', 'hetlora'), {'model': {'lora': {'r': 2}}, 'client': {'ranks': [1, 2]}}),
}


def small_cnn(class_number: int) -> nn.Module:
    body = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 16), nn.ReLU()
    return nn.Sequential(*body, nn.Linear(16, class_number))


def play(algorithm: str, engine: str, folder: str) -> dict[str, Tensor]:
    from fling.config.dicts import merge
    from fling.pipeline import generic_model_pipeline

    config = {
        'algorithm': algorithm,
        'data': {
            'dataset': 'digits',
            'sample_method': {'name': 'dirichlet', 'alpha': 1, 'train_num': 20, 'test_num': 8},
        },
        'model': {'name': 'small_cnn'},
        'learn': {'global_eps': 3, 'local_eps': 2, 'batch_size': 8, 'engine': engine, 'threads': 1},
        'client': {'client_num': 8, 'sample_rate': 0.75},
        'launcher': {'name': 'serial'},
        'other': {'logging_path': folder, 'quiet': True},
    }
    run = generic_model_pipeline(merge(config, OPTIONS.get(algorithm, {})), 0)
    result = {f'the server: {name}': x for name, x in torch.load(run.path / 'model.ckpt').items()}
    if run.record['personalized']:
        result |= {f'client 1: {name}': x for name, x in run.client_model(1).state_dict().items()}
    figures = {tag: list(curve.values()) for tag, curve in run.metrics.items() if not tag.startswith('time/')}
    return result | {f'figure {tag}': torch.tensor(values, dtype=torch.float64) for tag, values in figures.items()}


def play_all(file: str) -> None:
    from fling.utils.registry_utils import CLIENT_REGISTRY, MODEL_REGISTRY

    MODEL_REGISTRY.register('small_cnn')(small_cnn)
    algorithms = [name.removesuffix('_client') for name in CLIENT_REGISTRY.names() if name != 'base_client']
    with tempfile.TemporaryDirectory() as folder:
        runs = [(name, engine) for name in algorithms for engine in ('plain', 'auto')]
        torch.save({f'{x} on {engine}': play(x, engine, f'{folder}/{x}-{engine}') for x, engine in runs}, file)


def results(commit: str | None) -> dict[str, dict[str, Tensor]]:
    """Those of a commit, or of the working tree."""

    def git(*arguments: str) -> str:
        return subprocess.check_output(['git', 'rev-parse', *arguments], cwd=ROOT, text=True).strip()

    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, 'results.pt')
        if commit:
            file = ROOT / git('--git-common-dir') / f'bits-{git(commit + ":fling")}-{torch.__version__}.pt'
        if not file.exists():
            tree = unpack(commit, Path(scratch)) if commit else ROOT
            command = [sys.executable, __file__, '--play', str(file)]
            subprocess.run(command, check=True, cwd=scratch, env=os.environ | {'PYTHONPATH': str(tree)})
        return torch.load(file)


def differences(old: dict[str, Tensor], new: dict[str, Tensor], tolerance: float) -> list[str]:
    """Figures may differ by ``tolerance``; weights may not."""
    found = []
    for name in old | new:
        if name not in old or name not in new or old[name].shape != new[name].shape:
            found.append(f'{name} is missing from one side, or has another shape')
        elif not torch.allclose(old[name], new[name], 0, tolerance * name.startswith('figure'), equal_nan=True):
            found.append(f'{name} by {(old[name] - new[name]).abs().max():.2g}')
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('old', nargs='?', default='HEAD', help='a commit (default: HEAD)')
    parser.add_argument('new', nargs='?', help='another (default: the working tree)')
    parser.add_argument('--figures-within', type=float, default=0, metavar='GAP', help='allow logged figures to differ')
    parser.add_argument('--play', help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.play:
        return play_all(options.play)
    old, new = results(options.old), results(options.new)
    found = {run: differences(old.get(run, {}), new.get(run, {}), options.figures_within) for run in old | new}
    for run in filter(found.get, found):
        print(f'{run}: {len(found[run])} differ, first {found[run][0]}')
    print(f'{sum(not each for each in found.values())} of {len(found)} runs are the same')
    sys.exit(any(found.values()))


if __name__ == '__main__':
    main()
