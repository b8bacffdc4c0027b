"""Every hook and key ends with the weights of the plain PyTorch code that it stands for."""

import functools
from pathlib import Path

import pytest
import torch

from conformance import open_loop
from conformance.open_loop import CASES
from conformance.test_zoo import CONFIG
from harness import assert_same_run, history, on_two_ranks, record, weights

RUN = Path("run")


def cases(having=lambda case: True):
    return pytest.mark.parametrize("name", [name for name in CASES if having(CASES[name])])


@pytest.fixture
def start(cli, name):
    Path("zoo.yaml").write_text(CONFIG)
    command = ["train.py", "-c", "zoo.yaml", "train.keep_every_epochs=1", *CASES[name].keys]
    return functools.partial(cli.start, *command, "--run-dir", RUN, ZOO_CASE=name)


def assert_plain(name, tolerance=0.0):
    last, epochs = open_loop.train(case := CASES[name]())
    close = functools.partial(torch.testing.assert_close, rtol=0, atol=tolerance or case.tolerance)
    close(weights(RUN), last)
    for number, (validated, _) in enumerate(epochs, 1):
        close(weights(RUN, f"epoch-{number}.pt"), validated)
    if name == "NoValidation":
        return close(weights(RUN, "best.pt"), last)
    close(weights(RUN, "best.pt"), min(epochs, key=lambda epoch: epoch[1])[0])
    ours = [row["val/loss"] for row in history(RUN) if "val/loss" in row]
    assert ours == pytest.approx([loss for _, loss in epochs], rel=1e-4)


@cases()
def test_in_one_process_and_after_a_kill(start, name):
    keys = ["train.checkpoint_every_steps=1", "train.log_every_steps=2"]
    start(*keys).wait()
    assert_plain(name)
    RUN.rename("unbroken")
    start(*keys, ZOO_KILL_AFTER_STEP=8).wait(-9)
    assert "Continuing after step" in start(*keys).wait().err
    assert_same_run(RUN, Path("unbroken"))
    assert record(RUN)["exact"] is True


@cases(lambda case: case.plain_pass is not open_loop.Open.plain_pass or case.steps != 5)
def test_with_workers_and_a_kill_at_an_epochs_end(start, name):
    start("loader.num_workers=2", ZOO_KILL_AFTER_STEP=CASES[name].steps + 2).wait(-9)
    start("loader.num_workers=2").wait()
    assert_plain(name)


@cases(lambda case: case.same_in_pieces)
def test_with_accumulated_batches_and_too_little_memory(start, name):
    done = start("loader.batch_size=4", "train.accumulate=2", ZOO_OOM_IN_STEP=3).wait()
    assert "so now 2 at a time" in done.err
    assert_plain(name, 2e-5)


@cases(lambda case: case.same_on_ranks)
def test_on_two_ranks(start, name):
    on_two_ranks(start)
    assert_plain(name, 2e-5)


@pytest.mark.parametrize("name", ["TwoOptimizersInTurn", "MovingAverageOfNormStatistics"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_kill_of_two_ranks_in_mixed_precision(start, name, precision):
    start = functools.partial(start, f"hardware.precision={precision}")
    on_two_ranks(start)
    RUN.rename("unbroken")
    on_two_ranks(start, status=-9, ZOO_KILL_AFTER_STEP=8 if "Average" in name else 18)
    on_two_ranks(start)
    assert_same_run(RUN, Path("unbroken"))
    expected = open_loop.train(CASES[name]())[1][-1][1]
    tolerance = 0.2 if precision == "fp16" else 0.1  # its scaler may skip steps
    assert history(RUN)[-1]["val/loss"] == pytest.approx(expected, rel=tolerance)
