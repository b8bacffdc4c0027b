"""Summing up all that a data set holds: its tensors, arrays and lists, and the files that it names.

Reading a few samples would miss a corrected label, and reading all of them would take an epoch.
Nothing here depends on where the data lies.
"""

import dataclasses
import functools
import os
import stat
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from engine.config.sections import Section
from engine.hardware.budget import MB
from engine.task.base import Run, Task
from engine.training.checkpoints import checksums

# These end the names of the parts that have rules of their own.
FLOATS, TIMES = " (floats)", " (file times)"
DEPTH = 6
MANY = 16  # The texts and numbers in a shorter list are settings, not data.
# Up to here files are read, and beyond it their times count.
MAX_FILES, MAX_BYTES = 20_000, 128 * MB
CACHES = (".npy", ".npz", ".pt", ".pth", ".pkl")
_CHUNK = 2**16
_CLOSED = (*checksums.NO_STATE, Task, Run, Section, nn.Module, set, frozenset)

Parts = dict[str, list[Any]]


def parts_of(splits: Mapping[str, Any]) -> Parts:
    """Return sums for each attribute that holds data. One that splits share goes by the first."""
    parts, seen = Parts(), set[int]()
    for split in [name for name in ("train", "val", "test") if name in splits]:
        for name, value, folders in _data_in(f"{split} set", splits[split], [], seen, DEPTH):
            parts |= _Sums(folders).of(name, value)
    return parts


def _data_in(
    name: str, value: Any, folders: list[str], seen: set[int], depth: int
) -> Iterator[tuple[str, Any, list[str]]]:
    """Yield the data inside an object, each with the folders that its file names may refer to."""
    if id(value) in seen or not depth or isinstance(value, _CLOSED):
        return
    if isinstance(value, str | PurePath):
        if len(str(value)) > 4096 or os.path.isfile(value):
            yield name, value, []
        return
    seen.add(id(value))
    is_container = isinstance(value, list | tuple | dict)
    is_table = hasattr(type(value), "to_numpy") or _is_arrow_table(value)
    is_array = is_table or isinstance(value, Tensor | np.ndarray)
    if is_array or (is_container and (len(value) >= MANY or depth == DEPTH)):
        yield name, value, folders
    elif is_container:
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _data_in(f"{name}[{key!r}]", item, folders, seen, depth - 1)
    else:
        fields = {key: each for (_, key), each in checksums.attributes_of({"": value}).items()}
        own = [
            str(v) for v in fields.values() if isinstance(v, str | PurePath) and os.path.isdir(v)
        ]
        for key, item in fields.items():
            yield from _data_in(f"{name}.{key}", item, own + folders, seen, depth - 1)


class _Sums:
    """Adds up one attribute: exactly, but for floats, which another machine may round otherwise."""

    def __init__(self, folders: list[str]) -> None:
        self.folders = folders
        self.exact, self.projection, self.squares, self.chunks = 0, 0.0, 0.0, 0
        self.texts: list[str] = []
        self.integers: list[int] = []
        self.numbers: list[float] = []
        self.small: dict[torch.dtype, list[Tensor]] = {}  # They are quicker to add up together.

    def of(self, name: str, value: Any) -> Parts:
        self._add(value, DEPTH)
        self._flush()
        self._add_tensor(torch.tensor(self.numbers, dtype=torch.float64))
        files = list(self._files())
        if not isinstance(value, PurePath) and not (isinstance(value, str) and files):
            # Of a path, only the file's name counts.
            names = (
                text if " " in text and not files else os.path.basename(text) for text in self.texts
            )
            self._add_bytes("\0".join(names).encode(errors="backslashreplace"))
        self._add_bytes(repr((self.integers, [status.st_size for _, status in files])).encode())
        parts = {f"{name}{FLOATS}": [self.projection, self.squares**0.5]} if self.chunks else {}
        if len(files) <= MAX_FILES and sum(status.st_size for _, status in files) <= MAX_BYTES:
            for path, _ in files:
                with open(path, "rb") as file:
                    self._add_bytes(file.read())
        else:  # In groups, which tell a copy of all the files from a change to some.
            times = [int(status.st_mtime) for _, status in files]
            groups = [times[first::MANY] for first in range(min(MANY, len(times)))]
            parts[f"{name}{TIMES}"] = [zlib.crc32(repr(group).encode()) for group in groups]
        return {name: [self.exact], **parts}

    def _add(self, value: Any, depth: int) -> None:
        if isinstance(value, int | np.integer):
            self.integers.append(int(value))
        elif isinstance(value, float | np.floating):
            self.numbers.append(float(value))
        elif isinstance(value, str | PurePath):
            self.texts.append(str(value))
        elif isinstance(value, Tensor):
            self._collect(value)
        elif isinstance(value, np.memmap) and value.filename:
            self.texts.append(str(value.filename))
        elif isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            for start in range(0, value.size, 64 * _CHUNK):  # A copy of it all might not fit.
                flat = value.reshape(-1) if value.flags.c_contiguous else value.flat
                self._collect(
                    torch.from_numpy(flat[start : start + 64 * _CHUNK].astype(value.dtype.name))
                )
        elif isinstance(value, bytes):
            self._add_bytes(value)
        elif depth and not isinstance(value, _CLOSED):
            for item in _items(value):
                self._add(item, depth - 1)

    def _collect(self, tensor: Tensor) -> None:
        if tensor.layout != torch.strided or tensor.is_nested or not tensor.is_cpu:
            return
        if tensor.numel() > 1024:
            self._add_tensor(tensor.detach())
            return
        alike = self.small.setdefault(tensor.dtype, [])
        alike.append(tensor.detach().flatten())
        if len(alike) == 4096:
            self._flush()

    def _flush(self) -> None:
        for alike in self.small.values():
            self._add_tensor(torch.cat(alike))
        self.small = {}

    def _add_tensor(self, tensor: Tensor) -> None:
        if tensor.is_quantized or tensor.is_complex():
            return
        rows = max(1, 64 * _CHUNK * len(tensor) // max(1, tensor.numel()))
        for block in tensor.split(rows) if tensor.numel() else ():
            flat = block.flatten().contiguous()
            if not flat.is_floating_point():
                self._add_bytes(flat.view(torch.uint8).numpy())
                continue
            for chunk in flat.split(_CHUNK):
                values = chunk.float().nan_to_num(1.5, 2.5, -2.5)
                # The logarithm keeps large features from hiding a column of labels. It is taken
                # in double precision, which rounds alike on all CPUs and is much faster on some.
                values = values.abs().double().log1p_().float().copysign_(values).double()
                self.chunks += 1
                # Each chunk has other weights, so order counts.
                start = self.chunks * 7919 % _CHUNK
                self.projection += float(values @ _weights()[start : start + len(values)])
                self.squares += float(values @ values)

    def _add_bytes(self, data: Any) -> None:
        self.exact = zlib.crc32(data, self.exact)

    def _files(self) -> Iterator[tuple[str, os.stat_result]]:
        """Yield the texts that name files. The first few show whether they do, and where."""
        for folder in [*self.folders, ""]:
            if any(_status(os.path.join(folder, text)) for text in self.texts[:MANY]):
                paths = (os.path.join(folder, text) for text in self.texts)
                yield from ((path, found) for path in paths if (found := _status(path)))
                return
        for folder in self.folders if len(self.texts) >= MANY else ():
            named = _with_stems(folder, set(self.texts))
            yield from ((path, found) for path in named if (found := _status(path)))


def _with_stems(folder: str, ids: set[str]) -> list[str]:
    """Return the files that are an id with a suffix, without any caches beside them."""
    names = sorted(name for name in os.listdir(folder) if os.path.splitext(name)[0] in ids)
    originals = [name for name in names if not name.endswith(CACHES)]
    return [os.path.join(folder, name) for name in originals or names]


def _status(path: str) -> os.stat_result | None:
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return None
    return status if stat.S_ISREG(status.st_mode) else None


def _items(value: Any) -> Iterable[Any]:
    if isinstance(value, list | tuple):
        return value
    if isinstance(value, Mapping):  # The keys of a short one are only the names of its fields.
        return [*value, *value.values()] if len(value) >= MANY else value.values()
    if hasattr(type(value), "getbands"):  # A PIL image that has a file may not have read it yet.
        return [getattr(value, "filename", "") or value.tobytes()]
    if _is_arrow_table(value):
        return value.columns if value.nbytes <= MAX_BYTES else ()
    if isinstance(value, np.ndarray):
        return value.flatten().tolist() if value.dtype.kind in "OSU" else ()
    if hasattr(type(value), "to_numpy"):  # a table of pandas or polars, or one of its columns
        return (
            [value[key] for key in value.columns]
            if hasattr(value, "columns")
            else [value.to_numpy()]
        )
    if hasattr(type(value), "to_dict"):  # as PyG's Data
        return [each for _, each in sorted(value.to_dict().items(), key=lambda pair: str(pair[0]))]
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name) for field in dataclasses.fields(value)]
    return list(getattr(value, "__dict__", {}).values())


def _is_arrow_table(value: Any) -> bool:
    return type(value).__module__ == "pyarrow.lib" and hasattr(value, "column_names")


@functools.cache
def _weights() -> Tensor:
    """Return numbers of either sign, from 1 to 2 in size. Every NumPy gives the same ones."""
    draws = np.random.RandomState(0).uniform(-1, 1, 2 * _CHUNK)
    return torch.from_numpy(draws + np.sign(draws))
