import shutil
from pathlib import Path

import pytest
import torch

from harness import (
    FINGERPRINT_READS,
    TOY_STEPS,
    history,
    like,
    record,
    weights,
)

RUN = Path("run")


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(cli):
    done = cli.train(
        "toy", RUN, "train.checkpoint_every_steps=1", TOY_NAN_IN="training pass 12", status=1
    )
    assert "The loss is nan at step 7" in done.err and "Traceback" not in done.err
    assert record(RUN)["status"] == "failed" and torch.load(RUN / "last.pt")["step"] == 6
    cli.run("train.py", "--resume", RUN)
    assert all(tensor.isfinite().all() for tensor in weights(RUN).values())


def test_with_fp16_an_overflowed_loss_skips_its_step_and_endless_ones_end_the_run(cli, own):
    train = own("""
        class Own(zoo.Plain, SupervisedTask):
            def loss(self, outputs, targets):
                overflows = outputs.requires_grad and 3 <= self.run.step < int(os.environ["UNTIL"])
                return super().loss(outputs, targets) * (torch.inf if overflows else 1)
    """)
    train("hardware.precision=fp16", UNTIL=4)
    assert all(0 < row["train/loss"] < 2 for row in history(RUN))
    assert torch.load(RUN / "last.pt")["optimizer"]["state"][0]["step"] == 9
    shutil.rmtree(RUN)
    done = train("hardware.precision=fp16", "train.epochs=9", UNTIL=99, status=1)
    assert "The loss is inf" in done.err


def test_nan_is_never_the_best(cli):
    cli.train("toy", RUN, "train.epochs=2", TOY_NAN_IN="evaluation pass 3")
    assert [row["val/loss"] is None for row in history(RUN) if "val/loss" in row] == [True, False]
    assert torch.load(RUN / "best.pt")["epoch"] == 2


def test_best_and_early_stopping_follow_the_chosen_metric(cli):
    overrides = ["select={metric: val/loss, mode: max}", "train.patience=2", "train.epochs=30"]
    assert "prefers a worse val/loss" in cli.train("toy", RUN, *overrides).err
    scores = [row["val/loss"] for row in history(RUN) if "val/loss" in row]
    assert scores.index(max(scores)) == len(scores) - 3
    assert record(RUN)["metrics"]["val/loss"] == max(scores)
    assert cli.run("evaluate.py", RUN, "--split", "val").result["val/loss"] == max(scores)
    assert cli.run("evaluate.py", RUN).result["test/loss"] == record(RUN)["metrics"]["test/loss"]


def test_validation_runs_as_often_as_asked_and_changes_nothing(cli, reference):
    cli.train("toy", RUN, "train.eval_every_epochs=3")
    assert [row["step"] for row in history(RUN) if "val/loss" in row] == [
        3 * TOY_STEPS,
        4 * TOY_STEPS,
    ]
    torch.testing.assert_close(weights(RUN), weights(reference), rtol=0, atol=0)


def test_the_training_loss_is_weighted_by_sample_and_logged_apart_from_l2(cli):
    still = [
        "optim.lr=1e-20",
        "model={batch_norm: false, dropout: 0}",
        "train.epochs=1",
        "optim.l2=0.5",
    ]
    cli.train("toy", "uneven", *still, "loader.batch_size=30", "train.accumulate=1")
    cli.train("toy", "whole", *still, "loader.batch_size=70", "optim.l2=0")
    row = history(Path("uneven"))[-1]
    assert row["train/loss"] == pytest.approx(history(Path("whole"))[-1]["train/loss"], rel=1e-6)
    squares = sum(tensor.square().sum().item() for tensor in weights(Path("uneven")).values())
    assert row["train/l2"] == pytest.approx(0.5 * squares, rel=1e-5)


def test_accumulation_equals_a_larger_batch(cli):
    plain = "model={batch_norm: false, dropout: 0}"
    cli.train("toy", "two_of_8", plain)
    cli.train("toy", "one_of_16", plain, "loader.batch_size=16", "train.accumulate=1")
    torch.testing.assert_close(weights(Path("two_of_8")), weights(Path("one_of_16")))


def test_a_last_batch_of_one_sample_is_trained_on_with_batch_norm(cli):
    cli.train("toy", RUN, "data.train=17", "train.epochs=1", TOY_LOG_READS_TO="reads")
    assert sorted(map(int, Path("reads").read_text().split()[FINGERPRINT_READS:])) == list(
        range(17)
    )


def test_a_failure_in_the_first_validation_keeps_the_first_epoch(own):
    failing = """
        def summarize(self, values):
            if len(values["accuracy"]) > 2 and "CRASH" in os.environ:
                os.abort()
            return super().summarize(values)
    """
    train = own(like("Plain", failing))
    train(CRASH=1, status=-6)
    assert "Continuing after step 5" in train().err
    resumed = weights(RUN), history(RUN)
    shutil.rmtree(RUN)
    train()
    torch.testing.assert_close(resumed, (weights(RUN), history(RUN)), rtol=0, atol=0)
