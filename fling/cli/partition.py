"""Show how a config divides the data over the clients."""

import argparse
from pathlib import Path

from fling.cli import _arguments
from fling.cli._startup import lasting
from fling.utils.errors import ConfigError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    _arguments.add_config(parser)
    parser.add_argument('-p', '--pipeline', help='by default the one that the file itself would run')
    parser.add_argument('-s', '--seed', type=int, help="default: the config's")
    _arguments.add_overrides(parser)
    parser.add_argument('--test', action='store_true', help='show the test data rather than the training data')
    parser.add_argument('--clients', type=int, default=50, metavar='N', help='show the first N (default: 50)')
    about = 'also write a figure (.png, .pdf, .svg) or the counts (.csv); may be repeated'
    parser.add_argument('-o', '--output', action='append', default=[], type=Path, metavar='FILE', help=about)


def main(options: argparse.Namespace) -> None:
    for path in options.output:
        if path.suffix.lower() not in ('.png', '.pdf', '.svg', '.csv'):
            raise ConfigError(f'-o {path}: the name should end in .png, .pdf, .svg or .csv')
    with lasting():
        from fling.analysis import who_holds_what
        from fling.analysis.text import write

    overrides = _arguments.overrides(options)
    shown = {'test': options.test, 'clients': options.clients, 'pipeline': options.pipeline}
    holdings = who_holds_what(options.config, options.seed, overrides, **shown)
    print(holdings.text())
    for path in options.output:
        if path.suffix.lower() == '.csv':
            write(path, holdings.csv())
        else:
            holdings.plot(path)
        print(f'Wrote {path}')
