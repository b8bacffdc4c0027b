import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from harness import ROOT, generate, results, users_environment

TASKS = ["graph", "image", "reversi", "starter", "tabular"]
CHOICES = {task: sorted({task, "starter"}) for task in TASKS} | {"all": TASKS}
ONLY_FOR = {"torchvision": "image", "torch-geometric": "graph", "lightgbm": "tabular"}


def make(project, *arguments, status=0, **more):
    command = ["make", "-C", project, f"PYTHON={sys.executable}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=users_environment() | more)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def files_in(folder):
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def test_the_tests_cover_every_choice():
    import json

    assert set(json.loads((ROOT / "cookiecutter.json").read_text())["tasks"]) == set(CHOICES)


@pytest.mark.parametrize("choice", CHOICES)
def test_each_choice_holds_only_its_tasks_and_passes_its_own_suite(choice):
    generate(".", f"tasks={choice}").check_returncode()
    project = Path("my_project")
    tasks = sorted(path.stem for path in project.glob("tasks/[!_]*"))
    configs = {path.stem.partition("_")[0] for path in project.glob("configs/**/*.*")}
    assert tasks == CHOICES[choice] == sorted(configs)
    assert (project / "tasks/_files/table.py").exists()  # The recipes need it too.
    needs = " ".join(
        tomllib.loads((project / "pyproject.toml").read_text())["project"]["dependencies"]
    )
    for library, task in ONLY_FOR.items():
        mentioned = f"docs/{task}.md" in (project / "README.md").read_text()
        assert (library in needs) == (task in tasks) == mentioned
    for path in files_in(project):
        text = path.read_text()
        text = text.replace("${{", "")  # GitHub's own
        assert not re.search(r"\{\{ *[\"a-z]+[. ]|\{%|\{#|cookiecutter\.", text), path
        for link in re.findall(r"\]\(([^)#:]+)[)#]", text) if path.suffix == ".md" else []:
            assert (path.parent / link).exists(), f"{path} links to {link}"
    chosen = f"-k 'validates or {choice}'"  # so that no task is trained by two of these tests
    # In the shared temporary folder, pytest would spend minutes deleting earlier suites' files.
    done = make(project, "test", PYTEST_ADDOPTS=chosen, PYTEST_DEBUG_TEMPROOT=os.getcwd())
    assert " passed" in done.stdout


@pytest.mark.parametrize(
    "name",
    ["my-cool project", "It's \"quoted\" \\ '''", "画像分類の実験", "🙂", "<b>*x*</b>\n# y", "3d"],
)
def test_any_name_gives_a_working_project(name):
    generate(".", f"project_name={name}", "tasks=starter").check_returncode()
    (project,) = Path().iterdir()
    assert re.fullmatch("[a-z0-9_]+", project.name)
    described = tomllib.loads((project / "pyproject.toml").read_text())["project"]
    assert (described["name"], described["description"]) == (project.name, " ".join(name.split()))

    from markdown_it import MarkdownIt

    heading = MarkdownIt().parse((project / "README.md").read_text())[1].children
    assert [(part.type, part.content) for part in heading] == [("text", " ".join(name.split()))]
    assert "make train" in make(project, "help").stdout


@pytest.mark.parametrize(
    "slug", ["", "../x", "a/b", "a b", ".", "猫", 'x"); import os #', "-x", "x" * 300]
)
def test_an_unusable_slug_is_refused_and_leaves_nothing(slug):
    Path("out").mkdir()
    done = generate("out", f"project_slug={slug}")
    assert done.returncode == 1 and "cannot name a project" in done.stdout and not done.stderr
    assert list(Path().rglob("*")) == [Path("out")]


def test_generating_over_a_project_removes_none_of_its_files():
    generate(".", "tasks=image").check_returncode()
    Path("my_project/configs/image_mine.yaml").write_text("base: image.yaml")
    before = set(files_in("my_project"))
    generate(".", "tasks=starter", "-f", "-s").check_returncode()
    assert set(files_in("my_project")) == before


def test_make_targets_pass_users_text_on_as_text():
    generate("a b", "tasks=starter").check_returncode()
    project, run = Path("a b/my_project"), "runs/$(shell touch x) `touch y`; 'z'"
    make(project, "sweep", "RUN=runs/s", "ARGS=optim.lr=choice(0.1,0.01) train.epochs=1")
    assert [row["optim.lr"] for row in results(project / "runs/s")] == ["0.1", "0.01"]
    assert '\n"1,1",' in make(project, "predict", "ARGS=1,1").stdout  # the newest, by its winner
    make(project, "train", f"RUN={run}", "ARGS=train.epochs=1")
    assert (project / run / "best.pt").exists()
    assert "epoch 2/2" in make(project, "resume", "ARGS=train.epochs=2").stderr
    assert '{"val/loss": ' in make(project, "evaluate", "ARGS=--split val").stdout
    assert '\n"0,0",' in make(project, "predict", f"RUN={run}", "ARGS=0,0").stdout
    make(project, "report")
    before = files_in(project / "runs")
    make(project, "clean")
    assert files_in(project / "runs") == before and (project / run / "report.html").exists()
    assert not list((project / "engine").rglob("__pycache__")) and not list(project.glob("[xy]"))


def test_a_projects_suite_takes_parts_of_configs_a_gan_and_a_fit_of_its_own():
    generate(".", "tasks=starter").check_returncode()
    project = Path("my_project")
    (project / "configs/big.yaml").write_text("model: {hidden: 256}")
    (project / "configs/mylong.yaml").write_text("task: mylong")
    long = "from engine import Task\nclass Long(Task):\n    def fit(self, run): raise SystemExit"
    (project / "tasks/mylong.py").write_text(long)
    make(project, "task", "NAME=mygan", "FROM=gan")
    chosen = "-k 'big or mygan or mylong' -p no:cacheprovider"
    done = make(project, "test", PYTEST_ADDOPTS=chosen, PYTEST_DEBUG_TEMPROOT=os.getcwd())
    assert "3 passed, 2 skipped" in done.stdout
