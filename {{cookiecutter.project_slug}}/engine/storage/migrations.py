"""Bringing run.json, sweep.json and trial.json up to date as they are read.

All other code knows only today's keys. The files stay as they are until their next write.
"""

import hashlib
from pathlib import Path
from typing import Any

from engine.config.direction import natural_mode
from engine.config.layers import KEPT

Record = dict[str, Any]


def of_run(record: Record, folder: Path) -> Record:
    """Give a run that has begun an id, which must come out the same at every reading."""
    if "started" in record and "id" not in record:
        is_trial = (folder / "trial.json").exists()
        origin = [record["started"], record["cwd"], record["command"], is_trial and folder.name]
        return record | {"id": hashlib.sha256(repr(origin).encode()).hexdigest()[:16]}
    return record


def of_trial(record: Record) -> Record:
    """Return trial.json with the keys that only some trials have."""
    return {"pause_after": None} | record


def of_sweep(record: Record, folder: Path) -> Record:
    """Return sweep.json with today's keys."""
    if "shape" in record:
        return record
    # In the first release a $ in a path meant nothing, which a layer without variables keeps.
    parts = {k: [{"variables": None} | each for each in record[k]] for k in ("layers", "space")}
    if not natural_mode(record["select"]["metric"]):  # It also guessed more metrics' directions.
        mode = f"select.mode={record['select']['mode']}"
        parts["layers"].append({"text": mode, "place": KEPT, "cwd": "", "variables": None})
    runs = [path.read_bytes() for path in folder.glob("trials/*/run.json")]
    has_ended = not any(
        b'"status": "interrupted"' in run or b'"status": "running"' in run for run in runs
    )
    return {"shape": {}, "tracking": {}, "ended": has_ended} | record | parts
