"""`optim` and its groups, and the keys that a task's own optimizer overrules."""

import inspect
from pathlib import Path

import pytest
import torch

from engine import Config
from engine.config.annotations import names_of, sections_in
from harness import assert_refused_before_training, history, like, weights

RUN = Path("run")
TWO_PARTS = "optim.groups={first: {match: '0.*', lr_factor: 0.1, frozen_epochs: 1}}"


def test_every_optimizer_of_torch_that_needs_no_closure_has_a_name():
    classes = [getattr(torch.optim, name) for name in torch.optim.__all__]
    torchs = {kind.__name__.lower() for kind in filter(inspect.isclass, classes)}
    sections = sections_in(Config.model_fields["optim"].annotation)
    assert {name for each in sections for name in names_of(each)} == torchs - {"optimizer", "lbfgs"}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("name: lbfgs", "LBFGS needs a closure"),
        ("name: rmsprop, args: {alpa: 0.9}", "Did you mean alpha?"),
        ("name: rmsprop, args: {alpha: -1}", "Invalid alpha"),
        ("name: rmsprop, args: {alpha: high}", "RMSprop refuses"),
        ("name: asgd, momentum: 0.9", "only when optim.name is sgd, rmsprop, muon"),
        ("name: nadam, args: {lr: 0.1}", "set optim.lr alone"),
        ("eps: 0.1, args: {eps: 0.2}", "set optim.eps alone"),
        ("groups: {head: {lr_factor: 2}}", "missing key optim.groups.head.match"),
        ("groups: {head: {match: x, frozen_epoch: 2}}", "optim.groups.head.frozen_epochs?"),
    ],
)
def test_a_mistake_shows_in_a_dry_run(cli, keys, message):
    assert message in cli.train("starter", RUN, f"optim={{{keys}}}", "--dry-run", status=2).err


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("groups: {head: {match: 'head.*'}}", "The model has 0.weight, 0.bias, 2.weight, 2.bias."),
        ("groups: {a: {match: '*'}, b: {match: '0'}}", "that is not in an earlier group"),
        ("groups: {all: {match: '*', frozen: true}}", "no parameter to train"),
        ("name: rprop, weight_decay: 0.1", "rprop has no weight_decay"),
        ("name: sparseadam", "no parameter that sparseadam can take"),
    ],
)
def test_a_mistake_that_takes_the_model_is_refused_before_training(cli, keys, message):
    assert_refused_before_training(
        cli.train("starter", RUN, f"optim={{{keys}}}", status=2), message
    )


def test_a_long_list_of_names_is_given_by_module():
    from torchvision.models import resnet18

    from engine.training.optim.groups import _outline

    assert "conv1.weight, bn1.weight, bn1.bias, layer1.0.*, layer1.1.*, " in _outline(resnet18())


def test_the_log_has_each_groups_size_and_the_curves_its_rate(cli):
    done = cli.train("starter", RUN, TWO_PARTS, "train.epochs=2", "schedule.name=linear")
    assert "Group first: 96 parameters in 2 tensors, lr_factor 0.1, frozen_epochs 1." in done.err
    assert "In no group: 66 parameters in 2 tensors." in done.err
    last = history(RUN)[-1]
    assert last["train/lr"] == pytest.approx(0.01 / last["step"])
    assert last["train/lr/first"] == pytest.approx(0.001 / last["step"])


def test_a_groups_key_can_be_swept_and_a_bad_pattern_stops_the_sweep_at_once(cli):
    keys = [TWO_PARTS, "train.epochs=2", "optim.groups.first.lr_factor=0,1"]
    assert (
        "matches no"
        in cli.sweep("starter", "bad", *keys, "optim.groups.first.match=x", status=2).err
    )
    cli.sweep("starter", "sweep", *keys)
    assert [history(Path(f"sweep/trials/{n}"))[-1]["train/lr/first"] for n in (0, 1)] == [0, 0.01]


def test_a_frozen_norm_layer_stays_so_though_a_hook_calls_train(own):
    habit = "def after_step(self, model): model.eval(); model.train()"
    own(like("DropoutAndBatchNorm", habit))("optim.groups={norm: {match: '1', frozen: true}}")
    assert not weights(RUN)["1.running_mean"].any()


def test_keys_that_an_own_optimizer_does_not_follow_are_reported(own):
    hooks = """
        def build_optimizer(self, model):
            return torch.optim.SGD(model[2].parameters(), self.config.optim.lr)

        def build_scheduler(self, optimizer, total_steps):
            steps = self.config.schedule.warmup_steps
            return torch.optim.lr_scheduler.ConstantLR(optimizer, 1, steps)
    """
    keys = ["optim={name: adamw, lr: 0.1, weight_decay: 0.1, l2: 0.1}", TWO_PARTS]
    log = own(like("Plain", hooks))(*keys, "schedule={name: cosine, warmup_steps: 2}").err
    assert "the value of optim.name, optim.weight_decay, optim.groups.first.lr_factor." in log
    assert "the engine does not apply the schedule section" in log
    assert "leaves out 0.weight, 0.bias, which will not learn" in log


def test_the_configs_optimizer_serves_each_part_with_the_groups_of_the_whole(own):
    parts = """
        def build_optimizer(self, model):
            return {"a": super().build_optimizer(model[0]), "b": super().build_optimizer(model[2])}
    """
    done = own(like("Plain", parts))(TWO_PARTS, "optim={name: muon, lr: 0.5}")
    rates = {key: value for key, value in history(RUN)[-1].items() if "lr/" in key}
    assert "Warning" not in done.err and len(rates) == 4
    assert (rates["train/lr/a.muon/first"], rates["train/lr/b.adamw"]) == (0.05, 0.5)


def test_torchs_plateau_scheduler_gets_the_selected_metric(own):
    plateau = """
        def build_scheduler(self, optimizer, total_steps):
            return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 0, 0.99)
    """
    own(like("Plain", plateau))("optim.lr=0.01", "train.epochs=4")
    assert [row["train/lr"] for row in history(RUN)] == [0.01, 0.01, 0.005, 0.0025]


def test_a_one_cycle_schedule_is_not_extended(cli, own):
    train = own(like("OwnScheduler"))
    train()
    assert "OneCycleLR cannot be extended" in train("train.epochs=3", status=2).err
    assert "already complete" in train().err


def test_a_one_cycle_schedule_that_runs_out_keeps_its_last_rate(own):
    twice = "def train_step(self, step): super().train_step(step); super().train_step(step)"
    assert "more updates than OneCycleLR has steps" in own(like("OwnScheduler", twice))().err
    assert history(RUN)[0]["train/lr"] > history(RUN)[1]["train/lr"]


def test_rprop_takes_no_schedule(cli):
    done = cli.train("starter", RUN, "optim.name=rprop", "schedule.name=cosine", status=2)
    assert_refused_before_training(done, "no schedule can change them")


def test_the_log_names_a_dropped_key_and_adamws_missing_decay(cli):
    Path("c.yaml").write_text("task: starter\noptim: {name: sgd, momentum: 0.9}")
    log = cli.run("train.py", "-c", "c.yaml", "optim.name=adamw", "train.epochs=1").err
    assert "c.yaml:2: adamw takes no momentum" in log
    assert "adamw has no weight decay here, unlike torch's" in log
