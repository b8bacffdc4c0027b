"""Bringing a stored checkpoint up to date. All other code knows only today's keys."""

import math
from pathlib import Path
from typing import Any

from engine.storage.curves import read_rows

NO_ATTRIBUTES: dict[str, Any] = {"values": {}, "in_place": [], "checksums": {}}


def of_model(saved: dict[str, Any]) -> dict[str, Any]:
    """Return any checkpoint with the keys that using its model takes."""
    added = {"total_steps": None, "attributes": NO_ATTRIBUTES, "is_best_model": False, "frozen": {}}
    return added | saved


def of_last(saved: dict[str, Any], run_dir: Path, batches: int, accumulate: int) -> dict[str, Any]:
    """Return last.pt with today's keys. A pass over the training data has so many `batches`."""
    if "feed" not in saved:
        saved = _of_first_release(saved, run_dir, batches, accumulate)
    added: dict[str, Any] = {"attributes_of_other_ranks": [], "cuts_eval_batches": True}
    added |= {"optimizers_in_training": False, "has_reentrant_checkpoints": False}
    added |= {
        "first_epoch": 0,
        "step_offset": 0,
        "parents_score": None,
        "optimizers_as_built": None,
    }
    return added | {"skipped": [0, 0, -1]} | saved


def _of_first_release(
    saved: dict[str, Any], run_dir: Path, batches: int, accumulate: int
) -> dict[str, Any]:
    """Derive the place in the data and in the curves. There, an epoch was always one pass."""
    steps_into_epoch = saved["step"] - saved["epoch"] * math.ceil(batches / accumulate)

    def is_before(row: dict[str, Any]) -> bool:
        unit = "epoch" if "train/loss" in row else "step"  # An epoch's row needs the whole epoch.
        return bool(row[unit] <= saved[unit])

    rates = [group["lr"] for group in saved["optimizer"]["param_groups"]]
    return saved | {
        "feed": {"passes": saved["epoch"], "taken": min(batches, steps_into_epoch * accumulate)},
        "curve_rows": sum(map(is_before, read_rows(run_dir))),
        "schedule": saved["schedule"] | {"rates": rates},
        "requires_grad": {},
        "in_eval": None,  # The modes stay as they were built.
        "pending_metrics": None,
        "uses_total_steps": False,
    }
