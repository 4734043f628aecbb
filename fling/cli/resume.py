"""Continue a run from its last checkpoint, exactly."""

import argparse

from fling.cli import _arguments
from fling.cli._startup import lasting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument('run', help="the run's folder")
    _arguments.add_overrides(parser)


def main(options: argparse.Namespace) -> None:
    with lasting():
        from fling.pipeline.start import resume

    resume(options.run, _arguments.overrides(options))
