"""Train a config's model in one place, as the first model of `fling serve`."""

import argparse
from pathlib import Path

from fling.cli import _arguments
from fling.utils.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_config(parser)
    parser.add_argument('-o', '--output', required=True, type=Path, metavar='DIR', help="the server's model_dir")
    parser.add_argument('--epochs', type=int, default=5, help='default: 5')
    parser.add_argument('--samples', type=int, help='how many of the training samples to use (default: all)')
    parser.add_argument('-s', '--seed', type=int, help="default: the config's")
    _arguments.add_overrides(parser)
    _arguments.add_trust(parser, 'config')


def main(options: argparse.Namespace) -> None:
    from fling.config import load_config, with_overrides
    from fling.serve.pretrain import pretrain

    for name in ('epochs', 'samples'):
        if getattr(options, name) is not None and getattr(options, name) < 1:
            raise ConfigError(f'--{name}: should be at least 1')
    experiment = load_config(options.config)
    config = with_overrides(experiment.args, _arguments.overrides(options))
    if options.seed is None and 'seed' not in config and (problem := experiment.seed_problem()):
        raise ConfigError(problem)
    seed = config.get('seed', experiment.seed) if options.seed is None else options.seed
    path = pretrain(config, options.output, options.epochs, options.samples, seed)
    print(f'Wrote {path}. To see its curves: tensorboard --logdir {options.output}')
