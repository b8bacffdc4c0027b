import json
import math
from pathlib import Path

import pytest
import torch

from engine import SupervisedTask, isolated
from engine.cli import train
from engine.config.layers import merge, read_layers
from engine.config.load import parse
from engine.config.project import PROJECT, task_names
from engine.sweep.search.plan import Plan
from engine.task.discovery import load_config, new_task

CONFIGS = sorted(path.relative_to(PROJECT) for path in PROJECT.glob("configs/**/*.y*ml"))


def train_py(*arguments):
    """Do what `python train.py` does, in a new process that need not import torch again."""
    isolated(train.main, list(map(str, arguments)))


@pytest.mark.parametrize("path", CONFIGS, ids=str)
def test_every_config_validates(path):
    layers, _ = read_layers(path)
    if "task" not in merge(layers, []).children:
        pytest.skip(f"{path} is only a part of a config")
    stacks = [layers]
    if path.parent.name == "sweeps":
        plan = Plan.from_arguments(layers, [])
        stacks = [layers + plan.overrides(point) for point in plan.corners()]
    for stack in stacks:
        parsed = parse(stack)
        assert load_config(parsed).task == parsed.engine.task


@pytest.mark.parametrize("name", task_names())
def test_every_task_trains_and_resumes_exactly(name, tmp_path):
    """An epoch has three steps here. It uses configs/<task>.yaml, so keep that one offline."""
    path = Path("configs", f"{name}.yaml")
    if not path.exists():
        pytest.skip(f"there is no {path}")
    task = new_task(load_config(parse(read_layers(path)[0])))
    data = getattr(getattr(task.config, "data", None), "path", None)
    if data and not (Path(data).is_file() and Path(data).stat().st_size <= 2**20):
        pytest.skip(f"the data.path of {path} is no file of up to 1 MiB")
    if not isinstance(task, SupervisedTask) and name != "tabular":  # Add yours, if it is quick.
        pytest.skip(f"the {name} task has its own fit, which no key cuts short")
    first = ["-c", path, "--run-dir", tmp_path / "parts", "hardware.device=cpu"]
    if isinstance(task, SupervisedTask):
        first += ["train={epochs: 1, steps_per_epoch: 3, eval_every_epochs: 1}"]
        first += ["schedule.name=constant"]  # A decay could not be extended.
    train_py(*first)
    metrics = json.loads((tmp_path / "parts/run.json").read_text())["metrics"]
    metric = task.config.select.metric
    assert math.isfinite(metrics[metric if metric in metrics else "train/loss"])  # as in a GAN
    if isinstance(task, SupervisedTask):
        train_py("--resume", tmp_path / "parts", "train.epochs=2")
        train_py("-c", tmp_path / "parts/config.yaml", "--run-dir", tmp_path / "whole")
        parts, whole = (torch.load(tmp_path / run / "last.pt") for run in ("parts", "whole"))
        assert parts["epoch"] == 2
        torch.testing.assert_close(parts["model"], whole["model"], rtol=0, atol=0)
