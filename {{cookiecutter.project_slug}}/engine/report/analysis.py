"""The questions that people ask of a search, answered in words for one group of entries."""

import math
import statistics
from collections.abc import Iterator, Sequence

from engine.errors import listed
from engine.report import differences, lead, reading, table
from engine.report.entries import Entry, differing_keys, is_repetition
from engine.report.table import measured, setting
from engine.sweep.records.results import warnings_in
from engine.sweep.search.space import Choice, Dimension, Interval, Range

EDGE = 0.1  # the share of an interval, at either end, that counts as its edge
Finding = tuple[str, str]  # a question and its answer


def described(entry: Entry, keys: Sequence[str]) -> str:
    return ", ".join(f"{key}={table.text(entry, key)}" for key in keys if key in entry.config)


def about(
    entries: Sequence[Entry], ranking: Sequence[Entry], sweep: reading.Sweep | None
) -> Iterator[Finding]:
    """Yield the answers. They all speak of one winner, which is the first of the ranking."""
    if not ranking:
        yield "Which is the best?", f"None has completed with a finite {entries[0].select.metric}."
        return
    best, keys = ranking[0], differing_keys([entry for entry in entries if entry.config])
    unfinished = sweep.unfinished(entries) if sweep else set()
    answer = f"{best.name}, with {best.select.metric} {_score(best)}"
    answer += f": {values}." if (values := described(best, keys)) else "."
    answer += f" It confirms {best.confirms} of the search." if best.confirms else ""
    if sweep and sweep.about.status in ("running", "interrupted"):
        answer = f"So far {answer}"
    # Fresh seeds compare only with fresh seeds, and a point that still runs with nothing.
    alike = [each for each in ranking[1:] if bool(each.confirms) == bool(best.confirms)]
    rivals = [each for each in alike if each.path not in unfinished]
    if (other := min([best, *rivals], key=lambda entry: entry.loss)) is not best:
        answer += f"\n{other.name} has {_score(other)}, but ranks lower since it has lost a trial."
    if (other := min([best, *alike], key=lambda x: x.loss)) not in [best, *rivals]:
        answer += f"\n{other.name} has {_score(other)} so far, and its point has more to run."
    yield "Which is the best?", answer
    if sweep and sweep.idle_keys:
        idle = f"No trial's curve depends on {listed(sweep.idle_keys)}."
        yield "Did a key change nothing?", f"Yes. {idle} Check that the task reads it."
    if sweep:
        ended = [entry for entry in entries if entry.path not in unfinished and not entry.confirms]
        apart = " This goes by the search's own scores, without the fresh seeds."
        yield (
            "Is the search still improving?",
            _progress(ended, sweep) + apart * bool(best.confirms),
        )
        yield "Is the winner at the edge of its range?", _edges(best, sweep.space)
    else:
        about_data = [key for key in keys if key.startswith("data.") and not is_repetition(key)]
        doubt = f"Only if {listed(about_data)} can change without changing what is scored."
        if doubts := [*([doubt] if about_data else []), *differences.doubts(ranking)]:
            yield "Do these scores compare?", "\n".join(doubts)
    yield "Is its lead more than chance?", lead.in_words(best, rivals, bool(sweep))
    if warnings := warnings_in([each.run for each in best.members or [best] if each.run]):
        yield "Did it warn of anything?", "\n".join(warnings)


def _score(entry: Entry) -> str:
    over = f" over {len(entry.members)} runs" if entry.members[1:] else ""
    return entry.fresh_score or table.text(entry, entry.select.metric) + over


def _progress(trials: Sequence[Entry], sweep: reading.Sweep) -> str:
    if sweep.sampler == "grid":
        return "It is a grid, so the order of its trials says nothing about that."
    trials = [trial for trial in trials if trial.status != "paused"]  # It may yet be promoted.
    points, ranking = list(dict.fromkeys(trial.point for trial in trials)), sweep.ranked(trials)
    late = math.ceil(len(points) / 4)
    before = next((each for each in ranking if each.point not in points[-late:]), None)
    if len(points) < 8 or not before:
        return "Too few points have ended to tell."
    if before is (best := ranking[0]):
        later = len(points) - 1 - points.index(best.point)
        return f"No. None of the {later:,} points after {best.name} has beaten it."
    metric = best.select.metric
    scores = f"from {measured(before.metrics[metric])} to {measured(best.metrics[metric])}"
    return f"Yes. The last {late:,} of {len(points):,} points took the best {metric} {scores}."


def _edges(best: Entry, space: dict[str, Dimension]) -> str:
    found = {
        key: place
        for key, dimension in space.items()
        if not is_repetition(key) and (place := _place_in(dimension, best.config.get(key)))
    }
    edges = [
        f"{key}={setting(best.config[key])} is {'at' if 0 <= share <= 1 else 'beyond'} the "
        f"{'low' if share < 0.5 else 'high'} end of {setting(low)} to {setting(high)}"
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
    if not low <= value <= high:  # The config's own value may lie anywhere.
        return math.copysign(math.inf, value - low), low, high
    a, b, x = map(math.log if is_log else float, (low, high, value))
    return (x - a) / (b - a), low, high
