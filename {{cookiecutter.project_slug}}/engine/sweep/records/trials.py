"""The sweep folder. Its trial folders are the only record of what has run."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from engine.config.syntax import parse_value, scalar
from engine.storage import files, migrations
from engine.storage.curves import Tail, curve_of, read_rows, scalars
from engine.storage.folders import SWEEP_FORMAT_VERSION, Folder, RunFolder, sweep_record
from engine.storage.status import FAILURES

Point = dict[str, str]  # for each swept key, a value as it would be typed
Curve = dict[int, float]
TRIAL_FORMAT_VERSION = 1


@dataclass
class Trial:
    number: int
    folder: RunFolder
    point: Point
    seed: int
    failures: int = 0  # attempts that have failed
    pause_after: int | None = None  # the rung that it is on its way to, or has paused at
    index: int = 0  # of its point, in its group's search
    confirms: int | None = None  # the trial whose point it repeats on a fresh seed
    status: str = "interrupted"
    has_checkpoints: bool = True  # until `sweep.keep_checkpoints` removes them
    metrics: dict[str, float] = field(default_factory=dict)
    started: str | None = None
    seconds: float | None = None
    peak_memory_mb: float | None = None
    error: str = ""
    code: str = ""  # the saved copy that it ran, or all of them if it was continued with another
    judged: Curve = field(default_factory=dict)  # the outline that the pruner saw last
    points: int = 0  # on the curve, as far as `outline` has read it
    _outline: Curve = field(default_factory=dict)
    _tail: Tail | None = None

    def save(self) -> None:
        with files.writing(self.folder.path):
            self.folder.path.mkdir(parents=True, exist_ok=True)
            self.folder.lock_file.touch()  # marks the folder as a run's
        record = {"point": self.point, "seed": self.seed, "failures": self.failures}
        record |= {"index": self.index, "pause_after": self.pause_after, "confirms": self.confirms}
        version = {"format_version": TRIAL_FORMAT_VERSION}
        files.write_record(self.folder.path / "trial.json", version | record)

    def refresh(self) -> None:
        record = self.folder.record()
        self.status = self.folder.status() or "interrupted"
        self.metrics = scalars(record.get("metrics", {})) if self.status == "completed" else {}
        if self.status in ("paused", "pruned"):  # it keeps its last scores, but cannot win
            for row in read_rows(self.folder.path):
                self.metrics |= {k: v for k, v in scalars(row).items() if k.startswith("val/")}
        self.has_checkpoints = not record.get("checkpoints_removed")
        self.seconds, self.peak_memory_mb = record.get("seconds"), record.get("peak_memory_mb")
        self.started, self.error = record.get("started"), record.get("error") or ""
        self._tail = None
        copies = [self.folder.path / name for name in self.folder.code_history()]
        self.code = " + ".join(
            os.path.relpath(each, self.folder.path.parents[1]) for each in copies
        )

    def group(self, key: str | None) -> str:
        return self.point[key] if key else ""

    def setting(self, group_key: str | None) -> tuple[str, int, bool]:
        """Return what the trials share whose scores are averaged."""
        return self.group(group_key), self.index, self.confirms is not None

    def has_progress(self) -> bool:
        return self.status == "completed" or (self.folder.path / "last.pt").exists()

    def score(self, metric: str) -> float | None:
        value = self.metrics.get(metric, math.nan)
        return value if math.isfinite(value) and self.status == "completed" else None

    def curve(self, metric: str) -> Curve:
        return curve_of(read_rows(self.folder.path), metric)

    def outline(self, metric: str) -> Curve:
        """Return the curve's lowest, highest and last point, reading only the rows that are new."""
        self._tail = self._tail or Tail(self.folder.path / "metrics.jsonl")
        rows, is_new = self._tail.read()
        before = {} if is_new else self._outline
        points = before | curve_of(rows, metric)
        self.points = (0 if is_new else self.points) + len(points) - len(before)
        ranked = sorted((x for x in points if not math.isnan(points[x])), key=points.__getitem__)
        self._outline = {x: points[x] for x in [*ranked[:1], *ranked[-1:], *sorted(points)[-1:]]}
        return self._outline


class SweepFolder(Folder):
    kind = "sweep"
    format_version = SWEEP_FORMAT_VERSION

    def record(self) -> dict[str, Any]:
        return sweep_record(self.path)

    def trial_folder(self, number: int) -> RunFolder:
        return RunFolder(self.path / "trials" / str(number))

    def numbers(self) -> list[int]:
        names = [path.name for path in self.path.glob("trials/*")]
        return sorted(int(name) for name in names if name.isdecimal())

    def trials(self) -> dict[int, Trial]:
        record = self.record()
        found = {n: read_trial(n, self.trial_folder(n).path, record) for n in self.numbers()}
        return {number: trial for number, trial in found.items() if trial}


def read_trial(number: int, path: Path, sweep: dict[str, Any] | None = None) -> Trial | None:
    """Read a trial's folder. A caller that has the `sweep`'s record spares reading it again."""
    if not (record := files.read_record(path / "trial.json", TRIAL_FORMAT_VERSION)):
        return None
    record = migrations.of_trial(record, number, sweep or sweep_record(path.parent.parent))
    keys = ("point", "seed", "failures", "pause_after", "index", "confirms")
    trial = Trial(number, RunFolder(path), **{key: record[key] for key in keys})
    trial.refresh()
    if trial.status in FAILURES:  # whoever should have counted it may not have lived to
        trial.failures = max(1, trial.failures)
    return trial


def shown(text: str) -> str:
    """Return a swept value as it was typed, without the quotes that only escaped it."""
    return str(parse_value(text).value) if text.startswith(("'", '"')) else text


def described(point: Point) -> str:
    return " ".join(f"{key}={brief(shown(text))}" for key, text in point.items())


def brief(value: Any) -> str:
    """Round measured and sampled numbers to four digits, and leave anything else as it is."""
    if isinstance(value, str) and len(value) > 12 and isinstance(scalar(value), float):
        value = float(value)
    if isinstance(value, float):
        return f"{value:.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"
    return "" if value is None else str(value)
