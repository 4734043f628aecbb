"""Predict for photos or the rows of a table, with a served model, a downloaded one, or that of a run."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fling.cli import _arguments
from fling.utils.errors import ConfigError, DataError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('model', type=Path, help="a model zip, a server's model_dir or a run's folder")
    parser.add_argument('files', type=Path, nargs='+', metavar='file', help='images, or tables')
    parser.add_argument('-k', '--top', type=int, default=3, help='how many classes to show (default: 3)')
    parser.add_argument('--json', action='store_true', help='print one JSON object for each image or row')
    parser.add_argument('-c', '--config', help='the file that defines the model, if it is your own')
    about = 'go on although your code has been edited since training'
    parser.add_argument('--allow-changed', action='append', default=[], choices=('code',), help=about)
    _arguments.add_only_transforms(parser)
    _arguments.add_trust(parser, 'model', 'config')


def main(options: argparse.Namespace) -> int:
    """A file that cannot be read is reported and does not stop the others; the status is then 2."""
    from fling.config import load_config
    from fling.serve.predict import Predictor

    if options.top < 1:
        raise ConfigError('--top: should be at least 1')
    config = load_config(options.config, as_main=False).args if options.config else None
    predictor, status = Predictor(options.model, config, options.allow_changed, options.only_transforms), 0
    for place, ranking in _answers(predictor, options.files):
        if isinstance(ranking, DataError):
            print(f'fling: {ranking}', file=sys.stderr)
            status = 2
            continue
        best = ranking if predictor.regression else ranking[: options.top]
        if options.json:
            print(json.dumps({**place, 'values' if predictor.regression else 'classes': dict(best)}))
        else:
            form = '{} = {:.6g}' if predictor.regression else '{} ({:.1%})'
            shown = [form.format(name if name.isprintable() else ascii(name), number) for name, number in best]
            print(f'{", row ".join(map(str, place.values()))}: {", ".join(shown)}')
    return status


def _answers(predictor: Any, files: list[Path]) -> Iterator[tuple[dict[str, Any], Any]]:
    """Each ranking or error, with what it is for. A table's rows count from 1."""
    if not predictor.takes_tables:
        yield from zip(({'image': str(file)} for file in files), predictor(files), strict=True)
        return
    for file in files:
        try:
            for row, ranking in enumerate(predictor.rows(file), 1):
                yield {'table': str(file), 'row': row}, ranking
        except DataError as error:
            yield {}, error
