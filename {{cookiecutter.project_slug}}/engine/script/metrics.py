"""Finding a program's metrics in its output and in files of JSON lines."""

import ast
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
from engine.errors import InputError
from engine.script.config import Source
from engine.storage.curves import Tail

log = logging.getLogger(__name__)

Found = Iterator[tuple[str, float]]  # metrics' names, each with a new point
MAX_LINE = 100_000  # characters; of a longer line, only the end is read
_CONTROL = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b]*(\x07|\x1b\\)|[\x00\x0e\x0f]")
_EXPONENT = re.compile(r"[eE][-+]?\d+")
_NOT_DIGITS = re.compile(r"(?<![\w.])(-(?=[\d.])|-?(nan|inf)\b)", re.IGNORECASE)
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception)(: |$)")
_STACK_DUMP = re.compile(r'Extension modules: |(Current t|T)hread 0x|  File ".*", line \d+ in ')
_SPLIT = r"(?<![a-z])(train|val|eval|dev|test)(?:ing|id|idation|uation)?(?![a-z])"
_ENDINGS = {
    "prefix": r"(?:[a-z][\w/@.-]*|\b(?:train|val|test|best|top-?\d+) )$",
    "neighbours": r"[a-z][\w/@-]* ?$",
}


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
        self.first_seen: dict[tuple[str, str], tuple[str, str]] = {}

    def feed(self, data: bytes) -> Found:
        *parts, pending = re.split(r"([\r\n\x08]+)", self.pending + self.decoder.decode(data))
        self.pending = pending[-MAX_LINE:]
        for text, ending in zip(parts[::2], parts[1::2], strict=True):
            if text := _CONTROL.sub("", text):
                self.shown = text if text.strip() else self.shown
                yield from self.matches(text)
                yield from in_json(_object_in(text), self.keys) if self.keys else ()
            if "\n" in ending and self.shown:
                self.own_lines += [] if _STACK_DUMP.match(self.shown) else [self.shown[:300]]
                self.last_lines.append(self.shown[-300:])
                self.shown, self.on_this_line = "", {}

    def last_words(self) -> str:
        """Return the line of a Python exception, if one is near the end, or else the last line."""
        lines = list(filter(_EXCEPTION.match, self.own_lines)) or self.own_lines
        return lines[-1] if lines else ""

    def matches(self, text: str) -> Found:
        for name, pattern in self.patterns.items():
            found = _matches(pattern, text)
            self.refuse_two_metrics(name, text, found)
            numbers = [_number_at(each, text) for each in found]
            if not numbers or numbers == self.on_this_line.get(name):
                continue
            self.on_this_line[name] = numbers
            for number in numbers:
                try:
                    bare = re.sub(r"^[\w.]+\(", "", number)  # as in tensor(0.5)
                    yield name, float(bare.strip(" '\"").rstrip(".,;%)]}'\""))
                except ValueError:
                    if name not in self.warned:
                        log.warning(f"{name} has matched {number!r}, which is not a number.")
                    self.warned.add(name)

    def refuse_two_metrics(self, name: str, text: str, found: list[re.Match[str]]) -> None:
        """Raise if the words before a number show that it is of another metric than the first."""
        on_this_line: dict[tuple[str, str], tuple[str, str]] = {}
        for match in found:
            shown = text[max(0, match.start() - 30) : match.end()].strip()
            for kind, words in _labels(match, text).items():
                seen = on_this_line if kind == "neighbours" else self.first_seen
                first_words, first = seen.setdefault((name, kind), (words, shown))
                if words != first_words:
                    raise InputError(
                        f"script.metrics: the pattern of {name} matches two different metrics, in "
                        f"{first!r} and {shown!r}. Add the words that only one of them has, as in "
                        "'val_loss: (\\S+)'."
                    )


def _labels(match: re.Match[str], text: str) -> dict[str, str]:
    """Return what names a match: a prefix such as val_, the last split, and the nearest words."""
    before = _same_splits(text[max(0, match.start() - 200) : match.start()])
    inside = _same_splits(text[match.start() : match.start(1)])
    labels = {kind: "".join(re.findall(ending, before)) for kind, ending in _ENDINGS.items()}
    if not inside[:1].isalpha():  # The match does not continue a name.
        del labels["prefix"]
    labels["neighbours"] += re.sub(r"(?<![\w@])[\d.]+", "", inside)
    splits = re.findall(_SPLIT, before + inside)
    return labels | ({"split": splits[-1]} if splits else {})


def _same_splits(text: str) -> str:
    return re.sub(_SPLIT, lambda found: re.sub("eval|dev", "val", found[1]), text.lower())


def _matches(pattern: re.Pattern[str], text: str) -> list[re.Match[str]]:
    """Return the matches, with those that a group such as ([\\d.]+) misses: nan and -0.5."""
    if found := [each for each in pattern.finditer(text) if each[1]]:
        return found
    as_digits = _NOT_DIGITS.sub(lambda found: "00.0"[-len(found[0]) :], text)
    return [each for each in pattern.finditer(as_digits) if each[1]]


def _number_at(match: re.Match[str], text: str) -> str:
    """Return the group's text, with an exponent that it has left out."""
    exponent = _EXPONENT.match(text, match.end(1))
    return text[match.start(1) : exponent.end() if exponent else match.end(1)]


def _object_in(line: str) -> Any:
    """Return the JSON object or the Python dict in a line, perhaps amid a logger's words."""
    if not (brace := re.search(r"""\{\s*["']""", line)):
        return None
    with contextlib.suppress(ValueError, RecursionError):
        return json.JSONDecoder().raw_decode(line, brace.start())[0]
    for end in list(re.finditer("}", line))[:-4:-1]:
        with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
            return _printed(ast.parse(line[brace.start() : end.end()], mode="eval").body)
    return None


def _printed(node: ast.expr | None) -> Any:
    """Return a printed dict with texts as values. It may hold nan, np.float64(1) or tensor(1)."""
    if isinstance(node, ast.Dict):
        return {str(_printed(k)): _printed(v) for k, v in zip(node.keys, node.values, strict=True)}
    if isinstance(node, ast.Call) and node.args:
        return _printed(node.args[0])
    return node.value if isinstance(node, ast.Constant) else node and ast.unparse(node)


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
