import json
import os
import re
import signal
import statistics
import time
import types
from pathlib import Path

import pytest
import torch
import yaml

from harness import (
    alive,
    assert_same_run,
    edit_starter,
    record,
    results,
    until,
    weights,
)

SWEEP = Path("sweep")


def trial(number):
    return SWEEP / "trials" / str(number)


def attempts(number):
    return [json.loads(line) for line in (trial(number) / "attempts").read_text().splitlines()]


def statuses():
    return [row["status"] for row in results(SWEEP)]


def test_the_image_grid_forks_six_trials_that_equal_runs_alone_with_two_threads(cli):
    keys = ["optim.lr=choice(0.01,0.001)", "model.layers=range(1,4)"]
    keys += ["train.epochs=1", "hardware.threads=2"]
    done = cli.run("train.py", "-c", cli.config("image"), "-m", *keys, fresh=True)
    sweep = Path(done.result["sweep"])
    rows = results(sweep)
    assert list(rows[0]) == [
        *("trial", "status", "seed", "optim.lr", "model.layers", "train/loss", "val/loss"),
        *("val/accuracy", "val/f1", "test/loss", "test/accuracy", "test/f1"),
        *("seconds", "peak_memory_mb", "error"),
    ]
    expected = [("completed", lr, layers) for lr in ("0.01", "0.001") for layers in "123"]
    assert [(row["status"], row["optim.lr"], row["model.layers"]) for row in rows] == expected
    pids = {record(run)["pid"] for run in sweep.glob("trials/*")}
    assert len(pids - {done.pid}) == 6
    winner = sweep / "trials" / max(rows, key=lambda row: float(row["val/accuracy"]))["trial"]
    assert done.result["best"]["run"] == str(winner)
    assert (winner / "original" / "image.yaml").read_bytes() == cli.config("image").read_bytes()
    assert cli.run("evaluate.py", sweep).result["test/loss"] == pytest.approx(
        record(winner)["metrics"]["test/loss"], rel=1e-5
    )
    assert record(winner)["resolved"]["threads"] == 2
    cli.run("train.py", "-c", sweep / "best.yaml", "--run-dir", "alone", fresh=True)
    cli.run("train.py", "-c", winner / "config.yaml", "--run-dir", "again")
    for run in ("alone", "again"):
        assert_same_run(Path(run), winner)


def test_a_finished_trial_with_a_lingering_thread_counts_and_harms_no_other(cli):
    limits = "sweep={timeout: 2, grace_seconds: 3, parallel: 2}"
    cli.sweep("probe", SWEEP, "probe.do=deaf,linger", limits)
    assert statuses() == ["timeout", "completed"]
    assert float(results(SWEEP)[0]["seconds"]) >= 5  # it had its grace


def test_a_trial_that_wrecks_its_own_folder_costs_only_itself(cli):
    cli.sweep("probe", SWEEP, "probe.do=wipe,scribble,ok")
    assert statuses() == ["failed", "failed", "completed"]


def test_a_terminal_gets_a_live_table_that_keeps_users_text_as_text(cli):
    space = ["probe.do='[/red]',a,b", "probe.seconds=0.3", "sweep.parallel=1"]
    shown = cli.on_a_terminal("sweep.py", "-c", cli.config("probe"), *space)
    assert re.search(r"rank 1 .*probe.do=\[/red\]", shown) and "running" in shown
    assert re.search(r"━.*1/3 done, ETA", shown)


def test_retries_and_retry_failed(cli):
    cli.sweep("probe", SWEEP, "probe.do=flaky,raise,ok", "sweep.retries=1")
    assert statuses() == ["completed", "failed", "completed"]
    assert [len(attempts(n)) for n in range(3)] == [2, 2, 1]
    cli.run("sweep.py", "--resume", SWEEP, "sweep.retries=0", "--retry-failed")
    assert [len(attempts(n)) for n in range(3)] == [2, 3, 1]


def test_failures_at_the_start_stop_the_sweep_and_show_the_first(cli):
    done = cli.sweep("probe", SWEEP, "probe.do=raise", "probe.y=range(50)", status=1)
    assert 5 <= len(results(SWEEP)) < 5 + len(os.sched_getaffinity(0))
    assert "Trial 0: ValueError: boom" in done.err and "in misbehave" in done.err
    assert not (SWEEP / "best.yaml").exists()


def test_every_point_is_checked_before_the_first_trial(cli):
    done = cli.sweep("image", SWEEP, "model.dropout=range(0,1.5,0.5)", status=2)
    assert "model.dropout must be less than 1, got 1.0" in done.err and "Traceback" not in done.err
    assert not os.listdir()


def test_dry_run_lists_the_trials_and_writes_nothing(cli):
    done = cli.sweep(
        "probe", SWEEP, "probe.x=1,2", "sweep.seeds=[3,4]", "probe.marks=marks", "--dry-run"
    )
    assert done.out.splitlines() == [
        f"trial {number}: probe.x={x} seed={seed}"
        for number, (x, seed) in enumerate([(1, 3), (1, 4), (2, 3), (2, 4)])
    ]
    assert not os.listdir()


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_lets_trials_save_and_the_same_command_finishes_them(cli, reference, signum):
    sweep = cli.start_sweep("toy", SWEEP, "seed=0,1,2", TOY_SECONDS_PER_PASS=0.05)
    until((trial(0) / "metrics.jsonl").exists)
    until(lambda: (trial(0) / "metrics.jsonl").read_text())
    os.killpg(sweep.pid, signum)
    assert f"python sweep.py --resume {SWEEP.absolute()}" in sweep.wait(128 + signum).err
    assert statuses()[0] == "interrupted" and 0 < torch.load(trial(0) / "last.pt")["step"] < 20
    cli.sweep("toy", SWEEP, "seed=0,1,2")
    assert statuses() == ["completed"] * 3
    assert "Continuing after step" in (trial(0) / "train.log").read_text()
    assert_same_run(trial(0), reference)


def test_a_second_driver_is_refused_and_a_second_signal_ends_all_at_once(cli):
    sweep = cli.start_sweep("probe", SWEEP, "probe.do=deaf,ok", "sweep.grace_seconds=600")
    until((trial(0) / "deaf").exists)
    assert "still running" in cli.run("sweep.py", "--resume", SWEEP, status=2).err
    family = sweep.descendants()
    os.kill(sweep.pid, signal.SIGINT)
    until(lambda: "A second signal" in sweep.err)
    time.sleep(0.2)
    os.kill(sweep.pid, signal.SIGINT)
    sweep.wait(130, seconds=30)
    assert not any(map(alive, family)) and statuses()[0] == "interrupted"


@pytest.mark.parametrize("start", ["fork", "fresh"])
def test_no_descendant_outlives_a_killed_driver(cli, start):
    arguments = ["seed=0,1", "loader.num_workers=1", f"sweep.start={start}"]
    sweep = cli.start_sweep(
        "toy", SWEEP, *arguments, TOY_WORKER_HANGS_WITH_PID_IN=Path("blocked").absolute()
    )
    worker = int(until(lambda: Path("blocked").exists() and Path("blocked").read_text()))
    family = sweep.descendants()
    assert worker in [process.pid for process in family]
    os.kill(sweep.pid, signal.SIGKILL)
    until(lambda: not any(map(alive, family)), 10)


def test_a_killed_sweep_resumes_to_its_total_which_can_be_raised(cli):
    arguments = ["probe.x=interval(0,1)", "probe.seconds=0.1", "sweep={sampler: tpe, trials: 8}"]
    sweep = cli.start_sweep("probe", SWEEP, *arguments)
    until(lambda: sweep.err.count("completed") >= 3)
    os.kill(sweep.pid, signal.SIGKILL)
    sweep.wait(-9)
    before = {row["trial"]: row for row in results(SWEEP) if row["status"] == "completed"}
    done = cli.sweep("probe", SWEEP, *arguments, "probe.y=1", "sweep.sampler=random", status=2)
    assert "probe.y: None -> 1" in done.err and "sweep.sampler: tpe -> random" in done.err
    cli.run("sweep.py", "--resume", SWEEP, "sweep.trials=13")
    rows = results(SWEEP)
    assert statuses() == ["completed"] * 13 and len({row["probe.x"] for row in rows}) == 13
    assert all(rows[int(n)] == row and len(attempts(n)) == 1 for n, row in before.items())
    assert "its total stays 13" in cli.sweep("probe", SWEEP, *arguments).err
    assert results(SWEEP) == rows


def test_a_sweep_notices_other_data_and_a_misspelt_metric(cli):
    done = cli.sweep("toy", SWEEP, "seed=1,2", "select={metric: val/acuracy, mode: max}", status=2)
    assert "Did you mean val/accuracy?" in done.err and not os.listdir()
    Path("other").write_text("0 7 2")
    cli.sweep("toy", SWEEP, "seed=1,2", "sweep.trials=1")
    done = cli.run("sweep.py", "--resume", SWEEP, "sweep.trials=2", "data.path=other", status=2)
    assert "other data" in done.err and len(results(SWEEP)) == 1


def test_the_sweep_outlives_its_warm_process(cli):
    sweep = cli.start_sweep("probe", SWEEP, "probe.do=hang,ok,leak", "sweep.parallel=1")
    until((trial(0) / "attempts").exists)
    until(lambda: attempts(0))
    family = sweep.descendants()
    os.kill(attempts(0)[0]["parent"], signal.SIGKILL)
    sweep.wait()
    assert statuses() == ["failed", "completed", "completed"]
    assert not any(map(alive, family))


def test_seeds_rank_points_by_their_mean_validation_metric(cli):
    # The probe's test/loss favours the worst point, and its val/loss is (x-0.3)^2 + seed/100.
    done = cli.sweep(
        "probe", SWEEP, "probe.x=0.9,0.4,0", "sweep.seeds=[1,2,6]", "probe.marks=marks"
    )
    best = done.result["best"]
    assert [row["seed"] for row in results(SWEEP)] == ["1", "2", "6"] * 3
    assert best["val/loss"] == pytest.approx(0.01 + 0.03)
    assert best["spread"] == pytest.approx(statistics.stdev([0.01, 0.02, 0.06]))
    assert "0.04 ± 0.02646 (3 seeds)" in done.err
    assert yaml.safe_load((SWEEP / "best.yaml").read_text())["probe"]["x"] == 0.4
    (prepared_by,) = Path("marks").read_text().split()  # once, and not by a trial
    assert int(prepared_by) not in [record(trial(n))["pid"] for n in range(9)]


def test_parallel_auto_shares_out_the_cores(cli, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    cores = len(os.sched_getaffinity(0))
    cli.sweep("probe", SWEEP, f"probe.y=range({2 * cores})", "probe.seconds=0.2")
    spans = [
        (attempts(n)[0]["started"], float((trial(n) / "ended").read_text()))
        for n in range(2 * cores)
    ]
    assert max(sum(a <= start < b for a, b in spans) for start, _ in spans) == cores
    assert {attempts(n)[0]["threads"] for n in range(2 * cores)} == {1}


def test_parallel_auto_respects_memory_threads_and_gpus(monkeypatch):
    from engine.config.sections import Sweep
    from engine.hardware import budget
    from engine.sweep.backends.capacity import divide

    monkeypatch.setattr(budget, "cpu_cores", lambda: 32)
    monkeypatch.setattr(budget, "free_memory_mb", lambda: 10_000)

    def capacity(settings=None, trials=99, data_mb=100, **needs):
        needs = types.SimpleNamespace(**{"cores": 1, "devices": 1, "gpus": 0} | needs)
        return divide(settings or Sweep(), trials, needs, data_mb)

    def shares(settings=None, **changes):
        return capacity(settings, **changes).parallel, capacity(settings, **changes).cores

    assert shares() == (32, 1)
    assert shares(trials=4) == (4, 8)
    assert shares(cores=5) == (6, 5)
    assert shares(data_mb=2000) == (3, 10)
    assert shares(gpus=4, devices=2) == (2, 16)
    assert shares(Sweep(trials_per_gpu=3), gpus=2) == (6, 5)
    room = capacity()
    room.trial_mb = 4000
    assert room.has_room(1) and not room.has_room(2)


def test_trials_that_fall_behind_are_pruned(cli):
    xs = "probe.x=0.35,0.34,0.33,0.32,0.31,0.3,9,0.301"
    cli.sweep(
        "probe",
        SWEEP,
        xs,
        "probe={seconds: 0.05, epochs: 20}",
        "sweep={pruner: median, parallel: 3}",
    )
    assert statuses() == ["completed"] * 6 + ["pruned", "completed"]
    assert len((trial(6) / "metrics.jsonl").read_text().splitlines()) < 20


def test_an_import_that_makes_forking_unsafe_leads_to_fresh_interpreters(cli):
    done = cli.sweep("probe", SWEEP, "probe.x=choice(1)", PROBE_IMPORT="threads")
    assert "fresh interpreters" in done.err and "importing tasks.probe starts threads" in done.err
    assert statuses() == ["completed"]


def test_a_trial_can_be_a_ddp_run(cli):
    cli.sweep("toy", SWEEP, "seed=choice(0)", "hardware.devices=2")
    assert record(trial(0))["resolved"]["strategy"] == "ddp" and statuses() == ["completed"]
    assert weights(trial(0))["0.weight"].shape == (16, 4)


def test_a_trial_is_not_mistaken_for_a_sweep_nor_the_reverse(cli, reference):
    assert "use train.py --resume" in cli.run("sweep.py", "--resume", reference, status=2).err
    SWEEP.mkdir()
    (SWEEP / "sweep.json").write_text('{"format_version": 3}')
    assert "is a sweep" in cli.run("train.py", "--resume", SWEEP, status=2).err
    assert "format_version is 3" in cli.run("sweep.py", "--resume", SWEEP, status=2).err


def test_a_grid_starts_its_longest_trials_before_its_last_short_ones(cli):
    cli.sweep("probe", SWEEP, "probe.y=range(0,6)", "probe.seconds=0,0.3", "sweep.parallel=2")
    assert attempts(11)[0]["started"] < attempts(10)[0]["started"]
    assert [row["probe.seconds"] for row in results(SWEEP)] == ["0", "0.3"] * 6


def test_a_sweep_in_which_nothing_trained_goes_on_after_a_fix_in_the_task(cli):
    edit_starter(cli, "0.8).long()", "0.8).long() + self.config.data.samples // 2000")
    cli.sweep("starter", "sweep", "seed=1,2", "train.epochs=1", status=1)
    task = cli.project / "tasks" / "starter.py"
    task.write_text(task.read_text().replace("= 2000", "= 200"))
    assert "trial 1: seed=2" in cli.run("sweep.py", "--resume", "sweep", "--dry-run").out
    assert cli.run("sweep.py", "--resume", "sweep", "--retry-failed").result["best"]


def test_a_sweep_does_not_go_on_with_changed_defaults(cli):
    edit_starter(cli, "= 2000", "= 200")
    cli.sweep("starter", "sweep", "seed=range(9)", "sweep.trials=1", "train.epochs=1")
    task = cli.project / "tasks" / "starter.py"
    task.write_text(task.read_text().replace("= 200", "= 3000"))
    done = cli.run("sweep.py", "--resume", "sweep", "sweep.trials=2", "--new-code", status=2)
    assert "data.samples: 200 -> 3000" in done.err
