"""Sending a run to MLflow. Its store is asked what it has, so nothing is noted on our side."""

import functools
import itertools
import logging
import math
import os
import re
import time
from collections import Counter
from pathlib import Path
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, RunTag

from engine.config.changes import flatten
from engine.config.project import PROJECT
from engine.storage import files, locks, scratch
from engine.storage.curves import Row, scalars
from engine.storage.status import FAILURES
from engine.tracking.snapshot import Labels, Snapshot, digest

log = logging.getLogger(__name__)

_STATUSES = {"running": "RUNNING", "interrupted": "KILLED"} | dict.fromkeys(FAILURES, "FAILED")


def has(run: Snapshot) -> bool:
    """Tell whether this ended run has been sent as it is."""
    found = _find(run.labels)
    return bool(found and found.data.tags.get("folder.sent") == digest(run))


class Upload:
    def __init__(self, run: Snapshot) -> None:
        client = _client()
        parent = {"mlflow.parentRunId": _parent(run.sweep, run.started)} if run.sweep else {}
        found = _labelled(run.labels, run.started, parent | {"folder.sent": ""})
        self.id, self.last_step = found.info.run_id, 0
        self.place = re.sub(r"//[^/]*@", "//", mlflow.get_tracking_uri())  # without a password
        self.points_to_skip = Counter(
            (name, point.step)
            for name in found.data.metrics
            for point in client.get_metric_history(self.id, name)
        )
        self._describe(run)
        client.update_run(self.id, "RUNNING")

    def log(self, rows: list[Row]) -> None:
        points = []
        for row in rows:
            self.last_step = max(self.last_step, step := row["step"])
            epoch = {"epoch": row["epoch"]} if "epoch" in row else {}
            for name, value in (scalars(row) | epoch).items():
                if self.points_to_skip[_key(name), step]:
                    self.points_to_skip[_key(name), step] -= 1
                else:
                    points.append(_metric(name, value, step))
        _client().log_batch(self.id, points, synchronous=True)

    def close(self, run: Snapshot | None) -> None:
        """End the upload, with how the run stands now if that is known."""
        if not run:
            return
        self._describe(run)
        if run.status != "running":
            ended = int(1000 * (run.started + run.seconds))  # so its duration is the training's
            _client().set_terminated(self.id, _STATUSES.get(run.status, "FINISHED"), ended)
            _client().set_tag(self.id, "folder.sent", digest(run), synchronous=True)

    def _describe(self, run: Snapshot) -> None:
        """Send the config, the status and the final metrics, as far as they are new."""
        there = _client().get_run(self.id).data
        config = {_key(key): str(value)[:6000] for key, value in flatten(run.config).items()}
        params = [Param(key, value) for key, value in config.items() if key not in there.params]
        tags = {"status": run.status}
        for key, value in config.items():  # MLflow lets no parameter change, but a resume may
            if there.params.get(key, value) != value or f"resumed.{key}" in there.tags:
                tags[f"resumed.{key}"] = value
        final = [
            _metric(name, value, self.last_step)
            for name, value in run.final.items()
            if repr(there.metrics.get(_key(name))) != repr(value)  # which holds for NaN too
        ]
        _client().log_batch(self.id, final, params, _tags(tags), synchronous=True)


_parents: dict[str, str] = {}


def _parent(sweep: Labels, started: float) -> str:
    """Return the run under which a sweep's trials are nested. It has no results of its own."""
    if sweep.id not in _parents:
        found = _labelled(sweep, started, {})
        _client().set_terminated(found.info.run_id, end_time=found.info.start_time)
        _parents[sweep.id] = found.info.run_id
    return _parents[sweep.id]


def _labelled(labels: Labels, started: float, more: dict[str, str]) -> Any:
    """Find or create the run of this id, and give it today's name and tags."""
    client, start, mark = _client(), int(1000 * started), {"folder.id": labels.id}
    found = _find(labels) or client.create_run(_experiment(), start, mark, labels.name[:250])
    tags = {_key(f"tag.{tag}"): tag for tag in labels.tags} | more
    tags |= {"mlflow.runName": labels.name[:250], "folder": str(labels.path)}
    client.log_batch(found.info.run_id, tags=_tags(tags), synchronous=True)
    for removed in [key for key in found.data.tags if key.startswith("tag.") and key not in tags]:
        client.delete_tag(found.info.run_id, removed)
    return found


def _find(labels: Labels) -> Any:
    runs = _client().search_runs([_experiment()], f"tags.`folder.id` = '{labels.id}'")
    return runs[0] if runs else None


@functools.cache
def _experiment() -> str:
    if id := os.environ.get("MLFLOW_EXPERIMENT_ID"):
        return id
    name = wanted = _in_workspace(os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT.name)
    numbers = itertools.count(2)
    # A deleted experiment keeps its name and takes no runs. Restoring it would bring back its own.
    while (found := _client().get_experiment_by_name(name)) and found.lifecycle_stage == "deleted":
        name = f"{wanted}-{next(numbers)}"
    if name != wanted:
        log.info(f"MLflow's experiment {wanted} has been deleted, so this goes to {name}.")
    return str(found.experiment_id if found else _client().create_experiment(name))


def _in_workspace(name: str) -> str:
    """Put a bare name in the user's own folder on Databricks, whose experiments are paths."""
    scheme, _, profile = mlflow.get_tracking_uri().partition("://")
    if scheme != "databricks" or name.startswith("/"):
        return name
    from databricks.sdk import WorkspaceClient

    user = WorkspaceClient(profile=profile or None).current_user.me()
    return f"/Users/{user.user_name}/{name}"


@functools.cache
def _client() -> Any:
    if sqlite := re.fullmatch(r"sqlite:///([^?:%]+)", mlflow.get_tracking_uri()):
        _create_database(Path(sqlite[1]).absolute())
    return mlflow.MlflowClient()


def _create_database(path: Path) -> None:
    """Make a missing SQLite file in one go. MLflow's own way leaves it broken if it is killed."""
    locks.acquire(lock := scratch.cache_file("mlflow", path), wait_seconds=math.inf)
    try:
        if not path.exists():
            with files.atomic_write(path) as partial:
                mlflow.MlflowClient(f"sqlite:///{partial}").search_experiments()
    finally:
        locks.release(lock)


def _metric(name: str, value: float, step: int) -> Any:
    return Metric(_key(name), value, int(1000 * time.time()), step)


def _tags(tags: dict[str, str]) -> list[Any]:
    return [RunTag(key, value) for key, value in tags.items()]


def _key(name: str) -> str:
    """Replace what MLflow refuses in a name, such as the @ of recall@5, with underscores."""
    parts = re.sub(r"[^\w./ -]", "_", name[:240]).split("/")
    return "/".join(re.sub(r"^\.*$|^\.\.", "_", part) for part in parts)
