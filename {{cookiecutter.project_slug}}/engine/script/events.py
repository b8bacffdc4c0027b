"""Following a scalar in the TensorBoard event files that a program writes."""

import contextlib
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil

from engine.errors import InputError
from engine.script.metrics import Found

_FRAME = struct.Struct("<Q4x")  # a record's length and checksum; another checksum follows its data


class EventFiles:
    """Reads the files that appear under a folder after the program has started.

    Other trials may write to a shared folder too. There, only a file whose name has the id of one
    of the program's processes counts, as torch's and TensorFlow's names do.
    """

    def __init__(self, folder: Path, name: str, tag: str, is_shared: bool) -> None:
        self.folder, self.name, self.tag, self.is_shared = folder, name, tag, is_shared
        self.seen = set(self.files())
        self.offsets: dict[Path, int] = {}
        self.pids: set[int] = set()  # of the program
        self.found_in: Path | None = None

    def files(self) -> list[Path]:
        with contextlib.suppress(OSError):  # a folder has just been removed
            return sorted(self.folder.rglob("*.tfevents.*"))
        return []

    def is_ours(self, path: Path) -> bool:
        if not self.is_shared:
            return True
        pids = self.pids | {each.pid for each in psutil.Process().children(recursive=True)}
        writer = re.search(r"\.(\d+)\.\d+(\D.*)?$", path.name.partition("tfevents.")[2])
        return writer is not None and int(writer[1]) in pids

    def read(self) -> Found:
        new = [path for path in self.files() if path not in self.seen]
        self.seen.update(new)
        self.offsets |= dict.fromkeys(filter(self.is_ours, new), 0)
        for path in self.offsets:
            for value in (v for event in self.new_events(path) for v in event.summary.value):
                if value.tag == self.tag:
                    self.refuse_second_folder(path.parent)
                    yield self.name, _number(value)

    def new_events(self, path: Path) -> Iterator[Any]:
        """Yield whole records. TensorBoard's own reader would import TensorFlow if it could."""
        from tensorboard.compat.proto.event_pb2 import Event

        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            file.seek(self.offsets[path])
            while len(frame := file.read(_FRAME.size)) == _FRAME.size:
                (length,) = _FRAME.unpack(frame)
                if len(record := file.read(length + 4)) < length + 4:
                    break
                self.offsets[path] = file.tell()
                yield Event.FromString(record[:length])

    def refuse_second_folder(self, folder: Path) -> None:
        if (first := self.found_in or folder) != folder:
            raise InputError(
                f"The tag {self.tag} is in both {first} and {folder}. Choose one with the path of "
                f"{self.name} in script.metrics."
            )
        self.found_in = folder


def _number(value: Any) -> float:
    if not value.HasField("tensor"):
        return float(value.simple_value)
    from tensorboard.util.tensor_util import make_ndarray

    return float(make_ndarray(value.tensor).item())
