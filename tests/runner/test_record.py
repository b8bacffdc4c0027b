"""What a run leaves in its folder, and on the terminal."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from harness import (
    assert_same_run,
    record,
)

RUN = Path("run")
GIVEN = "base: sub/toy.yaml  # コメント\r\nseed: 3\r\n".encode("utf-16")


@pytest.fixture(scope="module")
def done(once):
    with once() as cli:
        Path("toy.yaml").write_bytes(GIVEN)
        Path("sub").mkdir()
        shutil.copy(cli.config("toy"), "sub/toy.yaml")
        return cli.run("train.py", "--train_cfg", "toy.yaml", "optim.lr=0.05")


@pytest.fixture
def run(done):
    return Path(done.result["run"])


def test_stdout_names_the_new_folder_and_its_metrics(done, run):
    assert run.parent.name == "runs" and list(run.parent.iterdir()) == [run]
    assert done.result == {"run": str(run), "metrics": record(run)["metrics"]}


def test_the_given_files_are_kept_byte_for_byte(cli, run):
    assert (run / "original/toy.yaml").read_bytes() == GIVEN
    assert (run / "original/sub/toy.yaml").read_bytes() == cli.config("toy").read_bytes()


def test_the_saved_config_has_the_files_keys_the_overrides_and_the_defaults(run):
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert (config["seed"], config["optim"]["lr"], config["optim"]["eps"]) == (3, 0.05, 1e-8)


def test_the_saved_config_repeats_the_run(cli, run):
    cli.run("train.py", "-c", run / "config.yaml", "--run-dir", "again")
    assert_same_run(run, Path("again"))


def test_run_json_says_how_the_run_was_made(done, run):
    facts = record(run)
    assert (facts["format_version"], facts["status"], facts["pid"]) == (1, "completed", done.pid)
    assert facts["versions"]["torch"] == torch.__version__.partition("+")[0]
    assert facts["resolved"].items() >= {"device": "cpu", "threads": 1, "num_workers": 0}.items()
    assert facts["seconds"] > 0 and facts["peak_memory_mb"] > 50


def test_the_summary_counts_the_parameters(run):
    assert "Total params: 146" in (run / "summary.txt").read_text()  # 4*16+16 + 2*16 + 16*2+2


def test_the_log_is_plain_lines_without_a_terminal(done, run):
    assert "epoch 4/4" in (run / "train.log").read_text()
    assert "\x1b" not in done.err and "\r" not in done.err


def test_a_bug_in_a_task_gets_its_traceback(cli):
    done = cli.train("toy", RUN, TOY_RAISE_IN="training pass 3", status=1)
    assert done.err.count("Traceback") == 1 and "toy.py" in done.err
    assert "toy.py" in (RUN / "train.log").read_text()
    assert (record(RUN)["status"], record(RUN)["error"]) == (
        "failed",
        "ZeroDivisionError: a bug in the task",
    )


@pytest.mark.parametrize("name", ["run.json", "best.pt"])
def test_newer_formats_are_refused(cli, reference, name):
    shutil.copytree(reference, RUN)
    if name == "run.json":
        (RUN / name).write_text(json.dumps(record(RUN) | {"format_version": 2}))
    else:
        torch.save(torch.load(RUN / name) | {"format_version": 2}, RUN / name)
    assert f"{name}: format_version is 2" in cli.run("evaluate.py", RUN, status=2).err


def test_packages_that_are_installed_as_egg_info_are_listed(cli):
    Path("site-packages/folder.egg-info").mkdir(parents=True)
    Path("site-packages/folder.egg-info/PKG-INFO").write_text("Name: folder\nVersion: 1.5\n")
    Path("site-packages/file-2.egg-info").write_text("Name: file\nVersion: 2\n")
    command = "from engine.storage.provenance import requirements; print(requirements())"
    environment = os.environ | {"PYTHONPATH": f"{cli.project}:site-packages"}
    listed = subprocess.check_output([sys.executable, "-c", command], env=environment, text=True)
    assert {"folder==1.5", "file==2"} <= set(listed.splitlines())
