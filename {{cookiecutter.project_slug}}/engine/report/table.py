"""The columns of a comparison, and choosing and ordering its rows."""

import datetime
import json
import math
import operator
import re
import time
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, TypeGuard

from engine.config.direction import natural_mode
from engine.config.syntax import scalar
from engine.errors import InputError, did_you_mean
from engine.report.entries import Entry, differing_keys

FACTS: tuple[str, ...] = ("name", "folder", "tags", "status", "age", "count", "code", "error")
FACTS += ("seconds", "peak_memory_mb", "parent", "progress", "time_left", "confirms")
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_ORDERINGS = {"<=": operator.le, ">=": operator.ge, "<": operator.lt, ">": operator.gt}


def value(entry: Entry, column: str) -> Any:
    """Return what an entry has in a column, or None."""
    match column:
        case "folder":
            return str(entry.path)
        case "age":
            return entry.started and max(0, round(time.time() - entry.started))
        case "time_left":
            return entry.seconds_left and max(0, round(entry.seconds_left))
        case "parent":
            parent = entry.parent
            return f"{Path(parent['run']).name} at step {parent['step']}" if parent else None
        case "count":
            return len(entry.members) or (1 if entry.status == "completed" else None)
        case "error":
            return entry.error.partition("\n")[0][:500] or None
    if column in FACTS:
        return getattr(entry, column)
    return entry.metrics.get(column, entry.config.get(column))


def text(entry: Entry, column: str) -> str:
    """Return a cell as people read it. Only measured and sampled numbers are rounded."""
    if (found := value(entry, column)) is None:
        return "null" if column in entry.config else ""
    if column == "age":
        unit = next(unit for unit, size in _UNITS.items() if found >= size or size == 1)
        return f"{found // _UNITS[unit]}{unit}"
    if column == "time_left":
        return str(datetime.timedelta(seconds=found))
    if column == "tags":
        return ", ".join(map(str, found))
    if column in entry.config:
        return setting(found)
    if column in entry.spreads:
        return _with_spread(found, entry.spreads[column])
    return measured(found) if isinstance(found, float) else str(found)


def measured(number: float, digits: int = 4) -> str:
    return f"{number:.0f}" if 10**digits <= abs(number) < 1e9 else f"{number:.{digits}g}"


def _with_spread(mean: float, spread: float) -> str:
    """Give both numbers the same decimals, as papers do, where that shows the spread."""
    decimals = max(0, 3 - math.floor(math.log10(max(abs(mean), spread) or 1)))
    if decimals > 6 or abs(mean) >= 1e9 or 0 < spread < 10**-decimals:
        return f"{measured(mean)} ± {measured(spread, 2)}"
    return f"{mean:.{decimals}f} ± {spread:.{decimals}f}"


def setting(given: Any) -> str:
    """Return a config's value as it would be typed, but a sampled number to four digits."""
    if isinstance(given, float):
        is_sampled = float(f"{given:.10g}") != given
        return measured(given) if is_sampled else f"{given:.10g}"
    return given if isinstance(given, str) else json.dumps(given, ensure_ascii=False, default=str)


def metrics_of(entries: Sequence[Entry]) -> list[str]:
    """Return the metrics' names: those that select, then validation, test and the rest."""
    selecting = {entry.select.metric for entry in entries}
    names = dict.fromkeys(name for entry in entries for name in entry.metrics)
    return sorted(
        names, key=lambda x: (x not in selecting, not x.startswith("val/"), not is_test(x))
    )


def is_test(metric: str) -> bool:
    """Tell whether a name has the word test, as in `test/loss` or `Acc_test`. page.js agrees."""
    return bool(re.search(r"(?i)(?<![a-z])test(?![a-z])", metric))


def default_columns(entries: Sequence[Entry]) -> list[str]:
    wanted = {
        "folder": any(entry.config.get("tracking.name") for entry in entries),
        "count": any(entry.members[1:] for entry in entries),
    }
    columns = ["name", "folder", "tags", "status", "progress", "time_left", "age", "parent"]
    columns += ["confirms", "count"]
    columns += [*metrics_of(entries), *differing_keys(entries), "code", "error"]
    return [x for x in dict.fromkeys(columns) if wanted.get(x, any(text(e, x) for e in entries))]


def matching(entries: Sequence[Entry], pattern: str, flag: str) -> list[str]:
    """Return the columns that a name or a pattern such as `val/*` stands for, hidden ones too."""
    keys = (key for entry in entries for key in entry.config)
    known = dict.fromkeys([*FACTS, *metrics_of(entries), *keys])
    if pattern in known:
        return [pattern]
    if not (found := [name for name in known if fnmatchcase(name, pattern)]):
        raise InputError(f"{flag}: no run has {pattern}.{did_you_mean(pattern, known)}")
    return found


def one_column(entries: Sequence[Entry], name: str, flag: str) -> str:
    column, *others = matching(entries, name, flag)
    if others:
        raise InputError(f"{flag} takes one column, and {name} fits {column} and {others[0]}.")
    return column


def filtered(entries: Sequence[Entry], conditions: Sequence[str]) -> list[Entry]:
    """Return the entries that meet all conditions, such as `optim.lr<0.01` or `name=big*`."""
    kept = list(entries)
    for condition in conditions:
        if not (parts := re.fullmatch(r"(.+?)\s*(<=|>=|!=|==?|<|>)\s*(.*)", condition.strip())):
            raise InputError(
                f"--where {condition}: write a column, one of = != < <= > >=, and a value. "
                "A shell needs quotes around it, as in --where 'optim.lr<0.01'."
            )
        column = one_column(entries, parts[1], "--where")
        kept = [entry for entry in kept if _meets(entry, column, parts[2], parts[3])]
    return kept


def _meets(entry: Entry, column: str, relation: str, wanted: str) -> bool:
    found, typed = value(entry, column), scalar(wanted)
    if column == "age":
        if not (age := re.fullmatch(r"(\d+\.?\d*)([dhms])", wanted)):
            raise InputError(f"--where age{relation}{wanted}: write an age as 2d, 3h, 10m or 30s.")
        typed = float(age[1]) * _UNITS[age[2]]
    if relation in _ORDERINGS:
        if not is_number(typed):
            raise InputError(f"--where {column}{relation}{wanted}: {wanted!r} is not a number.")
        return is_number(found) and _ORDERINGS[relation](found, typed)
    if column == "tags":
        is_equal = any(tag == wanted or fnmatchcase(tag, wanted) for tag in found)
    elif isinstance(found, str):
        is_equal = found == wanted or fnmatchcase(found, wanted)
    else:  # a number also counts as it is shown, and a list with any spacing
        is_equal = found == typed or text(entry, column).replace(" ", "") == wanted.replace(" ", "")
    return is_equal != (relation == "!=")


def is_number(given: Any) -> TypeGuard[float]:
    return type(given) in (int, float) and not math.isnan(given)


def is_maximised(entries: Sequence[Entry], column: str) -> bool:
    modes = {entry.select.metric.partition("/")[2]: entry.select.mode for entry in entries}
    is_metric = any(column in entry.metrics for entry in entries)
    return is_metric and modes.get(column.partition("/")[2], natural_mode(column)) == "max"


def in_order(entries: Sequence[Entry], column: str, is_descending: bool) -> list[Entry]:
    """Sort by a column, with the empty cells last."""

    def order(entry: Entry) -> tuple[bool, Any]:
        found = value(entry, column)
        return (False, found) if is_number(found) else (True, _naturally(text(entry, column)))

    filled = [entry for entry in entries if text(entry, column) not in ("", "nan")]
    empty = [entry for entry in entries if text(entry, column) in ("", "nan")]
    return [*sorted(filled, key=order, reverse=is_descending), *empty]


def _naturally(name: str) -> list[str]:
    """Return a key by which `run 9` comes before `run 10`."""
    return [part.zfill(40) if part.isdigit() else part for part in re.split(r"(\d+)", name.lower())]
