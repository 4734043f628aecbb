"""Brings what a local worker logs to the handlers that the driver's process has.

A new interpreter has none of a script's handlers. A fork has copies, but those cannot use their sockets or a file that
is also open for reading, and would each rotate the same file.
"""

import json
import logging
import os
from collections.abc import Callable
from typing import NamedTuple


class Setting(NamedTuple):
    """How a logger is set up."""

    level: int
    propagate: bool
    disabled: bool
    has_handlers: bool


Settings = tuple[int, dict[str, Setting]]
"""The level given to ``logging.disable``, and the loggers by their names."""


def current_settings() -> Settings:
    """Without torch's loggers, which it sets up again in each process whenever it imports its compiler."""
    settings = {}
    for name, each in [('', logging.root), *logging.root.manager.loggerDict.copy().items()]:
        if isinstance(each, logging.Logger) and name.partition('.')[0] != 'torch':
            has_handlers = any(type(x) is not logging.NullHandler for x in each.handlers)
            settings[name] = Setting(each.level, each.propagate, each.disabled, has_handlers)
    return logging.root.manager.disable, settings


def handle(message: bytes) -> None:
    """In the driver. The worker has passed the record on to the logger's parents by itself."""
    name, fields = json.loads(message)
    record = logging.makeLogRecord(fields)
    for handler in list(logging.getLogger(name).handlers):
        if record.levelno >= handler.level:
            handler.handle(record)


class Mirror:
    """In a worker: gives its loggers the driver's settings, with a relay in place of the driver's handlers."""

    def __init__(self, send: Callable[[bytes], None]) -> None:
        self._send = send
        self._applied: dict[str, Setting] = {}

    def apply(self, settings: Settings) -> None:
        logging.disable(settings[0])
        for name, setting in settings[1].items() - self._applied.items():
            logger, self._applied[name] = logging.getLogger(name), setting
            logger.setLevel(setting.level)
            logger.propagate, logger.disabled = setting.propagate, setting.disabled
            if setting.has_handlers:
                logger.handlers = [_Relay(name, self._send)]


class _Relay(logging.Handler):
    def __init__(self, logger: str, send: Callable[[bytes], None]) -> None:
        super().__init__()
        self._logger, self._send, self._pid = logger, send, os.getpid()

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)  # This leaves the message and the traceback in the record, as text.
            if os.getpid() != self._pid:  # A fork of the worker must not write to its channel.
                os.write(2, f'{text}\n'.encode())
                return
            fields = vars(record) | {'msg': record.message, 'args': None, 'exc_info': None}
            self._send(json.dumps([self._logger, fields], default=str, skipkeys=True).encode())
        except Exception:
            self.handleError(record)
