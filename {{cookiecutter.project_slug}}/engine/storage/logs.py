"""Log lines of the engine and the tasks: on stderr, and in a run's train.log."""

import contextlib
import logging
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from engine.config import secrets
from engine.storage import files

_LOGGERS = [logging.getLogger(name) for name in ("engine", "tasks", "recipes")]


class _Lines(logging.Handler):
    """Looks up sys.stderr for each line, because a progress bar replaces it while it shows."""

    def __init__(self, file: BinaryIO | None = None) -> None:
        super().__init__()
        self.file = file

    def emit(self, record: logging.LogRecord) -> None:
        text = ("Warning: " if record.levelno == logging.WARNING else "") + self.format(record)
        text = secrets.masked_text(text)
        with contextlib.suppress(OSError):  # a full disk or a closed terminal must not end a run
            if self.file:
                self.file.write(f"{text}\n".encode(errors="backslashreplace"))
            elif record.levelno < logging.CRITICAL:
                print(text, file=sys.stderr, flush=True)


def log_to_stderr(level: int = logging.INFO) -> None:
    for logger in _LOGGERS:
        logger.handlers, logger.propagate = [_Lines()], False
        logger.setLevel(level)


@contextlib.contextmanager
def log_to_file(path: Path) -> Iterator[None]:
    """Log to a file too. CRITICAL lines go there alone, since stderr gets those errors at exit."""
    with files.writing(path):
        file = path.open("ab", buffering=0)  # it stays with its folder, wherever that is moved
    handler, is_stderr = _Lines(file), os.path.sameopenfile(file.fileno(), 2)  # as in a trial
    for logger in [] if is_stderr else _LOGGERS:
        logger.addHandler(handler)
    try:
        yield
    finally:
        for logger in _LOGGERS:
            logger.removeHandler(handler)
        file.close()
