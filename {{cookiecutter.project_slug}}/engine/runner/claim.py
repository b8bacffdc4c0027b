"""Taking a run folder for an attempt: its lock, its copy of the code, and undoing a false start."""

import contextlib
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from engine.config import load, project
from engine.errors import InputError, describe
from engine.process.request import RunRequest
from engine.runner.decide import Decision
from engine.storage import code, files, logs, status
from engine.storage.curves import read_rows
from engine.storage.folders import RunFolder
from engine.storage.sources import Sources

log = logging.getLogger(__name__)

_BEFORE_TRAINING = {"config.yaml", ".config.yaml", "original", "run.json", "train.log", ".run.lock"}
_BEFORE_TRAINING |= {"metrics.jsonl", "tensorboard", "requirements.txt", "summary.txt", "code"}
_BEFORE_TRAINING |= {"example.pt", "out_of_memory.json", ".parent.partial"}


@contextlib.contextmanager
def claimed(request: RunRequest, folder: RunFolder, decision: Decision) -> Iterator[Path]:
    """Own the folder during the block, and give the copy of the code that is to run."""
    existed = bool(request.run_dir) and folder.path.exists()
    with folder.owned():
        before, last_saved = folder.record(), checkpoint_time(folder)
        if folder.owner() != decision.owner or folder.config_file.exists() != bool(decision.saved):
            raise InputError(f"Another run has just taken {folder.path}, or it has been moved.")
        earlier_copies = code.copies(folder.path)
        copy = save_code(folder, request.sources) if request.sources else project.CODE
        try:
            yield copy
        except InputError:  # a mistake that is found before any training leaves nothing behind
            if request.sweep_dir or last_saved != checkpoint_time(folder):
                raise
            if decision.saved and "resolved" in before:
                folder.write_config(load.to_yaml(decision.saved))
                files.write_record(folder.record_file, before)
                for new in set(code.copies(folder.path)) - set(earlier_copies):
                    shutil.rmtree(new)
            elif set(os.listdir(folder.path)) <= _BEFORE_TRAINING and not read_rows(folder.path):
                folder.clear(keeping_folder=existed)
            raise


def save_code(folder: RunFolder, sources: Sources) -> Path:
    """Save today's code. It replaces a copy of which no result is left."""
    if not has_results(folder):
        with files.writing(folder.path):
            for copy in code.copies(folder.path):
                shutil.rmtree(copy)
    return code.save(folder.path, sources)


def has_results(folder: RunFolder) -> bool:
    """Tell whether the task has left anything, such as a checkpoint, to continue from."""
    return bool(set(os.listdir(folder.path)) - _BEFORE_TRAINING - {"media", "slurm", "trial.json"})


def checkpoint_time(folder: RunFolder) -> int | None:
    """Return when last.pt was written, or None if there is none."""
    last = folder.path / "last.pt"
    return last.stat().st_mtime_ns if last.exists() else None


@contextlib.contextmanager
def amend_after_ranks(folder: RunFolder) -> Iterator[None]:
    """Record the ranks' first failure, since rank 0 may have died or seen only its consequence."""
    owner_before = folder.owner()
    try:
        yield
    except BaseException as error:
        if folder.owner() != owner_before:
            if folder.record().get("error") != describe(error):
                with logs.log_to_file(folder.log_file):
                    log.critical(f"The first failure among the ranks: {describe(error)}")
            status.raised(folder, error)
        raise
