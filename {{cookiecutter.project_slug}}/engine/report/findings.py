"""The questions that people ask of a search, answered in words for one group of entries."""

import math
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace

from engine.report import reading, table
from engine.report.entries import Entry, averaged, differing_keys, is_repetition, mean_of
from engine.report.table import measured, setting
from engine.sweep.records.results import warnings_in
from engine.sweep.search.space import Choice, Dimension, Interval, Range

EDGE = 0.1  # the share of an interval, at either end, that counts as its edge
Finding = tuple[str, str]  # a question and its answer


def best_of(entries: Sequence[Entry]) -> Entry | None:
    """Return the sweep's winner among these trials, or the run with the best score."""
    if trials := reading.best_of(entries):
        return mean_of(trials)
    scored = [entry for entry in entries if entry.score is not None]
    return min(scored, key=_loss, default=None)


def _loss(entry: Entry) -> float:
    return math.inf if entry.score is None else entry.sign * entry.score


def described(entry: Entry, keys: Sequence[str]) -> str:
    return ", ".join(f"{key}={table.text(entry, key)}" for key in keys if key in entry.config)


def about(entries: Sequence[Entry], sweep: reading.Sweep | None) -> Iterator[Finding]:
    if not (best := best_of(entries)):
        yield "Which is the best?", f"None has completed with a finite {entries[0].select.metric}."
        return
    metric, count = best.select.metric, len(best.members)
    score = table.text(best, metric) + (f" over {count} runs" if count > 1 else "")
    keys = described(best, list(sweep.space) if sweep else differing_keys(entries))
    yield "Which is the best?", f"{best.name}, with {metric} {score}. {keys}"
    if sweep:
        yield "Is the search still improving?", _progress(entries, sweep)
        yield "Is the winner at the edge of its range?", _edges(best, sweep.space)
    yield "Is its lead larger than the spread over seeds?", _lead(entries, bool(sweep))
    if warnings := warnings_in([each.run for each in best.members or [best] if each.run]):
        yield "Did it warn of anything?", "\n".join(warnings)


def _progress(trials: Sequence[Entry], sweep: reading.Sweep) -> str:
    if sweep.sampler == "grid":
        return "It is a grid, so the order of its trials says nothing about that."
    late = math.ceil(len(trials) / 4)
    before, best = best_of(trials[:-late]), best_of(trials)
    if len(trials) < 8 or not before or not best:
        return "Too few trials have completed to tell."
    metric = best.select.metric
    if best.path == before.path:
        later = len(trials) - 1 - [trial.path for trial in trials].index(best.path)
        return f"No. None of the {later:,} trials after {best.name} has beaten it."
    scores = f"from {measured(before.metrics[metric])} to {measured(best.metrics[metric])}"
    return f"Yes. The last {late:,} of {len(trials):,} trials took the best {metric} {scores}."


def _edges(best: Entry, space: dict[str, Dimension]) -> str:
    found = {
        key: place
        for key, dimension in space.items()
        if not is_repetition(key) and (place := _place_in(dimension, best.config.get(key)))
    }
    edges = [
        f"{key}={setting(best.config[key])} is at the {'low' if share < 0.5 else 'high'} end of "
        f"{setting(low)} to {setting(high)}"
        for key, (share, low, high) in found.items()
        if min(share, 1 - share) <= (EDGE if _is_interval(space[key]) else 0)
    ]
    if edges:
        return f"Yes: {'; '.join(edges)}. A better value may lie beyond."
    return "No. Each of its numbers lies inside." if found else "No key has a range of numbers."


def _is_interval(dimension: Dimension) -> bool:
    return isinstance(dimension, Interval) or isinstance(dimension, Range) and dimension.is_interval


def bounds(dimension: Dimension) -> tuple[float, float, bool] | None:
    """Return a dimension's lowest and highest number, and whether its scale is logarithmic."""
    try:
        numbers = sorted(map(float, dimension.bounds()))
    except ValueError:
        return None
    if not isinstance(dimension, Choice):
        return numbers[0], numbers[-1], dimension.log
    return numbers[0], numbers[-1], is_geometric(numbers)


def is_geometric(numbers: Sequence[float]) -> bool:
    """Tell whether numbers such as 16, 32, 64 or 0.001, 0.1 spread better on a log scale."""
    low, middle, high = min(numbers), statistics.median_low(set(numbers)), max(numbers)
    return low > 0 and high / low >= 4 and middle < (math.sqrt(low * high) + (low + high) / 2) / 2


def _place_in(dimension: Dimension, value: object) -> tuple[float, float, float] | None:
    """Return how far along its range a number is, from 0 to 1, and the ends of that range."""
    ends = bounds(dimension)
    if not ends or ends[0] == ends[1] or not table.is_number(value):
        return None
    low, high, is_log = ends
    a, b, x = map(math.log if is_log else float, (low, high, value))
    return (x - a) / (b - a), low, high


def _lead(entries: Sequence[Entry], is_sweep: bool) -> str:
    scored = [entry for entry in entries if entry.score is not None]
    unique = {repr(entry.config): entry for entry in reversed(scored)}  # a rerun is no new seed
    is_ranked = any(entry.point is not None for entry in scored)
    settings = averaged(scored if is_ranked else list(unique.values())[::-1])
    settings = [replace(each, rank=each.rank if is_ranked else 0) for each in settings]
    best, *others = sorted(settings, key=lambda each: (each.rank or 0, _loss(each)))
    if not others:
        return "There is no other setting to compare it with."
    second, metric = others[0], best.select.metric
    lead = _loss(second) - _loss(best)
    leads = f"The setting of {best.name} leads that of {second.name} by {measured(lead, 3)}"
    variances = [each.spreads[metric] ** 2 for each in (best, second) if metric in each.spreads]
    if not variances:
        fix = "Set sweep.seeds" if is_sweep else "Run them with other seeds"
        return f"That is unknown. {leads}, but each has run with one seed. {fix} to find out."
    spread = math.sqrt(statistics.fmean(variances))
    verdict = f"{leads} in the mean, and their standard deviation is {measured(spread, 3)}."
    return f"Yes. {verdict}" if lead > spread else f"No. {verdict} Either may be the better one."
