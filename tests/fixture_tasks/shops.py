"""A task with groups and a last step. A file named `finish` makes that step fail or hang."""

import time
from pathlib import Path

from engine import Config, Task


class ShopsConfig(Config):
    shop: str = ""
    x: float = 0.0


class Shops(Task):
    config: ShopsConfig

    def values_of(self, key):
        return (key, ["007", 'a, "b"']) if key == "shop" else super().values_of(key)

    def fit(self, run):
        if self.config.shop == "broken":
            raise KeyError("no such shop")
        run.log({"val/loss": self.config.x}, 1)
        return {"val/loss": self.config.x}

    def finish(self, run, metrics):
        if Path("finish").exists():
            time.sleep(600 if Path("finish").read_text() == "hang" else 1 / 0)
        return {"test/loss": 2 * metrics["val/loss"]}

    def load_model(self, run_dir):
        return run_dir.name

    def predict(self, model, inputs):
        return [{"run": model}]
