"""The ``fling`` command.

Each command is a module here with ``add_arguments(parser)`` and ``main(options)``. Those modules import the rest of
fling inside ``main``, so that ``--help`` never waits for torch.
"""

import argparse
import gc
import importlib
import io
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence

from fling import __version__
from fling.cli._arguments import apply_trust
from fling.utils.errors import FlingError, Stopped, shortage


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog='fling', description='Fast, reproducible federated learning on PyTorch.')
    parser.add_argument('-v', '--version', action='version', version=f'fling {__version__}')
    parser.set_defaults(needs_torch=True, trusted=())
    commands = parser.add_subparsers(title='commands', metavar='COMMAND', required=True)
    for found in pkgutil.iter_modules(__path__):
        if found.name.startswith('_'):
            continue
        module = importlib.import_module(f'{__name__}.{found.name}')
        about = module.__doc__ or ''
        command = commands.add_parser(found.name, help=about.partition('\n')[0], description=about)
        module.add_arguments(command)
        command.set_defaults(main=module.main)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. A mistake, a full disk or too little memory is one line and status 2; a bug is a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors='backslashreplace')
    options = build_parser().parse_args(argv)
    try:
        if options.needs_torch and 'torch' not in sys.modules:
            gc.disable()  # Looking through torch's objects would take a tenth of the import, and 0.4 s at the exit.
            importlib.import_module('torch')
            gc.freeze()
            gc.enable()
        apply_trust(options)
        status = options.main(options) or 0
        sys.stdout.flush()
        return status
    except KeyboardInterrupt as stop:
        return 128 + (stop.args[0] if isinstance(stop, Stopped) else signal.SIGINT)
    except BrokenPipeError:  # as with `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        mistake = error if isinstance(error, FlingError) else shortage(error)
        if mistake is None:
            raise
        print(f'fling: {mistake}', file=sys.stderr)
        return 2
