"""The cases of ``calls.py``, in one module for each area of the product."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Call = Callable[[], Any]
Prepare = Callable[[int, Path], tuple[Call, Call | None]]


@dataclass(frozen=True)
class Case:
    area: str
    name: str
    against: str
    sizes: tuple[int, int]
    unit: str
    prepare: Prepare


CASES: list[Case] = []


def case(name: str, against: str, sizes: tuple[int, int], unit: str) -> Callable[[Prepare], Prepare]:
    """Register ``prepare(size, empty_folder)``, which returns fling's call and the baseline's, or None for no baseline.

    ``sizes`` are a small input and one ten times the usual size, counted in ``unit``. Both calls do the same job, and
    can be repeated. A function that must clean up, such as one that starts a server, yields the pair instead.
    """

    def register(prepare: Prepare) -> Prepare:
        CASES.append(Case(prepare.__module__.rpartition('.')[2], name, against, sizes, unit, prepare))
        return prepare

    return register
