"""A trained model with its columns: saving it, opening it and predicting with it."""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightgbm as lgb
import numpy as np
from numpy.typing import NDArray

from engine import InputError, atomic_write
from tasks.tabular import migrations
from tasks.tabular.columns import feature_names
from tasks.tabular.fallback import Fallback
from tasks.tabular.history import Start

FORMAT_VERSION = 3


@dataclass
class Model:
    booster: lgb.Booster
    schema: dict[str, Any]
    groups: list[str]  # those that it learnt from
    learned_until: str | None = None  # the time of the newest target that it has seen
    learns: str = "level"  # what the trees give; see `boosting.learns`
    fallback: Fallback | None = None
    has_baselines: bool = True  # among its run's metrics
    tested: "Model | None" = None  # with data.refit, the model that has not seen the test rows

    def predict(
        self, x: NDArray[Any], start: Start | None, series: NDArray[Any], threads: int = 0
    ) -> NDArray[Any]:
        predicted = np.asarray(self.booster.predict(x, num_threads=threads))
        if start and self.learns != "level":
            predicted = start.from_label(predicted, self.learns)
        if start and self.fallback:
            predicted = self.fallback.apply(predicted, start.naive, series)
        return predicted

    def save(self, folder: Path) -> None:
        if self.tested:
            (folder / "tested").mkdir(exist_ok=True)
            self.tested.save(folder / "tested")
        text = self.booster.model_to_string().encode()
        kinds = [self.booster.feature_importance(kind).tolist() for kind in ("gain", "split")]
        ranked = sorted(zip(*kinds, feature_names(self.schema), strict=True), reverse=True)
        importances = [{"feature": name, "gain": gain, "splits": n} for gain, n, name in ranked]
        about = {"checksum": zlib.crc32(text), "groups": self.groups, "schema": self.schema}
        about |= {"learned_until": self.learned_until, "learns": self.learns}
        about |= {"fallback": self.fallback and self.fallback._asdict()}
        about |= {"has_baselines": self.has_baselines, "is_refit": bool(self.tested)}
        with atomic_write(folder / "model.txt") as partial:
            partial.write_bytes(text)
        _write(folder / "importances.json", {"format_version": 1, "features": importances})
        _write(folder / "model.json", {"format_version": FORMAT_VERSION, **about})

    @classmethod
    def load(cls, folder: Path) -> "Model":
        try:
            about = json.loads((folder / "model.json").read_bytes())
            if about["format_version"] > FORMAT_VERSION:
                raise InputError(f"{folder}/model.json has a newer format_version than this task.")
            about = migrations.of_model(about)
            text = (folder / "model.txt").read_bytes()
            if zlib.crc32(text) != about["checksum"]:  # LightGBM can crash on a damaged one
                raise ValueError("its checksum is wrong")
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"The model in {folder} is damaged ({error}).") from None
        return cls(
            lgb.Booster(model_str=text.decode()),
            about["schema"],
            about["groups"],
            about["learned_until"],
            about["learns"],
            about["fallback"] and Fallback(**about["fallback"]),
            about["has_baselines"],
            cls.load(folder / "tested") if about.get("is_refit") else None,
        )


def _write(path: Path, content: dict[str, Any]) -> None:
    text = json.dumps(content, indent=1, ensure_ascii=False)
    with atomic_write(path) as partial:
        partial.write_text(text + "\n", encoding="utf-8")
