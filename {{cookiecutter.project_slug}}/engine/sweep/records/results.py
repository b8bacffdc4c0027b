"""Ranking the points, and the files that say so: results.csv, best.yaml and best.csv."""

import contextlib
import hashlib
import io
import math
import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.config.sections import Select
from engine.errors import InputError
from engine.storage import files, tables
from engine.storage.folders import RunFolder, is_sweep
from engine.sweep.records.trials import Point, SweepFolder, Trial, brief, shown

MAX_WARNINGS = 5
_WARNING = re.compile(r"\b(User|Runtime|Convergence)?Warning: |\bWARNING\b")


@dataclass(frozen=True)
class PointScore:
    """Holds one point's trials, one for each seed or fold, that completed with a finite score."""

    trials: list[Trial]
    scores: list[float]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)

    @property
    def spread(self) -> float | None:
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None

    @property
    def confirmed(self) -> bool:
        """Tell whether these are fresh seeds, which had no part in the search."""
        return self.trials[0].confirms is not None

    @property
    def interval(self) -> tuple[float, float] | None:
        """Return the 95% confidence interval of the mean over seeds, by Student's t."""
        by_seed = defaultdict(list)
        for trial, score in zip(self.trials, self.scores, strict=True):
            by_seed[trial.seed].append(score)
        if len(by_seed) < 2:
            return None
        from scipy.special import stdtrit  # Few commands need it, and it takes a while to import.

        means = list(map(statistics.fmean, by_seed.values()))
        error = statistics.stdev(means) / math.sqrt(len(means))
        half = float(stdtrit(len(means) - 1, 0.975)) * error
        return self.mean - half, self.mean + half

    @property
    def point(self) -> Point:
        """Return the keys that its trials share, which leaves out `average_over`."""
        first = self.trials[0].point
        return {k: v for k, v in first.items() if all(t.point[k] == v for t in self.trials)}

    def metrics(self) -> tuple[dict[str, float], dict[str, float]]:
        """Return each metric's mean and standard deviation, over the trials that have it."""
        names = dict.fromkeys(name for trial in self.trials for name in trial.metrics)
        values = {k: [t.metrics[k] for t in self.trials if k in t.metrics] for k in names}
        means = {name: sum(each) / len(each) for name, each in values.items()}
        several = {name: each for name, each in values.items() if each[1:]}
        return means, {
            name: statistics.stdev(each) if math.isfinite(means[name]) else math.nan
            for name, each in several.items()
        }

    def __str__(self) -> str:
        if self.confirmed:
            seeds, bounds = len({trial.seed for trial in self.trials}), self.interval
            within = f"95% interval {brief(bounds[0])} to {brief(bounds[1])}, " if bounds else ""
            return f"{brief(self.mean)} ({within}{seeds} fresh seed{'s' * (seeds > 1)})"
        if self.spread is None:
            return brief(self.mean)
        kind = "seeds" if self.point == self.trials[0].point else "runs"
        return f"{brief(self.mean)} ± {brief(self.spread)} ({len(self.scores)} {kind})"


def rank(trials: Iterable[Trial], select: Select, group_key: str | None) -> list[PointScore]:
    """Sort the points, best first. Those that fresh seeds have confirmed come before all others.

    One that lost a trial comes later than those that did not, as its mean flatters it.
    """
    points: dict[tuple[str, int, bool], PointScore] = {}
    # A point's first trial stands for it, so that one should still have its model.
    for trial in sorted(trials, key=lambda trial: (not trial.has_checkpoints, trial.number)):
        if (score := trial.score(select.metric)) is not None:
            entry = points.setdefault(trial.setting(group_key), PointScore([], []))
            entry.trials.append(trial)
            entry.scores.append(score)
    sign = 1 if select.mode == "min" else -1

    def order(each: PointScore) -> tuple[bool, int, float, int]:
        earliest = min(trial.number for trial in each.trials)
        return not each.confirmed, -len(each.scores), sign * each.mean, earliest

    return sorted(points.values(), key=order)


def places(ranking: Iterable[PointScore], key: str | None) -> dict[int, int]:
    """Return the rank of each trial's point within its group. Equal scores have equal ranks."""
    found, seen, first_with = dict[int, int](), Counter[str](), dict[object, int]()
    for entry in ranking:
        seen[group := entry.trials[0].group(key)] += 1
        score = group, entry.confirmed, len(entry.scores), entry.mean
        place = first_with.setdefault(score, seen[group])
        found |= {trial.number: place for trial in entry.trials}
    return found


def warnings_in(runs: Iterable[RunFolder]) -> list[str]:
    """Return the first few different warnings in the runs' logs."""
    found: dict[str, None] = {}
    for run in runs:
        with contextlib.suppress(OSError), run.log_file.open(errors="replace") as file:
            for line in file:
                if len(found) < MAX_WARNINGS and _WARNING.search(line[:500]):
                    text = "".join(filter(str.isprintable, line[:500]))
                    found[text.removeprefix("Warning: ")] = None
    return list(found)


def winners(ranking: Iterable[PointScore], key: str | None) -> dict[str, PointScore]:
    """Return the best point of each group."""
    found: dict[str, PointScore] = {}
    for entry in ranking:
        found.setdefault(entry.trials[0].group(key), entry)
    return found


def winning_runs(path: Path) -> tuple[str | None, dict[str, RunFolder]]:
    """Return a sweep's `for_each` key and the best run for each value, or a single run itself."""
    if not is_sweep(path):
        return None, {"": RunFolder.named(path)}
    record = (folder := SweepFolder(path)).record()
    key = record["group_key"]
    ranking = rank(folder.trials().values(), Select(**record["select"]), key)
    if not (best := winners(ranking, key)):
        raise InputError(f"The sweep in {folder.path} has no completed trial with a score.")
    return key, {shown(group): entry.trials[0].folder for group, entry in best.items()}


def winning_run(path: Path) -> RunFolder:
    """Return a sweep's one winner, or a single run itself."""
    key, runs = winning_runs(path.absolute())
    if key:
        raise InputError(f"{path} has a winner for each {key}. Give a run from its best.csv.")
    (folder,) = runs.values()
    return folder


def group_rows(
    key: str | None,
    groups: Iterable[str],
    best: Mapping[str, PointScore],
    trials: Iterable[Trial],
    problems: Mapping[str, str],
) -> list[dict[str, Any]]:
    """Return a row for each group, with its winner or the reason that it has none."""
    errors = {trial.group(key): trial.error for trial in trials if trial.error}
    rows = []
    for group in groups:
        row: dict[str, Any] = {"group": shown(group)}
        if entry := best.get(group):
            trial = entry.trials[0]
            means, spreads = entry.metrics()
            row |= {"trial": trial.number} | means | {f"{k} std": v for k, v in spreads.items()}
            if entry.confirmed and (bounds := entry.interval):
                row |= {"low": bounds[0], "high": bounds[1]}
            row |= {name: shown(text) for name, text in entry.point.items() if name != key}
            row |= {"run": f"trials/{trial.number}", "config": _config_name(group)}
        problem = problems.get(group) or ("" if entry else errors.get(group, "no score"))
        rows.append(row | {"error": _first_line(problem)})
    return rows


def _first_line(error: str) -> str:
    return error.partition("\n")[0][:500]


def columns_of(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    names = dict.fromkeys(name for row in rows for name in row)
    return sorted(names, key=lambda name: name == "error")  # that one goes last


def _config_name(group: str) -> str:
    """Return a safe and unique file name for any group, also where file names ignore case."""
    name = re.sub(r"[^\w-]+", "_", shown(group))[:40]
    return f"best/{name}-{hashlib.sha256(group.encode()).hexdigest()[:8]}.yaml"


def ran_different_code(trials: Iterable[Trial]) -> bool:
    copies = {trial.code for trial in trials if trial.code}
    return len(copies) > 1 or any(" + " in each for each in copies)


def table(trials: Iterable[Trial], keys: Sequence[str]) -> tuple[list[str], list[dict[str, Any]]]:
    """Return the columns and rows of results.csv."""
    trials = sorted(trials, key=lambda trial: trial.number)
    rows = [
        trial.metrics
        | {"trial": trial.number, "status": trial.status, "seed": trial.seed}
        | {key: shown(text) for key, text in trial.point.items()}
        | {"seconds": trial.seconds, "peak_memory_mb": trial.peak_memory_mb}
        | {"confirms": trial.confirms}
        | {"code": trial.code, "error": _first_line(trial.error)}
        for trial in trials
    ]
    metrics = dict.fromkeys(name for trial in trials for name in trial.metrics)
    copies = ["code"] if ran_different_code(trials) else []
    confirms = ["confirms"] if any(trial.confirms is not None for trial in trials) else []
    columns = ["trial", "status", *copies, *confirms, "seed", *keys, *metrics]
    columns += ["seconds", "peak_memory_mb", "error"]
    return list(dict.fromkeys(columns)), rows


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> None:
    tables.write_csv(text := io.StringIO(), columns, rows)
    files.write_text(path, text.getvalue())


def write_best(folder: SweepFolder, best: PointScore, select: Select, key: str | None) -> None:
    trial = best.trials[0]
    config = trial.folder.config_file.read_text(encoding="utf-8")
    heading = f"# The best point: trials/{trial.number}, {select.metric!r} {best}\n"
    path = folder.path / (_config_name(trial.group(key)) if key else "best.yaml")
    with files.writing(path):
        path.parent.mkdir(exist_ok=True)
    files.write_text(path, heading + config)
