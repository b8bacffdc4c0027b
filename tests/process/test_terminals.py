"""Closed terminals and streams, SIGHUP and Ctrl-Z."""

import contextlib
import os
import pty
import select
import signal
import time
from pathlib import Path

import psutil
import pytest

from harness import assert_same_run, history, open_gates, record, results, until
from unattended import Shell

RUN, SWEEP = Path("run"), Path("sweep")


@pytest.fixture
def start(cli):
    def begin(script, name, *arguments, shell=True, **options):
        folder = f"--run-dir={RUN}" if script == "train.py" else f"--sweep-dir={SWEEP}"
        arguments = ["-c", cli.config(name), folder, *arguments]
        return cli.start(script, *arguments, unattended=shell, **options)

    return begin


def redirected(how):
    """A launcher for a plain interpreter, which has its own ways with streams at start and exit."""
    words = f"'sh', '-c', 'exec {how} \"$@\"', '-', sys.executable, *sys.argv[1:]"
    return ["-c", f"import os, sys; os.execlp('sh', {words})"]


def close_terminal_when(ready, start, *arguments):
    """As for a disowned job, which gets no signal."""
    ours, theirs = pty.openpty()
    shell = Shell(dict.fromkeys([0, 1, 2], theirs))
    process = start(*arguments, shell=shell, TERM="xterm", TOY_SECONDS_PER_TRAINING_PASS=0.02)
    os.close(theirs)
    while not ready.exists() and process.poll() is None:
        if select.select([ours], [], [], 0.02)[0]:
            os.read(ours, 4096)
    os.close(ours)
    return process


def test_a_run_outlives_its_terminal(start, reference):
    close_terminal_when(RUN / "last.pt", start, "train.py", "toy").wait()
    assert_same_run(RUN, reference)


def test_a_sweep_outlives_its_terminal(start, gated):
    process = close_terminal_when(Path("waiting-0"), start, "sweep.py", "gated", "gate=0,1")
    open_gates(0, 1)
    process.wait()
    assert (SWEEP / "report.html").exists()


def test_a_tasks_own_prints_survive_a_closed_pipe(start, gated):
    reader, writer = os.pipe()
    process = start("train.py", "gated", shell=Shell({1: writer, 2: writer}))
    os.close(writer)
    until(Path("waiting-0").exists)
    os.close(reader)
    time.sleep(0.3)  # in which it prints several times
    open_gates(0)
    process.wait()
    assert record(RUN)["status"] == "completed"


def test_ranks_train_with_closed_streams(start):
    start("train.py", "toy", "hardware.devices=2", shell=Shell(dict.fromkeys([0, 1, 2]))).wait()
    assert record(RUN)["status"] == "completed"
    assert (RUN / ".run.lock").read_bytes() == b"" and len(history(RUN)) > 4


def test_an_interpreter_that_starts_with_closed_streams_trains(start):
    start("train.py", "probe", launcher=redirected("<&- >&- 2>&-")).wait()
    assert record(RUN)["status"] == "completed" and (RUN / ".run.lock").read_bytes() == b""


def test_a_result_that_a_full_disk_does_not_take_is_an_error(start):
    process = start("train.py", "probe", launcher=redirected(">/dev/full")).wait(1)
    assert "The work is done, but stdout failed: No space" in process.err
    assert record(RUN)["status"] == "completed"


def test_hangups_save_the_run_however_many_come(cli, start, reference):
    running = start("train.py", "toy", TOY_SECONDS_PER_TRAINING_PASS=0.5)
    until(lambda: "Data:" in running.err)
    while running.poll() is None and record(RUN)["status"] == "running":
        with contextlib.suppress(ProcessLookupError):
            os.kill(running.pid, signal.SIGHUP)
        time.sleep(0.1)
    until(lambda: running.poll() is not None)
    assert record(RUN)["error"] == "interrupted by SIGHUP"
    cli.train("toy", RUN)
    assert_same_run(RUN, reference)


def test_an_ignored_hangup_stays_ignored(start):
    hangup = {"TOY_SIGNAL": "SIGHUP in training pass 7"}
    start("train.py", "toy", "loader.num_workers=1", shell=Shell(nohup=True), **hangup).wait()


def press_ctrl_z(process):
    os.killpg(process.pid, signal.SIGTSTP)
    supervisors = psutil.Process(process.pid).children()
    workers = [each for each in process.descendants() if each not in supervisors]
    until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in workers), seconds=20)
    return workers


def test_ctrl_z_pauses_the_ranks(start):
    process = start("train.py", "toy", "hardware.devices=2", shell=Shell(job=True), HOLD_AT_SAVE=2)
    assert len(press_ctrl_z(process.until_held())) == 2
    open_gates("held")
    os.killpg(process.pid, signal.SIGCONT)
    process.wait()


def test_ctrl_z_pauses_the_trials_and_their_timeout(start, gated):
    keys = ["gate=0,1", "sweep={timeout: 5, parallel: 2}"]
    process = start("sweep.py", "gated", *keys, shell=Shell(job=True))
    until(lambda: Path("waiting-0").exists() and Path("waiting-1").exists())
    assert len(press_ctrl_z(process)) == 2
    time.sleep(5.5)
    os.killpg(process.pid, signal.SIGCONT)
    time.sleep(0.3)
    open_gates(0)
    process.wait()
    assert [row["status"] for row in results(SWEEP)] == ["completed", "timeout"]
