"""Carrying a child's log records to its caller's handlers, through a file."""

import json
import logging
from pathlib import Path
from typing import Any, BinaryIO


def levels() -> dict[str, int]:
    """Return the level of each logger that has one."""
    loggers = [logging.root, *logging.root.manager.loggerDict.copy().values()]
    return {each.name: each.level for each in loggers if isinstance(each, logging.Logger)}


class _AsJson(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        super().format(record)  # sets `message` and `exc_text`
        fields = vars(record) | {"msg": record.message, "args": None, "exc_info": None}
        return json.dumps(fields, default=str, skipkeys=True)


def send(path: Path, callers_levels: dict[str, int]) -> None:
    """In the child, write each record to the file, until the child configures its own logging."""
    for name, level in callers_levels.items():
        if level or name == "root":
            logging.getLogger(name).setLevel(level)
    handler, basic_config = logging.FileHandler(path), logging.basicConfig
    handler.setFormatter(_AsJson())
    logging.root.addHandler(handler)

    def configure(**options: Any) -> None:
        logging.root.removeHandler(handler)  # or basicConfig would do nothing
        basic_config(**options)

    logging.basicConfig = configure


def receive(file: BinaryIO) -> None:
    """In the caller, handle the records that have arrived since the last call."""
    while (line := file.readline()).endswith(b"\n"):
        record = logging.makeLogRecord(json.loads(line))
        if record.levelno > logging.root.manager.disable:
            logging.getLogger(record.name).handle(record)
    file.seek(-len(line), 1)  # back to the start of a line that is still being written
