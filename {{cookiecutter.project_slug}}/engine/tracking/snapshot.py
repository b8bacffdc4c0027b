"""What a tracker is told of a run besides its curves, as read from its folder."""

import hashlib
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any

import yaml

from engine.config import secrets
from engine.storage import files
from engine.storage.curves import scalars
from engine.storage.folders import RunFolder, sweep_record


@dataclass(frozen=True)
class Labels:
    """Names a run or a sweep. The id stays the same when it is resumed, renamed or moved."""

    id: str
    name: str
    tags: list[str]
    path: Path


@dataclass(frozen=True)
class Snapshot:
    labels: Labels
    sweep: Labels | None  # of a trial
    config: dict[str, Any]
    status: str
    final: dict[str, float]  # named final/..., so that they add no point to a curve
    started: float
    seconds: float
    curve_bytes: int  # so that further rows make another snapshot


def read(folder: RunFolder) -> Snapshot | None:
    """Return how a run stands now, or None if it has not begun."""
    record = folder.record()
    if "started" not in record or not folder.config_file.exists():
        return None
    config = secrets.masked(yaml.safe_load(folder.config_file.read_bytes()))
    above = folder.path.parent.parent
    is_trial = (folder.path / "trial.json").exists()
    sweep = sweep_record(above) if is_trial else {}
    id = record["id"]
    labels, group = _labels(id, config, folder.path), None
    if "id" in sweep:
        group = _labels(sweep["id"], sweep, above)
        labels = Labels(id, f"{group.name}/{folder.path.name}", group.tags, folder.path)
    return Snapshot(
        labels,
        group,
        config={
            k: v for k, v in config.items() if k not in ("format_version", "sweep", "tracking")
        },
        status=record["status"],
        final={f"final/{name}": value for name, value in scalars(record["metrics"]).items()},
        started=datetime.fromisoformat(record["started"]).timestamp(),
        seconds=record["seconds"],
        curve_bytes=files.size(folder.path / "metrics.jsonl"),
    )


def _labels(id: str, source: dict[str, Any], path: Path) -> Labels:
    tracking = source.get("tracking", {})
    tags = list(dict.fromkeys(filter(None, tracking.get("tags", []))))
    return Labels(id, tracking.get("name") or path.name, tags, path)


def digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]
