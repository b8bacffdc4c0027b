"""Bringing run.json, sweep.json and trial.json up to date as they are read.

All other code knows only today's keys. The files stay as they are until their next write.
"""

import hashlib
import re
from pathlib import Path
from typing import Any

from engine.config.direction import natural_mode
from engine.config.layers import KEPT
from engine.config.migrations import BEFORE_VERSION_2
from engine.config.project import PROJECT
from engine.storage import signatures

Record = dict[str, Any]


def of_run(record: Record, folder: Path) -> Record:
    """Give a run that has begun an id, which must come out the same at every reading."""
    if "started" in record and "id" not in record:
        is_trial = (folder / "trial.json").exists()
        origin = [record["started"], record["cwd"], record["command"], is_trial and folder.name]
        return record | {"id": hashlib.sha256(repr(origin).encode()).hexdigest()[:16]}
    return record


def of_trial(record: Record, number: int, sweep: Record) -> Record:
    """Return trial.json with the keys that only some trials have."""
    index = number // sweep.get("trials_per_index", 1)
    return {"pause_after": None, "confirms": None, "index": index} | record


def is_own_unsigned(copy: Path, run: Record) -> bool:
    """Tell whether a copy from before there were signatures is this user's, from this project.

    It must have been on this disk before the engine that signs, which no sender can arrange.
    """
    is_earlier = copy.stat().st_ctime < Path(__file__).stat().st_ctime
    return is_earlier and signatures.is_users(copy) and run.get("project") == str(PROJECT)


def of_sweep(record: Record, folder: Path) -> Record:
    """Return sweep.json as version 2."""
    # A trial without an index has it by its number, as the sweep was before it gained any seeds.
    each = record.get("seeds", 1) * len(record.get("groups", [""]))
    record = {"trials_per_index": each, "own_point": None, "first_point": None} | record
    record.setdefault("joined", {})
    if record["format_version"] >= 2:
        return record
    if "shape" not in record:
        record = _of_first_release(record, folder)
    # These come first, so that any value of the user's wins.
    kept = [_kept(f"{key}={text}") for key, text in BEFORE_VERSION_2.items()]
    kept.append(_kept("format_version=2"))  # By this a task knows a config that was stored.
    new = {"format_version": 2, "layers": [*kept, *map(_as_read, record["layers"])], "resumes": []}
    return record | new | {"eval_batch_size": None, "init_checksums": {}}


def _as_read(layer: Record) -> Record:
    """Version 1 took a line that begins with # for a comment, even in a text of several lines."""
    text = re.sub(r"(?m)^[ \t]+#", "#", layer["text"])
    return layer | {"text": text} if layer.get("is_file") else layer


def _kept(text: str) -> Record:
    return {"text": text, "place": KEPT, "cwd": "", "variables": None}


def _of_first_release(record: Record, folder: Path) -> Record:
    # There a $ in a path meant nothing, which a layer without variables keeps.
    parts = {k: [{"variables": None} | each for each in record[k]] for k in ("layers", "space")}
    if not natural_mode(record["select"]["metric"]):  # It also guessed more metrics' directions.
        parts["layers"].append(_kept(f"select.mode={record['select']['mode']}"))
    runs = [path.read_bytes() for path in folder.glob("trials/*/run.json")]
    has_ended = not any(
        b'"status": "interrupted"' in run or b'"status": "running"' in run for run in runs
    )
    return {"shape": {}, "tracking": {}, "ended": has_ended} | record | parts
