"""A run writes only into the folder that it locked, and its record stays true."""

import os
import shutil
import signal
import tempfile
from pathlib import Path

import psutil
import pytest

from engine.storage.folders import RunFolder
from harness import alive, assert_same_run, contents, open_gates, record, until

RUN = Path("run")
SLOW = {"TOY_SECONDS_PER_PASS": 0.02}


def start(cli, name, run_dir, *keys, **options):
    return cli.start("train.py", "-c", cli.config(name), "--run-dir", run_dir, *keys, **options)


@pytest.mark.parametrize(("removal", "ranks"), [("move", 1), ("delete", 1), ("move", 2)])
def test_a_suspended_run_leaves_another_in_its_place_alone(cli, reference, removal, ranks):
    first = start(cli, "toy", RUN, f"hardware.devices={ranks}", **SLOW)
    until((RUN / "best.pt").exists)
    os.kill(first.pid, signal.SIGSTOP)
    RUN.rename("moved") if removal == "move" else shutil.rmtree(RUN)
    cli.train("toy", RUN, "seed=1")
    before = contents(RUN)
    os.kill(first.pid, signal.SIGCONT)
    assert "has been moved, deleted or replaced" in first.wait(1).err
    assert contents(RUN) == before and "Traceback" not in first.err
    if (removal, ranks) == ("move", 1):
        cli.run("train.py", "--resume", "moved")
        assert_same_run(Path("moved"), reference)


def test_a_suspended_task_does_not_get_to_write_by_itself(cli, gated):
    first = start(cli, "gated", RUN)
    until(Path("waiting-0").exists)
    os.kill(first.pid, signal.SIGSTOP)
    shutil.rmtree(RUN)
    open_gates(0, 1)
    cli.train("gated", RUN, "gate=1")
    os.kill(first.pid, signal.SIGCONT)
    first.wait(1)
    assert (RUN / "model.txt").read_text() == "1"


def test_a_run_stays_with_the_folder_that_a_link_led_to(cli, reference):
    for name in ("a", "b"):
        Path(name).mkdir()
    (latest := Path("latest")).symlink_to("a")
    first = start(cli, "toy", latest, **SLOW)
    until(Path("a/best.pt").exists)
    os.kill(first.pid, signal.SIGSTOP)
    latest.unlink()
    latest.symlink_to("b")
    cli.train("toy", latest, "seed=1")
    before = contents("b")
    os.kill(first.pid, signal.SIGCONT)
    first.wait()
    assert contents("b") == before
    assert_same_run(Path("a"), reference)


def test_a_task_that_copies_its_folder_keeps_the_lock(cli, gated):
    running = start(cli, "gated", RUN, "copies_folder=true")
    until(Path("waiting-0").exists)
    assert RunFolder(RUN).is_live() and not RunFolder(Path("backup")).is_live()
    assert "no process(es)" in cli.run("doctor.py", "--kill-orphans").out and alive(running.pid)


def test_an_edit_of_the_runs_own_config_is_refused_with_a_diff(cli, reference):
    cli.train("toy", RUN, TOY_SIGNAL="SIGKILL in training pass 22", status=-9)
    text = (RUN / "config.yaml").read_text()
    (RUN / "config.yaml").write_text(text.replace("lr: 0.02", "lr: 0.5"))
    assert "optim.lr: 0.02 -> 0.5" in cli.run("train.py", "--resume", RUN, status=2).err
    assert "has been edited" in cli.train("toy", RUN, "optim.lr=0.5", status=2).err
    assert "has been edited" in cli.run("evaluate.py", RUN, "--new-code").err
    (RUN / "config.yaml").write_text(f"# A note changes no value.\n{text}", newline="\r\n")
    cli.run("train.py", "--resume", RUN)
    assert_same_run(RUN, reference)


def test_seconds_include_the_attempts_that_were_killed(cli):
    keys = ["train.epochs=6", "train.log_every_steps=1"]
    for _ in range(2):
        kill = {"TOY_SIGNAL": "SIGKILL in training pass 25", "status": -9}
        cli.train("toy", RUN, *keys, TOY_SECONDS_PER_TRAINING_PASS=0.1, **kill)
    cli.train("toy", RUN, *keys)
    assert record(RUN)["seconds"] > 2 * 18 * 0.1  # the epochs that those two finished


def damage(path):
    path.write_bytes(path.read_bytes()[:1000])


def test_a_damaged_best_costs_nothing_if_a_later_epoch_is_better(cli, reference):
    cli.train(
        "toy",
        RUN,
        "train.checkpoint_every_steps=1",
        TOY_SIGNAL="SIGKILL in training pass 25",
        status=-9,
    )
    damage(RUN / "best.pt")
    assert "best.pt is damaged" in cli.run("train.py", "--resume", RUN).err
    assert record(RUN)["exact"] is True and (RUN / "best.pt.damaged").exists()
    assert_same_run(RUN, reference)


def test_a_mistake_in_a_linked_folder_leaves_the_link_whole(cli):
    Path("target").mkdir()
    Path("link").symlink_to("target")
    assert "Traceback" not in cli.train("toy", "link", "data.train=0", status=2).err
    assert Path("link").is_dir() and not os.listdir("target")


def ours(folder):
    return [name for name in os.listdir(folder) if not name.startswith("torchinductor")]


def test_killed_ranks_leave_no_temporary_folder(cli, tmp_path_factory):
    temporary = tmp_path_factory.mktemp("t")
    running = start(
        cli, "toy", RUN, "hardware.devices=2", unattended=True, TMPDIR=temporary, **SLOW
    )
    until((RUN / "last.pt").exists)
    assert ours(temporary)
    os.kill(running.pid, signal.SIGKILL)
    until(lambda: not ours(temporary), seconds=20)


def test_the_next_command_removes_what_killed_workers_left_and_spares_the_living(cli):
    with tempfile.TemporaryDirectory() as temporary:  # short, for the workers' sockets
        keys = ["loader.num_workers=1", "train.epochs=9999"]
        killed, living = (start(cli, "toy", n, *keys, TMPDIR=temporary, fresh=True) for n in "ab")
        until(lambda: Path("a/last.pt").exists() and Path("b/last.pt").exists())
        psutil.Process(killed.pid).kill()
        killed.wait(-9)
        cli.run("train.py", "--help", TMPDIR=temporary, fresh=True)
        assert len(ours(temporary)) == 1
        os.kill(living.pid, signal.SIGTERM)
        living.wait(143)
        assert not ours(temporary)
