"""`sweep.for_each` and `Task.finish`, with no LightGBM in sight."""

import os
import signal
from pathlib import Path

from harness import record, results, until

EACH = ["sweep.for_each=shop", "x=interval(0,1)", "sweep.sampler=tpe", "sweep.trials=2"]


def points(sweep):
    return [(row["trial"], row["shop"], row["x"]) for row in results(Path(sweep))]


def test_each_value_in_the_space_gets_its_own_search_and_more_trials_only_add(cli):
    sweep = cli.sweep("shops", "sweep", *EACH, "shop=a,A,broken", "sweep.seeds=[1,2]")
    before = points("sweep")
    assert [shop for _, shop, _ in before] == ["a", "a", "A", "A", "broken", "broken"] * 2
    assert "no such shop" in results(Path("sweep"), "best.csv")[2]["error"]
    assert len({path.name.lower() for path in Path("sweep/best").iterdir()}) == 2
    assert sweep.result["best"]["broken"] is None
    assert "for each shop" in cli.run("predict.py", "sweep", "1", status=2).err
    assert "best.csv" in cli.run("evaluate.py", "sweep", status=2).err

    best = cli.run("sweep.py", "--resume", "sweep", "sweep.trials=3").result["best"]
    assert (after := points("sweep"))[:12] == before and len(after) == 18
    for shop in "aA":
        tried = {float(x) for _, own, x in after if own == shop}
        assert len(tried) == 3 and best[shop]["val/loss"] == min(tried)
        assert best[shop]["metrics"]["test/loss"] == 2 * min(tried)


def test_a_dry_run_lists_the_values_that_the_task_finds(cli):
    keys = ["-c", cli.config("shops"), "--dry-run", "x=1,2"]
    listed = cli.run("sweep.py", *keys, "sweep.for_each=shop").out.splitlines()
    assert listed[1:3] == ['trial 1: shop="a, \\"b\\"" x=1', 'trial 2: shop="007" x=2']
    assert "seed=a,b" in cli.run("sweep.py", *keys, "sweep.for_each=seed", status=2).err


def test_a_finish_that_fails_or_is_stopped_loses_no_trial_and_a_resume_makes_up_for_it(cli):
    Path("finish").write_text("hang")
    sweep, winner = cli.start_sweep("shops", "sweep", "x=2,1"), Path("sweep/trials/1")
    until(lambda: "final model" in sweep.err)
    os.kill(sweep.pid, signal.SIGTERM)
    sweep.wait(143)
    Path("finish").write_text("fail")
    failed = cli.run("sweep.py", "--resume", "sweep")
    assert "trial 1 has no final model: ZeroDivisionError" in failed.err
    assert [row["status"] for row in results(Path("sweep"))] == ["completed"] * 2
    Path("finish").unlink()
    cli.run("sweep.py", "--resume", "sweep")
    assert [row["test/loss"] for row in results(Path("sweep"))] == ["", "2.0"]
    assert record(winner)["resumes"] == [] and (winner / "metrics.jsonl").read_text()
    assert cli.run("predict.py", "sweep", "a").out == "run\n1\n"


def test_the_limit_on_trials_counts_every_value(cli):
    keys = ["sweep.for_each=shop", "shop=a,b,c", "x=range(5000)"]
    assert "15,000 trials" in cli.sweep("shops", "sweep", *keys, status=2).err
