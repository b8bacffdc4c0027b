"""Getting the template, and keeping a generated project current."""

import ast
import functools
import importlib.metadata
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path

import pytest
import yaml

from harness import ROOT, generate

owners_of_modules = functools.cache(importlib.metadata.packages_distributions)


def run(*command, cwd=".", status=0, **environment):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("MAKE")} | environment
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, env=environment)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def commit(folder):
    run("git", "init", "-q", cwd=folder)
    run("git", "add", "-A", cwd=folder)
    run("git", "-c", "user.name=t", "-c", "user.email=t@example.org", "commit", "-qm.", cwd=folder)


def files_of(project):
    return {p.relative_to(project): p.read_bytes() for p in Path(project).rglob("*") if p.is_file()}


@pytest.fixture
def repository(tmp_path):
    """The working tree as a repository of its own, outside the checkout."""
    listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in filter(lambda name: (ROOT / name).is_file(), listed.split("\0")):
        (tmp_path / "source" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "source" / name)
    commit(tmp_path / "source")
    return tmp_path / "source"


@pytest.mark.parametrize("way", ["git URL", "wheel", "pip from git"])
def test_each_way_to_get_the_template_gives_the_same_project(repository, way):
    answers = ["--no-input", "-o", "out", "project_name=Far away", "tasks=all"]
    if way == "git URL":
        url = f"git+{repository.as_uri()}"
        run(sys.executable, "-m", "cookiecutter", url, *answers, HOME=os.getcwd())
    else:
        pip, offline = (
            [sys.executable, "-m", "pip"],
            ["--no-deps", "--no-index", "--no-build-isolation"],
        )
        source = f"git+{repository.as_uri()}"
        if way == "wheel":
            run(*pip, "wheel", *offline, "-w", "dist", repository)
            (source,) = Path("dist").iterdir()
        run(sys.executable, "-m", "venv", "--without-pip", "env")
        (site,) = Path("env").glob("lib/*/site-packages")
        (site / "tools.pth").write_text(sysconfig.get_path("purelib"))  # cookiecutter and pip
        run("env/bin/python", "-m", "pip", "install", *offline, source)
        shutil.rmtree(repository)
        run("env/bin/ml-template", *answers, HOME=os.getcwd())
    generate("expected", *answers[3:]).check_returncode()
    assert files_of("out/far_away") == files_of("expected/far_away")


@pytest.mark.parametrize("start", ["create", "link"])
def test_cruft_brings_fixes_to_the_engine_and_the_tasks_and_keeps_the_owners_work(
    cli, repository, start
):
    cruft, project = [sys.executable, "-m", "cruft"], Path("my_project").absolute()
    template = repository / "{{cookiecutter.project_slug}}"
    faults = {
        "engine/training/optim/optimizers.py": ("lr = config.lr *", "lr = 10 * config.lr *"),
        "tasks/starter.py": ("< 0.8", "> 0.8"),
    }
    fixed = {name: (template / name).read_text() for name in faults}
    for name, (right, wrong) in faults.items():
        assert right in fixed[name]
        (template / name).write_text(fixed[name].replace(right, wrong))
    (template / "engine/obsolete.py").touch()
    commit(repository)
    if start == "create":
        run(*cruft, "create", "--no-input", repository)
    else:
        run(sys.executable, "-m", "cookiecutter", "--no-input", repository)
        run(*cruft, "link", "--no-input", repository, cwd=project)
    shutil.copy(project / "tasks/starter.py", project / "tasks/mine.py")
    (project / "configs/mine.yaml").write_text(
        "task: mine\noptim: {lr: 0.01}\ntrain: {epochs: 1}\n"
    )
    owners = dict.fromkeys(("tasks/starter.py", "configs/image.yaml"), "# the owner's\n")
    for name, line in owners.items():
        (project / name).write_text(line + (project / name).read_text())
    commit(project)
    configs, mine = files_of(project / "configs"), (project / "tasks/mine.py").read_text()
    assert "10 * config.lr" in (project / "engine/training/optim/optimizers.py").read_text()

    for name, text in fixed.items():
        (template / name).write_text(text)
    (template / "configs/image.yaml").write_text("task: image\n")
    (template / "engine/obsolete.py").unlink()
    commit(repository)
    run(*cruft, "update", "--skip-apply-ask", cwd=project)
    assert files_of(project / "configs") == configs
    assert (project / "tasks/mine.py").read_text() == mine
    merged = (project / "tasks/starter.py").read_text()
    assert merged == owners["tasks/starter.py"] + fixed["tasks/starter.py"]
    assert not list(project.rglob("*.rej")) and not (project / "engine/obsolete.py").exists()
    run(*cruft, "check", cwd=project)
    cli.project = project
    cli.train("mine", "run")
    assert json.loads(Path("run/metrics.jsonl").read_text())["train/lr"] == 0.01


def test_cruft_updates_a_project_from_the_release(cli, repository):
    archive = subprocess.run(["git", "archive", "6ee6497"], cwd=ROOT, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the release's commit")
    (template := Path("template").absolute()).mkdir()
    subprocess.run(["tar", "-x", "-C", template], input=archive.stdout, check=True)
    commit(template)
    cruft, cli.project = [sys.executable, "-m", "cruft"], Path("my_project").absolute()
    run(*cruft, "create", "--no-input", template, "--extra-context", '{"tasks": "all"}')
    shutil.copy(cli.project / "tasks/starter.py", cli.project / "tasks/mine.py")
    (cli.project / "configs/mine.yaml").write_text("task: mine\ntrain: {epochs: 1}\n")
    commit(cli.project)
    settings = cli.project / "pyproject.toml"  # as the changelog says
    settings.write_text(settings.read_text().replace('"tasks/[!_]*", ', ""))
    commit(cli.project)
    cli.train("mine", "run", fresh=True, PYTHONDONTWRITEBYTECODE=1)

    shutil.rmtree(repository / ".git")
    (template / ".git").rename(repository / ".git")
    shutil.rmtree(template)
    commit(repository.rename(template))
    run(*cruft, "update", "--skip-apply-ask", cwd=cli.project)
    generate("expected", "tasks=all").check_returncode()
    for part in ("engine", "docs", "tests", "tasks/_files", "tasks/image"):
        assert files_of(cli.project / part) == files_of(Path("expected/my_project", part))
    assert not list(cli.project.rglob("*.rej"))
    assert "epoch 2/2" in cli.run("train.py", "--resume", "run", "train.epochs=2").err
    assert cli.train("tabular", "trees", "model.rounds=5").result["metrics"]


def test_a_projects_lint_checks_the_owners_code_and_not_the_engine():
    generate(".", "tasks=starter").check_returncode()
    project, lint = Path("my_project"), ["make", "lint", f"PYTHON={sys.executable}"]
    with (project / "engine/training/loop.py").open("a") as file:
        file.write("import os\nwrong: int = ''\n")
    (project / "tasks/_shared.py").write_text("def half(x):\n    return x / 2\n")
    mine = "from tasks._shared import half\nfrom tasks.starter import Starter\n\n\n"
    mine += "class Mine(Starter):\n    def forward(self, model, x):\n        return half(x)\n"
    (project / "tasks/mine.py").write_text(mine + '\n\nwrong: int = ""\n')
    found = run(*lint, cwd=project, status=2)
    assert "tasks/mine.py:10" in found and "Found 1 error" in found and "loop.py" not in found


def test_caches_in_the_template_stay_out_of_a_project(repository):
    generate("expected").check_returncode()
    for name in (".ruff_cache/0.1/123", ".mypy_cache/a.json", "tasks/__pycache__/a.pyc", "data/b"):
        (path := repository / "{{cookiecutter.project_slug}}" / name).parent.mkdir(parents=True)
        # A cache may begin like a text, and be none.
        path.write_bytes(b"a name " * 1000 + b"\x93" if "_cache/" in name else b"\0\1")
    run(sys.executable, "-m", "cookiecutter", "--no-input", repository)
    assert files_of("my_project") == files_of("expected/my_project")


@pytest.mark.parametrize("choice", json.loads((ROOT / "cookiecutter.json").read_text())["tasks"])
def test_each_choice_imports_only_what_it_declares(choice):
    generate(".", f"tasks={choice}").check_returncode()
    project = tomllib.loads(Path("my_project/pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    owners = owners_of_modules()

    def names(requirements):
        return {re.sub("[-_.]", "", re.match(r"[\w.-]+", each)[0].lower()) for each in requirements}

    used, indirect = set(), {"scikitlearn", "openpyxl", "pyarrow"}  # its digits; pandas' readers
    for path in Path("my_project").rglob("*.py"):
        folders = {"tests": "dev", "slurm": "slurm", "recipes": "recipes"}
        folders |= {"to_mlflow.py": "mlflow", "to_wandb.py": "wandb"}
        folders |= {"export": "export"}
        extra = [each for part in path.parts for each in extras.get(folders.get(part), [])]
        for node in ast.walk(ast.parse(path.read_text())):
            modules = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            for module in [node.module] if isinstance(node, ast.ImportFrom) else modules:
                top = module.partition(".")[0]
                if top in ("engine", "recipes", "tasks"):
                    own = Path("my_project", *module.split("."))
                    assert own.is_dir() or own.with_suffix(".py").exists(), f"{path}: {module}"
                elif top not in sys.stdlib_module_names:
                    used |= names(owners[top])
                    assert names(owners[top]) & names(project["dependencies"] + extra), (
                        f"{path}: {top}"
                    )
    assert names(project["dependencies"]) - used <= indirect


def test_a_projects_git_settings_keep_runs_out_and_check_each_commit(cli):
    generate(".", "tasks=starter").check_returncode()
    project = Path("my_project").absolute()
    for name in ("runs/a/last.pt", "data/cache/b.pt", "weights.pt", "model.onnx", "model.pt2"):
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).touch()
    commit(project)
    assert run("git", "ls-files", "*.pt*", "*.onnx", cwd=project) == "weights.pt\n"
    (project / "tasks/mine.py").write_text("import os\n")
    commit(project)
    hooks = [sys.executable, "-m", "pre_commit", "run", "--all-files"]
    found = run(*hooks, cwd=project, status=1, PYTHON=sys.executable, PRE_COMMIT_HOME=os.getcwd())
    assert "`os` imported but unused" in found and "weights.pt" in found
    steps = yaml.safe_load((project / ".github/workflows/test.yml").read_text())["jobs"]["test"]
    assert [step["run"] for step in steps["steps"] if "run" in step] == ["make lint", "make test"]


def test_a_run_records_its_environment_for_pip(reference):
    lines = (reference / "requirements.txt").read_text().splitlines()
    assert f"torch=={importlib.metadata.version('torch')}" in lines
    check = [
        "install",
        "--dry-run",
        "--no-index",
        "--no-deps",
        "-r",
        reference / "requirements.txt",
    ]
    assert "Would install" not in run(sys.executable, "-m", "pip", *check)
