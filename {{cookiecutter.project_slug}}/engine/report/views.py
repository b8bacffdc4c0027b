"""The data behind each view of the report: its rows, curves, answers and failures."""

import bisect
import math
import re
import zlib
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.report import analysis, artifacts, table
from engine.report.entries import Entry, differing_keys, is_repetition, ranked
from engine.report.reading import Sweep
from engine.storage import files
from engine.storage.curves import Row, read_rows
from engine.storage.status import FAILURES

CURVE_POINTS = 80_000  # on the whole page; longer curves are thinned
FEW = 12  # so many entries get a plot for each of their curves, and so many winners their artifacts
MAX_FAILURES = 30  # kinds of them, in each group
MEAN = "mean of its point"
Json = dict[str, Any]


@dataclass(frozen=True)
class Options:
    """Holds what compare.py's flags ask of the page, and whether it will be written again."""

    where: Sequence[str] = ()
    sort: str | None = None
    is_descending: bool = False
    columns: Sequence[str] = ()
    is_live: bool = False


def groups(entries: Sequence[Entry], sweep: Sweep | None, options: Options) -> list[Json]:
    """Return a view for each group of a sweep, or for each task and metric of a comparison."""
    found: dict[str, list[Entry]] = {name: [] for name in (sweep.groups if sweep else ())}
    for entry in entries:
        name = entry.group
        if not sweep:
            task = f"{entry.config.get('task')} {entry.group}".strip()
            name = f"{task}, by {entry.select.metric}" if entry.config else "unknown"
        found.setdefault(name, []).append(entry)
    rankings = {name: (sweep.ranked if sweep else ranked)(own) for name, own in found.items()}
    gains = {name: _gains(ranking[0]) if ranking else {} for name, ranking in rankings.items()}
    views: list[Json] = []
    for name in sorted(found, key=lambda name: next(iter(gains[name].values()), math.inf)):
        if not (members := found[name]):
            reason = sweep and sweep.groups[name] or "No trial has started."
            views.append({"name": name, "best": None, "findings": [("Why is it empty?", reason)]})
            continue
        ranking, is_run = rankings[name], len(entries) == 1 and not sweep
        best = ranking[0] if ranking else None
        shown = members[0] if is_run else best if sweep and len(views) < FEW else None
        view = {
            "name": name,
            "best": best and [best.name, best.fresh_score or table.text(best, best.select.metric)],
            "gains": gains[name],
            "findings": [] if is_run else list(analysis.about(members, ranking, sweep)),
            "exhibits": list(artifacts.of_run(shown.run.path)) if shown and shown.run else [],
            "failures": _failures(members),
        }
        views.append(view | _table(members, ranking, sweep, len(entries), options))
    return views


def _gains(best: Entry) -> dict[str, float]:
    """Return the share by which each score beats its baseline's, as in `val/baseline_loss`."""
    gains = {}
    for name in (best.select.metric, best.select.metric.replace("val/", "test/")):
        baseline = _finite(best.metrics.get(name.replace("/", "/baseline_")))
        if baseline and (score := _finite(best.metrics.get(name))) is not None:
            gains[name] = best.sign * (baseline - score) / abs(baseline)
    return gains


def _table(
    entries: list[Entry], ranking: list[Entry], sweep: Sweep | None, total: int, options: Options
) -> Json:
    select, keys = entries[0].select, _keys(entries)
    means = {row.path: each for each in ranking for row in (each, *each.members)}
    has_means = any(means.get(entry.path, entry).members != entry.members for entry in entries)
    has_means = has_means and any(each.members[1:] for each in ranking)
    last = ["code", "seconds", "peak_memory_mb", "error"]
    if not sweep:
        is_named = any(entry.config.get("tracking.name") for entry in entries)
        last = ["tags", *(["folder"] if is_named else []), "parent", *last]
    names = ["name", select.metric, *([MEAN] if has_means else []), "status"]
    names += ["confirms"] if any(entry.confirms for entry in entries) else []
    names += ["count"] if any(entry.members[1:] for entry in entries) else []
    names += [*keys, *table.metrics_of(entries)]
    names += [name for name in last if any(table.text(entry, name) for entry in entries)]
    names = list(dict.fromkeys([*names, *options.columns, options.sort or "name"]))
    wanted = None if len(entries) <= FEW else [select.metric, "train/loss"]
    curves = [_curves(entry, wanted, max(10, CURVE_POINTS // total // 2)) for entry in entries]
    scores = [each.get(select.metric, {}) for each in curves]
    ranks = _places(ranking, entries, scores)
    # The analysis of the search leaves out fresh seeds, and the points that have more to run.
    standings = _places([each for each in ranking if not each.confirms], entries, scores)
    unfinished = sweep.unfinished(entries) if sweep else set()
    numbers = {each.path: number for number, each in enumerate(ranking)}
    rows = []
    for entry, own in zip(entries, curves, strict=True):
        mean = means.get(entry.path)
        cells = [(mean, select.metric) if name == MEAN else (entry, name) for name in names]
        spreads = (of and of.spreads.get(name) for of, name in cells)
        row = {
            "id": zlib.crc32(bytes(entry.path.absolute())),  # It outlasts an update of the page.
            "cells": [table.text(of, name) if of else "" for of, name in cells],
            "numbers": [_finite(of and table.value(of, name)) for of, name in cells],
            "spreads": {n: spread for n, spread in enumerate(spreads) if spread is not None},
            "status": entry.status,
            "rank": mean and ranks[entry.path],
            "standing": None if entry.path in unfinished else standings.get(entry.path),
            "point": mean and numbers[mean.path],
            "confirms": entry.confirms,
            "curves": own,
        }
        rows.append(row)
    repeats = {key for each in ranking if each.members[1:] for key in _keys(each.members)}
    columns: list[Json] = [{"name": name} for name in names]
    searched = [entry for entry in entries if not entry.confirms]
    # A failed run keeps its seed, which the means beside it lack.
    plotted = [entry for entry in searched if entry.path in standings] or searched
    for key in set(keys) & set(_keys(searched)) & {key for each in plotted for key in each.config}:
        is_repeat = is_repetition(key) or (key in repeats and bool(sweep))
        columns[names.index(key)] |= {"scale": _scale(searched, key, sweep), "isRepeat": is_repeat}
    return {"metric": select.metric, "sign": entries[0].sign, "columns": columns, "rows": rows}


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
    low, high = min(low, *values), max(high, *values)  # The config's own may lie outside.
    return {"type": "log" if is_log and low > 0 else "linear", "low": low, "high": high}


def _curves(entry: Entry, wanted: list[str] | None, points: int) -> dict[str, Json]:
    """Return an entry's curves, with each point's step and, where known, its epoch and seconds."""
    found: dict[str, list[tuple[int, Any]]] = defaultdict(list)
    own = read_rows(entry.run.path) if entry.run else []
    own = [row for row in own if isinstance(row, dict) and "step" in row]
    for row in [*entry.parent.get("last_rows", []), *own]:  # A branch starts on its parent's curve.
        for name in wanted or row:
            if name in row and name not in ("step", "epoch"):
                found[name].append((row["step"], row[name]))
    curves, clocks = {}, _clocks(entry, own)
    for name, pairs in found.items():
        kept = _thinned([(step, _finite(y)) for step, y in pairs], min(points, 2000))
        steps = [step for step, _ in kept]
        curves[name] = {"step": steps, "y": [y and float(f"{y:.6g}") for _, y in kept]}
        curves[name] |= {unit: [_along(clock, x) for x in steps] for unit, clock in clocks.items()}
    return curves


def _clocks(entry: Entry, rows: list[Row]) -> dict[str, list[tuple[int, float]]]:
    """Return the epochs and the seconds that had passed at some steps, for `_along`."""
    start = entry.parent.get("step", 0)
    epochs, seconds = {0: 0.0}, {start: 0.0}
    if ends := [row for row in rows if row.get("time/epoch_seconds")]:
        for row in ends:
            seconds[row["step"]] = next(reversed(seconds.values())) + row["time/epoch_seconds"]
    else:  # A general task or a script times no epochs, so its steps count as equally long.
        if rows and entry.seconds:
            seconds[max(row["step"] for row in rows)] = entry.seconds
        ends = list({row["epoch"]: row for row in rows if _finite(row.get("epoch"))}.values())
        ends = ends if entry.status == "completed" else ends[:-1]  # The last may be half done.
    ends += [row for row in entry.parent.get("last_rows", []) if "time/epoch_seconds" in row]
    epochs |= {row["step"]: row["epoch"] for row in ends if "epoch" in row}
    clocks = {"epoch": epochs, "seconds": seconds}
    return {unit: sorted(clock.items()) for unit, clock in clocks.items() if len(clock) > 1}


def _along(clock: list[tuple[int, float]], step: int) -> float:
    """Interpolate between the two nearest steps of a clock, or go on at its last pace."""
    after = bisect.bisect(clock, (step,), 1, len(clock) - 1)
    (a, at_a), (b, at_b) = clock[after - 1], clock[after]
    return round(max(0, at_a + (at_b - at_a) * (step - a) / (b - a)), 3)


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


def _places(ranking: list[Entry], entries: list[Entry], curves: list[Json]) -> dict[Path, int]:
    """Number the ranking's rows, with ties. Pruned ones follow, by their length and score."""
    cut_short = []
    for entry, curve in zip(entries, curves, strict=True):
        losses = [entry.sign * y for y in curve.get("y", ()) if y is not None]
        if losses and entry.status in ("pruned", "paused"):
            length = curve["epoch" if "epoch" in curve else "step"][-1]
            cut_short.append(((-length, min(losses)), entry))
    merits = [((bool(each.confirms), len(each.members), each.loss), each) for each in ranking]
    places: dict[Path, int] = {}
    first_with: dict[object, int] = {}
    for place, (merit, each) in enumerate([*merits, *sorted(cut_short, key=lambda x: x[0])], 1):
        places |= {row.path: first_with.setdefault(merit, place) for row in (each, *each.members)}
    return places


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
