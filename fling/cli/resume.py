"""Continue a run from its last checkpoint, exactly."""

import argparse

from fling.cli import _arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('run', help="the run's folder")
    _arguments.add_overrides(parser)
    _arguments.add_trust(parser, 'run')
    about = "go on although the run's data, or your code, has changed since; may be repeated"
    parser.add_argument('--allow-changed', action='append', choices=('data', 'code'), help=about)


def main(options: argparse.Namespace) -> None:
    from fling.pipeline.start import resume

    allowed = {'other.allow_changed': options.allow_changed} if options.allow_changed else {}
    resume(options.run, _arguments.overrides(options) | allowed)
