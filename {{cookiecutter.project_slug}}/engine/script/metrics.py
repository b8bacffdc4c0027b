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
_NOT_DIGITS = re.compile(r"(?<![\w.])(-(?=[\d.])|-?(nan|inf)\b)", re.IGNORECASE)
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)(: |$)")


class Output:
    """Reads one stream. A progress bar that is redrawn with the same value adds no point."""

    def __init__(self, sources: Mapping[str, Source], last_lines: deque[str]) -> None:
        self.patterns = {k: re.compile(v.pattern) for k, v in sources.items() if v.pattern}
        self.keys = {k: v.json_key for k, v in sources.items() if v.json_key and not v.path}
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.pending, self.shown, self.last_lines = "", "", last_lines
        self.own_lines: deque[str] = deque(maxlen=10)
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
                self.own_lines.append(self.shown[:300])
                self.last_lines.append(self.shown[-300:])
                self.shown, self.on_this_line = "", {}

    def last_words(self) -> str:
        """Return the line of a Python exception, if one is near the end, or else the last line."""
        lines = list(filter(_EXCEPTION.match, self.own_lines)) or self.own_lines
        return lines[-1] if lines else ""

    def matches(self, text: str) -> Found:
        for name, pattern in self.patterns.items():
            numbers = _numbers(pattern, text)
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


def _numbers(pattern: re.Pattern[str], text: str) -> list[str]:
    """Return the matches, with what a group such as ([\\d.]+) misses: nan, -0.5 and 1e-05."""
    if not (spans := [each.span(1) for each in pattern.finditer(text) if each[1]]):
        as_digits = _NOT_DIGITS.sub(lambda found: "00.0"[-len(found[0]) :], text)
        spans = [each.span(1) for each in pattern.finditer(as_digits) if each[1]]
    ends = [exponent.end() if (exponent := _EXPONENT.match(text, end)) else end for _, end in spans]
    return [text[start:end] for (start, _), end in zip(spans, ends, strict=True)]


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
        self.path, self.tail, self.keys = path, Tail(path), {name: key}
        self.tail.read(is_closed=True)
        self.changed_at, self.has_rows = self._changed_at(), False

    def _changed_at(self) -> int:
        return self.path.stat().st_mtime_ns if self.path.exists() else 0

    def read(self, is_closed: bool) -> Found:
        rows, _ = self.tail.read(is_closed)
        self.has_rows |= bool(rows)
        if is_closed and not self.has_rows and self._changed_at() != self.changed_at:
            rows, _ = Tail(self.path).read(is_closed)  # it was written again, and ends as before
        for row in rows:
            yield from in_json(row, self.keys)
