"""The state beside the weights: in a resume, and in the models that are kept."""

import shutil
from pathlib import Path

import pytest
import torch

from harness import assert_same_run, like, record, weights

RUN = Path("run")
STOPS = """
        def after_step(self, model):
            if os.environ.get("STOP") == str(self.run.step):
                os.kill(os.getpid(), 15)
"""


def resumed_and_whole(cli, train):
    train(STOP=7, status=143)
    done = train()
    cli.train("own", "whole")
    return done


def test_plain_attributes_of_every_kind_come_back(cli, own):
    train = own(f"""
    import collections, random

    class Counting(nn.Linear):
        calls = 0
        def forward(self, x):
            self.calls += self.training
            return super().forward(x) * (1 + 1 / (1 + self.calls))

    class Own(zoo.Plain, SupervisedTask):
        scale = 1.0
        def build_model(self):
            self.recent, self.mean = collections.deque([0.0], 3), torch.zeros(3)
            self.draws = torch.Generator(), np.random.default_rng(0), random.Random(0)
            return Counting(4, 3)
        def loss(self, outputs, targets):
            if outputs.requires_grad:
                self.scale *= 0.9
                self.mean.lerp_(outputs.detach().mean(0), 0.5)
                first, second, third = self.draws
                drawn = torch.rand([], generator=first).item() + second.random() + third.random()
                self.recent.append(drawn)
            return super().loss((outputs - self.mean) * self.scale * sum(self.recent), targets)
        {STOPS}
    """)
    resumed_and_whole(cli, train)
    assert_same_run(RUN, Path("whole"))
    assert record(RUN)["exact"] is True


def test_an_order_from_the_tasks_own_generator_goes_on_after_a_stop_in_the_first_epoch(cli, own):
    train = own(f"""
    class Own(zoo.Plain, SupervisedTask):
        def load_data(self):
            self.rng = np.random.default_rng(0)
            return super().load_data()
        def sample_order(self, epoch): return self.rng.permutation(40)
        {STOPS}
    """)
    train(STOP=2, status=143)
    train(STOP=4, status=143)
    train()
    cli.train("own", "whole")
    assert_same_run(RUN, Path("whole"))
    assert record(RUN)["exact"] is True


@pytest.mark.parametrize(
    ("values", "change"),
    [
        ("torch.ones(1_000_000)", "self.on = self.on * (torch.arange(1_000_000) != 1)"),
        ("np.ones(10_000, 'f4')", "self.on[1] = 0"),
    ],
)
def test_a_change_to_one_of_many_elements_reaches_workers_and_a_resume(cli, own, values, change):
    train = own(f"""
    class Own(zoo.Plain, SupervisedTask):
        def load_data(self):
            self.on = {values}
            return super().load_data()
        def augment(self, inputs, targets): return inputs * self.on[1], targets
        def after_step(self, model):
            if self.run.step == 2: {change}
            if os.environ.get("STOP") == str(self.run.step): os.kill(os.getpid(), 15)
    """)
    train("loader.num_workers=1", STOP=7, status=143)
    train()
    cli.train("own", "whole")
    assert_same_run(RUN, Path("whole"))


@pytest.mark.parametrize("is_data_first", [False, True])
def test_no_prediction_is_made_with_half_of_the_tasks_state(cli, own, is_data_first):
    lines = ["self.shift.by = state['by']", "self.data.level = 1"]
    own(f"""
    import types

    class Own(zoo.Plain, SupervisedTask):
        shift = types.SimpleNamespace(by=0)
        def load_data(self):
            self.data = torch.utils.data.Dataset()
            return super().load_data()
        def after_step(self, model): self.shift.by = 7
        def state_dict(self): return {{"by": self.shift.by}}
        def load_state_dict(self, state): {"; ".join(lines[::-1] if is_data_first else lines)}
        def read_inputs(self, inputs): return [(text, torch.zeros(4)) for text in inputs]
        def describe(self, output): return {{"by": self.shift.by}}
    """)()
    done = cli.run("predict.py", RUN, "x")
    assert done.out.split()[1] == "x,7" and ("Loading the data" in done.err) == is_data_first


@pytest.mark.parametrize("keeps_it", [False, True])
def test_state_that_cannot_be_saved_is_named_unless_the_task_keeps_it(cli, own, keeps_it):
    methods = """
        def state_dict(self): return vars(self.meter)
        def load_state_dict(self, state): vars(self.meter).update(state)
    """
    train = own(f"""
    class Meter:
        def __init__(self): self.count = 1

    class Own(zoo.Plain, SupervisedTask):
        meter = Meter()
        def loss(self, outputs, targets):
            self.meter.count += outputs.requires_grad
            return super().loss(outputs / self.meter.count, targets)
        {STOPS}{methods * keeps_it}
    """)
    done = resumed_and_whole(cli, train)
    assert record(RUN)["exact"] == ("task.meter had changed" not in done.err) == keeps_it
    assert torch.equal(weights(RUN)["0.bias"], weights(Path("whole"))["0.bias"]) == keeps_it


@pytest.mark.parametrize("has_state_dict", [False, True])
def test_a_kept_model_has_the_state_that_it_was_scored_with(cli, own, has_state_dict):
    methods = """
        def state_dict(self): return {"t": self.temperature}
        def load_state_dict(self, state): self.temperature = state["t"]
    """
    train = own(f"""
    class Own(zoo.Plain, SupervisedTask):
        temperature = 1.0
        def load_data(self): return super().load_data() | {{"test": self.samples("val")}}
        def forward(self, model, inputs): return model(inputs) / self.temperature
        def after_validation(self, model, metrics): self.temperature /= 4
        {methods * has_state_dict}
    """)
    metrics = train("train.epochs=5", "optim.lr=0.02").result["metrics"]
    assert 1 < torch.load(RUN / "best.pt")["epoch"] < 5
    again = cli.run("evaluate.py", RUN).result["test/loss"]
    assert metrics["test/loss"] == again == metrics["val/loss"]


WORST = "select.mode=max"  # The first epoch is then the best.


@pytest.mark.parametrize("keys", [[], [WORST, "train.keep_every_epochs=1"]])
@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"PK")])
def test_a_lost_best_model_is_taken_from_a_checkpoint_that_holds_it(cli, keys, damage):
    metrics = cli.train("starter", RUN, "train.epochs=3", *keys).result["metrics"]
    damage(RUN / "best.pt")
    assert cli.run("evaluate.py", RUN).result["test/loss"] == metrics["test/loss"]


def test_no_other_model_stands_in_for_a_sweeps_lost_winner(cli):
    cli.sweep("toy", "sweep", "sweep.seeds=[0]", WORST)
    Path("sweep/trials/0/best.pt").unlink()
    for command in (["evaluate.py"], ["export.py", "-o", "model.pth"]):
        assert "best.pt" in cli.run(command[0], "sweep", *command[1:], status=2).err


def test_a_resume_fails_for_want_of_the_best_model_unless_it_finds_a_better(cli, reference):
    for keys, status in (([WORST], 2), ([], 0)):
        shutil.rmtree(RUN, ignore_errors=True)
        cli.train("toy", RUN, *keys, TOY_SIGNAL="SIGTERM in training pass 12", status=143)
        (RUN / "best.pt").write_bytes(b"PK")
        assert "epoch 1's model is lost" in cli.train("toy", RUN, *keys, status=status).err
        assert record(RUN)["status"] == ("failed" if status else "completed")
    assert_same_run(RUN, reference)


@pytest.mark.parametrize(("change", "is_exact"), [(0, True), (1, False)])
def test_an_object_that_is_made_on_first_use_is_lost_only_if_it_changes(own, change, is_exact):
    lazy = f"""
        helper = None

        def forward(self, model, inputs):
            self.helper = self.helper or __import__("argparse").Namespace(scale=2)
            self.helper.scale += {change}
            return model(inputs) / self.helper.scale
    """
    train = own(like("Plain", lazy))
    train("train.epochs=1")
    train()
    assert record(Path("run"))["exact"] is is_exact
