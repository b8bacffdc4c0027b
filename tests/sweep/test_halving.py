import json
import math
import os
import signal
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine.sweep.search.halving import Halving
from harness import assert_same_run, record, results, until

SWEEP = Path("sweep")


def trial(number):
    return SWEEP / "trials" / str(number)


def column(name):
    return [row[name] for row in results(SWEEP)]


def losses(number):
    rows = map(json.loads, (trial(number) / "metrics.jsonl").read_text().splitlines())
    return [row["val/loss"] for row in rows if "val/loss" in row]


@given(st.permutations(range(27)), st.sampled_from(["min", "max"]))
def test_with_all_trials_at_the_first_rung_it_is_the_papers_successive_halving(scores, mode):
    halving, paused = Halving(1, 3, mode), set(range(27))
    for number, score in enumerate(scores):
        halving.record(number, [score])
    while (number := halving.promotion(paused)) is not None:
        halving.record(number, [scores[number]] * halving.next_rung(number))
    best_first = sorted(paused, key=scores.__getitem__, reverse=mode == "max")
    assert list(map(halving.rung_of, best_first)) == [27] + [9] * 2 + [3] * 6 + [1] * 18


def test_the_first_rung_waits_for_three_trials_and_then_promotes_a_third():
    halving, promoted = Halving(1, 3, "min"), []
    for number in range(7):
        halving.record(number, [number])
        promoted.append([n for n in range(7) if halving.promotion({n}) == n])
        assert halving.promotion({0}, is_last_call=True) == 0
    assert promoted == [[], [], [0], [0], [0], [0, 1], [0, 1]]


def test_at_a_later_rung_the_better_of_the_first_two_goes_on():
    halving = Halving(1, 4, "min")
    for number in range(2, 8):
        halving.record(number, [9])
    halving.record(0, [5, 4, 3, 2])
    assert halving.promotion({0}) is None
    halving.record(1, [6])
    assert halving.bars(1) == {4: 2, 16: None}
    halving.record(1, [6, 4, 2, 1])
    assert halving.promotion({0, 1}) == 1 and halving.promotion({0}) is None


@given(st.lists(st.integers(0, 99), min_size=1, unique=True), st.sampled_from(["min", "max"]))
def test_a_trial_beats_its_bar_just_if_it_would_be_promoted_at_once(scores, mode):
    halving, last = Halving(1, 3, mode), len(scores) - 1
    for number, score in enumerate(scores[:-1]):
        halving.record(number, [score])
    bar = halving.bars(last)[1]
    halving.record(last, scores[-1:])
    beats_it = bar is not None and (scores[-1] < bar if mode == "min" else scores[-1] > bar)
    assert beats_it == (halving.promotion({last}) == last)


@pytest.mark.parametrize("devices", [1, 2])
def test_a_trial_that_leads_at_a_rung_goes_on_in_the_same_process(cli, reference, devices):
    keys = ["optim.lr=0.0001,0.02", "sweep={pruner: asha, reduction: 2, parallel: 1}"]
    done = cli.sweep("toy", SWEEP, *keys, f"hardware.devices={devices}")
    assert "trial 1 paused at rung 1" not in done.err and "trial 1 paused at rung 2" in done.err
    assert column("status") == ["pruned", "completed"] and len(record(trial(1))["resumes"]) == 1
    if devices == 1:
        assert_same_run(trial(1), reference)


def test_nan_is_the_worst_and_a_failed_trial_gives_up_its_place():
    halving = Halving(2, 2, "max")
    for number, curve in enumerate([[math.nan] * 2, [0.9, 0.1], [0.5, 0.6], [1.0]]):
        halving.record(number, curve)
    assert halving.promotion({0, 1, 2}) == 1 and halving.promotion({0}) is None
    halving.record(1, [])
    assert halving.promotion({0, 2}) == 2 and halving.is_behind(0, 2)


def test_a_killed_search_promotes_the_best_to_the_weights_of_a_straight_run(cli, reference):
    rates = "optim.lr=0.0001,0.02,0.001,0.00003"
    keys = [rates, "sweep={pruner: asha, reduction: 2, parallel: 1, keep_checkpoints: 2}"]
    sweep = cli.start_sweep("toy", SWEEP, *keys, TOY_SECONDS_PER_TRAINING_PASS=0.03)
    until(lambda: "paused at rung 2" in sweep.err and (trial(2) / "run.json").exists())
    os.kill(sweep.pid, signal.SIGKILL)
    sweep.wait(-9)
    assert (trial(0) / "last.pt").exists()  # it could still be promoted
    done = cli.run("sweep.py", "--resume", SWEEP)
    assert column("status") == ["pruned", "completed", "pruned", "pruned"]
    assert [len(losses(number)) for number in range(4)] == [1, 4, 2, 1]
    assert done.result["best"]["run"] == str(trial(1).absolute()) and record(trial(1))["exact"]
    assert_same_run(trial(1), reference)
    for name in ("summary.txt", "example.pt"):  # Only a trial that completes pays for them.
        assert [path.parent.name for path in SWEEP.glob(f"trials/*/{name}")] == ["1"]
    assert float(column("val/loss")[2]) == losses(2)[-1]
    assert sorted(path.parent.name for path in SWEEP.glob("trials/*/*.pt")) == list("11122")
    assert "keep_checkpoints has removed" in cli.run("evaluate.py", trial(0), status=2).err
    assert "has removed" in cli.run("train.py", "--resume", trial(0), status=2).err


def test_too_few_trials_still_bring_one_to_the_end_on_two_ranks_with_tpe(cli):
    keys = ["optim.lr=interval(0.001,0.02)", "hardware.devices=2", "train.eval_every_epochs=2"]
    cli.sweep("toy", SWEEP, *keys, "sweep={pruner: asha, sampler: tpe, trials: 2, parallel: 2}")
    epochs = [torch.load(trial(number) / "last.pt")["epoch"] for number in range(2)]
    assert sorted(zip(epochs, column("status"), strict=True)) == [(2, "pruned"), (4, "completed")]
    assert losses(epochs.index(4))[0] < losses(epochs.index(2))[0]


def test_a_task_that_cannot_resume_is_stopped_at_the_rungs(cli):
    keys = ["probe.x=0.5,2,0.3,3", "probe={seconds: 0.1, epochs: 15}"]
    cli.run(
        "sweep.py",
        "-c",
        cli.config("probe"),
        "--sweep-dir",
        SWEEP,
        *keys,
        "sweep={pruner: asha, parallel: 1}",
    )
    assert column("status") == ["completed", "pruned", "completed", "pruned"]
    assert len(losses(1)) < 15 and float(column("val/loss")[1]) == losses(1)[-1]
    assert column("error")[1] == "not among the best by val/loss at rung 1"


def test_finish_brings_the_leader_to_the_end_and_leaves_the_others_paused(cli, reference):
    keys = ["optim.lr=0.0001,0.02,0.0003,0.001", "sweep={pruner: asha, parallel: 1, reduction: 4}"]
    sweep = cli.start_sweep("toy", SWEEP, *keys, TOY_SECONDS_PER_PASS=0.05)
    until(lambda: "trial 1 paused" in sweep.err)
    os.kill(sweep.pid, signal.SIGINT)
    assert f"--resume {SWEEP.absolute()} --finish" in sweep.wait(130).err
    done = cli.run("sweep.py", "--resume", SWEEP, "--finish")
    assert column("status")[:2] == ["paused", "completed"] and not trial(3).exists()
    assert done.result["best"]["point"] == {"optim.lr": "0.02"}
    assert_same_run(trial(1), reference)
    assert (SWEEP / "report.html").exists()


def test_finish_brings_the_leader_to_the_end_although_the_configs_own_values_are_there(cli):
    Path("poor.yaml").write_text("optim: {lr: 1e-5}")
    keys = ["optim.lr=0.02,0.0003,0.001", "sweep={pruner: asha, parallel: 1, reduction: 4}"]
    keys += ["sweep.include_base=true", "-c", "poor.yaml"]
    sweep = cli.start_sweep("toy", SWEEP, *keys, TOY_SECONDS_PER_PASS=0.05)
    until(lambda: "trial 1 paused" in sweep.err)
    os.kill(sweep.pid, signal.SIGINT)
    sweep.wait(130)
    done = cli.run("sweep.py", "--resume", SWEEP, "--finish")
    assert column("status")[:2] == ["completed", "completed"] and not trial(3).exists()
    assert done.result["best"]["point"] == {"optim.lr": "0.02"}


def test_finish_goes_on_with_a_leader_that_was_stopped_between_two_rungs(cli, reference):
    keys = ["optim.lr=0.02,0.0001", "sweep={pruner: asha, parallel: 1, reduction: 4}"]
    keys += ["train.checkpoint_every_steps=7"]  # the leader's third save is then in epoch 3
    sweep = cli.start_sweep("toy", SWEEP, *keys, HOLD_AT_SAVE=3).until_held()
    assert "trial 1 paused" in sweep.err and len(losses(0)) > 1
    os.kill(sweep.pid, signal.SIGINT)
    sweep.wait(130)
    assert column("status") == ["interrupted", "paused"]
    done = cli.run("sweep.py", "--resume", SWEEP, "--finish")
    assert column("status") == ["completed", "paused"] and "retried" not in done.err
    assert_same_run(trial(0), reference)


def test_the_image_task_pauses_although_it_wraps_fit(cli):
    keys = ["optim.lr=0.01,0.00001", "train.epochs=2", "sweep.pruner=asha"]
    done = cli.run("sweep.py", "-c", cli.config("image"), "--sweep-dir", SWEEP, *keys)
    assert column("status") == ["completed", "pruned"] and "trial 0 paused at rung 1" in done.err


def test_a_supervised_task_with_a_loop_of_its_own_is_not_taken_for_paused(cli, own):
    own("""
        class Own(zoo.Plain, SupervisedTask):
            def fit(self, run):
                for step in range(1, 4):
                    run.log({"val/loss": self.config.seed + 1 / step}, step=step)
                return {"val/loss": self.config.seed + 1 / 3}
    """)
    done = cli.sweep("own", SWEEP, "seed=0,1,2", "sweep={pruner: asha, parallel: 1}")
    assert done.result["best"]["point"] == {"seed": "0"} and "paused" not in column("status")
