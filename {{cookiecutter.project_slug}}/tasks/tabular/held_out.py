"""Saving what the models predicted for rows that they had not learnt from."""

from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from engine import atomic_write
from tasks.tabular.baselines import Baseline
from tasks.tabular.fallback import Fallback
from tasks.tabular.scores import answers, chances


def save_predictions(
    path: Path,
    baseline: Baseline,
    predicted: NDArray[Any],
    fallback: Fallback | None,
    folds: NDArray[Any] | None = None,
) -> None:
    rows, numbers = baseline.rows, baseline.numbers
    classes = [_as_text(name) for name in rows.schema["classes"]]
    found: dict[str, Any] = {"row": rows.lines[numbers]}
    if rows.schema["group"]:
        names = np.array([_as_text(name) for name in rows.schema["groups"]], object)
        found["group"] = names[rows.groups[numbers]]
    if rows.times is not None:
        found["time"] = rows.dates(rows.times[numbers])
    if rows.due is not None:
        found["forecast_for"] = rows.dates(rows.due[numbers])
    if folds is not None:
        found["fold"] = folds
    found["truth"] = np.take(classes, baseline.truth.astype(int)) if classes else baseline.truth
    found |= answers(predicted, classes)
    if fallback:
        found["method"] = fallback.methods(baseline.series)
    found["baseline"] = answers(baseline.predicted, classes)["prediction"]
    if classes:
        found |= {f"probability_{n}": p for n, p in zip(classes, chances(predicted).T, strict=True)}
    with atomic_write(path) as partial:
        pd.DataFrame(found).to_csv(partial, index=False, compression=None, lineterminator="\n")


def _as_text(name: str) -> str:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    is_number = name[1:].replace(".", "", 1).isdecimal() and name[0] in "+-"
    return f"'{name}" if name.startswith(("=", "+", "-", "@")) and not is_number else name
