"""Count the files and functions that a round of FedAvg passes through, for each engine that is named."""

import collections
import contextlib
import sys
import tempfile
from pathlib import Path
from types import FrameType
from typing import Any

import fling
from fling.pipeline import Simulation

PACKAGE = Path(fling.__file__).parent


def files_of_a_round(engine: str) -> dict[str, set[str]]:
    """Each file's functions that run in a round without a test or an audit, on the bundled digits."""
    found: dict[str, set[str]] = collections.defaultdict(set)

    def note(frame: FrameType, event: str, _: Any) -> None:
        if event == 'call' and (path := Path(frame.f_code.co_filename)).is_relative_to(PACKAGE):
            found[str(path.relative_to(PACKAGE))].add(frame.f_code.co_qualname)

    with tempfile.TemporaryDirectory() as folder:
        config = {
            'data': {'dataset': 'digits', 'sample_method': {'train_num': 40}},
            'model': {'name': 'mlp', 'dropout': 0},
            'learn': {'engine': engine},
            'launcher': {'name': 'serial'},
            'other': {'logging_path': folder, 'quiet': True, 'test_freq': 10},
        }
        with contextlib.closing(Simulation(config)) as simulation:
            for _ in range(2):
                simulation.play_round()
            sys.setprofile(note)
            simulation.play_round()
            sys.setprofile(None)
    return found


def main() -> None:
    for engine in sys.argv[1:] or ('loop', 'auto'):
        found = files_of_a_round(engine)
        print(f'{engine}: {len(found)} files, {sum(map(len, found.values()))} functions')
        print('  ' + ', '.join(f'{name} ({len(found[name])})' for name in sorted(found)))


if __name__ == '__main__':
    main()
