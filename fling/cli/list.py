"""List the algorithms, datasets, models, configs and other parts, with their options and defaults."""

import argparse

from fling.cli import _arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    about = 'a kind (algorithms, datasets, models, partitions, configs, keys, ...) or one name, such as fedprox'
    what = parser.add_mutually_exclusive_group()
    what.add_argument('what', nargs='?', help=about)
    what.add_argument('--markdown', action='store_true', help='print the whole config reference')
    parser.add_argument('-c', '--config', help='also list what this file registers')
    _arguments.add_trust(parser, 'config')


def main(options: argparse.Namespace) -> None:
    from fling.analysis.listing import catalog, reference

    if options.config:
        from fling.config import load_config

        load_config(options.config, as_main=False)
    print(reference().rstrip() if options.markdown else catalog(options.what))
