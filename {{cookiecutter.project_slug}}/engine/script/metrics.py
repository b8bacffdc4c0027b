"""Finding a program's metrics in its output and in files of JSON lines."""

import codecs
import contextlib
import json
import logging
import re
from collections import deque
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from engine.config.changes import flatten
from engine.script.config import Source
from engine.storage.curves import Tail

log = logging.getLogger(__name__)

Found = Iterator[tuple[str, float]]  # metrics' names, each with a new point
MAX_LINE = 100_000  # characters; of a longer line, only the end is read
_CONTROL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(\x07|\x1b\\)|[\x00\x0e\x0f]")
_EXPONENT = re.compile(r"[eE][-+]?\d+")


class Output:
    """Reads one stream. A progress bar that is redrawn with the same value adds no point."""

    def __init__(self, sources: Mapping[str, Source], last_lines: deque[str]) -> None:
        self.patterns = {k: re.compile(v.pattern) for k, v in sources.items() if v.pattern}
        self.keys = {k: v.json_key for k, v in sources.items() if v.json_key and not v.path}
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.pending, self.shown, self.last_line, self.last_lines = "", "", "", last_lines
        self.on_this_line: dict[str, list[str]] = {}
        self.warned: set[str] = set()

    def feed(self, data: bytes) -> Found:
        *parts, pending = re.split(r"([\r\n\x08]+)", self.pending + self.decoder.decode(data))
        self.pending = pending[-MAX_LINE:]
        for text, ending in zip(parts[::2], parts[1::2], strict=True):
            if text := _CONTROL.sub("", text):
                self.shown = text if text.strip() else self.shown
                yield from self.matches(text)
                yield from in_json(_object_in(text), self.keys) if self.keys else ()
            if "\n" in ending and self.shown:
                self.last_line = self.shown[-300:]
                self.last_lines.append(self.last_line)
                self.shown, self.on_this_line = "", {}

    def matches(self, text: str) -> Found:
        for name, pattern in self.patterns.items():
            numbers = [_whole_number(each) for each in pattern.finditer(text) if each[1]]
            if not numbers or numbers == self.on_this_line.get(name):
                continue
            self.on_this_line[name] = numbers
            for number in numbers:
                try:
                    yield name, float(number.strip().rstrip(".,;%)]}"))
                except ValueError:
                    if name not in self.warned:
                        log.warning(f"{name} has matched {number!r}, which is not a number.")
                    self.warned.add(name)


def _whole_number(match: re.Match[str]) -> str:
    """Add the exponent that a group such as ([\\d.]+) leaves out of 1e-05."""
    exponent = _EXPONENT.match(match.string, match.end(1))
    return match[1] + (exponent[0] if exponent else "")


def _object_in(line: str) -> Any:
    """Return the JSON object in a line, perhaps after a logger's prefix."""
    for brace in list(re.finditer(r'\{\s*"', line))[:1]:
        with contextlib.suppress(ValueError, RecursionError):
            return json.JSONDecoder().raw_decode(line, brace.start())[0]
    return None


def in_json(row: Any, keys: Mapping[str, str]) -> Found:
    flat = flatten(row) if isinstance(row, dict) else {}
    for name, key in keys.items():
        with contextlib.suppress(KeyError, TypeError, ValueError):
            yield name, float(flat[key])


class JsonFile:
    """Follows a file of JSON lines, from where it ends before the program starts."""

    def __init__(self, path: Path, name: str, key: str) -> None:
        self.tail, self.keys = Tail(path), {name: key}
        self.tail.read()

    def read(self) -> Found:
        for row in self.tail.read()[0]:
            yield from in_json(row, self.keys)
