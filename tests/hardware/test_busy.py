import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from engine.hardware import budget, load
from harness import TEMPLATE, edit_starter, record

NAMES = ["GOMP_SPINCOUNT", "OMP_WAIT_POLICY", "KMP_BLOCKTIME", "OPENBLAS_THREAD_TIMEOUT"]


@pytest.fixture(autouse=True)
def unset(monkeypatch):
    for name in NAMES:
        monkeypatch.delenv(name, raising=False)


@contextlib.contextmanager
def busy(count):
    loops = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def python(code, **environment):
    command, environment = [sys.executable, "-c", code], os.environ | environment
    return subprocess.run(command, cwd=TEMPLATE, env=environment, capture_output=True, text=True)


def test_openmp_has_the_short_spin_in_a_run_and_in_an_isolated_call(cli):
    """Each libgomp prints the settings that it has read. Its own default is 300,000."""
    shown = {"OMP_DISPLAY_ENV": "VERBOSE"}
    run = cli.train("starter", "run", "train.epochs=1", fresh=True, **shown)
    call = python(
        "import engine; engine.isolated(exec, 'import ctypes; ctypes.CDLL(\"libgomp.so.1\")')",
        **shown,
    )
    for err in (run.err, call.stderr):
        assert 0 < err.count("GOMP_SPINCOUNT = '1000'") == err.count("GOMP_SPINCOUNT")
    assert run.err.startswith("Loading torch and the starter task.")


@pytest.mark.parametrize(
    ("own", "spins"), [({"GOMP_SPINCOUNT": "77"}, "77"), ({"OMP_WAIT_POLICY": "PASSIVE"}, "0")]
)
def test_the_users_own_waiting_wins(own, spins):
    code = "from engine.cli import command; import ctypes\n"
    code += "command.run(lambda _: ctypes.CDLL('libgomp.so.1'))"
    assert f"GOMP_SPINCOUNT = '{spins}'" in python(code, OMP_DISPLAY_ENV="VERBOSE", **own).stderr


def test_the_users_own_thread_counts_win(monkeypatch):
    code = """
import json, numpy, threadpoolctl
from engine.hardware import threads
usual = threads.default_count(8)
threads.set_count(2)
print(json.dumps([usual, threadpoolctl.threadpool_info()[0]["num_threads"]]))
"""
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert json.loads(python(code, MKL_NUM_THREADS="3", OPENBLAS_NUM_THREADS="1").stdout) == [3, 1]
    assert json.loads(python(code, OMP_NUM_THREADS="5").stdout) == [5, 2]


def test_a_run_and_the_doctor_say_that_the_cores_are_held_and_keep_their_threads(cli, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    edit_starter(cli, "import torch\n", "import torch, time\n\ntime.sleep(0.6)\n")
    cli.train("starter", "before", "train.epochs=1")
    with busy(len(os.sched_getaffinity(0))):
        assert "Other programs hold" in cli.train("starter", "run", "train.epochs=1").err
        assert "so runs will be slower" in cli.run("doctor.py").out
    threads = [record(Path(name))["resolved"]["threads"] for name in ("before", "run")]
    assert threads[0] == threads[1]


def test_our_own_processes_are_not_counted_as_others():
    meter, before = load.Meter(), os.times().children_user
    with busy(2 * budget.cpu_cores()):
        time.sleep(1)
    ours = (os.times().children_user - before) / (time.monotonic() - meter.started)
    assert meter.held_by_others() <= max(0, budget.cpu_cores() - 0.8 * ours)


@pytest.mark.parametrize(("platform", "threads"), [("linux", 2), ("darwin", 1)])
def test_lightgbm_keeps_to_one_thread_on_macos(platform, threads):
    code = f"""
import os, runpy, sys, unittest.mock
sys.modules.update(dict.fromkeys(["matplotlib", "pandas", "sklearn"]))  # LightGBM does without them
import lightgbm, numpy
for name in ("columns", "folds", "rows"):  # which would import torch
    sys.modules[f"tasks.tabular.{{name}}"] = unittest.mock.Mock()
sys.platform, before = {platform!r}, len(os.listdir("/proc/self/task"))
runpy.run_path("tasks/tabular/boosting.py")
rows = numpy.random.default_rng(0).normal(size=(5000, 4))
lightgbm.train({{"num_threads": 2}}, lightgbm.Dataset(rows, rows[:, 0]), 2)
print(len(os.listdir("/proc/self/task")) - before + 1)
"""
    assert int((done := python(code)).stdout.split()[-1]) == threads, done.stderr
