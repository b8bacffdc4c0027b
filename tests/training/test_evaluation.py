import shutil
from pathlib import Path

import pytest
import torch

from harness import (
    history,
    like,
    weights,
)

RUN = Path("run")


def test_metrics_equal_one_pass_over_the_whole_split_for_any_batch_size(cli, reference):
    x = torch.randn(257, 4, generator=torch.Generator().manual_seed(2))
    y = (x[:, 0] + x[:, 1] > 0).long()
    nn = torch.nn
    model = nn.Sequential(
        nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 2)
    )
    model.load_state_dict(weights(reference, "best.pt"))
    out = model.eval()(x).detach()
    expected = {
        "test/loss": nn.functional.cross_entropy(out, y).item(),
        "test/accuracy": (out.argmax(1) == y).double().mean().item(),
        "test/rmse": (out[:, 1] - y).square().mean().sqrt().item(),
        "test/count": 257,
    }
    moved = shutil.copytree(reference, "moved")
    for override in ("loader.batch_size=1", "loader={batch_size: 100, num_workers: 2}"):
        assert cli.run("evaluate.py", moved, override).result == pytest.approx(expected, rel=1e-5)
    assert "model.hidden: 16 -> 3" in cli.run("evaluate.py", moved, "model.hidden=3", status=2).err


def test_each_evaluation_batch_gets_its_own_noise_and_the_same_in_every_epoch(own):
    noise = """
        def measure(self, outputs, targets):
            return {"noise": torch.randn(len(targets))}

        def summarize(self, values):
            return {"distinct": len(values["noise"].unique()), "mean": values["noise"].mean()}
    """
    own(like("Plain", noise))("loader.eval_batch_size=1")
    first, second = history(RUN)
    assert first["val/distinct"] == 21 and first["val/mean"] == second["val/mean"]
