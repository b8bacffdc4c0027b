"""Files that are either whole or unchanged, whenever the writer dies."""

import contextlib
import json
import math
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from engine.errors import InputError, RunError, refuse_newer
from engine.storage import locks


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Guard a write: the folder must still be ours, and a failure gets a message with its cause."""
    locks.verify()
    try:
        yield
    except (OSError, RuntimeError) as error:
        locks.verify()
        # torch.save hides the OSError behind a RuntimeError of its own.
        cause = error if isinstance(error, OSError) else error.__context__
        if not isinstance(cause, OSError):
            raise
        # The cause may lie in another file, as in one that is to be copied.
        other = "" if path.name in str(cause.filename or path) else f" ({cause.filename})"
        raise RunError(f"Cannot write {path}: {cause.strerror or cause}{other}.") from None


@contextlib.contextmanager
def atomic_write(path: Path) -> Iterator[Path]:
    """Give a path to write, which replaces `path` after the block, once it is on the disk."""
    path = Path(path)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:12]}.partial")
    try:
        with writing(path):
            yield partial
            with partial.open("r+b") as file:
                os.fsync(file.fileno())
            locks.verify()
            partial.replace(path)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as partial:
        partial.write_bytes(text.encode(errors="backslashreplace"))


def to_json(data: Any, indent: int | None = None) -> str:
    """Return strict JSON, in which NaN and infinity become null."""
    return json.dumps(_finite(data), indent=indent, ensure_ascii=False)


def _finite(data: Any) -> Any:
    if isinstance(data, dict):
        return {key: _finite(value) for key, value in data.items()}
    return None if isinstance(data, float) and not math.isfinite(data) else data


def write_record(path: Path, record: dict[str, Any]) -> None:
    write_text(path, to_json(record, indent=2) + "\n")


def read_record(path: Path, supported_version: int) -> dict[str, Any]:
    """Read a JSON object that we wrote, or return an empty one if there is no such file."""
    try:
        record: dict[str, Any] = json.loads(path.read_bytes())
        version = record["format_version"]
    except (FileNotFoundError, NotADirectoryError):
        return {}
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{path} is damaged. Restore it from a copy.") from None
    refuse_newer(version, supported_version, path)
    return record


def size(path: Path) -> int:
    with contextlib.suppress(OSError):
        return path.stat().st_size
    return 0


def tail(path: Path, lines: int) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:
        file.seek(max(0, path.stat().st_size - 200 * lines))
        return "\n".join(file.read().decode(errors="replace").strip().splitlines()[-lines:])
    return ""
