"""What a task has left in its run folder, in the form that the page draws."""

import base64
import csv
import json
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from engine.errors import describe
from engine.report import table
from engine.storage import media
from engine.storage.folders import RunFolder

MAX_CLASSES, MAX_BARS, MAX_SERIES, MAX_ROWS = 40, 25, 4, 200
IMAGES_OF_A_NAME, IMAGE_BYTES, TEXT_LENGTH = 4, 2_000_000, 5000
_LINES = ("truth", "baseline", "prediction")
Exhibit = dict[str, Any]


def of_run(folder: Path) -> Iterator[Exhibit]:
    """Yield the artifacts. Those with `test` set stay behind the page's switch for test scores."""
    readers = {"confusion_matrix.csv": _confusion, "importances.json": _importances}
    readers |= {"out_of_fold.csv": _predictions, "test_predictions.csv": _predictions}
    for name, reader in {"media": _media, **readers}.items():
        try:
            yield from list(reader(folder / name)) if (folder / name).exists() else []
        except Exception as error:  # a task may use such a name for something else
            yield {"kind": "text", "title": name, "text": f"It cannot be shown. {describe(error)}"}


def _media(folder: Path) -> Iterator[Exhibit]:
    """Show the latest text of each name, and images from the first to the latest."""
    by_name, room = defaultdict(list), IMAGE_BYTES
    for path in media.logged(folder.parent):
        by_name[unquote(path.stem.partition("-")[2]), path.suffix].append(path)
    for (name, suffix), paths in by_name.items():
        if suffix == ".txt":
            text = paths[-1].read_text(encoding="utf-8", errors="replace")[:TEXT_LENGTH]
            title = f"{name}, step {media.step_of(paths[-1])}"
            yield {"kind": "text", "title": title, "text": text}
            continue
        images, steps = [], IMAGES_OF_A_NAME - 1
        for at in sorted({(len(paths) - 1) * n // steps for n in range(steps + 1)}, reverse=True):
            if (size := paths[at].stat().st_size) <= room:
                png, room = base64.b64encode(paths[at].read_bytes()).decode(), room - size
                images.append({"step": media.step_of(paths[at]), "png": png})
        if images:
            yield {"kind": "images", "title": name, "images": images[::-1]}
        else:
            yield {"kind": "text", "title": name, "text": "These images are too large. See media/."}


def _unguarded(name: str) -> str:
    """Remove the apostrophe that keeps a spreadsheet from running a name as a formula."""
    return name[1:] if name[:1] == "'" and name[1:].lstrip()[:1] in tuple("=+-@") else name


def _confusion(path: Path) -> Iterator[Exhibit]:
    with path.open(newline="", encoding="utf-8") as file:
        (_, *names), *rows = csv.reader(file)
    # The image task scores its test set if it has one.
    is_test = any(map(table.is_test, RunFolder(path.parent).record().get("metrics", {})))
    title = f"Confusion matrix, {'test' if is_test else 'validation'}"
    yield _matrix(title, names, [list(map(int, row[1:])) for row in rows]) | {"test": is_test}


def _matrix(title: str, names: Sequence[str], counts: list[list[int]]) -> Exhibit:
    """Keep the classes that take part in the most mistakes."""
    everyone, columns = range(len(names)), list(map(sum, zip(*counts, strict=True)))
    mistakes = [sum(counts[n]) + columns[n] - 2 * counts[n][n] for n in everyone]
    kept = sorted(sorted(everyone, key=lambda n: -mistakes[n])[:MAX_CLASSES])
    title += f": the {MAX_CLASSES} most confused of {len(names):,}" if names[MAX_CLASSES:] else ""
    classes, cut = (
        [_unguarded(names[n]) for n in kept],
        [[counts[a][b] for b in kept] for a in kept],
    )
    return {"kind": "matrix", "title": title, "classes": classes, "counts": cut}


def _importances(path: Path) -> Iterator[Exhibit]:
    features = json.loads(path.read_bytes())["features"]
    total = sum(each["gain"] for each in features) or 1
    shares = [(str(each["feature"]), each["gain"] / total) for each in features[:MAX_BARS]]
    yield {"kind": "bars", "title": "Feature importance, as a share of the gain", "shares": shares}


def _predictions(path: Path) -> Iterator[Exhibit]:
    """Show classes as a matrix, and numbers beside the truth for the groups that gain the least."""
    is_test, pairs = path.name.startswith("test"), Counter[tuple[str, str]]()
    split = "test" if is_test else "validation"
    ours, baselines = defaultdict[str, float](float), defaultdict[str, float](float)
    for row in _rows(path):
        if "probability" in row:
            pairs[row["truth"], row["prediction"]] += 1
            continue
        truth, baseline, prediction = (float(row[name] or "nan") for name in _LINES)
        if math.isfinite(truth + baseline + prediction):
            ours[row.get("group", "")] += abs(prediction - truth)
            baselines[row.get("group", "")] += abs(baseline - truth)
    if names := sorted({name for pair in pairs for name in pair}):
        counts = [[pairs[true, predicted] for predicted in names] for true in names]
        yield _matrix(f"Confusion matrix, {split}", names, counts) | {"test": is_test}
    gains = {group: 1 - ours[group] / error for group, error in baselines.items() if error}
    groups = sorted(ours, key=lambda group: gains.get(group, math.inf))
    if len(gains) > 1:
        shares = [(_unguarded(name), gains[name]) for name in groups[:MAX_BARS] if name in gains]
        title = f"Gain over the baseline in {split} MAE, the worst of {len(gains):,} groups first"
        yield {"kind": "gains", "title": title, "test": is_test, "shares": shares}
    series = {group: dict[object, dict[str, str]]() for group in groups[:MAX_SERIES]}
    for number, row in enumerate(_rows(path)):
        if (kept := series.get(row.get("group", ""))) is not None:
            kept[row.get("forecast_for", number)] = row  # A date keeps its latest forecast.
            if len(kept) > MAX_ROWS:
                del kept[next(iter(kept))]
    for group, kept in series.items():
        rows = list(kept.values())
        axis = next(name for name in ("forecast_for", "time", "row") if name in rows[0])
        lines = {x: [_number(row[x]) for row in rows] for x in _LINES}
        title = f"The last {len(rows)} {split} rows" + (f" of {_unguarded(group)}" if group else "")
        title += ", each with its latest forecast" if axis == "forecast_for" else ""
        about = {"kind": "series", "title": title, "test": is_test, "axis": axis}
        yield about | {"x": [row[axis] for row in rows], "lines": lines}


def _rows(path: Path) -> Iterator[dict[str, str]]:
    with path.open(newline="", encoding="utf-8") as file:
        yield from csv.DictReader(file)


def _number(text: str) -> float | None:
    return float(f"{float(text):.7g}") if text and math.isfinite(float(text)) else None
