import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml


@pytest.fixture
def make_task(cli, own):
    def make(status=0, **variables):
        command = ["make", "-C", cli.project, "task", f"PYTHON={sys.executable}"]
        command += [f"{name}={value}" for name, value in variables.items()]
        done = subprocess.run(command, capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        return done.stderr

    return make


def test_a_copy_of_the_starter_trains(cli, make_task):
    make_task(NAME="mine")
    assert cli.train("mine", "run").result["metrics"]["val/accuracy"] > 0.9
    assert yaml.safe_load(Path("run/config.yaml").read_text())["task"] == "mine"


def test_a_copy_of_a_recipe_has_its_keys_and_names_its_own_files(cli, make_task):
    make_task(NAME="mine", FROM="vae")
    assert "annealing: 0.25" in cli.train("mine", "run", "--dry-run").out
    assert "-c configs/mine.yaml" in (cli.project / "tasks/mine.py").read_text()
    assert (
        "model" in json.loads((cli.project / "configs/schemas/mine.json").read_text())["properties"]
    )


@pytest.mark.parametrize(
    ("name", "origin", "message"),
    [
        ("", "", "Give NAME="),
        ("../mine", "", "Give NAME="),
        ("my-task", "", "Give NAME="),
        ("starter", "gan", "tasks/starter.py exists already"),
        ("graph", "", "configs/graph.yaml exists already"),
        ("mine", "va", "Did you mean vae?"),
    ],
)
def test_a_mistake_changes_nothing(cli, make_task, name, origin, message):
    def sources():
        return {p: p.read_bytes() for p in cli.project.rglob("*") if p.suffix in (".py", ".yaml")}

    before = sources()
    assert message in make_task(2, NAME=name, FROM=origin)
    assert sources() == before
