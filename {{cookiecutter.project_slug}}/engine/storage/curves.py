"""A run's curves: metrics.jsonl and media/ are the record, and tensorboard/ is a view of them."""

import contextlib
import io
import json
import math
import os
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from engine.storage import files, locks, media

Row = dict[str, Any]
_SUFFIX = ".engine"


def read_rows(run_dir: Path) -> list[Row]:
    try:
        return _parsed((run_dir / "metrics.jsonl").read_bytes().splitlines())
    except FileNotFoundError:
        return []


def _parsed(lines: list[bytes]) -> list[Row]:
    rows = []
    for line in lines:
        with contextlib.suppress(ValueError):  # a kill can cut the last line short
            rows.append(json.loads(line))
    return rows


class Tail:
    """Follows a growing file of JSON lines, and reads each row once."""

    def __init__(self, path: Path) -> None:
        self.path, self.inode, self.offset, self.last_line = path, 0, 0, b""

    def read(self, is_closed: bool = False) -> tuple[list[Row], bool]:
        """Return the new rows, and whether they start over because the file has been rewritten.

        A last line without a line break waits, unless the writer `is_closed`.
        """
        try:
            file = self.path.open("rb")
        except FileNotFoundError:
            return [], False
        with file:
            inode = os.fstat(file.fileno()).st_ino
            file.seek(self.offset - len(self.last_line))
            if is_new := inode != self.inode or file.read(len(self.last_line)) != self.last_line:
                self.inode, self.offset, self.last_line = inode, file.seek(0), b""
            lines = [line for line in file if is_closed or line.endswith(b"\n")]
        if lines:
            self.offset, self.last_line = self.offset + sum(map(len, lines)), lines[-1]
        return _parsed(lines), is_new


def _do_nothing() -> None:
    pass


class Curves:
    def __init__(self, run_dir: Path, is_writer: bool = True) -> None:
        self.on_write: Callable[[], None] = _do_nothing
        self.run_dir, self.path = run_dir, run_dir / "metrics.jsonl"
        self.writer_pid = os.getpid() if is_writer else None  # neither other ranks nor forks write
        self.events: Path | None = None
        self.earlier_steps: dict[str, int] = {}  # how far an earlier attempt took each curve
        self.rows = self.last_step = 0

    @property
    def is_writer(self) -> bool:
        return self.writer_pid == os.getpid()

    @contextlib.contextmanager
    def muted(self, muting: bool = True) -> Iterator[None]:
        """Write nothing during the block."""
        pid, self.writer_pid = self.writer_pid, None if muting else self.writer_pid
        try:
            yield
        finally:
            self.writer_pid = pid

    def clear(self) -> None:
        """Remove all rows and media."""
        self.rewind([], step=-1)

    def rewind(self, rows: list[Row], step: float = math.inf) -> None:
        """Keep these rows, and the media up to a step. A resumed run logs the rest again."""
        if self.is_writer:
            for path in media.logged(self.run_dir):
                if media.step_of(path) > step:
                    with files.writing(path):
                        path.unlink()
            self._rewrite(rows)

    def _rewrite(self, rows: list[Row]) -> None:
        files.write_text(self.path, "".join(files.to_json(row) + "\n" for row in rows))
        folder = self.run_dir / "tensorboard"
        with files.writing(folder):
            folder.mkdir(exist_ok=True)
            for old in folder.glob(f"*{_SUFFIX}"):
                old.unlink()
        self.events = folder / f"events.out.tfevents.{time.time():.0f}.{os.getpid()}{_SUFFIX}"
        _append(self.events, _tensorboard_records(rows, media.logged(self.run_dir), first=True))
        self.rows = len(rows)

    def append(self, row: Row) -> None:
        """Add a row. Without a `rewind`, an earlier attempt's curves are kept up to its step."""
        if not self.is_writer:
            return
        self._open()
        if again := {n for n in row if self.earlier_steps.pop(n, -math.inf) >= row["step"]}:
            rows = [
                {k: v for k, v in old.items() if k not in again or old["step"] < row["step"]}
                for old in read_rows(self.run_dir)
            ]
            self._rewrite(list(filter(scalars, rows)))
        assert self.events
        _append(self.path, (files.to_json(row) + "\n").encode())
        _append(self.events, _tensorboard_records([row], []))
        self.rows, self.last_step = self.rows + 1, row["step"]
        self.on_write()

    def add_media(self, name: str, step: int, suffix: str, content: bytes) -> None:
        """Save an image or a text in media/, and show it in TensorBoard."""
        if self.is_writer:
            self._open()
            assert self.events
            if path := media.save(self.run_dir, name, step, suffix, content):
                _append(self.events, _tensorboard_records([], [path]))

    def _open(self) -> None:
        if self.events is None:
            self._rewrite(rows := read_rows(self.run_dir))
            for old in sorted(rows, key=lambda old: old["step"]):
                self.earlier_steps |= dict.fromkeys(scalars(old), int(old["step"]))

    def sync(self) -> None:
        """Flush the curves to disk, so that a power cut cannot leave a checkpoint ahead of them."""
        with files.writing(self.path), self.path.open("ab") as file:
            os.fsync(file.fileno())
        self.on_write()


def _append(path: Path, data: bytes) -> None:
    with files.writing(path), path.open("ab") as file:
        locks.verify()  # we may have been suspended just before it was opened
        file.write(data)


def _tensorboard_records(rows: list[Row], paths: list[Path], first: bool = False) -> bytes:
    """Encode rows as events. SummaryWriter's thread would hang on a full disk, and lose some."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.record_writer import RecordWriter

    events = []
    if first:  # START at step 0 makes an open TensorBoard drop what it has shown
        events.append(Event(file_version="brain.Event:2"))
        events.append(Event(step=0, session_log=SessionLog(status=SessionLog.START)))
    for row in rows:
        events.append(Event(step=row["step"]))
        for name, value in scalars(row).items():
            events[-1].summary.value.add(tag=name, simple_value=value)
    for path in paths:
        events.append(Event(step=media.step_of(path), summary={"value": [media.summary(path)]}))
    records = io.BytesIO()
    for event in events:
        event.wall_time = time.time()
        RecordWriter(records).write(event.SerializeToString())
    return records.getvalue()


def scalars(row: Mapping[str, Any]) -> dict[str, float]:
    """Return a row's metrics. The null that JSON has for NaN becomes NaN again."""
    metrics = {name: value for name, value in row.items() if name not in ("step", "epoch")}
    return {name: math.nan if value is None else value for name, value in metrics.items()}


def curve_of(rows: list[Row], metric: str) -> dict[int, float]:
    """Return a metric by epoch, or else by step. Steps differ with the batch size."""
    rows = [row for row in rows if metric in row]
    return {row["epoch" if "epoch" in row else "step"]: scalars(row)[metric] for row in rows}
