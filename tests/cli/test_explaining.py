"""Finding out why a run went wrong: the gradient's norm, skipped steps, replays and profiles."""

import json
import os
import re
import signal
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

from conformance import plain_loop, zoo
from harness import assert_same_run, contents, history, like, until, weights

RUN = Path("run")
SGD = ["optim={name: sgd, lr: 0.1}", "train.log_every_steps=1"]
X, Y = torch.utils.data.default_collate(zoo.points("train"))
ORDER = [torch.randperm(40, generator=plain_loop.generator("order", n)).view(5, 8) for n in (0, 1)]
BATCHES = torch.cat(ORDER)
PLANTED = int(BATCHES[7, 5])  # It spoils its step in the second epoch only.
NAN_IN_A_SAMPLE = f"""
    def samples(self, split):
        def read(records, index):
            is_bad = (split, index, self.run.epoch) == ("train", {PLANTED}, 1)
            return records.points[index][0] * (float(os.environ.get("BY", "nan")) if is_bad else 1)

        return zoo.Records(split, read)

    def build_model(self):
        return zoo.mlp(*[nn.BatchNorm1d(6)] * ("BY" not in os.environ))
"""


def plain_steps(model, skipped=()):
    """Yield before each step, with the gradients at hand."""
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, rows in enumerate(BATCHES, 1):
        if step not in skipped:
            optimizer.zero_grad()
            cross_entropy(model(X[rows]), Y[rows]).backward()
            yield step
            optimizer.step()


def first_model(*middle):
    torch.set_num_threads(1)
    plain_loop.seed("model")
    return zoo.mlp(*middle)


def test_the_gradients_norm_is_logged_from_before_clipping(own):
    own(like("Plain"))(*SGD, "train.clip_norm=0.1")
    model = first_model()
    norms = [torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1) for _ in plain_steps(model)]
    assert [row["train/grad_norm"] for row in history(RUN)] == pytest.approx([*map(float, norms)])
    assert min(norms) > 0.1


@pytest.mark.parametrize("devices", [1, 2])
def test_a_nan_in_one_sample_is_named_by_the_command_in_the_message(own, cli, devices):
    failed = own(like("Plain", NAN_IN_A_SAMPLE))(f"hardware.devices={devices}", status=1)
    command = re.search(r"python (doctor\.py \S+)", failed.err)[1].split()
    before = contents(RUN)
    found = cli.run(*command).out
    assert "Step 8, in epoch 2" in found and "forward pass, in 0 (Linear), whose inputs" in found
    assert f"that cause it: {PLANTED}. The data itself" in found and contents(RUN) == before


def test_a_nan_in_one_layers_backward_pass_is_named(own, cli):
    root = """
        def build_model(self):
            def root(_, x):  # Its slope at 0 is infinite.
                return x + (x[:, :1] * (0 if self.run.step == 6 else 1)).abs().sqrt()

            return zoo.mlp(nn.Sequential(nn.Linear(6, 6), zoo.Layer(root)))
    """
    assert "at step 8" in own(like("Plain", root))(status=1).err  # when the loss shows it
    found = cli.run("doctor.py", RUN).out
    assert "Step 7," in found and "backward pass, in 1.1 (Layer), at SqrtBackward" in found
    assert "Every sample" in found


def test_a_spike_is_shown_by_sample_and_by_layer(own, cli):
    own(like("Plain", NAN_IN_A_SAMPLE))(*SGD, BY=-50)
    assert "add --step N" in cli.run("doctor.py", RUN, status=2).err
    assert "ends with step 10" in cli.run("doctor.py", RUN, "--step", 11, status=2, BY=-50).err
    lines = [
        line.split() for line in cli.run("doctor.py", RUN, "--step", 8, BY=-50).out.split("\n")
    ]

    model = first_model()
    next(step for step in plain_steps(model) if step == 8)
    rows = BATCHES[7]
    model.zero_grad()
    inputs = X[rows] * torch.where(rows == PLANTED, -50, 1)[:, None]
    (losses := cross_entropy(model(inputs), Y[rows], reduction="none")).mean().backward()
    shown = {int(words[2]): float(words[0]) for words in lines[4:12]}
    assert shown == pytest.approx(dict(zip(rows.tolist(), losses.tolist(), strict=True)), rel=1e-4)
    norms = [torch.nn.utils.get_total_norm([p.grad for p in model[n].parameters()]) for n in (0, 2)]
    assert [float(words[0]) for words in lines[15:17]] == pytest.approx(
        [*map(float, norms)], rel=1e-4
    )


def test_a_skipped_step_leaves_no_trace_is_counted_and_resumes_exactly(own, cli):
    killed = """
    def after_step(self, model):
        if self.run.step == 9 and "KILL" in os.environ:
            os.kill(os.getpid(), 9)
    """
    train = own(like("Plain", NAN_IN_A_SAMPLE + killed))
    keys = [*SGD, "train={skip_nonfinite: 1, checkpoint_every_steps: 1}"]
    train(*keys)
    list(plain_steps(model := first_model(torch.nn.BatchNorm1d(6)), skipped=[8]))
    torch.testing.assert_close(weights(RUN), model.state_dict(), rtol=0, atol=0)
    assert [row["train/skipped_steps"] for row in history(RUN)] == [0] * 7 + [1] * 3
    RUN.rename("unbroken")
    train(*keys, status=-9, KILL=1)
    train(*keys)
    assert_same_run(RUN, Path("unbroken"))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_skip_together_and_too_many_steps_in_a_row_end_the_run(own, cli, strategy):
    spoilt = """
        def loss(self, outputs, targets):
            is_bad = self.run.step in (1, 2, 5, 6, 7) and os.environ.get("RANK") == "1"
            return super().loss(outputs, targets) * (torch.nan if is_bad and outputs.grad_fn else 1)
    """
    keys = ["train.skip_nonfinite=2", "hardware.devices=2", f"hardware.strategy={strategy}"]
    failed = own(like("Plain", spoilt))(*keys, status=1)
    assert "at step 8, and in the 2 before it" in failed.err
    assert history(RUN)[0]["train/skipped_steps"] == 2
    assert "Step 6," in cli.run("doctor.py", RUN).out


def test_a_profile_has_every_share_names_the_largest_and_writes_a_trace(cli):
    keys = ["data.wait=0.005", "loader.batch_size=1", "train.accumulate=1", "output_dir=out"]
    shown = cli.run(
        "doctor.py", "-c", cli.config("toy"), "--profile", "model.batch_norm=false", *keys
    ).out
    shares = {name: int(share) for name, share in re.findall(r"  (\w+): (\d+)%", shown)}
    assert list(shares) == "loading forward backward optimizer validation checkpoints".split()  # noqa: SIM905
    assert abs(sum(shares.values()) - 100) <= 3 and "For loading: more loader.num_workers" in shown
    assert "samples a second" in shown and "peak RAM" in shown
    (trace,) = Path("out").iterdir()
    names = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
    assert {"backward", "aten::linear"} <= names


def test_watch_follows_a_live_run_until_ctrl_c(cli):
    watching = cli.start("compare.py", "--watch", ".", unattended=True)
    command = ["train.py", "-c", cli.config("toy"), "--run-dir", RUN]
    running = cli.start(*command, HOLD_AT_SAVE=3).until_held()
    until(lambda: re.search(r"running +step 10/20, val/loss \S+ +0:\d\d:\d\d", watching.out))
    Path("open-held").touch()
    running.wait()
    until(lambda: "completed" in watching.out)
    os.kill(watching.pid, signal.SIGINT)
    watching.wait()
