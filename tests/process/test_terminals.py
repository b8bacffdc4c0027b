"""Closed terminals and streams, SIGHUP and Ctrl-Z."""

import os
import pty
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from harness import assert_same_run, history, open_gates, record, results, until

RUN, SWEEP = Path("run"), Path("sweep")


@pytest.fixture
def start(cli):
    def popen(script, name, *arguments, shell="", **options):
        folder = f"--run-dir={RUN}" if script == "train.py" else f"--sweep-dir={SWEEP}"
        command = [sys.executable, cli.project / script, "-c", cli.config(name), folder, *arguments]
        cli.processes.append(
            subprocess.Popen(["sh", "-c", f'{shell or "exec"} "$@"', "-", *command], **options)
        )
        return cli.processes[-1]

    return popen


def close_terminal_when(ready, popen):
    """As for a disowned job, which gets no signal."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "TOY_SECONDS_PER_PASS": "0.02"}
    process = popen(stdin=theirs, stdout=theirs, stderr=theirs, env=environment)
    os.close(theirs)
    while not ready.exists() and process.poll() is None:
        if select.select([ours], [], [], 0.02)[0]:
            os.read(ours, 4096)
    os.close(ours)
    return process


def test_a_run_outlives_its_terminal(start, reference):
    process = close_terminal_when(RUN / "last.pt", lambda **o: start("train.py", "toy", **o))
    assert process.wait(120) == 0
    assert_same_run(RUN, reference)


def test_a_sweep_outlives_its_terminal(start, gated):
    popen = lambda **options: start("sweep.py", "gated", "gate=0,1", **options)  # noqa: E731
    process = close_terminal_when(Path("waiting-0"), popen)
    open_gates(0, 1)
    assert process.wait(120) == 0 and (SWEEP / "report.html").exists()


def test_a_tasks_own_prints_survive_a_closed_pipe(start, gated):
    process = start("train.py", "gated", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    until(Path("waiting-0").exists)
    process.stdout.close()
    time.sleep(0.3)  # in which it prints several times
    open_gates(0)
    assert process.wait(120) == 0 and record(RUN)["status"] == "completed"


def test_ranks_train_with_closed_streams(start):
    process = start("train.py", "toy", "hardware.devices=2", shell="exec <&- >&- 2>&-")
    assert process.wait(120) == 0 and record(RUN)["status"] == "completed"
    assert (RUN / ".run.lock").read_bytes() == b"" and len(history(RUN)) > 4


def test_a_result_that_a_full_disk_does_not_take_is_an_error(start):
    process = start("train.py", "probe", shell="exec >/dev/full", stderr=subprocess.PIPE)
    assert b"The work is done, but stdout failed: No space" in process.communicate(timeout=120)[1]
    assert process.returncode == 1 and record(RUN)["status"] == "completed"


def test_hangups_save_the_run_however_many_come(cli, reference):
    command = ["train.py", "-c", cli.config("toy"), "--run-dir", RUN]
    running = cli.start(*command, fresh=True, TOY_SECONDS_PER_TRAINING_PASS=0.5)
    until(lambda: "Data:" in running.err)
    while running.poll() is None and record(RUN)["status"] == "running":
        os.kill(running.pid, signal.SIGHUP)
        time.sleep(0.1)
    until(lambda: running.poll() is not None)
    assert record(RUN)["error"] == "interrupted by SIGHUP"
    cli.run(*command)
    assert_same_run(RUN, reference)


def test_an_ignored_hangup_stays_ignored(start):
    environment = os.environ | {"TOY_SIGNAL": "SIGHUP in training pass 7"}
    options = {"shell": "trap '' HUP; exec", "env": environment, "start_new_session": True}
    assert start("train.py", "toy", "loader.num_workers=1", **options).wait(120) == 0


def press_ctrl_z(process):
    os.killpg(process.pid, signal.SIGTSTP)
    family = psutil.Process(process.pid).children(recursive=True)
    supervisors = psutil.Process(process.pid).children()
    workers = [each for each in family if each not in supervisors]
    until(lambda: all(each.status() == psutil.STATUS_STOPPED for each in workers), seconds=20)
    return workers


def test_ctrl_z_pauses_the_ranks(start):
    environment = os.environ | {"TOY_SECONDS_PER_PASS": "0.05"}
    process = start("train.py", "toy", "hardware.devices=2", process_group=0, env=environment)
    until((RUN / "last.pt").exists)
    assert len(press_ctrl_z(process)) == 2
    os.killpg(process.pid, signal.SIGCONT)
    assert process.wait(120) == 0


def test_ctrl_z_pauses_the_trials_and_their_timeout(start, gated):
    keys = ["gate=0,1", "sweep={timeout: 5, parallel: 2}"]
    process = start("sweep.py", "gated", *keys, process_group=0)
    until(lambda: Path("waiting-0").exists() and Path("waiting-1").exists())
    assert len(press_ctrl_z(process)) == 2
    time.sleep(5.5)
    os.killpg(process.pid, signal.SIGCONT)
    time.sleep(0.3)
    open_gates(0)
    assert process.wait(120) == 0
    assert [row["status"] for row in results(SWEEP)] == ["completed", "timeout"]
