"""Writing checkpoints that belong together, in a thread while training goes on."""

import contextlib
import os
import shutil
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine.storage import files
from engine.storage.parents import link_or_copy
from engine.training.checkpoints import checkpoint

States = Mapping[Path, dict[str, Any] | Path]  # for each file, its content or a file that has that


class Writer(threading.Thread):
    """Writes files, and keeps any error for the training process to raise."""

    def __init__(self, states: States) -> None:
        super().__init__(name="checkpoint writer")
        self.states = states
        self.error: BaseException | None = None

    def run(self) -> None:
        """Write the files, and free their copy of the tensors."""
        try:
            write(self.states, linking=True)
        except BaseException as error:
            self.error = error
        finally:
            self.states = {}


def write(states: States, linking: bool = False) -> None:
    """Put all files on the disk, and only then into their places, in order.

    So a full disk leaves the earlier ones, which match each other. With `linking`, the names of one
    state become hard links to one file.
    """
    with contextlib.ExitStack() as old_files, contextlib.ExitStack() as renames:
        written: dict[int, Path] = {}
        for path, state in reversed(list(states.items())):  # The stack renames the last one first.
            partial = renames.enter_context(files.atomic_write(path))
            if same := state if isinstance(state, Path) else written.get(id(state)):
                (link_or_copy if linking else shutil.copyfile)(same, partial)
            else:
                assert isinstance(state, dict)
                checkpoint.dump(state, partial)
                written[id(state)] = partial
            if path.exists() and os.name == "posix":  # Freeing its blocks would delay the next.
                old_files.enter_context(path.open("rb"))


def _finish_before_fork() -> None:
    """Keep a half-written file, and its copy of the weights, out of a new loader worker."""
    for thread in threading.enumerate():
        if isinstance(thread, Writer):
            thread.join()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_finish_before_fork)
