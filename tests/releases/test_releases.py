"""What a release stored opens, and goes on as under that release's own engine.

Both engines run on this machine, so the weights can be compared bit for bit.
"""

import functools
import shutil
from pathlib import Path

import pandas as pd
import pytest

from harness import assert_same_run, record, released_project, results, table

NETWORKS = ["starter", "image", "graph", "reversi", "ranks"]
NEW_METRICS = ["val/f1", "test/f1", "train/grad_norm"]  # which a release did not measure
FIRST, SECOND = "c13cf92", "6ee6497"


@pytest.fixture(scope="session")
def projects_of(project, tmp_path_factory):
    """`updated` has today's engine under the release's tasks, as if an owner had written them."""

    @functools.cache
    def projects(commit):
        released = released_project(tmp_path_factory.mktemp("released"), commit)
        updated = shutil.copytree(project, tmp_path_factory.mktemp("updated") / "project")
        shutil.rmtree(updated / "tasks")
        shutil.copytree(released / "tasks", updated / "tasks")
        return {"released": released, "today": project, "updated": updated}

    return projects


@pytest.fixture(params=[FIRST, SECOND])
def projects(request, projects_of):
    return projects_of(request.param)


def only(commit):
    return pytest.mark.parametrize("projects", [commit], indirect=True)


@pytest.fixture
def copies(cli, projects):
    """For each project a copy of a stored folder, with `cli` set to that project."""

    def each(name, *which):
        for kind in which or projects:
            cli.project = projects[kind]
            yield shutil.copytree(projects["released"] / "runs" / name, Path(kind))

    return each


@pytest.mark.parametrize("name", [*NETWORKS, "tabular"])
def test_a_finished_run_is_complete_and_evaluates_to_its_recorded_metrics(cli, copies, name):
    for run in copies(f"{name}-finished", "today", "updated"):
        metrics = record(run)["metrics"]
        tested = {key: value for key, value in metrics.items() if key.startswith("test/")}
        found = cli.run("evaluate.py", run).result
        found = {k: v for k, v in found.items() if k in tested or k not in NEW_METRICS}
        assert found == pytest.approx(tested, rel=1e-4)
        assert cli.run("train.py", "--resume", run).result["metrics"] == metrics


@pytest.mark.parametrize(("name", "given"), [("starter", "0,0"), ("graph", "3"), ("reversi", "f5")])
def test_a_finished_run_predicts_what_the_release_does(cli, copies, name, given):
    expected, *ours = (table(cli.run("predict.py", r, given)) for r in copies(f"{name}-finished"))
    assert expected and ours == [expected] * 2


@pytest.mark.parametrize("name", NETWORKS)
def test_an_interrupted_run_resumes_to_the_releases_weights(cli, copies, name):
    for run in copies(f"{name}-interrupted"):
        assert "Continuing after step" in cli.run("train.py", "--resume", run).err
        assert_same_run(run, Path("released"), NEW_METRICS)
        has_other_code = run.name != "released" and Path("released/code").exists()
        assert record(run)["exact"] == (record(Path("released"))["exact"] and not has_other_code)


def test_an_interrupted_tabular_run_resumes_to_the_releases_trees(cli, copies):
    for run in copies("tabular-interrupted"):
        cli.run("train.py", "--resume", run)
        assert (run / "model.txt").read_text() == Path("released/model.txt").read_text()


def resume(cli, sweep, *keys):
    """The archived sweeps are someone else's, so their code runs only on request."""
    trust = [] if sweep.name == "released" else ["--saved-code"]
    cli.run("sweep.py", "--resume", sweep, *keys, *trust)


def scores(sweep):
    others = ("seconds", "peak_memory_mb", "code")
    return [{k: v for k, v in row.items() if k not in others} for row in results(sweep)]


def test_a_grid_continues_its_interrupted_trial_to_the_releases_weights(cli, copies):
    for sweep in copies("grid", "released", "updated"):
        resume(cli, sweep)
        assert_same_run(sweep / "trials/1", Path("released/trials/1"), NEW_METRICS)
        assert scores(sweep) == scores(Path("released"))


def test_a_search_keeps_its_pruned_trials_and_takes_more(cli, copies):
    (sweep,) = copies("tpe", "today")
    before = scores(sweep)
    assert {row["status"] for row in before} == {"completed", "pruned"}
    best = min(float(row["val/loss"]) for row in before if row["val/loss"])
    assert cli.run("evaluate.py", sweep, "--split=val").result["val/loss"] == pytest.approx(best)
    resume(cli, sweep, "sweep.trials=9")
    *after, _ = scores(sweep)
    for old, new in zip(before, after, strict=True):
        assert new["val/loss"]  # a pruned trial's cells were empty
        assert old.items() <= (new | {k: "" for k in old if not old[k]}).items()


def test_a_search_for_each_group_predicts_and_goes_on_as_under_the_release(cli, copies, projects):
    sales, predictions = projects["released"] / "sales.csv", []
    for sweep in copies("for_each", "released", "updated"):
        resume(cli, sweep, f"data.path={sales}", "sweep.trials=3")
        assert len(scores(sweep)) == 6 and scores(sweep) == scores(Path("released"))
        predictions.append(table(cli.run("predict.py", sweep, sales)))
    assert len(predictions[0]) == 120 and predictions[0] == predictions[1]
    cli.project = projects["today"]
    assert table(cli.run("predict.py", "released", sales, "--new-code")) == predictions[0]


@only(SECOND)
def test_a_stored_forecast_keeps_its_rows_its_split_and_its_trees(cli, projects):
    """Today's rules would count the missing days, and leave out the column that counts rows."""
    days = [day for day in pd.bdate_range("2024-01-01", periods=150) if day.day != 13]
    rows = [(shop, day) for shop in (1, 3) for day in days]
    frame = pd.DataFrame(rows, columns=["shop", "date"]).rename_axis("id")
    units = frame.shop * (frame.index + 9 * frame.date.dt.day_of_week + frame.index**2 % 7)
    frame.assign(units=units).to_csv("sales.csv")
    keys = ["data={name: csv, path: sales.csv, target: units, time: date, group: shop}"]
    keys += ["data={horizon: 3, lags: [2], windows: [5], folds: 2}", "model.rounds=20"]
    cli.project = projects["released"]
    metrics = cli.train("tabular", "run", *keys).result["metrics"]
    expected = table(cli.run("predict.py", "run", "sales.csv"))
    assert len(expected) == 6 and metrics["train/rounds"]

    cli.project = projects["today"]
    assert table(cli.run("predict.py", "run", "sales.csv", "--new-code")) == expected
    assert cli.run("evaluate.py", "run", "--new-code").result.items() <= metrics.items()
    again = cli.run("train.py", "-c", "run/config.yaml", "--run-dir", "again").result["metrics"]
    assert again == metrics
    assert Path("again/model.txt").read_text() == Path("run/model.txt").read_text()


@only(FIRST)
def test_a_sweep_keeps_a_direction_that_only_the_release_guessed(cli, projects):
    task = """
from engine import Config, Select, Task
class Guessed(Config):
    select: Select = Select(metric="val/error_in_days")
class Days(Task):
    config: Guessed
    def fit(self, run): return {"val/error_in_days": self.config.seed}
"""
    Path("days.yaml").write_text("task: days\nsweep: {trials: 1, space: {seed: [2, 1]}}")
    for kind, more in (("released", []), ("updated", ["sweep.trials=2"])):
        cli.project = projects[kind]
        (cli.project / "tasks" / "days.py").write_text(task)
        done = cli.run("sweep.py", "-c", "days.yaml", "--sweep-dir", "sweep", *more)
    assert done.result["best"]["point"] == {"seed": "1"}


@only(FIRST)
def test_a_frozen_layer_does_not_shift_the_moments_that_the_release_saved(cli, projects):
    task = """
from tasks.toy import Toy
class Frozen(Toy):
    def build_model(self):
        model = super().build_model()
        model[0].requires_grad_(False)
        return model
"""
    keys = ["task=frozen", "optim.exempt_bias_and_norm=true"]
    for kind in ("updated", "released"):
        (projects[kind] / "tasks" / "frozen.py").write_text(task)
    cli.project = projects["released"]
    cli.train("toy", "whole", *keys)
    cli.train("toy", "run", *keys, TOY_SIGNAL="train:12:15", status=143)
    cli.project = projects["updated"]
    cli.run("train.py", "--resume", "run")
    assert_same_run(Path("run"), Path("whole"), NEW_METRICS)


@only(SECOND)
def test_a_run_keeps_the_defaults_that_it_began_with(cli, copies, projects):
    """Its split, its average and its modes would each differ under today's."""
    shutil.copy(projects["released"] / "habits.yaml", ".")
    for run in copies("habits-interrupted", "released", "updated"):
        cli.run("train.py", "-c", "habits.yaml", "--run-dir", run)  # the first command again
        assert_same_run(run, Path("released"), NEW_METRICS)
    cli.run("train.py", "-c", "released/config.yaml", "--run-dir", "again")
    assert_same_run(Path("again"), Path("released"), NEW_METRICS)
    today = cli.run("train.py", "-c", "habits.yaml").result["metrics"]
    assert today != record(Path("released"))["metrics"]


@only(SECOND)
def test_a_sweep_keeps_the_defaults_that_it_began_with(cli, copies):
    for sweep in copies("habits", "released", "updated"):
        resume(cli, sweep, "sweep.trials=4")
        assert_same_run(sweep / "trials/3", Path("released/trials/3"), NEW_METRICS)


@only(SECOND)
@pytest.mark.parametrize("name", ["habits", "image", "tabular"])
def test_the_releases_saved_code_scores_as_it_did(cli, copies, name):
    (run,) = copies(f"{name}-finished", "today")
    found = cli.run("evaluate.py", run, "--saved-code").result
    assert found == pytest.approx({key: record(run)["metrics"][key] for key in found}, rel=1e-4)


def test_a_sweep_keeps_a_text_as_the_release_has_read_it(cli, projects):
    task = """
from engine import Config, Task
class Prompted(Config):
    prompt: str = ""
class Length(Task):
    config: Prompted
    def fit(self, run): return {"val/loss": len(self.config.prompt)}
"""
    config = "task: length\nsweep: {trials: 1, space: {seed: [0, 1]}}\n"
    Path("length.yaml").write_text(config + "prompt: |-\n  Add.\n  ### Response:\n")
    for kind in ("updated", "released"):
        (projects[kind] / "tasks" / "length.py").write_text(task)
    cli.project = projects["released"]
    cli.run("sweep.py", "-c", "length.yaml", "--sweep-dir", "sweep")
    cli.project = projects["updated"]
    resume(cli, Path("sweep"), "sweep.trials=2")
    assert [float(row["val/loss"]) for row in results(Path("sweep"))] == [len("Add.")] * 2
