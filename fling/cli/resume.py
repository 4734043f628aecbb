"""Continue a run from its last checkpoint, exactly."""

import argparse

from fling.cli import _arguments
from fling.cli._startup import lasting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('run', help="the run's folder")
    _arguments.add_overrides(parser)
    _arguments.add_trust(parser)
    about = "go on although the run's data, or your code, has changed since; may be repeated"
    parser.add_argument('--allow-changed', action='append', choices=('data', 'code'), help=about)


def main(options: argparse.Namespace) -> None:
    with lasting():
        from fling.pipeline.start import resume

    _arguments.apply_trust(options, options.run)
    allowed = {'other.allow_changed': options.allow_changed} if options.allow_changed else {}
    resume(options.run, _arguments.overrides(options) | allowed)
