"""Sending a run to Weights & Biases."""

import re
import shutil
from pathlib import Path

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
    is_offline = settings.mode in ("offline", "dryrun")
    return "sent-" + digest([run, is_offline, settings.base_url, settings.entity, _project()])


def _local_folders(run: Snapshot, kind: str) -> list[Path]:
    return list(Path(wandb.setup().settings.wandb_dir).glob(f"{kind}-*-{run.labels.id}*"))


def _project() -> str:
    return wandb.setup().settings.project or re.sub(r"[/\\#?%:]", "_", PROJECT.name)


class Upload:
    """W&B's own step counts the rows, and on a resume it drops the steps that it has."""

    def __init__(self, run: Snapshot) -> None:
        # Offline there is no resume. The run is written anew, in place of its earlier folder.
        earlier = _local_folders(run, "offline-run")
        tags = [tag[:64] for tag in run.labels.tags]
        self.run = wandb.init(
            id=run.labels.id,
            resume="allow",
            reinit="create_new",
            project=_project(),
            name=run.labels.name,
            tags=tags,
            group=run.sweep and f"{run.sweep.name[:100]}-{run.sweep.id[:6]}",
            config=run.config,
        )
        for folder in earlier if self.run.offline else []:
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
            for mark in [m for each in _local_folders(run, "*run") for m in each.glob("sent-*")]:
                mark.unlink()
            (folder / _mark(run)).touch()
