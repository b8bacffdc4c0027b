"""The manual's commands and code, taken from its pages and run as they are written."""

import ast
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
    if program == "python" and words[0] != "-c":
        return cli.run(*words).out
    return "" if program in ("source", "pip") else shell(line)  # Our environment has it all.


def paste(path, block):
    """Put a block's imports, classes and methods into a task, in place of their namesakes."""
    is_method = block.startswith(" ")
    block = f"class Task:\n{block}" if is_method else block
    nodes = ast.parse(block).body
    for new in nodes[0].body if is_method else nodes:
        rows = path.read_text().splitlines()
        module = ast.parse(path.read_text()).body
        present = module[-1].body if is_method else module
        if isinstance(new, ast.Import | ast.ImportFrom):
            place = slice(1, 1)
        else:
            olds = [old for old in present if getattr(old, "name", None) == new.name]
            place = (
                slice(olds[0].lineno - 1, olds[0].end_lineno) if olds else slice(len(rows), None)
            )
        rows[place] = block.splitlines()[new.lineno - 1 : new.end_lineno]
        path.write_text("\n".join(rows) + "\n")


def follow(cli, page, start=""):
    """Save or edit each file as a page shows, and type each command. Return the outputs."""
    text, outputs = page.read_text(), []
    for language, block in re.findall(r"```(\w*)\n(.*?)```", text[text.index(start) :], re.DOTALL):
        if language == "sh":
            outputs += [type_in(cli, line) for line in block.splitlines()]
        elif file := re.match(r"# (\S+)\n", block):
            Path(file[1]).write_text(block[file.end() :])
        elif file := re.match(r"# in (\S+)\n", block):
            path, added = Path(file[1]), block[file.end() :]
            if language == "python":
                paste(path, added)
            else:
                path.write_text(path.read_text() + added)
    return outputs


@pytest.fixture
def inside(cli, monkeypatch):
    """Work in a project of the test's own."""
    cli.project = Path(shutil.copytree(cli.project, "project")).absolute()
    monkeypatch.chdir(cli.project)


def test_a_first_day_with_both_readmes(cli, monkeypatch):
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

    setup, commands = blocks(Path("README.md"))
    begun = setup + blocks(Path("docs/tutorial.md"))[0]
    assert all(line in lines(script) for line in lines(begun))  # so they have run

    Image.new("L", (8, 8)).save("picture.png")
    train, *others = commands.splitlines()
    quick = [f"{train} train.epochs=1", *(line for line in others if "sweep.py" not in line)]
    assert "\npicture.png," in "".join(type_in(cli, line) for line in quick)


def test_the_tutorial(cli, inside):
    import pandas as pd
    import torch
    from sklearn.metrics import f1_score

    from engine.training.data.seeding import reseed

    *_, compared, _, exported = follow(cli, DOCS / "tutorial.md", "## 2.")
    shell("ruff check --select F tasks/cells.py")
    search, first, slower = (Path("runs", name) for name in ("search", "first", "slower"))
    assert [row["status"] for row in results(search)] == ["completed"] * 4
    assert (search / "report.html").exists() and (search / "best.yaml").exists()
    trials = [record(trial) for trial in search.glob("trials/*/")]
    assert any(trial["resumes"] for trial in trials) and all(trial["exact"] for trial in trials)
    assert len({trial["metrics"]["train/loss"] for trial in trials}) == 4  # Both keys count.
    assert record(slower)["parent"]["epoch"] == 10 and record(first)["metrics"]["test/f1"] > 0.9
    assert all(word in compared for word in ("first", "slower", "optim.lr", "val/f1"))

    exec(blocks(DOCS / "tutorial.md", "python")[-1], names := {})
    cells, guesses = pd.read_csv("cells.csv"), names["scores"].argmax(1).numpy()
    assert pd.read_csv("predictions.csv")["prediction"].tolist() == guesses.tolist()
    assert json.loads(exported)["notes"] == {"columns": list(cells)[:-1]}
    reseed(0, "data")
    rows = torch.utils.data.random_split(range(len(cells)), [0.6, 0.2, 0.2])[1].indices
    expected = f1_score(cells["target"][rows], guesses[rows], average="macro")
    assert json.loads(exported)["metrics"]["val/f1"] == pytest.approx(expected)


def write_tiny_language_model(folder):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

    (letters := ByteLevelBPETokenizer()).train_from_iterator([""], special_tokens=["<end>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=letters._tokenizer, eos_token="<end>")
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)


def test_the_page_on_fine_tuning(cli, inside):
    """A folder with the model's name stands in for the hub. tests/recipes has the real model."""
    page = DOCS / "pretrained.md"
    write_tiny_language_model(re.search(r"model: {name: (\S+),", page.read_text())[1])
    (row,) = blocks(page, "json")
    Path("pairs.jsonl").write_text("".join(row.replace("two", str(n)) for n in range(40)))
    cli.preload("peft", "transformers:LlamaForCausalLM", "transformers:AutoTokenizer", "pandas")
    *_, untouched, tuned, compared, predicted, _ = follow(cli, page)
    before, after = (json.loads(each)["metrics"] for each in (untouched, tuned))
    assert after["test/loss"] < before["test/loss"] and "test/exact" in after
    assert "untouched" in compared and predicted.startswith('input,output\n"Tea for')

    exec(blocks(page, "python")[0], names := {})
    saved, loaded = weights(Path("runs/tuned"), "best.pt"), names["model"].state_dict()
    assert saved and all("lora_" in name and loaded[name].equal(saved[name]) for name in saved)
    assert Path("adapter/tokenizer.json").exists()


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
    assert record(Path("runs/wave"))["metrics"]["test/loss"] < 0.04

    text = (DOCS / "tasks.md").read_text()
    pattern = r"### Metrics that need|## Predict and|## Without a fixed data|## Write your own"
    basics, with_model, predicting, no_data, procedure = re.split(pattern, text)
    hooks = add_examples("wave", basics + predicting + (DOCS / "optimizers.md").read_text())
    metrics = cli.train("own", "hooks", "train.epochs=10").result["metrics"]
    assert metrics["test/rmse"] == pytest.approx(metrics["test/loss"] ** 0.5)
    assert float(table(cli.run("predict.py", "hooks", "1.57"))[0]["sine"]) > 0
    assert "radians" in cli.run("export.py", "hooks", "-o", "wave.pth").out
    assert called() == hooks

    hooks = add_examples("wave", with_model)
    assert cli.train("own", "odd").result["metrics"]["val/asymmetry"] > 0 and called() == hooks

    hooks = add_examples("wave", no_data)
    scored = cli.train("own", "source", "optim.lr=0.01", "select.metric=val/mae").result["metrics"]
    assert scored["test/mae"] < 0.6 and called() == hooks

    hooks = add_examples("wave", (DOCS / "loop.md").read_text())
    cli.train("own", "loop")
    assert "val/size" in cli.run("train.py", "--resume", "loop", "train.epochs=3").result["metrics"]
    assert torch.load("loop/last.pt")["task"] == {"temperature": pytest.approx(0.9**3)}
    assert called() == hooks

    add_examples("mean", procedure)
    assert cli.train("own", "procedure").result["metrics"]["test/loss"] == 1
    assert "0.5" in cli.run("evaluate.py", "procedure").out
    assert table(cli.run("predict.py", "procedure", "x")) == [{"input": "x", "prediction": "2.0"}]

    Path("masks.yaml").write_text("task: masks\noptim: {lr: 0.1}")
    cli.train("masks", "masks")
    assert_iou_is_scikit_learns(Path("masks"))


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


def test_the_architecture_page_names_real_files():
    named = re.findall(r"\b[a-z_/]+/(?:\w+\.py)?", (DOCS / "architecture.md").read_text())
    missing = {name for name in named if not (TEMPLATE / "engine" / name).exists()}
    assert missing == {"engine/", "tasks/"}  # which lie in the project's folder


def assert_iou_is_scikit_learns(run):
    import torch
    from sklearn.metrics import jaccard_score

    from engine.training.data.seeding import reseed

    reseed(0, "data")
    images = torch.randn(2, 32, 3, 16, 16)[1]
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
