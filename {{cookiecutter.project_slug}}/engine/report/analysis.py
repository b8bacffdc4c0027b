"""The questions that people ask of a search, answered in words for one group of entries."""

import math
import statistics
from collections.abc import Iterator, Sequence

from engine.errors import listed
from engine.report import reading, table
from engine.report.entries import Entry, averaged, differing_keys, is_repetition, merit, ranked
from engine.report.table import measured, setting
from engine.sweep.records.results import warnings_in
from engine.sweep.search.space import Choice, Dimension, Interval, Range

EDGE = 0.1  # the share of an interval, at either end, that counts as its edge
Finding = tuple[str, str]  # a question and its answer


def described(entry: Entry, keys: Sequence[str]) -> str:
    return ", ".join(f"{key}={table.text(entry, key)}" for key in keys if key in entry.config)


def about(entries: Sequence[Entry], sweep: reading.Sweep | None) -> Iterator[Finding]:
    if not (ranking := ranked(entries)):
        yield "Which is the best?", f"None has completed with a finite {entries[0].select.metric}."
        return
    best, keys = ranking[0], differing_keys([entry for entry in entries if entry.config])
    answer = f"{best.name}, with {best.select.metric} {_score(best)}"
    answer += f": {values}." if (values := described(best, keys)) else "."
    if (other := min(ranking, key=lambda entry: entry.loss)).loss < best.loss:
        answer += f"\n{other.name} has {_score(other)}, but ranks lower since it has lost a trial."
    yield "Which is the best?", answer
    about_data = [k for k in keys if k.startswith("data.") and not is_repetition(k)]
    if not sweep and about_data:
        doubt = f"Only if {listed(about_data)} can change without changing what is scored."
        yield "Do these scores compare?", doubt
    if sweep:
        yield "Is the search still improving?", _progress(entries, ranking, sweep.sampler)
        yield "Is the winner at the edge of its range?", _edges(best, sweep.space)
    yield "Is its lead larger than the spread over seeds?", _lead(ranking, bool(sweep))
    if warnings := warnings_in([each.run for each in best.members or [best] if each.run]):
        yield "Did it warn of anything?", "\n".join(warnings)


def _score(entry: Entry) -> str:
    count = len(entry.members)
    over = (
        f" over {count} runs" if count > 1 else " from one run" if entry.point is not None else ""
    )
    return table.text(entry, entry.select.metric) + over


def _progress(trials: Sequence[Entry], ranking: Sequence[Entry], sampler: str) -> str:
    if sampler == "grid":
        return "It is a grid, so the order of its trials says nothing about that."

    def point(entry: Entry) -> object:
        return entry.path if entry.point is None else entry.point

    places = {each: place for place, each in enumerate(dict.fromkeys(map(point, trials)))}
    late, best = math.ceil(len(places) / 4), ranking[0]
    before = next((x for x in ranking if places[point(x)] < len(places) - late), None)
    if len(places) < 8 or not before:
        return "Too few points have a score to tell."
    if before is best:
        later = len(places) - 1 - places[point(best)]
        return f"No. None of the {later:,} points after {best.name} has beaten it."
    metric = best.select.metric
    scores = f"from {measured(before.metrics[metric])} to {measured(best.metrics[metric])}"
    return f"Yes. The last {late:,} of {len(places):,} points took the best {metric} {scores}."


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


def _lead(ranking: Sequence[Entry], is_sweep: bool) -> str:
    if ranking[0].point is None:  # seeds may still be among the keys, and a rerun is no new seed
        keys = differing_keys(ranking)
        unique = {repr([each.config.get(key) for key in keys]): each for each in ranking[::-1]}
        ranking = sorted(averaged(list(unique.values())[::-1]), key=merit)
    best, *others = ranking
    if not others:
        return "There is no other setting to compare it with."
    second, metric = min(others, key=lambda entry: entry.loss), best.select.metric
    if (lead := second.loss - best.loss) < 0:
        return f"It has no lead over {second.name}. Run the lost trials with --retry-failed."
    leads = f"The setting of {best.name} leads that of {second.name} by {measured(lead, 3)}"
    variances = [each.spreads[metric] ** 2 for each in (best, second) if metric in each.spreads]
    if not variances:
        fix = "Set sweep.seeds" if is_sweep else "Run them with other seeds"
        return f"That is unknown. {leads}, but each has run with one seed. {fix} to find out."
    spread = math.sqrt(statistics.fmean(variances))
    verdict = f"{leads} in the mean, and their standard deviation is {measured(spread, 3)}."
    return f"Yes. {verdict}" if lead > spread else f"No. {verdict} Either may be the better one."
