"""Fresh seeds, the config's own point, a widened space, and keys that change nothing."""

import json
import os
import signal
import statistics
from pathlib import Path

import pytest
import yaml
from scipy import stats

from harness import record, results, until

SWEEP = Path("sweep")

# On seed 0, x=1 has the luck to look best. Its true loss is |x - 2|, so fresh seeds favour x=2.
LUCKY = """
import time
from engine import Section

class Model(Section):
    x: float = 7
    y: int = 0
    unused: int = 0
    seconds: float = 0

class Data(Section):
    shop: int = 0
    fold: int = 0

class Keys(Config):
    model: Model = Model()
    data: Data = Data()

class Own(Task):
    config: Keys

    def fit(self, run):
        model, data, seed = self.config.model, self.config.data, self.config.seed
        with (run.dir / "attempts").open("a") as file:
            print(seed, file=file)
        luck = -5 * (model.x == 1) if seed == 0 else seed % 7 / 10
        loss = abs(model.x - 2 - data.shop) + luck + model.y + data.fold
        for step in (1, 2, 3):
            run.log({"val/loss": loss}, step)
            time.sleep(model.seconds)
        return {"val/loss": loss}

    def finish(self, run, metrics):
        return {"test/loss": metrics["val/loss"] + 1}
"""
NOISE = [seed % 7 / 10 for seed in (1001, 1002, 1003)]


@pytest.fixture
def sweep(cli, own):
    own(LUCKY)
    start = ["sweep.py", "-c", cli.config("own"), "--sweep-dir", SWEEP]
    return lambda *keys, **how: cli.run(*start, *keys, **how)


@pytest.fixture
def resume(cli):
    return lambda *keys, **how: cli.run("sweep.py", "--resume", SWEEP, *keys, **how)


def columns(*names):
    return [tuple(row[name] for name in names) for row in results(SWEEP)]


def assert_each_ran_once():
    assert {len(path.read_text().split()) for path in SWEEP.glob("trials/*/attempts")} == {1}


def test_fresh_seeds_alone_pick_the_winner_and_give_its_interval_through_a_kill(cli, own, resume):
    own(LUCKY)
    keys = ["model.x=1,2,4,9", "model.seconds=0.1", "sweep={confirm_seeds: 3, parallel: 1}"]
    running = cli.start_sweep("own", SWEEP, *keys)
    until((SWEEP / "trials/6/attempts").exists)
    os.kill(running.pid, signal.SIGKILL)
    running.wait(-9)
    done = resume()
    fresh = [(x, seed, of) for x, of in ("10", "21", "42") for seed in ("1001", "1002", "1003")]
    assert columns("model.x", "seed", "confirms")[4:] == fresh
    best = done.result["best"]
    assert best["point"] == {"model.x": "2"} and best["run"].endswith("trials/7")
    assert best["val/loss"] == pytest.approx(statistics.fmean(NOISE))
    assert best["interval"] == pytest.approx(stats.ttest_1samp(NOISE, 0).confidence_interval())
    assert best["metrics"]["test/loss"] == pytest.approx(best["val/loss"] + 1)
    assert "95% interval" in done.err and "[13/13 done]" in done.err
    assert yaml.safe_load((SWEEP / "best.yaml").read_text())["model"]["x"] == 2


def test_each_group_is_confirmed_over_its_folds_and_a_resume_can_ask_for_it(sweep, resume):
    keys = "sweep={for_each: data.shop, average_over: data.fold}"
    before = sweep("data.shop=0,1", "data.fold=0,1", "model.x=1,2,3", keys).result["best"]
    after = resume("sweep.confirm_seeds=2").result["best"]
    assert [best["point"]["model.x"] for best in [*before.values(), *after.values()]] == [*"1123"]
    expected = stats.ttest_1samp([0.5 + noise for noise in NOISE[:2]], 0).confidence_interval()
    rows = results(SWEEP, "best.csv")
    assert [float(rows[1][end]) for end in ("low", "high")] == pytest.approx(expected)
    assert len(results(SWEEP)) == 12 + 2 * 3 * 2 * 2
    assert_each_ran_once()


def test_halving_confirms_its_furthest_points_and_spares_the_configs_own(cli):
    keys = "sweep={pruner: asha, parallel: 1, include_base: true, confirm_seeds: 1}"
    (config := Path("search.yaml")).write_text(
        f"base: {cli.config('toy')}\noptim: {{lr: 1e-5}}\n"
        "sweep: {space: {optim.lr: [0.02, 1e-6, 0.005, 1e-4]}, keep_checkpoints: 0}"
    )
    done = cli.run("sweep.py", "-c", config, "--sweep-dir", SWEEP, keys)
    rows = columns("optim.lr", "status", "confirms")
    assert rows[0] == ("1e-05", "completed", "") and rows[2] == ("1e-6", "pruned", "")
    assert sorted(rows[5:]) == [
        ("0.005", "completed", "3"),
        ("0.02", "completed", "1"),
        ("1e-05", "completed", "0"),
        ("1e-4", "completed", "4"),
    ]
    winner = Path(done.result["best"]["run"])
    assert [path.parent.name for path in SWEEP.glob("trials/*/best.pt")] == [winner.name] == ["5"]
    scores = cli.run("evaluate.py", SWEEP).result
    assert scores["test/loss"] == pytest.approx(record(winner)["metrics"]["test/loss"])


def test_the_configs_own_point_is_first_and_is_not_tried_twice(sweep, resume):
    keys = ["model.x=1,7.0", "model.y=0,1", "sweep.include_base=true"]
    assert sweep(*keys, "--dry-run").out.startswith("trial 0: model.x=7.0 model.y=0\n")
    sweep(*keys)
    assert columns("model.x", "model.y") == [("7.0", "0"), ("1", "0"), ("1", "1"), ("7.0", "1")]


def test_a_search_does_not_end_worse_than_an_own_point_outside_its_space(sweep):
    keys = "sweep={include_base: true, sampler: tpe, trials: 12, pruner: median}"
    assert sweep("model.x=interval(20,30)", keys).result["best"]["point"] == {"model.x": "7.0"}


def test_a_resume_adds_values_keys_groups_and_seeds_and_runs_only_what_is_new(sweep, resume):
    sweep("data.shop=0,1", "model.x=1,4", "sweep.for_each=data.shop")
    first = columns("data.shop", "model.x", "seed")
    resume("model.x=2,4,1.0", "data.shop=2,1,0")
    planned = resume("model.y=1,0", "sweep.seeds=[3,0]", "--dry-run").out.splitlines()
    best = resume("model.y=1,0", "sweep.seeds=[3,0]").result["best"]
    rows = columns("data.shop", "model.x", "model.y", "seed")
    xs = ["1.0", "2", "4"]
    assert sorted(rows) == [(s, x, y, n) for s in "012" for x in xs for y in "01" for n in "03"]
    assert [(shop, x.removesuffix(".0"), seed) for shop, x, _, seed in rows[:4]] == first
    assert len(planned) == 36 and len({line.split(":")[0] for line in planned}) == 36
    assert best["0"]["point"]["model.x"] == "1.0"
    assert best["0"]["val/loss"] == pytest.approx(1 + (-5 + 0.3) / 2)
    resume()
    assert_each_ran_once()


def test_a_sampled_search_goes_on_in_a_wider_interval(sweep, resume):
    sweep("model.x=interval(5,6)", "sweep={sampler: tpe, trials: 3}")
    before = columns("model.x", "val/loss")
    assert "raise sweep.trials" in resume("model.x=interval(-100,100)").err
    resume("sweep.trials=12")
    after = columns("model.x", "val/loss")
    assert after[:3] == before and any(not 5 <= float(x) <= 6 for x, _ in after[3:])
    assert_each_ran_once()


def test_a_narrower_space_is_refused_and_changes_nothing(sweep, resume):
    sweep("model.x=1,2", "sweep.seeds=[0,1]")
    before = (SWEEP / "sweep.json").read_text()
    for key, message in {
        "model.x=2,3": "model.x would lose 1.",
        "model.x=2": "model.x would lose its values",
        "sweep.seeds=[1,2]": "sweep.seeds would lose 0.",
        "model.y=1,2": "The trials so far had model.y=0",
        "model.z=1,2": "model.z cannot join the space",
    }.items():
        assert message in resume(key, status=2).err
    assert (SWEEP / "sweep.json").read_text() == before


def test_a_key_that_changes_no_curve_is_named_as_soon_as_two_trials_show_it(sweep):
    done = sweep("model.x=1,3", "model.unused=0,1", "sweep.parallel=1")
    warning = "model.unused has changed no curve so far: trials 0 and 1"
    assert done.err.count("has changed no curve") == 1
    assert done.err.index("trial 1 completed") < done.err.index(warning) < done.err.index("trial 2")
    assert json.loads((SWEEP / "sweep.json").read_text())["idle_keys"] == ["model.unused"]


def test_a_key_is_not_idle_because_two_of_its_values_tie(sweep, resume):
    sweep("model.x=4,0")
    assert json.loads((SWEEP / "sweep.json").read_text())["idle_keys"] == ["model.x"]
    assert "No trial's curve" not in resume("model.x=4,0,5").err
    assert json.loads((SWEEP / "sweep.json").read_text())["idle_keys"] == []


def test_a_resume_cannot_ask_for_fewer_fresh_seeds_than_have_run(sweep, resume):
    """The points that have more would win, whatever the others score."""
    sweep("model.x=9", "sweep={confirm_seeds: 2, seeds: [0]}")
    assert "sweep.confirm_seeds" in resume("model.x=9,2", "sweep.confirm_seeds=0", status=2).err
