"""Processes that this project's dead runs left behind."""

import contextlib
import os
from pathlib import Path

import psutil

from engine.config.project import PROJECT
from engine.errors import InputError
from engine.hardware.budget import MB
from engine.process.request import RUN_VARIABLE
from engine.storage.folders import RunFolder


def end(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        process.kill()  # psutil checks that the pid is still the same process
        process.wait(3)
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


def find() -> dict[psutil.Process, str]:
    """Describe this user's processes that a dead run started. A `tail -f` of its log is none."""
    me = psutil.Process()
    spared = {me.pid, *(parent.pid for parent in me.parents())}
    found = {}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, InputError):
            if process.pid in spared or process.username() != me.username():
                continue
            folder = _run_of(process)
            if folder and folder.record().get("project") == str(PROJECT) and not folder.is_live():
                size = f"{process.memory_info().rss // MB:,} MiB"
                found[process] = f"pid {process.pid} ({process.name()}, {size}) of {folder.path}"
    return found


def _run_of(process: psutil.Process) -> RunFolder | None:
    """Find its run by the variable that programs inherit, or the lock file that forks keep."""
    if run_dir := process.environ().get(RUN_VARIABLE):
        return RunFolder(Path(run_dir))
    for file in process.open_files():
        folder = RunFolder(Path(file.path).parent)
        if file.path == os.fspath(folder.lock_file) and getattr(file, "mode", "r+") == "r+":
            return folder
    return None
