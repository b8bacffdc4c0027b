"""Every case of the zoo ends with the plain loop's weights, buffers and metrics."""

import functools
import math
from pathlib import Path

import pytest
import torch

from conformance import plain_loop
from conformance.zoo import CASES, Plain
from harness import history, on_two_ranks, record, weights

RUN, EVERY_STEP = Path("run"), "train.checkpoint_every_steps=1"
CONFIG = f"""\
task: zoo
loader: {{batch_size: {plain_loop.BATCH}, num_workers: 0}}
optim:
  name: sgd
  lr: {plain_loop.LR}
  momentum: {plain_loop.MOMENTUM}
  weight_decay: {plain_loop.DECAY}
train: {{epochs: {plain_loop.EPOCHS}}}
hardware: {{device: cpu, threads: 1}}
"""


def cases(having=lambda case: True):
    return pytest.mark.parametrize("name", [name for name in CASES if having(CASES[name])])


def reaches_the_loader(case):
    """Workers run a case's data set and collation, and could shift its model's random draws."""
    draws = ("DropoutAndBatchNorm", "RandomExpert", "CounterOfEveryCall", "NoiseInEvaluation")
    has_own_data = case.samples is not Plain.samples or hasattr(case, "collate")
    return has_own_data or case.__name__ in ("Plain", *draws)


@pytest.fixture
def start(cli, name):
    Path("zoo.yaml").write_text(CONFIG)
    command = ["train.py", "-c", "zoo.yaml", "--run-dir", RUN, *CASES[name].keys]
    return functools.partial(cli.start, *command, ZOO_CASE=name)


def assert_plain(name, tolerance=0.0, **options):
    expected_weights, expected_metrics = plain_loop.train(CASES[name](), **options)
    torch.testing.assert_close(weights(RUN), expected_weights, rtol=0, atol=tolerance)
    validations = [row for row in history(RUN) if "val/loss" in row]
    for ours, expected in zip(validations, expected_metrics, strict=True):
        assert {key: ours[key] for key in expected} == pytest.approx(expected, rel=1e-5)


@cases()
def test_in_one_process(start, name):
    start().wait()
    assert_plain(name)


@cases(lambda case: case.with_workers and reaches_the_loader(case))
def test_with_workers(start, name):
    start("loader.num_workers=2").wait()
    assert_plain(name)


@cases(lambda case: "Opened" in case.__name__ or not case.resumes)
def test_while_the_worker_count_is_measured(start, name):
    start("loader.num_workers=auto").wait()
    assert_plain(name)


@cases(lambda case: case.resumes)
def test_after_a_kill(start, name):
    start(EVERY_STEP, ZOO_KILL_AFTER_STEP=8).wait(-9)
    assert "Continuing after step 7" in start(EVERY_STEP).wait().err
    assert_plain(name)
    assert record(RUN)["exact"] is True


def run_out_of_memory(start, name, step):
    """A batch with BatchNorm is cut only once the user has asked for it."""
    if not CASES[name].learns_batch_statistics:
        assert "so now 4 at a time" in start(EVERY_STEP, ZOO_OOM_IN_STEP=step).wait().err
    elif name == "NormReleasedByTrain":  # Its batches are whole again once the norm layer learns.
        start(EVERY_STEP, ZOO_OOM_IN_STEP=step).wait()
    else:
        assert "hardware.micro_batch=4" in start(EVERY_STEP, ZOO_OOM_IN_STEP=step).wait(1).err
        start(EVERY_STEP, "hardware.micro_batch=4").wait()
    last_cut = 10 if name == "NormReleasedByTrain" else math.inf
    is_same = CASES[name].same_in_pieces
    assert_plain(
        name, 1e-5, cut=lambda done: 2 if step <= done + 1 <= last_cut and not is_same else 1
    )


@cases(lambda case: case.same_in_pieces is not None and case.resumes)
def test_after_running_out_of_memory(start, name):
    run_out_of_memory(start, name, 7)


@cases(lambda case: case.same_in_pieces is False)
def test_after_running_out_of_memory_in_the_first_step(start, name):
    run_out_of_memory(start, name, 1)


@cases(lambda case: hasattr(case, "loss_count"))
def test_with_accumulated_batches(start, name):
    start("loader={batch_size: 2, eval_batch_size: 1}", "train.accumulate=4").wait()
    assert_plain(name, 1e-5)


@cases(lambda case: case.same_on_ranks)
def test_on_two_ranks(start, name):
    on_two_ranks(start)
    assert record(RUN)["resolved"]["strategy"] == "ddp"
    assert_plain(name, 1e-5)
