"""Means over folds, equal ranks, warnings, and ending a sweep early."""

import statistics
from pathlib import Path

import pytest

from harness import record, results

SWEEP = Path("sweep")

FOLDS = """
import logging, time
from engine import Section

class Data(Section):
    fold: int = 0

class Tree(Section):
    name: Literal["tree"] = "tree"
    size: float = 1

class Forest(Tree):
    name: Literal["forest"] = "forest"
    trees: int = 1

class Keys(Config):
    data: Data = Data()
    model: Tree | Forest = Tree()
    select: Select = Select(metric="val/accuracy")

class Own(Task):
    config: Keys

    def fit(self, run):
        size = self.config.model.size
        time.sleep(100 * (size == 9) + 1.5 * (size == 4))
        logging.getLogger(__name__).warning(f"<b>Size</b> {size:g} is odd.")
        return {"val/accuracy": ([0.75, 0.85] if size == 1 else [0.5, 0.9])[self.config.data.fold]}

    def finish(self, run, metrics):
        return {"test/accuracy": metrics["val/accuracy"] / 2}
"""


@pytest.fixture
def sweep(cli, own):
    own(f"from typing import Literal\n{FOLDS}")
    return lambda *keys: cli.run("sweep.py", "-c", cli.config("own"), "--sweep-dir", SWEEP, *keys)


def test_points_are_ranked_by_their_mean_over_the_folds(sweep):
    done = sweep("data.fold=0,1", "model.size=2,1,3", "sweep.average_over=data.fold")
    best, spread = done.result["best"], statistics.stdev([0.75, 0.85])
    assert best["point"] == {"model.size": "1"}
    assert best["metrics"] == pytest.approx({"val/accuracy": 0.8, "test/accuracy": 0.4})
    assert best["spreads"] == pytest.approx({"val/accuracy": spread, "test/accuracy": spread / 2})
    assert "test/accuracy 0.4 ± 0.03536" in done.err
    assert "1. trial 2 " in done.err and "2. trial 0 " in done.err and "2. trial 4 " in done.err
    page = (SWEEP / "report.html").read_text()
    assert done.err.count("Size</b> 1 is odd") == page.count("\\u003cb>Size\\u003c/b> 1 is") == 1
    assert "2 is odd" not in done.err and "0.8 ± 0.071" in page


def test_a_tasks_own_keys_are_conditional_and_equal_values_are_one_point(cli, sweep):
    sweep("model.name=tree,forest", "model.trees=5,6", "model.size=1,1.0,1e0", "sweep.trials=2")
    cli.run("sweep.py", "--resume", SWEEP, "sweep.trials=9")
    points = [(row["model.name"], row["model.trees"], row["model.size"]) for row in results(SWEEP)]
    assert points == [("tree", "", "1"), ("forest", "5", "1"), ("forest", "6", "1")]


def test_max_minutes_ends_a_sweep_with_its_winner_and_report(sweep):
    done = sweep("model.size=4,9,2", "sweep={max_minutes: 0.02, parallel: 2}")
    assert [row["status"] for row in results(SWEEP)] == ["completed", "interrupted"]
    assert record(SWEEP / "trials/0")["metrics"]["test/accuracy"] == 0.25
    assert "2 trial(s) were cut off" in done.err and (SWEEP / "report.html").exists()


def test_a_winner_that_lacks_a_fold_says_so(sweep):
    limits = "sweep={max_minutes: 0.02, parallel: 1, average_over: data.fold}"
    done = sweep("model.size=4", "data.fold=0,1", limits)
    assert "The winner has a score from only 1 of its 2 trials." in done.err
