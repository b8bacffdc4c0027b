"""The checks that need a real card: `make test-gpu`. Most use the starter task."""

import json
import subprocess
import sys

import pytest
import torch

from engine.config.project import task_names
from engine.config.sections import Hardware
from engine.hardware import gpus
from engine.task.nested import leaves
from engine.training.devices import claims
from engine.training.devices.choosing import torch_build

CARDS = claims.usable(Hardware(), gpus.survey(), torch_build())
pytestmark = pytest.mark.skipif(not CARDS, reason="there is no GPU that this torch can use")
two_cards = pytest.mark.skipif(len(CARDS) < 2, reason="needs two GPUs")


def train(folder, *arguments, script="train.py", task="starter"):
    flag = "--run-dir" if script == "train.py" else "--sweep-dir"
    command = [
        sys.executable,
        script,
        "-c",
        f"configs/{task}.yaml",
        flag,
        folder,
        "hardware.device=cuda",
    ]
    done = subprocess.run([*command, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def record(folder):
    return json.loads((folder / "run.json").read_text())


def weights(folder):
    return torch.load(folder / "last.pt")["model"]


def test_checkpoints_hold_only_cpu_tensors(tmp_path):
    train(tmp_path)
    assert record(tmp_path)["resolved"]["device"] == "cuda"
    for name in ("last.pt", "best.pt"):
        tensors = filter(torch.is_tensor, leaves(torch.load(tmp_path / name)))
        assert {tensor.device.type for tensor in tensors} == {"cpu"}


@pytest.mark.parametrize("task", sorted({"starter", "graph", "reversi"} & set(task_names())))
def test_a_deterministic_run_resumes_exactly(tmp_path, task):
    keys = ["train.deterministic=true", "schedule.name=constant"]
    keys += ["data.parts=2"] if task == "graph" else []
    for folder, epochs in (("parts", 1), ("parts", 3), ("whole", 3)):
        train(tmp_path / folder, *keys, f"train.epochs={epochs}", task=task)
    torch.testing.assert_close(
        weights(tmp_path / "parts"), weights(tmp_path / "whole"), rtol=0, atol=0
    )


def test_a_real_oom_is_recovered_from(tmp_path):
    # One hidden layer's activations take twice the card's memory.
    samples = 2**18
    hidden = 2 * max(card.total_mb for card in CARDS) * 2**20 // (4 * samples)
    sizes = [
        f"data.samples={2 * samples}",
        f"loader.batch_size={samples}",
        f"model.hidden={hidden}",
    ]
    log = train(tmp_path, *sizes, "loader.eval_batch_size=256", "train.epochs=1")
    assert "the effective batch is the same" in log
    assert record(tmp_path)["resolved"]["micro_batch"] <= samples // 4


def test_forked_trials_use_the_card_and_give_its_memory_back(tmp_path):
    before = {holder.pid for card in gpus.survey().gpus for holder in card.holders}
    log = train(tmp_path, "seed=0,1,2,3", "sweep.parallel=1", script="sweep.py")
    trials = [record(folder) for folder in tmp_path.glob("trials/*")]
    assert "fresh interpreters" not in log and len(trials) == 4
    assert len({trial["peak_gpu_memory_mb"] for trial in trials}) == 1
    assert {holder.pid for card in gpus.survey().gpus for holder in card.holders} <= before


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_learns(tmp_path, precision):
    train(tmp_path, f"hardware.precision={precision}")
    assert record(tmp_path)["metrics"]["test/accuracy"] > 0.9


@pytest.mark.parametrize(
    ("strategy", "devices"),
    [("dp", 1), pytest.param("dp", 2, marks=two_cards), pytest.param("ddp", 2, marks=two_cards)],
)
def test_several_cards_match_one(tmp_path, strategy, devices):
    same = ["train.epochs=1", "hardware.tf32=false"]
    train(tmp_path / "one", *same)
    train(tmp_path / "many", *same, f"hardware.strategy={strategy}", f"hardware.devices={devices}")
    torch.testing.assert_close(
        weights(tmp_path / "many"), weights(tmp_path / "one"), rtol=0, atol=1e-4
    )
