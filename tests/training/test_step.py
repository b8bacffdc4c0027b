import copy
import math
from pathlib import Path

import pytest
import torch
from torch import nn

from engine import Config, SupervisedTask
from engine.config.layers import Layer
from engine.config.load import resolve
from engine.training.data.batch import Batch
from engine.training.devices.choosing import Placement
from engine.training.optim.schedule import RateFactor
from engine.training.run import silent_run
from engine.training.step import Stepper

RUN = Path("run")
ODD = "task=odd"  # tests/fixture_tasks/odd.py
X = torch.randn(12, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
Y = X.sum(1, keepdim=True)


class Regression(SupervisedTask):
    load_data = build_model = None

    def loss(self, outputs, targets):
        return (outputs - targets).square()


def config(*overrides):
    return resolve([Layer(text) for text in ("task=t", "optim.lr=0.01", *overrides)], Config)


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.LayerNorm(4), nn.Linear(4, 1)).double()


def stepper_for(task, model):
    return Stepper(task, model, silent_run(RUN, Placement("cpu")), 20)


def by_engine(*overrides, model=None):
    model = model or new_model()
    stepper = stepper_for(Regression(config(*overrides)), model)
    for _ in range(20):
        stepper.step([Batch(X[:5], Y[:5], 5, 5), Batch(X[5:], Y[5:], 7, 7)])
    return model.state_dict()


def by_hand(kind, l2=0.0, clip=None, penalised=None, model=None, **options):
    model = model or new_model()
    optimizer = kind(model.parameters(), lr=0.01, **options)
    for _ in range(20):
        optimizer.zero_grad()
        squares = [p.square().sum() for n, p in model.named_parameters() if n in (penalised or [n])]
        ((model(X) - Y).square().mean() + l2 * sum(squares)).backward()
        if clip:
            nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return model.state_dict()


def assert_equal(one, two):
    torch.testing.assert_close(one, two, rtol=0, atol=1e-10)


@pytest.mark.parametrize("clip", [None, 0.1])
@pytest.mark.parametrize(
    ("section", "kind", "options"),
    [
        ("name: adam", torch.optim.Adam, {}),
        ("name: adamw", torch.optim.AdamW, {"weight_decay": 0}),
        ("name: radam", torch.optim.RAdam, {}),
        (
            "name: sgd, momentum: 0.9, nesterov: true",
            torch.optim.SGD,
            {"momentum": 0.9, "nesterov": True},
        ),
    ],
)
def test_l2_equals_autograd_over_the_penalty(section, kind, options, clip):
    ours = by_engine(f"optim={{{section}, l2: 0.05}}", f"train.clip_norm={clip or 'null'}")
    assert_equal(ours, by_hand(kind, l2=0.05, clip=clip, **options))


@pytest.mark.parametrize(
    "name", ["Adadelta", "Adafactor", "Adagrad", "Adamax", "ASGD", "NAdam", "RMSprop", "Rprop"]
)
def test_other_optimizers_are_torchs_own(name):
    ours = by_engine(f"optim={{name: {name}, args: {{maximize: false}}}}")
    assert_equal(ours, by_hand(getattr(torch.optim, name)))


@pytest.mark.parametrize(
    ("old", "new", "options"),
    [
        ("name: sgd, momentum: 0.5", "RMSprop", {"momentum": 0.5}),
        ("betas: [0.5, 0.6], eps: 0.1", "NAdam", {"betas": (0.5, 0.6), "eps": 0.1}),
        ("eps: 0.1", "Adagrad", {"eps": 0.1}),
    ],
)
def test_a_key_reaches_each_class_that_takes_it(old, new, options):
    ours = by_engine(f"optim={{{old}}}", f"optim.name={new}")
    assert_equal(ours, by_hand(getattr(torch.optim, new), **options))


def test_a_layer_is_no_norm_layer_by_its_name():
    class NormedLinear(nn.Linear):
        pass

    model = new_model()
    model[2] = NormedLinear(4, 1).double()
    penalised = ["0.weight", "2.weight"]
    expected = by_hand(torch.optim.Adam, l2=0.05, penalised=penalised, model=copy.deepcopy(model))
    assert_equal(by_engine("optim={l2: 0.05, exempt_bias_and_norm: true}", model=model), expected)


def test_l2_equals_adams_weight_decay_at_twice_the_number_and_adamw_differs():
    ours = by_engine("optim.l2=0.05")
    assert_equal(ours, by_hand(torch.optim.Adam, weight_decay=0.1))
    assert_equal(ours, by_engine("optim.weight_decay=0.1"))
    decoupled = by_engine("optim={name: adamw, weight_decay: 0.1}")
    assert_equal(decoupled, by_hand(torch.optim.AdamW, weight_decay=0.1))
    assert max((ours[key] - decoupled[key]).abs().max() for key in ours) > 0.01


def test_biases_and_norm_layers_can_be_left_out():
    ours = by_engine("optim={l2: 0.05, exempt_bias_and_norm: true}")
    assert_equal(ours, by_hand(torch.optim.Adam, l2=0.05, penalised=["0.weight", "2.weight"]))


def test_l2_reaches_unused_parameters_but_not_frozen_ones():
    model = new_model()
    model.unused = nn.Parameter(torch.ones(2, dtype=torch.float64))
    model[0].weight.requires_grad_(False)
    expected = by_hand(torch.optim.Adam, l2=0.05, model=copy.deepcopy(model))
    assert_equal(by_engine("optim.l2=0.05", model=model), expected)
    assert expected["unused"][0] < 0.9


def test_l2_counts_once_under_a_loss_scaler():
    class Scaled(Regression):
        def forward(self, model, inputs):
            return model(inputs)  # float64 is left alone by autocast, so only the scaler acts

    model = new_model()
    stepper = stepper_for(Scaled(config("optim.l2=0.05", "hardware.precision=fp16")), model)
    for _ in range(20):
        stepper.step([Batch(X, Y, 12, 12)])
    assert stepper.scaler.get_scale() == 65536
    torch.testing.assert_close(
        model.state_dict(), by_hand(torch.optim.Adam, l2=0.05), rtol=0, atol=1e-6
    )


def rates(section, steps):
    factor = RateFactor(config("train.epochs=10", f"schedule={{{section}}}"), 3)
    return [2 * factor.at(step, step // 3) for step in range(steps)]


def torch_rates(kind, steps, **options):
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=2)
    scheduler, values = kind(optimizer, **options), []
    for _ in range(steps):
        values += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    return values


def test_schedules_match_torchs_and_then_hold_their_last_rate():
    schedulers = torch.optim.lr_scheduler
    assert rates("name: constant", 40) == [2] * 40
    cosine = torch_rates(schedulers.CosineAnnealingLR, 24, T_max=24, eta_min=0.2)
    expected = [2 * step / 6 for step in range(1, 7)] + cosine + cosine[-1:] * 10
    assert rates("name: cosine, warmup_epochs: 2, final_factor: 0.1", 40) == pytest.approx(expected)
    step = torch_rates(schedulers.StepLR, 30, step_size=12, gamma=0.5)
    assert rates("name: step, every_epochs: 4, factor: 0.5", 40) == pytest.approx(
        step + step[-1:] * 10
    )


def test_plateau_matches_torchs(cli):
    from pathlib import Path

    from harness import history

    schedule = "schedule={name: plateau, patience: 2, factor: 0.5, warmup_epochs: 0}"
    cli.train("toy", "run", schedule, "optim.lr=0.3", "train.epochs=14")
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.3)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer, factor=0.5, patience=1, threshold=0
    )
    for row in (row for row in history(Path("run")) if "val/loss" in row):
        assert math.isclose(row["train/lr"], optimizer.param_groups[0]["lr"])
        plateau.step(row["val/loss"])
    assert optimizer.param_groups[0]["lr"] < 0.1


def test_a_task_may_edit_the_dict_that_it_is_given():
    class Popping(Regression):
        def forward(self, model, inputs):
            return model(inputs.pop("x"))

    stepper = stepper_for(Popping(config()), new_model())
    batch = Batch({"x": X}, Y, 12, 12)
    expected = (new_model()(X) - Y).square().mean().item()
    stepper.step([batch])
    assert stepper.losses.take_mean("recent") == pytest.approx(expected) and "x" in batch.inputs


def test_a_task_may_use_torchs_newer_tf32_switch(cli):
    assert cli.train("toy", RUN, ODD, "train.epochs=1", ODD_BEHAVIOUR="new_tf32_api").result[
        "metrics"
    ]


def test_sparse_gradients_work_with_plain_sgd_and_are_refused_otherwise(cli):
    assert "Sparse gradients" in cli.train("toy", RUN, ODD, ODD_BEHAVIOUR="sparse", status=2).err
    cli.train("toy", RUN, ODD, "optim={name: sgd, l2: 0}", "train.epochs=1", ODD_BEHAVIOUR="sparse")
