"""Calls side by side in copies of this process, which start at once and know all that it has read."""

import multiprocessing
import signal
from collections.abc import Callable, Iterable
from multiprocessing.connection import Connection
from typing import Any


def forked_map(function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
    """A process for each item. Forking is safe only on Linux, in a program that has no threads and no GPU in use."""

    def answer(item: Any, pipe: Connection) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, whose exit ends its daemons.
        pipe.send(function(item))

    context, pipes = multiprocessing.get_context('fork'), []
    for item in items:
        ours, theirs = context.Pipe(duplex=False)
        with theirs:
            context.Process(target=answer, args=(item, theirs), daemon=True).start()
        pipes.append(ours)
    return [pipe.recv() for pipe in pipes]
