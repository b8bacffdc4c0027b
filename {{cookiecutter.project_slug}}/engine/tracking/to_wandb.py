"""Sending a run to Weights & Biases."""

import re
import shutil
from pathlib import Path
from typing import Any

import wandb

from engine.config.project import PROJECT
from engine.storage.curves import Row, scalars
from engine.storage.status import FAILURES
from engine.tracking.snapshot import Snapshot, digest


def has(run: Snapshot) -> bool:
    """Tell whether this ended run has been sent as it is, by a mark in W&B's local folder."""
    return any((each / _mark(run)).exists() for each in _local_folders(run, "*run"))


def _mark(run: Snapshot) -> str:
    settings = wandb.setup().settings
    return "sent-" + digest([run, _is_offline(), settings.base_url, settings.entity, _project()])


def _is_offline() -> bool:
    return wandb.setup().settings.mode in ("offline", "dryrun")


def _local_folders(run: Snapshot, kind: str) -> list[Path]:
    return list(Path(wandb.setup().settings.wandb_dir).glob(f"{kind}-*-{run.labels.id}*"))


def _project() -> str:
    return wandb.setup().settings.project or re.sub(r"[/\\#?%:]", "_", PROJECT.name)


def _start(run: Snapshot, **options: Any) -> Any:
    """Start W&B's run. It refuses the id of a deleted one, so that is followed by ID_v2, ID_v3...

    Each refusal takes W&B's whole init timeout. Its local folders tell where the last search ended.
    """
    tried = [re.search(r"_v(\d+)", each.name) for each in _local_folders(run, "*run")]
    version = max((int(found[1]) for found in tried if found), default=1)
    while True:
        try:
            id = run.labels.id if version == 1 else f"{run.labels.id}_v{version}"
            return wandb.init(id=id, **options)
        except wandb.errors.CommError as error:
            if "previously created and deleted" not in str(error):
                raise
        version += 1


class Upload:
    """W&B's own step counts the rows, and on a resume it drops the steps that it has."""

    def __init__(self, run: Snapshot) -> None:
        for mark in [m for each in _local_folders(run, "*run") for m in each.glob("sent-*")]:
            mark.unlink()
        # Offline the run is written whole, in place of its earlier folder. It is no resume, or
        # `wandb sync` would add its rows to those that it has synced before.
        earlier = _local_folders(run, "offline-run") if _is_offline() else []
        tags = [tag[:64] for tag in run.labels.tags]
        self.run = _start(
            run,
            resume=None if _is_offline() else "allow",
            reinit="create_new",
            project=_project(),
            name=run.labels.name,
            tags=tags,
            group=run.sweep and f"{run.sweep.name[:100]}-{run.sweep.id[:6]}",
            config=run.config,
        )
        for folder in earlier:
            shutil.rmtree(folder)
        if self.run.resumed:
            self.run.name, self.run.tags = run.labels.name, tags
        self.run.define_metric("*", step_metric="step")
        self.place = self.run.url or self.run.settings.wandb_dir
        self.rows = 0

    def log(self, rows: list[Row]) -> None:
        for row in rows:
            self.run.log(row | scalars(row), step=self.rows, commit=True)
            self.rows += 1

    def close(self, run: Snapshot | None) -> None:
        """End the upload, with how the run stands now if that is known."""
        if run:
            self.run.config.update(run.config, allow_val_change=True)
            self.run.summary.update(run.final | {"status": run.status})
            self.run.summary["folder"] = str(run.labels.path)
        folder = Path(self.run.settings.sync_dir)
        self.run.finish(exit_code=int(bool(run and run.status in FAILURES)))
        if run and folder.is_dir():
            (folder / _mark(run)).touch()
