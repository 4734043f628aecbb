"""A run's log: TensorBoard events, the same figures in ``metrics.jsonl``, and text in ``log.txt``."""

import json
import math
import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from fling.utils.console import notice
from fling.utils.files import replacing
from fling.utils.folders import METRICS, writing_to

OVERVIEW = 'config.tfevents'
"""TensorBoard reads a folder's files in the order of their names, and believes the first hyper-parameters it meets."""
_VERSION = 'brain.Event:2'


def finite(value: Any) -> float | None:
    """A number as JSON can hold it."""
    return float(value) if value is not None and math.isfinite(value) else None


class Logger:
    """Writes into the folder ``path``. Nothing is buffered and no file stays open, so there is nothing to close.

    Besides the methods here it has the other ``add_*`` methods of torch's ``SummaryWriter``, such as ``add_image``.
    """

    def __init__(self, path: str | os.PathLike[str], quiet: bool = False) -> None:
        self.path = Path(path).absolute()
        self.quiet = quiet
        seconds, nanoseconds = divmod(time.time_ns(), 10**9)
        self.events_file = self.path / f'events.out.tfevents.{seconds}.{nanoseconds:09}'
        with writing_to(self.path):
            self._write_event(Event(wall_time=time.time(), file_version=_VERSION))

    def logging(self, text: str) -> None:
        """Show a line, and keep it in ``log.txt``."""
        if not self.quiet:
            notice(text)
        with (self.path / 'log.txt').open('a', encoding='utf-8', errors='backslashreplace') as file:
            file.write(f'{time.strftime("%Y-%m-%d %H:%M:%S")} {text}\n')

    def add_scalar(self, tag: str, scalar_value: Any, global_step: int = 0) -> None:
        prefix, _, name = tag.rpartition('/')
        self.add_scalars_dict(prefix, {name: scalar_value}, global_step)

    def add_scalars_dict(self, prefix: str, dic: Mapping[str, Any], rnd: int) -> None:
        """Log each value under ``prefix/name`` at step ``rnd``."""
        values = {name: float(value) for name, value in dic.items()}
        tagged = [Summary.Value(tag=f'{prefix}/{name}'.lstrip('/'), simple_value=x) for name, x in values.items()]
        self.add_summary(Summary(value=tagged), rnd)
        self.add_row({'prefix': prefix, 'step': int(rnd), 'values': {name: finite(x) for name, x in values.items()}})

    def add_row(self, row: Mapping[str, Any]) -> None:
        """Append a line to ``metrics.jsonl``."""
        with (self.path / METRICS).open('a', encoding='utf-8') as file:
            file.write(json.dumps(row, separators=(',', ':')) + '\n')

    def add_summary(self, summary: Summary, global_step: int | None = None, walltime: float | None = None) -> None:
        self._write_event(Event(wall_time=walltime or time.time(), step=int(global_step or 0), summary=summary))

    def replace_overview(self, summary: Summary) -> None:
        """Log what describes the run as a whole. Unlike the other events, it is replaced when the run goes on."""
        with replacing(self.path / OVERVIEW) as file:
            for event in (Event(file_version=_VERSION), Event(summary=summary)):
                event.wall_time = time.time()
                RecordWriter(file).write(event.SerializeToString())

    def _write_event(self, event: Event) -> None:
        with self.events_file.open('ab') as file:
            RecordWriter(file).write(event.SerializeToString())

    def __getattr__(self, name: str) -> Any:
        if not name.startswith('add_'):
            raise AttributeError(f"'Logger' object has no attribute {name!r}")
        from torch.utils.tensorboard import SummaryWriter

        from fling.utils.torch_internals import WRITER_OF_SUMMARIES

        writer = SummaryWriter.__new__(SummaryWriter)
        vars(writer)[WRITER_OF_SUMMARIES] = lambda: self
        writer.default_bins = 30  # type: ignore[assignment]
        return getattr(writer, name)
