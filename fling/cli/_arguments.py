"""Arguments that several commands take."""

import argparse
from pathlib import Path
from typing import Any

from fling.utils.trust import trust


def add_config(parser: argparse.ArgumentParser) -> None:
    about = "a Python file that defines exp_args, a run's config.json, or a bundled name such as digits/fedavg"
    parser.add_argument('-c', '--config', required=True, help=about)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    about = 'set a value, such as learn.optimizer.lr:0.1; any unambiguous tail of the key will do (lr=0.1)'
    parser.add_argument('-e', '--extra', action='append', default=[], metavar='KEY:VALUE', help=about)


def overrides(options: argparse.Namespace) -> dict[str, Any]:
    from fling.config.overrides import parse_override

    return dict(map(parse_override, options.extra))


def seeds(text: str) -> list[int]:
    """``0,1,2``."""
    return [int(seed) for seed in text.replace(',', ' ').split()]


def add_only_transforms(parser: argparse.ArgumentParser) -> None:
    about = 'your dataset class or npz file gave the model pixels as fractions of 255, through data.transforms'
    parser.add_argument('--only-transforms', action='store_true', help=about)


def add_trust(parser: argparse.ArgumentParser, *arguments: str) -> None:
    """``arguments`` are those that give the paths to trust."""
    about = "execute the code that a run's folder names or holds, although you did not make it"
    parser.add_argument('--trust', action='store_true', help=about)
    parser.set_defaults(trusted=arguments)


def apply_trust(options: argparse.Namespace, *paths: str | Path | None) -> None:
    """To the command's own arguments and ``paths``. Each is a run's folder, a file in one, or a folder of runs."""
    given = [getattr(options, name) for name in options.trusted]
    for path in (*paths, *(x for value in given for x in (value if isinstance(value, list) else [value]))):
        if path and options.trust:
            place = Path(path).expanduser()
            trust(place.parent if place.is_file() else place)
