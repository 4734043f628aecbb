"""Classify photos with a served model, a downloaded one, or that of a run."""

import argparse
import json
import sys
from pathlib import Path

from fling.cli import _arguments
from fling.cli._startup import lasting
from fling.utils.errors import ConfigError, DataError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('model', type=Path, help="a model zip, a server's model_dir or a run's folder")
    parser.add_argument('images', type=Path, nargs='+', metavar='image')
    parser.add_argument('-k', '--top', type=int, default=3, help='how many classes to show (default: 3)')
    parser.add_argument('--json', action='store_true', help='print one JSON object for each image')
    parser.add_argument('-c', '--config', help='the file that defines the model, if it is your own')
    _arguments.add_trust(parser)


def main(options: argparse.Namespace) -> int:
    """An image that cannot be read is reported and does not stop the others; the status is then 2."""
    if options.top < 1:
        raise ConfigError('--top: should be at least 1')
    with lasting():
        from fling.config import load_config
        from fling.serve.predict import Predictor

    _arguments.apply_trust(options, options.model)
    config = load_config(options.config, as_main=False).args if options.config else None
    predictor, status = Predictor(options.model, config), 0
    for image, ranking in zip(options.images, predictor(options.images), strict=True):
        if isinstance(ranking, DataError):
            print(f'fling: {ranking}', file=sys.stderr)
            status = 2
            continue
        best = ranking[: options.top]
        if options.json:
            print(json.dumps({'image': str(image), 'classes': dict(best)}))
        else:
            shown = [f'{name if name.isprintable() else ascii(name)} ({share:.1%})' for name, share in best]
            print(f'{image}: {", ".join(shown)}')
    return status
