"""How far the cases of ``calls.py`` raise the resident memory above their inputs, at the large size. Linux only.

Freed memory is given back to the system before each call, and each is measured the second time that it runs.
"""

import argparse
import ctypes
import gc
import importlib
import inspect
import re
import tempfile
from pathlib import Path

from call import CASES, Call
from calls import AREAS


def megabytes(field: str) -> float:
    return int(re.findall(rf'{field}:\s*(\d+)', Path('/proc/self/status').read_text())[0]) * 1024 / 1e6


def peak(function: Call) -> float:
    function()
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path('/proc/self/clear_refs').write_text('5')  # The peak starts again from what is resident now.
    before = megabytes('VmRSS')
    function()
    return megabytes('VmHWM') - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument('area', choices=AREAS)
    parser.add_argument('-k', nargs='+', default=[''], metavar='TEXT', help='only cases whose names hold one of these')
    options = parser.parse_args()
    importlib.import_module(f'call.{options.area}')
    print("| Call | Size | MB | Baseline's MB |\n|---|---|---:|---:|")
    for case in CASES:
        if any(text in case.name for text in options.k) and not inspect.isgeneratorfunction(case.prepare):
            with tempfile.TemporaryDirectory() as folder:
                peaks = [f'{peak(each):.0f}' if each else '' for each in case.prepare(case.sizes[1], Path(folder))]
            print(f'| {case.name} | {case.sizes[1]:,} {case.unit} | {" | ".join(peaks)} |', flush=True)


if __name__ == '__main__':
    main()
