"""Ranking the points, and the files that say so: results.csv and best.yaml."""

import io
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from engine.config.sections import Select
from engine.run import files
from engine.run.tables import write_csv
from engine.sweep.folder import SweepFolder, Trial, brief, shown


@dataclass(frozen=True)
class Standing:
    """One point, over those of its seeds that completed with a finite score."""

    trials: list[Trial]
    scores: list[float]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.scores)

    @property
    def spread(self) -> float | None:
        return statistics.stdev(self.scores) if len(self.scores) > 1 else None

    def __str__(self) -> str:
        seeds = f" ± {brief(self.spread)} ({len(self.scores)} seeds)"
        return brief(self.mean) + seeds * (self.spread is not None)


def rank(trials: Iterable[Trial], select: Select, seeds: int) -> list[Standing]:
    """Best first. A point that lost a seed comes after the whole ones: its mean flatters it."""
    points: dict[int, Standing] = {}
    for trial in sorted(trials, key=lambda trial: trial.number):
        if (score := trial.score(select.metric)) is not None:
            standing = points.setdefault(trial.number // seeds, Standing([], []))
            standing.trials.append(trial)
            standing.scores.append(score)
    sign = 1 if select.mode == "min" else -1
    return sorted(points.values(), key=lambda each: (-len(each.scores), sign * each.mean))


def table(trials: Iterable[Trial], keys: Sequence[str]) -> tuple[list[str], list[dict[str, Any]]]:
    """The columns and rows of results.csv."""
    trials = sorted(trials, key=lambda trial: trial.number)
    rows = [
        trial.metrics
        | {
            "trial": trial.number,
            "status": trial.status,
            "seed": trial.seed,
            **{key: shown(text) for key, text in trial.point.items()},
            "seconds": trial.seconds,
            "peak_memory_mb": trial.peak_memory_mb,
            "error": trial.error.partition("\n")[0][:500],
        }
        for trial in trials
    ]
    metrics = dict.fromkeys(name for trial in trials for name in trial.metrics)
    columns = ["trial", "status", "seed", *keys, *metrics, "seconds", "peak_memory_mb", "error"]
    return list(dict.fromkeys(columns)), rows


def write_results(folder: SweepFolder, trials: Iterable[Trial], keys: Sequence[str]) -> None:
    write_csv(text := io.StringIO(), *table(trials, keys))
    files.write_text(folder.path / "results.csv", text.getvalue())


def write_best(folder: SweepFolder, best: Standing, select: Select) -> None:
    trial = best.trials[0]
    config = trial.folder.config_file.read_text(encoding="utf-8")
    heading = f"# The best point: trials/{trial.number}, {select.metric!r} {best}\n"
    files.write_text(folder.path / "best.yaml", heading + config)
