"""Which source files are the user's. Installed libraries and fling itself are not."""

import functools
import sysconfig
from pathlib import Path

import fling

_LIBRARIES = [Path(folder).resolve() for folder in (sysconfig.get_path('stdlib'), *fling.__path__)]


@functools.lru_cache(maxsize=1024)
def is_own_file(file: str) -> bool:
    path = Path(file).resolve()
    return not ({'site-packages', 'dist-packages'} & {*path.parts} or any(map(path.is_relative_to, _LIBRARIES)))
