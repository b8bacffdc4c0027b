"""The manual's commands and code, taken from its pages and run as they are written."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import reference
from harness import ROOT, TEMPLATE, generate, record, results, weights


def blocks(page, language="sh"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def shell(script, cwd):
    """With our environment active, no package index, and Enter for each question."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "PYTEST"))}
    environment |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment |= {"PYTHON": sys.executable, "PIP_NO_INDEX": "1", "HOME": os.getcwd()}
    environment |= {"PYTEST_ADDOPTS": "-k validates"}  # test_template.py runs the whole suite
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    options = {"input": "\n" * 9, "capture_output": True, "text": True}
    done = subprocess.run(["bash", "-exc", script], cwd=cwd, env=environment, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_commands_of_both_readmes():
    Path("ml-template").symlink_to(ROOT)
    project, script = Path("my_project"), blocks(ROOT / "README.md")[0]
    assert " passed" in shell(script, ".")
    (run,), (sweep,) = (project.glob(f"runs/*/{kind}.json") for kind in ("run", "sweep"))
    assert record(run.parent)["metrics"]["test/accuracy"] > 0.95
    assert {row["status"] for row in results(sweep.parent)} == {"completed"}
    assert (sweep.parent / "report.html").exists()

    first, commands = blocks(project / "README.md")
    assert all(target in script for target in re.findall(r"make \w+", first))  # they have run
    Image.new("L", (8, 8)).save(project / "picture.png")
    assert "\npicture.png," in shell(commands, project)
    assert len(list(project.glob("runs/*/best.yaml"))) == 2


@pytest.mark.parametrize("choice", ["starter", "graph", "reversi", "tabular"])
def test_the_other_choices_readmes_name_real_keys(cli, choice):
    generate(".", f"tasks={choice}").check_returncode()
    commands = blocks(Path("my_project/README.md"))[1]
    (sweep,) = re.findall(r"python sweep.py -c \S+ (.*)", commands)
    keys = [word.partition(",")[0] for word in shlex.split(sweep)]
    assert f"task: {choice}" in cli.train(choice, "run", *keys, "--dry-run").out


def test_the_page_on_adding_a_task():
    generate(".", "tasks=starter").check_returncode()
    project = Path("my_project")
    page = project / "docs/tasks.md"
    for block in blocks(page, "(?:python|yaml)"):
        name, code = block.removeprefix("# ").split("\n", 1)
        (project / name).write_text(code)
    shell("".join(blocks(page)) + "ruff check . && ruff format --check .", project)
    metrics = record(project / "runs/wave")["metrics"]
    assert metrics["test/rmse"] == pytest.approx(metrics["test/loss"] ** 0.5)
    assert metrics["test/rmse"] < 0.2
    assert [row["status"] for row in results(project / "runs/waves")] == ["completed"] * 4
    assert float(results(project, "wave.csv")[0]["output_0"]) == pytest.approx(1, abs=0.15)
    assert "model" in json.loads((project / "configs/schemas/wave.json").read_text())["properties"]
    assert_iou_is_scikit_learns(project / "runs/masks")
    assert record(project / "runs/mean")["metrics"]["val/error"] == pytest.approx(0.5)


def test_the_page_on_scripts():
    generate(".", "tasks=starter").check_returncode()
    page = Path("my_project/docs/script.md")
    for block in blocks(page, "(?:python|yaml)"):
        name, code = block.removeprefix("# ").split("\n", 1)
        Path("my_project", name).write_text(code)
    printed = shell("".join(blocks(page)), "my_project").splitlines()
    assert "  python main.py --epochs 3 --lr 0.3" in printed
    assert json.loads(printed[-1])["metrics"] == {"val/accuracy": 0.833}


def assert_iou_is_scikit_learns(run):
    import torch
    from sklearn.metrics import jaccard_score

    images = torch.randn(96, 3, 16, 16, generator=torch.Generator().manual_seed(0))[64:]
    guessed = torch.conv2d(images, *weights(run, "best.pt").values()).argmax(1)
    expected = jaccard_score(images.argmax(1).flatten(), guessed.flatten(), average="macro")
    assert record(run)["metrics"]["val/iou"] == pytest.approx(expected)


def test_the_config_reference_is_current():
    assert reference.page() == reference.PAGE.read_text(), "run `make generated`"


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *TEMPLATE.rglob("*.md")]:
        for link in re.findall(r"\]\(([^):]+)\)", page.read_text()):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            assert target.exists(), f"{page} links to {link}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
                assert anchor in anchors, f"{page} links to {link}"
