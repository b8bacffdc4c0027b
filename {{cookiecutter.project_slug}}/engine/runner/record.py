"""What run.json says of one attempt at a run: how it began, and how it ended."""

import contextlib
import datetime
import logging
import os
import platform
import shlex
import time
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch

from engine.config import changes, load, secrets
from engine.config.sections import Config
from engine.errors import InputError, Interrupted, RunError, listed
from engine.hardware import budget
from engine.hardware.load import watcher
from engine.process import stop
from engine.process.request import RunRequest
from engine.runner.claim import checkpoint_time, has_results
from engine.runner.decide import Decision
from engine.storage import code, curves, files, parents, status
from engine.storage.folders import RunFolder, new_id
from engine.training.devices.choosing import Placement

log = logging.getLogger(__name__)


class RunRecord:
    """Records one attempt as a context manager. Enter it with the folder's lock held."""

    def __init__(
        self,
        request: RunRequest,
        folder: RunFolder,
        decision: Decision,
        placement: Placement,
        copy: Path,
    ) -> None:
        """`copy` is the saved code that is running."""
        self.request, self.folder, self.placement, self.copy = request, folder, placement, copy
        self.config, self.saved, self.checksum = decision.config, decision.saved, decision.checksum
        self.before = folder.record() if self.saved and "resolved" in folder.record() else {}
        # With the config, these decide the weights.
        version = str(torch.__version__)
        self.resolved = {k: getattr(placement, k) for k in ("device", "devices", "strategy")}
        self.resolved |= {"gpus": list(placement.gpus), "threads": placement.threads}
        self.resolved |= {"precision": self.config.hardware.precision, "torch": version}
        self.started = time.monotonic()
        self.next_tick = self.started + 0.1
        self.last_saved = checkpoint_time(folder)
        self.if_no_result: dict[str, Any] = {}  # takes back other code that saves no checkpoint
        self.exits = contextlib.ExitStack()

    def __enter__(self) -> Self:
        folder = self.folder
        log.info(f"Training in {folder.path} on {self.placement}.")
        watcher.look()
        now: dict[str, Any] = {"host": platform.node(), "pid": os.getpid(), "data": self.checksum}
        now |= {"resolved": self.resolved, "code": os.path.relpath(self.copy, folder.path)}
        with stop.deferred():
            if self.saved and self.before:
                # The status first: a kill in between must not leave a raised run "completed".
                status.running(folder, **now, **self._resumed(self.saved))
                folder.write_config(load.to_yaml(self.config))
            else:
                folder.save_originals(self.request.originals)
                files.write_text(folder.path / "requirements.txt", self.request.requirements)
                folder.write_config(load.to_yaml(self.config))
                first = {"started": _timestamp(), "seconds": 0.0, "peak_memory_mb": 0.0}
                first |= {"id": new_id(), **self.request.provenance}
                status.running(folder, **now, exact=True, resumes=[], **first)
                self._compare_with_parent()
        self.exits.enter_context(stop.on_second(self._leave_now))
        return self

    def _compare_with_parent(self) -> None:
        if source := self.config.train.branch_from:
            with contextlib.suppress(InputError):  # A sweep's parent may be gone by now.
                parent = RunFolder(parents.state_file(source).parent)
                if earlier := parent.saved_code():
                    sources = code.read(earlier), code.read(self.copy)
                    if names := code.differences(*sources, self.config.task):
                        log.warning(f"The code differs from the parent's in {listed(names)}.")

    def _resumed(self, saved: Config) -> dict[str, Any]:
        """Return the fields that say what this resume changes, and whether it stays exact."""
        resolved = self.resolved
        moved = changes.diff({key: self.before["resolved"].get(key) for key in resolved}, resolved)
        config = self.config.model_copy(update={"tracking": saved.tracking})  # which is no change
        changed = changes.diff(saved, config) | {f"resolved.{k}": v for k, v in moved.items()}
        on_cpu = self.placement.device == "cpu"
        inexact = [
            f"{key} {old} -> {new}"
            for key, (old, new) in changed.items()
            if (key.startswith("resolved.") and (on_cpu or key != "resolved.threads"))
            or key in ("hardware.channels_last", "hardware.compile", "hardware.eval_precision")
            or (key == "hardware.tf32" and not on_cpu)
        ]
        if self.config.hardware.compile:  # its kernels depend on the shapes that it has met so far
            inexact.append("hardware.compile")
        if not on_cpu and not self.config.train.deterministic:
            inexact.append("a GPU without train.deterministic")
        epochs = saved.train.epochs
        if "train.epochs" in changed and epochs % saved.train.eval_every_epochs:
            rows = curves.read_rows(self.folder.path)
            if any("train/loss" in row and row.get("epoch") == epochs for row in rows):
                inexact.append(f"a longer run would not have validated after epoch {epochs}")
        if self.last_saved is None:  # it starts over, as far as these matter
            inexact = []
        is_exact = not inexact and (self.before["exact"] or not has_results(self.folder))
        if edited := edited_code(self.folder, self.copy, self.config.task):
            inexact.append(f"the code has changed in {listed(edited['changed_files'])}")
        if inexact:
            log.warning(f"This resume is not exact: {', '.join(inexact)}.")
        provenance = self.request.provenance
        entry = {
            "started": _timestamp(),
            "host": platform.node(),
            "changes": secrets.masked(changed),
        }
        entry |= {k: v for k, v in provenance.items() if v != self.before.get(k)}
        if edited and self.last_saved:
            self.if_no_result = {"exact": is_exact, "resumes": [*self.before["resumes"], entry]}
            self.if_no_result["code"] = self.before["code"]
        resumes = [*self.before["resumes"], entry | edited]
        return {"exact": is_exact and not edited, "resumes": resumes}

    def tick(self) -> None:
        """Record the time so far, which a kill would lose. This takes a hundredth of the time."""
        if (began := time.monotonic()) >= self.next_tick:
            self.folder.update(**self._usage())
            self.next_tick = began + (time.monotonic() - began) * 100
        watcher.look()

    def _usage(self) -> dict[str, float]:
        usage = {
            "seconds": round(self.before.get("seconds", 0) + time.monotonic() - self.started, 3),
            "peak_memory_mb": max(self.before.get("peak_memory_mb", 0), budget.peak_memory_mb()),
        }
        if torch.cuda.is_initialized():
            usage["peak_gpu_memory_mb"] = torch.cuda.max_memory_reserved() // budget.MB
        return usage

    def complete(self, metrics: Mapping[str, float], finished: bool) -> None:
        """Record success. `finished` is false where `Task.finish` is left for a sweep's winner."""
        status.completed(self.folder, announced(metrics), finished=finished, **self._usage())

    def _leave_now(self, signum: int) -> None:
        try:
            status.raised(self.folder, Interrupted(signum), **self._usage())
        finally:
            os._exit(128 + signum)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.exits.close()
        if error is None:
            return
        with stop.deferred():
            fields = self.if_no_result if checkpoint_time(self.folder) == self.last_saved else {}
            status.raised(self.folder, error, **self._usage(), **fields)
        if isinstance(error, Interrupted):
            log.info(f"Stopped: {error}.")
            if not self.request.sweep_dir:
                folder = shlex.quote(str(self.folder.path))
                log.info(f"Continue with: python train.py --resume {folder}")
        elif isinstance(error, InputError | RunError):
            log.critical(error)
        else:
            log.critical("".join(traceback.format_exception(error)).rstrip())


def edited_code(folder: RunFolder, copy: Path, task: str) -> dict[str, Any]:
    """Return what a resume records if the folder's results come from other code than `copy`."""
    earlier = folder.saved_code()
    if not folder.record().get("code") or earlier == copy or not has_results(folder):
        return {}
    names = ["unknown files, as the saved copy is missing"]
    if earlier:
        names = code.differences(code.read(earlier), code.read(copy), task)
    return {"earlier_code": folder.record()["code"], "changed_files": names} if names else {}


def finished(folder: RunFolder, metrics: Mapping[str, float], copy: Path, task: str) -> None:
    """Record that `Task.finish` has run for a trial, perhaps with other code than its `fit`."""
    fields: dict[str, Any] = {}
    if edited := edited_code(folder, copy, task):
        log.warning(
            f"The code has changed in {listed(edited['changed_files'])} since its training."
        )
        entry = {"started": _timestamp(), "host": platform.node(), "changes": {}} | edited
        fields = {"exact": False, "resumes": [*folder.record()["resumes"], entry]}
        fields["code"] = os.path.relpath(copy, folder.path)
    folder.update(metrics=announced(metrics), finished=True, **fields)


def announced(metrics: Mapping[str, float]) -> dict[str, float]:
    """Log the final metrics, and return them as floats."""
    metrics = {name: float(value) for name, value in metrics.items()}
    log.info("  ".join(["Completed:", *(f"{k} {v:.4g}" for k, v in metrics.items())]))
    return metrics


def _timestamp() -> str:
    return datetime.datetime.now().astimezone().isoformat(timespec="seconds")
