import json
import random
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Config, InputError, Select
from engine.config.layers import Layer
from engine.config.load import resolve
from engine.storage.folders import RunFolder
from engine.sweep.records.trials import Trial
from engine.sweep.search.plan import Plan
from engine.sweep.search.resuming import continuing
from engine.sweep.search.samplers import Sampler
from engine.sweep.search.space import lacking, parse_space
from engine.sweep.search.study import Study


def plan(*arguments, text=""):
    return Plan.from_arguments([Layer(f"task: starter\n{text}", "c.yaml", True)], arguments)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("a,b, c", ["a", "b", "c"]),
        ("choice(0.01, 1e-3)", ["0.01", "1e-3"]),
        ("choice(7)", ["7"]),
        ("[64,64],[32]", ["[64,64]", "[32]"]),
        ("'a,b',it's", ["'a,b'", "it's"]),
        ("range(3, 6)", ["3", "4", "5"]),
        ("range(3)", ["0", "1", "2"]),
        ("range(5, 0, step=-2)", ["5", "3", "1"]),
        ("range(0.1, 0.4, 0.1)", ["0.1", "0.2", "0.3"]),
        ("range(0, 1, 0.3)", ["0.0", "0.3", "0.6", "0.9"]),
        ("int(interval(1, 3))", ["1", "2", "3"]),
    ],
)
def test_forms_with_countable_values(text, values):
    space = parse_space(text)
    assert [space.at(index) for index in range(space.count)] == values


@pytest.mark.parametrize(
    "text", ["0.1", "[64,64]", "{a: 1, b: 2}", "'a,b'", '"range(1,2)"', "a/b (old)"]
)
def test_one_value_is_not_a_space(text):
    assert parse_space(text) is None


@pytest.mark.parametrize(
    "text",
    [
        "tag(log, interval(1, 1e4))",
        "int(tag(log, interval(1, 1e4)))",
        "tag(log, int(interval(1, 1e4)))",
    ],
)
def test_a_log_interval_gives_each_decade_the_same_share(text):
    rng = random.Random(0)
    values = [float(parse_space(text).draw(rng)) for _ in range(2000)]
    assert min(values) >= 1 and max(values) <= 1e4
    assert sum(value < 100 for value in values) / 2000 == pytest.approx(0.5, abs=0.04)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["optim.lr=choise(1,2)"], "Did you mean choice?"),
        (["optim.lr=choice(1,2"], "brackets"),
        (["optim.lr=1,,2"], "empty"),
        (["optim.lr=range(2,1)"], "empty"),
        (["optim.lr=range(1,2,0)"], "empty"),
        (["optim.lr=interval(2,1)"], "a low and then a higher"),
        (["optim.lr=interval(a,1)"], "'a' is not a finite number"),
        (["optim.lr=tag(log,interval(0,1))"], "above 0"),
        (["optim.lr=interval(1,2)"], "A grid cannot cover the interval of optim.lr"),
        (["optim.lr=1,2", "sweep.sampler=random"], "set sweep.trials"),
        (
            ["optim.lr=interval(0,1)", "sweep={sampler: random, trials: 2}"],
            "greater than 0, got 0.0",
        ),
        (["optim.lr=1,-2"], "got -2"),
        (["optim.lrr=1,2"], "Did you mean optim.lr?"),
        (["select.metric=val/loss,val/accuracy"], "cannot be swept"),
        (["seed=range(1000)", "train.epochs=range(1,1001)"], "1,000,000 trials"),
        (["seed=1,2", "sweep.seeds=[1,2]"], "not both"),
        (["seed=1,2", "sweep.average_over=sed"], "Did you mean seed?"),
        (["seed=1,2", "sweep={average_over: seed, pruner: asha}"], "bias the mean"),
        ([], "nothing to sweep"),
    ],
)
def test_a_bad_space_is_refused(arguments, message):
    with pytest.raises(InputError) as caught:
        plan(*arguments)
    assert message in str(caught.value)


def test_a_mistake_in_a_files_space_names_its_line():
    with pytest.raises(InputError, match=r"c.yaml:5: optim.l2 must be"):
        plan(text="sweep:\n  space:\n    optim.lr: [1, 2]\n    optim.l2: [0, -1]")


def test_arguments_add_to_replace_or_fix_the_files_space():
    text = "sweep:\n  space:\n    optim: {lr: [1, 2], l2: '1,2'}\n"
    text += "    optim.betas: [[0.1, 0.2], [0.3, 0.4]]"
    points = plan("optim.lr=5,6", "optim.l2=0", "seed=8,9", text=text).points_to_check()
    assert len(points) == 8
    assert points[1][1] == {"optim.lr": "5", "optim.betas": "[0.1, 0.2]", "seed": "9"}


@pytest.mark.parametrize("sampler", ["random", "tpe"])
def test_sampling_repeats_no_point_also_after_a_resume(sampler):
    sweep = plan("seed=range(5)", "optim.lr=1,2,3", f"sweep={{sampler: {sampler}, trials: 99}}")
    assert sweep.points == 15
    points = []
    for index in range(15):  # a new sampler each time, as after a resume
        points.append(Sampler(sweep, dict(enumerate(points)), Select()).point(index))
    assert len({tuple(point.values()) for point in points}) == 15


@pytest.mark.parametrize("mode", ["min", "max"])
def test_tpe_closes_in_on_the_optimum(mode):
    spaces = [
        "optim.lr=tag(log,interval(1e-6,1))",
        "optim.l2=range(0,1,0.01)",
        "seed=int(tag(log,interval(2,9)))",
    ]
    sweep = plan(*spaces, "sweep={sampler: tpe, trials: 50}")
    sampler, distances = Sampler(sweep, {}, Select(metric="val/x", mode=mode)), []
    for index in range(50):
        point = sampler.point(index)
        distances.append(abs(float(point["optim.l2"]) - 0.8))
        sampler.study.tell(point, distances[-1] * (1 if mode == "min" else -1), {})
    assert sum(distances[-20:]) / 20 < 0.17  # half of what random points give, 0.34


@given(st.lists(st.floats(0, 1) | st.none(), max_size=6), st.sampled_from(["min", "max"]))
def test_a_curves_outline_gets_the_verdict_that_optuna_gives_the_whole(values, mode):
    study = Study(plan("seed=range(9)", "sweep.pruner=median"), Select(mode=mode))
    for seed in range(5):
        study.tell({"seed": str(seed)}, 0.5, dict.fromkeys(range(9), seed / 4))
    with tempfile.TemporaryDirectory() as folder:
        trial = Trial(0, RunFolder(Path(folder)), {}, 0)
        for step, value in enumerate(values):
            with Path(folder, "metrics.jsonl").open("a") as file:
                print(json.dumps({"step": step, "m": value}), file=file)
            assert study.should_prune(trial.outline("m")) == study.should_prune(trial.curve("m"))


def points_of(sweep):
    return [sweep.grid.at(index) for index in range(sweep.points)]


def test_a_key_that_a_name_lacks_is_left_out_of_its_points():
    assert points_of(plan("optim.momentum=0,0.9", "optim.name=adam,SGD")) == [
        {"optim.name": "adam"},
        {"optim.momentum": "0", "optim.name": "SGD"},
        {"optim.momentum": "0.9", "optim.name": "SGD"},
    ]
    fixed = plan("optim.name=adam,sgd", "optim.momentum=0.9")
    configs = [resolve(fixed.base + fixed.overrides(point), Config) for point in points_of(fixed)]
    assert [getattr(each.optim, "momentum", None) for each in configs] == [None, 0.9]
    with pytest.raises(InputError, match="optim.momentum"):
        plan("optim.name=adam,adamw", "optim.momentum=0,0.9")


@pytest.mark.parametrize("sampler", ["random", "tpe"])
def test_samplers_take_each_point_of_a_conditional_space_once(sampler):
    space = ["optim.name=adam,sgd", "optim.momentum=range(0,1,0.1)", "schedule.name=step,constant"]
    sweep = plan(*space, "schedule.factor=0.1,0.5", f"sweep={{sampler: {sampler}, trials: 99}}")
    search, points = Sampler(sweep, {}, Select()), []
    for index in range(sweep.points):
        points.append(search.point(index))
        if search.study:
            search.study.tell(points[-1], None, {1: 1.0})
            search.study.tell(points[-1], index, {})  # as after a promotion
    assert len(points) == 11 * 3 and sorted(map(str, points)) == sorted(map(str, points_of(sweep)))


def test_values_are_one_point_if_the_config_cannot_tell_them_apart():
    assert points_of(plan("optim.lr=0.01,1e-2,0.01,1,1.0")) == [
        {"optim.lr": "0.01"},
        {"optim.lr": "1"},
    ]
    assert plan("optim.groups.a.match=01,1", "seed=1,2").points == 4  # these are text


def test_a_stored_sweep_keeps_the_numbering_that_it_began_with():
    stored = plan("optim.lr=0.01,1e-2,1").to_record()
    assert Plan.from_record(stored).points == 2
    stored["shape"] = {}  # as in a sweep of the first release
    stored["first_config"] = "task: starter"
    assert continuing(plan("optim.lr=0.01,1e-2,1"), stored, 1, "").points == 3


@pytest.mark.parametrize(
    ("old", "new", "lost"),
    [
        ("0.01,1", "1.0,5,1e-2", None),
        ("0.1,0.3", "range(0.1,0.4,0.05)", None),
        ("range(0,1000000,2)", "range(2000000)", None),
        ("range(1,4)", "3,2,1", None),
        ("1,2", "interval(1,2)", None),
        ("interval(1,2)", "tag(log,interval(0.5,2))", None),
        ("1,2", "2,3", "1"),
        ("1,2", "true,2", "1"),
        ("range(1,5)", "1,2,4", "3"),
        ("range(0,7,3)", "range(0,9,2)", "3"),
        ("interval(1,2)", "interval(1.5,3)", "1.0"),
        ("interval(1,2)", "1,2", "the numbers from 1 to 2"),
    ],
)
def test_a_space_is_wider_only_if_it_has_every_old_value(old, new, lost):
    assert lacking(parse_space(new), parse_space(old)) == lost
