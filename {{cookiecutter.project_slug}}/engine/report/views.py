"""The data behind each view of the report: its rows, curves, answers and failures."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from engine.report import analysis, artifacts, table
from engine.report.entries import Entry, differing_keys, is_repetition, merit, ranked
from engine.report.reading import Sweep
from engine.storage import files
from engine.storage.curves import read_rows
from engine.storage.status import FAILURES

CURVE_POINTS = 80_000  # on the whole page; longer curves are thinned
FEW = 12  # so many entries get a plot for each of their curves, and so many winners their artifacts
MAX_FAILURES = 30  # kinds of them, in each group
MEAN = "mean of its point"
Json = dict[str, Any]


def groups(entries: Sequence[Entry], sweep: Sweep | None) -> Iterator[Json]:
    """Yield a view for each group of a sweep, or for each task and metric of a comparison."""
    found: dict[str, list[Entry]] = {name: [] for name in (sweep.groups if sweep else ())}
    for entry in entries:
        name = entry.group
        if not sweep:
            task = f"{entry.config.get('task')} {entry.group}".strip()
            name = f"{task}, by {entry.select.metric}" if entry.config else "unknown"
        found.setdefault(name, []).append(entry)
    for place, (name, members) in enumerate(found.items()):
        if not members:
            reason = sweep and sweep.groups[name] or "No trial has started."
            yield {"name": name, "best": None, "findings": [("Why is it empty?", reason)]}
            continue
        ranking, is_run = ranked(members), len(entries) == 1 and not sweep
        best = ranking[0] if ranking else None
        shown = members[0] if is_run else best if sweep and place < FEW else None
        yield {
            "name": name,
            "best": best and [best.name, table.text(best, best.select.metric)],
            "findings": [] if is_run else list(analysis.about(members, sweep)),
            "exhibits": list(artifacts.of_run(shown.run.path)) if shown and shown.run else [],
            "failures": _failures(members),
            **_table(members, ranking, sweep, len(entries)),
        }


def _table(entries: list[Entry], ranking: list[Entry], sweep: Sweep | None, total: int) -> Json:
    select, keys = entries[0].select, _keys(entries)
    means = {each.point: table.text(each, select.metric) for each in ranking}
    is_named = not sweep and any(entry.config.get("tracking.name") for entry in entries)
    last = [*([] if sweep else ["tags"]), *(["folder"] if is_named else [])]
    last += [*([] if sweep else ["parent"]), "code", "seconds"]
    last = [x for x in [*last, "peak_memory_mb", "error"] if any(table.text(e, x) for e in entries)]
    names = ["name", select.metric, *([MEAN] if means.keys() - {None} else []), "status"]
    names += ["count"] if any(entry.members[1:] for entry in entries) else []
    names = list(dict.fromkeys([*names, *keys, *table.metrics_of(entries), *last]))
    wanted = None if len(entries) <= FEW else [select.metric, "train/loss"]
    curves = [_curves(entry, wanted, max(10, CURVE_POINTS // total // 2)) for entry in entries]
    standings = _standings(entries, ranking, [each.get(select.metric, {}) for each in curves])
    rows = [
        {
            "cells": [
                means.get(entry.point, "") if x == MEAN else table.text(entry, x) for x in names
            ],
            "numbers": [_finite(table.value(entry, name)) for name in names],
            "status": entry.status,
            "standing": standing,
            "rank": None if entry.score is None else standing,
            "point": entry.point,
            "seconds": _finite(entry.seconds),
            "memory": _finite(entry.peak_memory_mb),
            "curves": own,
        }
        for entry, own, standing in zip(entries, curves, standings, strict=True)
    ]
    repeats = {key for each in ranking if each.point is not None for key in _keys(each.members)}
    about_keys = {
        key: {
            "scale": _scale(entries, key, sweep),
            "isRepeat": key in repeats or is_repetition(key),
        }
        for key in keys
    }
    columns = [{"name": name} | about_keys.get(name, {}) for name in names]
    return {"metric": select.metric, "columns": columns, "rows": rows}


def _keys(entries: Sequence[Entry]) -> list[str]:
    return sorted(differing_keys(entries), key=is_repetition)


def _finite(given: Any) -> float | None:
    return given if table.is_number(given) and math.isfinite(given) else None


def _scale(entries: Sequence[Entry], key: str, sweep: Sweep | None) -> Json:
    """Describe a key's axis, which follows the space where there is one."""
    values = [entry.config[key] for entry in entries if key in entry.config]
    if any(_finite(value) is None for value in values):
        return {"type": "category"}
    ends = analysis.bounds(sweep.space[key]) if sweep and key in sweep.space else None
    low, high, is_log = ends or (min(values), max(values), analysis.is_geometric(values))
    return {"type": "log" if is_log else "linear", "low": low, "high": high}


def _curves(entry: Entry, wanted: list[str] | None, points: int) -> dict[str, Json]:
    """Return an entry's curves: by epoch if it has one point in each, and else by step."""
    found: dict[str, list[Any]] = defaultdict(list)
    own = read_rows(entry.run.path) if entry.run else []
    for row in [*entry.parent.get("last_rows", []), *own]:  # A branch starts on its parent's curve.
        for name in (wanted or row) if isinstance(row, dict) and "step" in row else ():
            if name in row and name not in ("step", "epoch"):
                found[name].append(row)
    curves = {}
    for name, rows in found.items():
        epochs = {row.get("epoch") for row in rows}
        axis = "epoch" if len(epochs - {None}) == len(rows) else "step"
        pairs = _thinned([(row[axis], _finite(row[name])) for row in rows], min(points, 2000))
        values = [y and float(f"{y:.6g}") for _, y in pairs]
        curves[name] = {"axis": axis, "x": [x for x, _ in pairs], "y": values}
    return curves


def _thinned(pairs: list[tuple[int, Any]], points: int) -> list[tuple[int, Any]]:
    """Keep about so many points: the two ends, and the lowest and highest of each stretch."""
    if len(pairs) <= points:
        return pairs
    kept, width = {0, len(pairs) - 1}, math.ceil(2 * len(pairs) / points)
    for start in range(0, len(pairs), width):
        stretch = [
            n for n in range(start, min(start + width, len(pairs))) if pairs[n][1] is not None
        ]
        stretch.sort(key=lambda n: pairs[n][1])
        kept.update(stretch[:1], stretch[-1:])
    return [pairs[n] for n in sorted(kept)]


def _standings(entries: list[Entry], ranking: list[Entry], curves: list[Json]) -> list[int | None]:
    """Place the entries, with ties. Pruned ones follow, by how far they got and then by score."""
    of_point = {each.point: merit(each) for each in ranking}

    def order(entry: Entry, curve: Json) -> tuple[float, ...] | None:
        if entry.score is not None:
            return 0, *(merit(entry) if entry.point is None else of_point[entry.point])
        scores = [entry.sign * y for y in curve.get("y", ()) if y is not None]
        is_cut_short = entry.status in ("pruned", "paused")
        return (1, -curve["x"][-1], min(scores)) if is_cut_short and scores else None

    orders = list(map(order, entries, curves))
    places = {each: place for place, each in [*enumerate(sorted(filter(None, orders)), 1)][::-1]}
    return [places[each] if each else None for each in orders]


def _failures(entries: Sequence[Entry]) -> list[Json]:
    """Group the failures by their message, whatever the numbers in it, the most common first."""
    kinds: dict[str, list[int]] = defaultdict(list)
    for number, entry in enumerate(entries):
        if entry.status in (*FAILURES, "damaged"):
            kinds[re.sub(r"[\d.]+", "", table.text(entry, "error"))].append(number)
    found, keys = [], differing_keys(entries)
    for numbers in sorted(kinds.values(), key=len, reverse=True)[:MAX_FAILURES]:
        first, failed = entries[numbers[0]], [entries[number] for number in numbers]
        varied = differing_keys(failed)
        shared = analysis.described(first, [key for key in keys if key not in varied])
        log = files.tail(first.run.log_file, 20) if first.run else ""
        found.append({"rows": numbers, "error": first.error[:2000], "shared": shared, "log": log})
    return found
