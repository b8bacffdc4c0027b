"""The hooks around the step, and `self.run`. tests/conformance compares their arithmetic."""

import functools
import re
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from conformance import zoo
from harness import (
    ROOT,
    assert_refused_before_training,
    assert_same_run,
    history,
    like,
    on_two_ranks,
    record,
    weights,
)

RUN = Path("run")
NO_VAL = "def load_data(self): return {'train': zoo.points('train'), 'test': zoo.points('val')}\n"


@pytest.mark.parametrize(
    ("body", "keys", "message"),
    [
        ("def state_dict(self): return {}", [], "define both"),
        ("def build_optimizer(self, model): return 1, 2", [], "must give an optimizer"),
        ("def build_scheduler(self, a, b): return [1]", [], "must give a scheduler"),
        ("def sample_order(self, epoch): return [0, 40]", [], "whole numbers from 0 to 39"),
        ("def sample_order(self, epoch): return [[0, 1]]", [], "one flat sequence"),
        ("def sample_order(self, epoch): return []", [], "one flat sequence"),
        ("def loss(self, o, t): return {'total': o.sum()}", [], 'a dict with one as "loss"'),
        ("def loss(self, o, t): return {'loss': o.sum(), 'l2': 1}", [], "part l2"),
        ("def loss(self, o, t): return {'loss': o.sum(), 'accuracy': 1}", [], "both a metric"),
        ("def train_step(self, step): step.update(None, 'g')", [], "names the optimizer 'g'"),
        ("def train_step(self, step): ...", ["hardware.compile=true"], "gets the bare model"),
        ("def train_step(self, step): ...", ["hardware.strategy=dp"], "gets the bare model"),
        ("def build_optimizer(self, m): return torch.optim.LBFGS(m.parameters())", [], "a closure"),
        (
            NO_VAL + "def build_scheduler(self, o, n):\n"
            "    return torch.optim.lr_scheduler.ReduceLROnPlateau(o)",
            [],
            "ReduceLROnPlateau goes by validation",
        ),
        (
            "def state_dict(self): return {'seen': __import__('collections').defaultdict(list)}\n"
            "def load_state_dict(self, state): ...",
            [],
            "['seen'] is a defaultdict",
        ),
        (NO_VAL, ["train.patience=2"], "train.patience goes by validation"),
        (NO_VAL, ["schedule.name=plateau"], "plateau goes by validation"),
        (
            "def build_optimizer(self, m): return torch.optim.SGD(nn.Linear(1, 1).parameters())",
            [],
            "a parameter that is not the model's",
        ),
        (
            "def state_dict(self): return {'f': print}\ndef load_state_dict(self, state): ...",
            [],
            "state_dict()['f'] holds a",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_training(own, body, keys, message):
    assert_refused_before_training(own(like("Plain", body))(*keys, status=2), message)


def test_named_losses_are_means_over_the_samples(cli, own):
    parts = """
        def loss(self, outputs, targets):
            return {"loss": super().loss(outputs, targets), "label": targets.float().mean()}
    """
    own(like("Plain", parts))("loader.batch_size=12", "select={metric: val/label, mode: max}")
    for split in ("train", "val"):
        expected = np.mean([label for _, label in zoo.points(split)])
        assert history(RUN)[-1][f"{split}/label"] == pytest.approx(expected)


def test_evaluate_gives_a_loss_that_follows_the_step_as_validation_did(cli, own):
    metrics = own(like("NamedLossesWithAnnealing"))("train.epochs=4").result["metrics"]
    assert metrics["val/weight"] == torch.load(RUN / "best.pt")["step"] / 20
    again = cli.run("evaluate.py", RUN, "--split=val").result
    assert again == pytest.approx({k: v for k, v in metrics.items() if k.startswith("val/")})


def test_a_longer_run_is_not_exact_for_a_task_that_went_by_the_total(own):
    train = own(like("NamedLossesWithAnnealing"))
    train()
    assert "went by total_steps" in train("train.epochs=3").err
    assert record(RUN)["exact"] is False


COUNTING = """
    steps = validations = 0

    def after_step(self, model):
        self.steps += 1
        self.run.log({"own/steps": self.steps})
        self.run.log_text("step", f"<b>{self.run.step}</b>")
        self.fail(f"step {self.run.step}")

    def after_validation(self, model, metrics):
        self.validations += 1
        model[2].bias.add_(1)
        self.run.log({"own/validations": self.validations}, step=self.run.epoch)
        self.run.log_image("a/b", torch.full((3, 1, 2, 4), self.run.epoch / 5))
        self.fail(f"validation {self.run.epoch}")

    def fail(self, now):
        if os.environ.get("AT") == now:
            os.kill(os.getpid(), int(os.environ["SIGNAL"]))

    def state_dict(self):
        return {"steps": self.steps, "validations": self.validations}

    def load_state_dict(self, state):
        vars(self).update(state)
"""


def events(run):
    return EventAccumulator(str(run / "tensorboard"), {"images": 0, "tensors": 0}).Reload()


@pytest.mark.parametrize(
    ("at", "name", "status"),
    [("step 8", "SIGKILL", -9), ("validation 1", "SIGKILL", -9), ("step 5", "SIGTERM", 143)],
)
def test_hooks_count_and_log_once_across_a_stop(own, at, name, status):
    train = own(like("Plain", COUNTING))
    train()
    RUN.rename("unbroken")
    train(AT=at, SIGNAL=int(signal.Signals[name]), status=status)
    train()
    assert_same_run(RUN, Path("unbroken"))
    assert torch.load(RUN / "last.pt")["task"] == {"steps": 10, "validations": 2}
    assert [each.step for each in events(RUN).Tensors("step")] == list(range(1, 11))
    assert [each.step for each in events(RUN).Images("a/b")] == [5, 10]


def test_a_text_stays_text_and_images_make_a_grid(own):
    own(like("Plain", COUNTING))()
    assert events(RUN).Tensors("step")[0].tensor_proto.string_val == [b"    <b>1</b>"]
    grid = np.asarray(Image.open(RUN / "media" / "00000005-a%2Fb.png"))
    assert grid.tolist() == [[51] * 8] * 2 + [[51] * 4 + [0] * 4] * 2


@pytest.mark.parametrize(
    "image",
    [
        torch.ones(5, 6, requires_grad=True),
        torch.ones(3, 5, 6, dtype=torch.bfloat16),
        np.full((5, 6, 3), 255, np.uint8),
        Image.new("RGB", (6, 5), "white"),
    ],
)
def test_forms_of_images(image):
    from engine.storage.media import to_png

    Path("image.png").write_bytes(to_png(image))
    assert np.array_equal(Image.open("image.png").convert("L"), np.full((5, 6), 255))


def test_a_general_task_logs_an_image_at_its_last_step(own):
    own("""
        class Own(Task):
            def fit(self, run):
                run.log({"val/loss": 1}, step=7)
                run.log_image("x", np.zeros((2, 2)))
                return {"val/loss": 1}
    """)()
    assert [each.step for each in events(RUN).Images("x")] == [7]


def test_a_backbone_that_a_hook_releases_stays_so_in_a_resume(own):
    release = """
        def after_validation(self, model, metrics):
            if self.run.epoch == 1:
                model[1].train()
    """
    train = own(like("BackboneLeftInEval", release))
    train("train={epochs: 1, keep_eval_modes: true}")
    train("train.epochs=3")
    assert weights(RUN)["1.1.num_batches_tracked"] == 10


def test_a_sample_that_comes_twice_is_augmented_anew(own):
    twice = """
        def sample_order(self, epoch):
            return [3] * 16

        def after_step(self, model):
            self.run.log({"own/different": len(self.inputs.unique(dim=0))})

        def forward(self, model, inputs):
            self.inputs = inputs
            return model(inputs)
    """
    own(like("RandomAugmentation", twice))()
    assert [row["own/different"] for row in history(RUN) if "own/different" in row] == [8] * 4


def test_epochs_may_differ_in_length(own):
    train = own(like("Plain", "def sample_order(self, epoch): return range(8 * (epoch + 1))"))
    train("train.epochs=2")
    train("train.epochs=3")
    assert [row["step"] for row in history(RUN)] == [1, 3, 6]


def test_ranks_that_make_other_updates_are_stopped(cli, own):
    uneven = """
        def train_step(self, step):
            for _ in range(1 + (step.number == 2 and os.environ["RANK"] == "1")):
                super().train_step(step)
    """
    own(like("Plain", uneven))
    start = functools.partial(cli.start, "train.py", "-c", cli.config("own"), "--run-dir", RUN)
    assert "train_step() made other updates" in on_two_ranks(start, status=1).err


def test_without_validation_the_last_model_is_tested(cli, own):
    done = own(like("Plain", NO_VAL))("train.eval_every_epochs=5")
    assert "There is no validation set, so best.pt is the last model." in done.err
    assert record(RUN)["resolved"]["best_pt"] == "the last"
    torch.testing.assert_close(weights(RUN, "best.pt"), weights(RUN), rtol=0, atol=0)
    assert cli.run("evaluate.py", RUN).result["test/loss"] == done.result["metrics"]["test/loss"]


def test_a_search_that_needs_scores_is_refused_without_validation(cli, own):
    own(like("Plain", NO_VAL))
    keys = ["seed=0,1", "sweep.pruner=median"]
    done = cli.sweep("own", "sweep", *keys, status=2, PYTHONPATH=ROOT / "tests")
    assert "the trials have no score" in done.err


def test_a_breakpoint_works_beside_the_progress_bar(cli, own):
    stopping = """
        def loss(self, outputs, targets):
            if self.run.step == 3:
                breakpoint()
            return super().loss(outputs, targets)
    """
    own(like("Plain", stopping))
    shown = cli.on_a_terminal("train.py", "-c", cli.config("own"), typed="p 6*7, len(targets)\nc\n")
    before, _, after = shown.partition("own.py(")
    assert "━" in before
    assert (
        "Pdb" in after and "(42, 8)" in re.sub(r"\x1b\[[\d;]*m", "", after) and "epoch 2/2" in after
    )
