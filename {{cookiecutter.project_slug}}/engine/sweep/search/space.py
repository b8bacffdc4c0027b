"""The SPACE forms: `a,b`, `choice()`, `range()`, `interval()`, `tag(log, ...)` and `int(...)`.

A value stays text, as if typed after `KEY=`, so the config decides what it means.
"""

import math
import random
import re
from dataclasses import dataclass, replace
from decimal import Decimal

from engine.config.syntax import parse_value, scalar
from engine.errors import did_you_mean

FORMS = ("choice", "range", "interval", "tag", "int")


@dataclass(frozen=True)
class Choice:
    values: tuple[str, ...]

    @property
    def count(self) -> int:
        return len(self.values)

    def at(self, index: int) -> str:
        return self.values[index]

    def draw(self, rng: random.Random) -> str:
        return rng.choice(self.values)

    def bounds(self) -> tuple[str, ...]:
        return self.values

    def find(self, text: str) -> str | None:
        """Return this dimension's own spelling of a value, or None if it lacks that value."""
        if text in self.values:
            return text
        return next((each for each in self.values if _value(each) == _value(text)), None)


@dataclass(frozen=True)
class Range:
    """Steps through decimals, so that range(0.1, 0.4, 0.1) is 0.1, 0.2, 0.3 exactly."""

    start: Decimal
    step: Decimal
    count: int
    log: bool = False  # only for int(interval(...)), which is the range of its whole numbers
    is_interval: bool = False

    def at(self, index: int) -> str:
        return f"{self.start + index * self.step:f}"

    def draw(self, rng: random.Random) -> str:
        if not self.log:
            return self.at(rng.randrange(self.count))
        low = int(self.start)
        drawn = int(float(Interval(low, low + self.count, log=True).draw(rng)))
        return self.at(min(drawn - low, self.count - 1))

    def bounds(self) -> tuple[str, ...]:
        return self.at(0), self.at(self.count - 1)

    def find(self, text: str) -> str | None:
        if not _is_number(text):
            return None
        index = (Decimal(text) - self.start) / self.step
        return self.at(int(index)) if index == int(index) and 0 <= index < self.count else None


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    log: bool = False
    count = None

    def draw(self, rng: random.Random) -> str:
        if not self.log:
            return repr(rng.uniform(self.low, self.high))
        value = math.exp(rng.uniform(math.log(self.low), math.log(self.high)))
        return repr(min(max(value, self.low), self.high))

    def bounds(self) -> tuple[str, ...]:
        return repr(self.low), repr(self.high)

    def find(self, text: str) -> str | None:
        return text if _is_number(text) and self.low <= float(text) <= self.high else None


Dimension = Choice | Range | Interval


def lacking(new: Dimension, old: Dimension) -> str | None:
    """Name something of the old dimension that the new one lacks, if there is anything."""
    if isinstance(old, Interval) and not isinstance(new, Interval):
        return f"the numbers from {old.low:g} to {old.high:g}"
    values = old.bounds()
    if isinstance(old, Range):  # It is evenly spaced, so its first two steps tell for the rest.
        enough = new.count + 1 if isinstance(new, Choice) else 2
        values += tuple(map(old.at, range(min(old.count, enough))))
    return next((text for text in values if new.find(text) is None), None)


def _value(text: str) -> tuple[object, bool]:
    """Return what is equal for 0.01 and 1e-2, but not for 1 and true."""
    value = parse_value(text).data()
    return value, isinstance(value, bool)


def _is_number(text: str) -> bool:
    value = scalar(text)
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def parse_space(text: str) -> Dimension | None:
    """Parse a SPACE, or return None for one plain value. A bad form raises ValueError."""
    items = _split(text)
    if len(items) > 1:
        return _choice(items)
    call = re.fullmatch(r"(\w+)\s*\((.*)\)", items[0], re.DOTALL)
    if not call:
        return None
    name, arguments = call[1], _split(call[2])
    if name == "choice":
        return _choice(arguments)
    if name == "range":
        return _range(_numbers(arguments))
    if name == "interval":
        bounds = [float(number) for number in _numbers(arguments)]
        if len(bounds) != 2 or bounds[0] >= bounds[1]:
            raise ValueError("interval takes a low and then a higher number")
        return Interval(bounds[0], bounds[1])
    if name in FORMS:
        return _modified(name, arguments[:-1], parse_space(arguments[-1]))
    raise ValueError(
        f"{name}() is not one of {', '.join(FORMS)}; quote it if it is a value."
        + did_you_mean(name, FORMS)
    )


def _modified(name: str, tags: list[str], inner: Dimension | None) -> Dimension:
    if name == "int" and not tags and isinstance(inner, Interval):
        low, high = math.ceil(inner.low), math.floor(inner.high)
        if low > high:
            raise ValueError("there is no whole number in it")
        return Range(Decimal(low), Decimal(1), high - low + 1, inner.log, is_interval=True)
    is_interval = isinstance(inner, Interval) or (isinstance(inner, Range) and inner.is_interval)
    if name == "tag" and tags == ["log"] and is_interval and isinstance(inner, Interval | Range):
        if float(inner.bounds()[0]) <= 0:
            raise ValueError("a log interval must lie above 0")
        return replace(inner, log=True)
    raise ValueError("write int(interval(low, high)) or tag(log, interval(low, high))")


def _choice(values: list[str]) -> Choice:
    if not all(values):
        raise ValueError("a value is empty")
    return Choice(tuple(dict.fromkeys(values)))


def _range(numbers: list[Decimal]) -> Range:
    if len(numbers) > 3:
        raise ValueError("range takes a start, an end and a step")
    start, end = numbers[:2] if numbers[1:] else (Decimal(0), numbers[0])
    step = numbers[2] if numbers[2:] else Decimal(1)
    if not step or (count := math.ceil((end - start) / step)) < 1:
        raise ValueError("the range is empty; its end is excluded")
    return Range(start, step, count)


def _numbers(arguments: list[str]) -> list[Decimal]:
    texts = [*arguments[:2], *(re.sub(r"^step\s*=\s*", "", each) for each in arguments[2:])]
    for text in texts:
        if not _is_number(text):
            raise ValueError(f"{text!r} is not a finite number")
    return [Decimal(text) for text in texts]


def _split(text: str) -> list[str]:
    """Split at the commas that are outside all brackets and quotes."""
    items, depth = [""], 0
    # A quote counts only at the start of a value, so `it's` is a plain word.
    quoted = r"""(?<![^,(\[{:\s])(?:'(?:[^']|'')*'|"(?:[^"\\]|\\.)*")"""
    for token in re.findall(f"{quoted}|.", text, re.DOTALL):
        depth += (token in ("(", "[", "{")) - (token in (")", "]", "}"))
        if not 0 <= depth <= 32:
            break
        if token == "," and not depth:
            items.append("")
        else:
            items[-1] += token
    if depth:
        raise ValueError("its brackets do not match")
    return [item.strip() for item in items]
