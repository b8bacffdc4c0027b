"""Files that are whole or unchanged, for tasks: the engine's own writer is not public."""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, which then takes the place of `path`."""
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")  # a resume removes these
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
