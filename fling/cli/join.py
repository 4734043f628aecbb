"""Take part in the rounds of a `fling serve` server. Its token, if it has one, is read from FLING_TOKEN."""

import argparse
import os
from pathlib import Path

from fling.cli import _arguments
from fling.serve.protocol import TOKEN_VARIABLE
from fling.utils.errors import ConfigError, need

_ANSWERS = {
    'taken': 'sent',
    'repeat': 'the round has this update already',
    'stale': 'the round closed before it confirmed this update',
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('url', help='such as http://127.0.0.1:9997')
    data = parser.add_mutually_exclusive_group(required=True)
    data.add_argument('--images', type=Path, metavar='DIR', help="train on DIR/<class>/*, named as the model's classes")
    data.add_argument('--shard', type=int, metavar='K', help="train on client K's share of the config's dataset")
    parser.add_argument('-c', '--config', help='needed for --shard; by default the one that came with the model')
    _arguments.add_overrides(parser)
    parser.add_argument('-s', '--seed', type=int, help='default: that of the pretraining')
    parser.add_argument('--rounds', type=int, help='stop once this many updates are confirmed (default: never)')
    parser.add_argument(
        '--save', type=Path, metavar='ZIP', help="keep this client's own model, private layers included"
    )
    parser.add_argument('--ca-cert', type=Path, metavar='PEM', help="trust this certificate, such as the server's own")
    parser.add_argument('--patience', type=float, default=600, help='seconds to retry a request (default: 600)')
    about = "go on with categories that the model does not know, or with code that is not the model's; may be repeated"
    parser.add_argument('--allow-changed', action='append', choices=('data', 'code'), help=about)
    _arguments.add_only_transforms(parser)
    _arguments.add_trust(parser, 'config')


def main(options: argparse.Namespace) -> None:
    if options.shard is not None and not options.config:
        raise ConfigError('--shard needs -c CONFIG, which names the dataset and how it is divided')
    if options.rounds is not None and options.rounds < 1:
        raise ConfigError('--rounds: should be at least 1')
    if options.images and not options.images.is_dir():
        raise ConfigError(f'--images: {options.images} is not a folder')
    if options.save and not os.access(options.save.parent, os.W_OK):
        raise ConfigError(f'--save: {options.save.parent} is not a folder that can be written to')
    need('httpx', 'serve')
    from fling.config import load_config
    from fling.serve.join import take_part
    from fling.serve.remote import Remote

    config = load_config(options.config).args if options.config else None
    overrides, confirmed = _arguments.overrides(options), 0
    overrides |= {'other.allow_changed': options.allow_changed} if options.allow_changed else {}
    how = config, overrides, options.seed, options.save, options.only_transforms
    with Remote(options.url, os.environ.get(TOKEN_VARIABLE), options.ca_cert, options.patience) as remote:
        for turn in take_part(remote, options.images or options.shard, *how):
            figures = ''.join(f', {name} {value:.4g}' for name, value in turn.metrics.items())
            print(f'{turn.model_version}: {turn.samples} samples{figures}: {_ANSWERS[turn.answer]}.', flush=True)
            confirmed += turn.answer != 'stale'
            if confirmed == options.rounds:
                return
