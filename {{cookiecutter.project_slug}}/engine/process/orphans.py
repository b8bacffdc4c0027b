"""Processes that this project's dead runs left behind."""

import contextlib
import os
from dataclasses import dataclass
from pathlib import Path

import psutil

from engine.config.project import PROJECT
from engine.errors import InputError
from engine.hardware.budget import MB
from engine.process.request import RUN_VARIABLE
from engine.storage.folders import RunFolder


@dataclass(frozen=True)
class Orphan:
    process: psutil.Process
    description: str

    def __str__(self) -> str:
        return self.description

    def end(self) -> bool:
        with contextlib.suppress(psutil.Error):
            self.process.kill()  # psutil checks that the pid is still the same process
            self.process.wait(3)
        return not self.process.is_running() or self.process.status() == psutil.STATUS_ZOMBIE


def find() -> list[Orphan]:
    """Only our own user's, and only those that a run started: never a `tail -f` of its log."""
    me = psutil.Process()
    spared = {me.pid, *(parent.pid for parent in me.parents())}
    found = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, InputError):
            if process.pid in spared or process.username() != me.username():
                continue
            if (folder := _run_of(process)) and _is_dead_run_of_ours(folder):
                size = f"{process.memory_info().rss // MB:,} MiB"
                text = f"pid {process.pid} ({process.name()}, {size}) of {folder.path}"
                found.append(Orphan(process, text))
    return found


def _run_of(process: psutil.Process) -> RunFolder | None:
    """A program that a run started has the variable. A fork of it has the lock file open."""
    if run_dir := process.environ().get(RUN_VARIABLE):
        return RunFolder(Path(run_dir))
    for file in process.open_files():
        folder = RunFolder(Path(file.path).parent)
        if file.path == os.fspath(folder.lock_file) and getattr(file, "mode", "r+") == "r+":
            return folder
    return None


def _is_dead_run_of_ours(folder: RunFolder) -> bool:
    return folder.record().get("project") == str(PROJECT) and not folder.is_live()
