"""An entry is one row of a table or a report: a run, a trial, or the mean of several."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from engine.config import annotations
from engine.config.sections import Config, Section, Select
from engine.storage.folders import RunFolder
from engine.sweep.records.trials import Trial

# These say how a run was launched and labelled, and not what it trained.
_BOOKKEEPING: tuple[str, ...] = ("format_version", "output_dir", "tracking.", "sweep.", "slurm.")
_BOOKKEEPING += ("train.branch_from",)


@dataclass(frozen=True)
class Entry:
    name: str
    path: Path
    status: str
    run: RunFolder | None = None  # holds its curves and code; for a sweep, that is the winner
    tags: tuple[str, ...] = ()
    started: float | None = None
    config: dict[str, Any] = field(default_factory=dict)  # by dotted key
    select: Select = Select()
    metrics: dict[str, float] = field(default_factory=dict)
    seconds: float | None = None
    peak_memory_mb: float | None = None
    error: str = ""
    code: str = ""  # which copy a trial ran, where its sweep has several
    group: str = ""  # scores compare only within a group
    trial: Trial | None = None
    point: Hashable = None  # shared by the trials that a sweep averages
    confirms: str = ""  # the trial whose point it repeats on a fresh seed
    fresh_score: str = ""  # the mean of such trials, with its interval
    members: tuple["Entry", ...] = ()  # those of which it is the mean
    spreads: dict[str, float] = field(default_factory=dict)  # their standard deviations
    parent: dict[str, Any] = field(default_factory=dict)  # of a branch, as in run.json
    progress: str = ""  # of one that is running
    seconds_left: float | None = None

    @property
    def score(self) -> float | None:
        """Return the metric that selects, if it is a finite one of a completed run."""
        value = self.metrics.get(self.select.metric, math.nan)
        is_final = self.status == "completed" or self.members  # a live sweep's winner has ended
        return value if is_final and math.isfinite(value) else None

    @property
    def sign(self) -> int:
        """Return the factor that makes a better score the smaller one."""
        return 1 if self.select.mode == "min" else -1

    @property
    def loss(self) -> float:
        return math.inf if self.score is None else self.sign * self.score

    def values(self, keys: Sequence[str]) -> str:
        """Return a text that is the same for entries with the same values of these keys."""
        return repr([self.config.get(key) for key in keys])


def differing_keys(entries: Sequence[Entry]) -> list[str]:
    """Return the config keys whose values differ.

    Lacking a key is no difference between tasks, or where the others leave it at the engine's
    default, as with `optim.betas` beside SGD, or a key that is newer than a run.
    """
    values: dict[str, set[str]] = {}
    keys_by_task: dict[Any, set[frozenset[str]]] = {}
    for entry in entries:
        for key, value in entry.config.items():
            values.setdefault(key, set()).add(repr(value))
        keys_by_task.setdefault(entry.config.get("task"), set()).add(frozenset(entry.config))
    lacking = {
        key
        for sets in keys_by_task.values()
        for key in frozenset.union(*sets) - frozenset.intersection(*sets)
    }

    def differs(key: str) -> bool:
        value, *others = values[key]
        is_unset = value == "None" or (key, value) in _DEFAULTS
        return bool(others) or (key in lacking and not is_unset)

    return [key for key in values if not key.startswith(_BOOKKEEPING) and differs(key)]


def _defaults(section: type[Section], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, declared in section.model_fields.items():
        if not (inner := annotations.sections_in(declared.annotation)):
            default = declared.default
            yield prefix + name, repr(list(default) if isinstance(default, tuple) else default)
        for each in inner:
            yield from _defaults(each, f"{prefix}{name}.")


_DEFAULTS = set(_defaults(Config))


def is_repetition(key: str) -> bool:
    """Tell whether a key is a seed or a fold, such as `seed`, `data.fold` or `args.random_seed`."""
    *_, before, last = ["", *re.split(r"[._-]", key)]
    return last in ("seed", "fold") and before not in ("k", "n", "num")  # those are counts


def averaged(entries: Sequence[Entry], over: Sequence[str] = ()) -> list[Entry]:
    """Merge the completed runs that differ only in seeds, folds or the keys in `over`."""
    keys = [key for key in differing_keys(entries) if not is_repetition(key) and key not in over]
    trials_of = Counter(entry.point for entry in entries)
    alike: dict[Hashable, list[Entry]] = {}
    for entry in entries:
        setting: Hashable = entry.parent.get("step"), entry.values(keys)
        if entry.status != "completed" or entry.members:  # a sweep's winner was chosen, not drawn
            setting = id(entry)
        elif not over and entry.point is not None and trials_of[entry.point] > 1:
            setting = entry.point
        alike.setdefault(setting, []).append(entry)
    return [mean_of(each) if each[1:] else each[0] for each in alike.values()]


def ranked(entries: Sequence[Entry]) -> list[Entry]:
    """Return the mean of each setting that has a score, the best first.

    A run that repeats both the config and the seed of another, as after an edit of the code, is no
    further sample of its setting. It goes into a mean of its own.
    """
    keys, seen = differing_keys(entries), Counter[str]()
    rounds: dict[int, list[Entry]] = {}
    for entry in entries:
        if entry.score is not None:
            seen[values := entry.values(keys)] += 1
            rounds.setdefault(seen[values], []).append(entry)
    means = [mean for each in rounds.values() for mean in averaged(each)]
    return sorted(means, key=lambda mean: mean.loss)


def mean_of(members: Sequence[Entry]) -> Entry:
    """Return an entry with the members' mean metrics, and the keys that they share."""
    first, means, spreads = members[0], {}, {}
    for name in first.metrics:
        if all(name in each.metrics for each in members):  # or its count would not be theirs
            values = [each.metrics[name] for each in members]
            is_finite = math.isfinite(sum(values))
            means[name] = statistics.fmean(values) if is_finite else math.nan
            if members[1:] and is_finite:
                spreads[name] = statistics.stdev(values)
    varied = set(differing_keys(members) if members[1:] else ())
    shared = {key: value for key, value in first.config.items() if key not in varied}
    tags = tuple(dict.fromkeys(tag for each in members for tag in each.tags))
    mean = replace(first, metrics=means, spreads=spreads, members=tuple(members))
    seconds = statistics.fmean(each.seconds or 0 for each in members)
    return replace(mean, config=shared, tags=tags, seconds=seconds, peak_memory_mb=peak(members))


def peak(entries: Sequence[Entry]) -> float | None:
    return max((each.peak_memory_mb or 0 for each in entries), default=0) or None
