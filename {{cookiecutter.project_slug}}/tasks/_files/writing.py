"""Files that are whole or unchanged, for tasks: the engine's own writer is not public."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a path to write, which then takes the place of `path`."""
    with tempfile.TemporaryDirectory(".partial", dir=path.parent) as folder:
        yield (partial := Path(folder, path.name))
        partial.replace(path)
