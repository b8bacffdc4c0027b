"""The manual's commands and code, taken from its pages and run as they are written."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from PIL import Image

import reference
from harness import (
    ROOT,
    TEMPLATE,
    config_of,
    record,
    results,
    table,
    users_environment,
    weights,
)

DOCS = TEMPLATE / "docs"


def blocks(page, language="sh"):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def lines(block):
    return [shlex.split(line, comments=True) for line in block.splitlines()]


def shell(script):
    """With our environment active, no package index, and Enter for each question."""
    environment = users_environment()
    environment |= {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment |= {"PYTHON": sys.executable, "PIP_NO_INDEX": "1", "HOME": os.getcwd()}
    options = {"input": "\n" * 9, "capture_output": True, "text": True}
    done = subprocess.run(["bash", "-exc", script], env=environment, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def type_in(cli, line):
    """Run one line, and return its output. Forks of the warm process spare the import of torch."""
    program, *words = shlex.split(line, comments=True)
    if line.endswith("# Ctrl-C"):
        sweep = cli.start(*words, unattended=True, HOLD_AT_SAVE=2).until_held()
        os.killpg(sweep.pid, signal.SIGINT)  # as a terminal does
        return sweep.wait(130).out
    if program == "python":
        return cli.run(*words).out
    return "" if program == "source" else shell(line)


def follow(cli, page, start=""):
    """Save each file that a page shows and type each command, in order. Return the outputs."""
    text, outputs = page.read_text(), []
    for language, block in re.findall(r"```(\w*)\n(.*?)```", text[text.index(start) :], re.DOTALL):
        if language == "sh":
            outputs += [type_in(cli, line) for line in block.splitlines()]
        elif file := re.match(r"# (\S+)\n", block):
            Path(file[1]).write_text(block[file.end() :])
    return outputs


@pytest.fixture
def inside(cli, monkeypatch):
    """Work in a project of the test's own."""
    cli.project = Path(shutil.copytree(cli.project, "project")).absolute()
    monkeypatch.chdir(cli.project)


def test_a_first_day_with_both_readmes_and_the_tutorial(cli, monkeypatch):
    Path("org").mkdir()
    Path("org/ml-template").symlink_to(ROOT)
    Path(".cookiecutterrc").write_text(f"abbreviations: {{gh: '{Path.cwd()}/{{0}}'}}")
    script = blocks(ROOT / "README.md")[0]
    *first, sweep, test = script.splitlines()
    # The tutorial sweeps in earnest, and test_template.py runs `make test`.
    printed = shell("\n".join([*first, f"ARGS=--dry-run {sweep}", f"MAKEFLAGS=-n {test}"]))
    assert printed.count("model.layers=") == 6 and "-m pytest" in printed
    cli.project = Path("my_project").absolute()
    monkeypatch.chdir(cli.project)
    (run,) = Path("runs").glob("*/")
    assert record(run)["metrics"]["test/accuracy"] > 0.95

    tutorial, (setup, commands) = Path("docs/tutorial.md"), blocks(Path("README.md"))
    begun = "".join([setup, *blocks(tutorial)[:2]])
    assert all(line in lines(script) for line in lines(begun))  # so they have run
    *_, compared, _, predicted, _ = follow(cli, tutorial, "The Make targets are")
    search = Path("runs/search")
    assert [row["status"] for row in results(search)] == ["completed"] * 4
    assert (search / "report.html").exists() and (search / "best.yaml").exists()
    trials = [record(trial) for trial in search.glob("trials/*/")]
    assert any(trial["resumes"] for trial in trials) and all(trial["exact"] for trial in trials)
    assert "first" in compared and "search" in compared
    assert "model.width" in Path("table.md").read_text()
    assert predicted.startswith("input,text\nThe run ,")
    exec(blocks(tutorial, "python")[0], names := {})
    assert names["scores"].shape == (1, 3, len(set("\n".join(topics.values()))))

    shutil.rmtree("runs/first")
    Image.new("L", (8, 8)).save("picture.png")
    train, *others = commands.splitlines()
    quick = [f"{train} train.epochs=1", *(line for line in others if "sweep.py" not in line)]
    assert "\npicture.png," in "".join(type_in(cli, line) for line in quick)


@pytest.mark.parametrize("choice", ["starter", "image", "graph", "reversi", "tabular"])
def test_each_readmes_sweep_names_real_keys(choice):
    from jinja2 import Template

    text = Template((TEMPLATE / "README.md").read_text()).render(cookiecutter={"tasks": choice})
    (sweep,) = re.findall(rf"python sweep.py -c configs/{choice}.yaml (.*)", text)
    assert config_of(choice, *(word.partition(",")[0] for word in sweep.split())).task == choice


SPY = """
for name in {hooks}:
    def spy(*args, name=name, hook=getattr(Own, name), **kwargs):
        Path(f"called-{{name}}").touch()
        return hook(*args, **kwargs)
    setattr(Own, name, spy)
"""


def add_examples(task, text):
    """Make tasks/own.py of a task and a text's short examples. Return the hooks that they show."""
    found = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    classes = [block for block in found if block.startswith("class ")]
    methods = "\n".join(block for block in found if re.match(r"def |\w+ = ", block))
    hooks = re.findall(r"(?m)^def (\w+)", methods)
    code = ["from pathlib import Path", "from engine import BatchSource, atomic_write"]
    code += [Path(f"tasks/{task}.py").read_text(), *classes, f"class Own({task.title()}):"]
    code += [textwrap.indent(methods, "    "), SPY.format(hooks=hooks)]
    name = f"own{len(list(Path().glob('tasks/own*')))}"
    Path(f"tasks/{name}.py").write_text("\n".join(code))
    Path("own.yaml").write_text(f"task: {name}\ntrain: {{epochs: 2}}\nloader: {{num_workers: 0}}")
    for mark in Path().glob("called-*"):
        mark.unlink()
    return set(hooks)


def called():
    return {mark.name.removeprefix("called-") for mark in Path().glob("called-*")}


def test_the_pages_on_tasks_the_loop_and_optimizers(cli, inside):
    import torch

    follow(cli, DOCS / "tasks.md")
    written = "tasks/wave.py tasks/masks.py tasks/mean.py"
    shell(f"ruff check {written} && ruff format --check {written}")
    metrics = record(Path("runs/wave"))["metrics"]
    assert metrics["test/rmse"] == pytest.approx(metrics["test/loss"] ** 0.5)
    assert metrics["test/rmse"] < 0.2
    assert_iou_is_scikit_learns(Path("runs/masks"))
    assert record(Path("runs/mean"))["metrics"]["val/error"] == pytest.approx(0.5)

    pattern = r"## (?:Report metrics|Predict and export|Without a fixed data|Write your own)"
    data, metrics, predicting, no_data, procedure = re.split(
        pattern, (DOCS / "tasks.md").read_text()
    )
    hooks = add_examples("wave", data + predicting + (DOCS / "optimizers.md").read_text())
    cli.train("own", "hooks", "train.epochs=10")
    assert float(table(cli.run("predict.py", "hooks", "1.57"))[0]["sine"]) > 0
    assert "radians" in cli.run("export.py", "hooks", "-o", "wave.pth").out
    assert called() == hooks

    hooks = add_examples("wave", metrics[metrics.index("### Metrics that need") :])
    assert cli.train("own", "odd").result["metrics"]["val/rmse"] > 0 and called() == hooks

    hooks = add_examples("wave", no_data)
    assert cli.train("own", "source", "optim.lr=0.01").result["metrics"]["test/rmse"] < 0.7
    assert called() == hooks

    hooks = add_examples("wave", (DOCS / "loop.md").read_text())
    cli.train("own", "loop")
    assert "val/size" in cli.run("train.py", "--resume", "loop", "train.epochs=3").result["metrics"]
    assert torch.load("loop/last.pt")["task"] == {"temperature": pytest.approx(0.9**3)}
    assert called() == hooks

    add_examples("mean", procedure)
    assert cli.train("own", "procedure").result["metrics"]["test/error"] == 1
    assert "0.5" in cli.run("evaluate.py", "procedure").out
    assert table(cli.run("predict.py", "procedure", "x")) == [{"input": "x", "prediction": "2.0"}]


def test_every_hook_has_an_example():
    from engine import BatchSource, Task
    from engine.task.supervised import SupervisedHooks

    shown = "".join((DOCS / f"{page}.md").read_text() for page in ("tasks", "loop", "optimizers"))
    members = {**vars(Task), **vars(SupervisedHooks), **vars(BatchSource)}
    hooks = {name for name, each in members.items() if callable(each) and name[0] != "_"}
    assert "train_step" in hooks and not hooks - set(re.findall(r"def (\w+)", shown))


def test_the_page_on_scripts(cli, inside):
    planned, _, trained = follow(cli, DOCS / "script.md")
    assert "  python main.py --epochs 3 --lr 0.3" in planned.splitlines()
    assert json.loads(trained)["metrics"] == {"val/accuracy": 0.833}


def test_the_tables_for_newcomers_name_real_keys():
    from engine import Config
    from engine.config.annotations import dotted_keys

    sections = "|".join(Config.model_fields)
    named = re.findall(rf"`((?:{sections})\.(?!py)\w+)", (DOCS / "coming-from.md").read_text())
    assert named and not set(named) - set(dotted_keys(Config))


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
