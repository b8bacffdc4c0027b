"""Carrying a child's log records to its caller's handlers, through a file."""

import json
import logging
from pathlib import Path
from typing import BinaryIO, NamedTuple


class Setting(NamedTuple):
    """Says how one of the caller's loggers is set up."""

    level: int
    propagate: bool
    has_handlers: bool


def settings() -> dict[str, Setting]:
    """Return the set-up of each logger that has been given one."""
    everything = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    loggers = [each for each in everything if isinstance(each, logging.Logger)]
    found = {
        each.name: Setting(each.level, each.propagate, bool(each.handlers)) for each in loggers
    }
    return {name: setting for name, setting in found.items() if setting != (0, True, False)}


class _AsJson(logging.Formatter):
    def __init__(self, logger: str) -> None:
        super().__init__()
        self.logger = logger

    def format(self, record: logging.LogRecord) -> str:
        super().format(record)  # This sets `message` and `exc_text`.
        fields = vars(record) | {"msg": record.message, "args": None, "exc_info": None}
        return json.dumps([self.logger, fields], default=str, skipkeys=True)


def send(path: Path, callers: dict[str, Setting]) -> None:
    """Set the child's loggers up as the caller's are, with the file in place of their handlers."""
    for name, setting in callers.items():
        logger = logging.getLogger(name)
        logger.setLevel(setting.level)
        logger.propagate = setting.propagate
        if setting.has_handlers:
            handler = logging.FileHandler(path, delay=True)
            handler.setFormatter(_AsJson(name))
            logger.handlers = [handler]


def receive(file: BinaryIO) -> None:
    """In the caller, handle the records that have arrived since the last call."""
    while (line := file.readline()).endswith(b"\n"):
        name, fields = json.loads(line)
        record = logging.makeLogRecord(fields)
        for handler in logging.getLogger(name).handlers:
            if record.levelno >= handler.level and record.levelno > logging.root.manager.disable:
                handler.handle(record)
    file.seek(-len(line), 1)  # Go back to the start of a line that is still being written.
