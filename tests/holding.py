"""Holds a run at a known point, so that a test's signal cannot come too late.

With HOLD_AT_SAVE=2, a process waits just before its second last.pt replaces the first, and makes
the file `held`, or the one that HELD_FILE names. It goes on once it is asked to stop, or once
`open-held` exists. While the first file exists no other run is held, and so no resume is.
A run's first epoch has two saves: one before its validation, and one after.
"""

import itertools
import os
import sys
import time
from pathlib import Path


def install() -> None:
    if "HOLD_AT_SAVE" not in os.environ:
        return
    number, saves = int(os.environ["HOLD_AT_SAVE"]), itertools.count(1)
    held, gate = Path(os.environ.get("HELD_FILE", "held")).absolute(), Path("open-held").absolute()

    def hook(event: str, arguments: tuple[object, ...]) -> None:
        is_save = event == "os.rename" and str(arguments[1]).endswith("last.pt")
        if is_save and next(saves) == number and not held.exists():
            held.touch()
            while not (gate.exists() or sys.modules["engine.process.stop"].requested()):
                time.sleep(0.01)

    sys.addaudithook(hook)
