"""Training the tabular task in the test's own process."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import pandas as pd

from harness import config_of
from tasks.tabular.task import TabularTask


def train(*keys):
    task = TabularTask(config_of("tabular", *keys))
    task.prepare()
    folder = Path(tempfile.mkdtemp(dir="."))
    run = SimpleNamespace(dir=folder, threads=1, device="cpu", log=lambda *_: None)
    found = task.fit(run)
    found |= task.finish(run, found)
    model = task.load_model(folder)

    def predict(path=None):
        return pd.DataFrame(task.predict(model, [str(path or task.config.data.path)]))

    return SimpleNamespace(task=task, dir=folder, metrics=found, model=model, predict=predict)
