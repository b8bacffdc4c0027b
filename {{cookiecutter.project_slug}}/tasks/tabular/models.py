"""A trained model with its columns: saving it, opening it, and predicting for a file."""

import json
import logging
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightgbm as lgb
import numpy as np

from engine import InputError, atomic_write
from tasks._files.config import CsvFormat
from tasks._files.table import Table
from tasks.tabular import columns
from tasks.tabular.columns import feature_names
from tasks.tabular.rows import some
from tasks.tabular.scores import chances

log = logging.getLogger(__name__)
FORMAT_VERSION = 1


@dataclass
class Model:
    booster: lgb.Booster
    schema: dict[str, Any]
    groups: list[str]  # those that it learnt from

    def save(self, folder: Path) -> None:
        text = self.booster.model_to_string().encode()
        kinds = [self.booster.feature_importance(kind).tolist() for kind in ("gain", "split")]
        ranked = sorted(zip(*kinds, feature_names(self.schema), strict=True), reverse=True)
        importances = [{"feature": name, "gain": gain, "splits": n} for gain, n, name in ranked]
        about = {"checksum": zlib.crc32(text), "groups": self.groups, "schema": self.schema}
        with atomic_write(folder / "model.txt") as partial:
            partial.write_bytes(text)
        _write(folder / "importances.json", {"features": importances})
        _write(folder / "model.json", about)

    @classmethod
    def load(cls, folder: Path) -> "Model":
        try:
            about = json.loads((folder / "model.json").read_bytes())
            if about["format_version"] > FORMAT_VERSION:
                raise InputError(f"{folder}/model.json has a newer format_version than this task.")
            text = (folder / "model.txt").read_bytes()
            if zlib.crc32(text) != about["checksum"]:  # LightGBM can crash on a damaged one
                raise ValueError("its checksum is wrong")
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"The model in {folder} is damaged ({error}).") from None
        return cls(lgb.Booster(model_str=text.decode()), about["schema"], about["groups"])


def _write(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps({"format_version": FORMAT_VERSION, **content}, indent=1, ensure_ascii=False)
    with atomic_write(path) as partial:
        partial.write_text(text + "\n", encoding="utf-8")


def predict_file(
    models: Mapping[str | None, Model], path: Path, format: CsvFormat
) -> Iterator[dict[str, Any]]:
    """Each row by its group's model, in the file's order."""
    schemas = [model.schema for model in models.values()]
    group, time, classes = (schemas[0][key] for key in ("group", "time", "classes"))
    if any(schema["classes"] != classes for schema in schemas):
        raise InputError("These models do not predict the same thing. Give one trial's folder.")
    table = Table(path, format, expected=schemas[0]["features"][0]["column"])
    needed = dict.fromkeys(
        filter(None, [group, *(f["column"] for s in schemas for f in s["features"])])
    )
    if missing := [column for column in needed if column not in table.columns]:
        others = f"; nor has it {some(missing[1:])}" if missing[1:] else ""
        table.find(missing[0], f"the model needs it{others}")
    if not len(table):
        return
    table.usual_mark = schemas[0].get("decimal")
    table.not_numbers = ({*table.columns} - {*needed}) | {time, group}
    members: dict[str | None, list[int]] = {}
    for row, name in enumerate(table.text(group) if group else [None] * len(table)):
        if name not in models:
            why = "has no model here" if name in schemas[0]["groups"] else "is not a group"
            known = some([each for each in models if each])
            raise table.error(row, group, f"{why}. There are models for {known}")
        members.setdefault(name, []).append(row)
    times = columns.read_times(table, time, schemas[0]["date_order"]) if time in needed else None
    predicted, features = np.empty((len(table), len(classes) or 1)), None
    for name, rows in members.items():
        if models[name].schema["features"] != features:  # as after a sweep over data.drop
            x = columns.encode(table, features := models[name].schema["features"], times)
        own = np.asarray(models[name].booster.predict(x[rows]))
        predicted[rows] = chances(own) if classes else own[:, None]

    shown = {name: table.text(name) for name in (group, time) if name in table.columns}
    for row, (line, values) in enumerate(zip(table.lines.tolist(), predicted, strict=True)):
        answer: dict[str, Any] = {"prediction": float(values[0])}
        if classes:
            answer = {"prediction": classes[values.argmax()]}
            answer["probability"] = round(float(values.max()), 6)
        yield {"input": str(path), "row": line, **{k: v[row] for k, v in shown.items()}, **answer}
