import os
import shutil
import subprocess
from pathlib import Path

from engine.storage.folders import new_folder
from harness import (
    record,
)

RUN = Path("run")


def test_runs_of_the_same_second_get_different_folders():
    assert len({new_folder(Path("runs"), "task") for _ in range(5)}) == 5


def test_git_state_is_recorded(cli):
    copy = Path(shutil.copytree(cli.project, "copy")).absolute()
    git = ["git", "-C", copy, "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "first"]):
        subprocess.run([*git, *arguments], check=True)
    commit = subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
    cli.project = copy
    cli.train("probe", "clean")
    (copy / "tasks" / "starter.py").write_text("")
    cli.train("probe", "dirty")
    assert record(Path("clean"))["git"] == {"commit": commit, "dirty": False}
    assert record(Path("dirty"))["git"] == {"commit": commit, "dirty": True}


def test_a_folder_of_other_files_is_left_alone(cli):
    RUN.mkdir()
    (RUN / "config.yaml").write_text("mine")
    assert "holds other files" in cli.train("toy", RUN, status=2).err
    assert os.listdir(RUN) == ["config.yaml"] and (RUN / "config.yaml").read_text() == "mine"
