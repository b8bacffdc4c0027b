"""Standard output and error that show no secret, and never fail the work if a terminal goes."""

import contextlib
import errno
import io
import os
import sys
from typing import Any

from engine.config import secrets

UTF8: Any = {"encoding": "utf-8", "errors": "surrogateescape"}  # for results, whatever the locale
lost: list[OSError] = []  # why stdout did not take a result, unless its reader has simply gone


class _Forgiving(io.FileIO):
    def write(self, data: Any) -> int:
        try:
            plain = bytes(data)
            masked = secrets.masked_bytes(plain)
            if masked == plain:
                return super().write(data)
            while masked:
                masked = masked[super().write(masked) :]
            return len(plain)
        except OSError as error:
            if error.errno in (errno.EPIPE, errno.EIO, errno.EBADF):
                with open(os.devnull, "wb") as nowhere:  # for the programs that a task starts
                    os.dup2(nowhere.fileno(), self.fileno())
            elif self.fileno() == 1:
                lost[:] = [error]
            return memoryview(data).nbytes


def protect() -> None:
    """Make writes to stdout and stderr succeed, the task's own included. A notebook's stay."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:  # or a file of ours would land there
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    for descriptor, name in enumerate(["stdout", "stderr"], 1):
        if (old := getattr(sys, name)) is getattr(sys, f"__{name}__"):
            with contextlib.suppress(AttributeError, OSError):
                old.flush()
            raw = _Forgiving(descriptor, "w", closefd=False)
            coding: Any = UTF8 if descriptor == 1 else {"errors": "backslashreplace"}
            new = io.TextIOWrapper(io.BufferedWriter(raw), line_buffering=True, **coding)
            setattr(sys, name, new)
