import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from engine.cli import compare as command
from engine.errors import InputError
from harness import contents, record, results, until
from made_up_folders import write_run, write_sweep

HOSTILE = [
    r"\input{x} 100% $a_b$ & #1 ~^",
    "[x](y) | *b* <i> `c` _d_ &amp;",
    "=1+1",
    "a--b ,, \"q\" 'r'",
]


@pytest.fixture
def compare(capsys):
    def run(*arguments):
        command.main(list(map(str, arguments)))
        return capsys.readouterr().out

    return run


@pytest.fixture
def rows(compare):
    def read(*arguments):
        compare(*arguments, "-o", "table.csv")
        return pd.read_csv("table.csv", dtype={"name": str}, keep_default_na=False, na_values=[""])

    return read


@pytest.fixture
def week():
    def run(name, lr, accuracy, hours_ago, **keys):
        keys |= {"optim.lr": lr, "select.metric": "val/accuracy", "select.mode": "max"}
        metrics = {"val/accuracy": accuracy, "val/loss": 1 - accuracy}
        write_run(f"runs/{name}", keys, metrics, hours_ago=hours_ago)

    run("c", 0.1, 0.7, 72, **{"tracking.name": "007", "tracking.tags": ["paper", "old"]})
    run("b", 1e-5, 0.9, 30, **{"tracking.tags": ["paper"], "slurm.minutes": 5})
    run("deep/a", 0.02, 0.8, 0.5)


def test_it_lists_names_tags_ages_metrics_and_only_the_keys_that_differ(compare, week):
    assert [line.split() for line in compare().splitlines()] == [
        ["name", "folder", "tags", "status", "age", "val/accuracy", "val/loss", "optim.lr"],
        ["007", "runs/c", "paper,", "old", "completed", "3d", "0.7", "0.3", "0.1"],
        ["b", "runs/b", "paper", "completed", "1d", "0.9", "0.1", "1e-05"],
        ["deep/a", "runs/deep/a", "completed", "30m", "0.8", "0.2", "0.02"],
    ]


@pytest.mark.parametrize(
    ("arguments", "names"),
    [
        ("--where tags=paper", "007 b"),
        ("--where tags!=old --where optim.lr>=1e-3", "deep/a"),
        ("--where optim.lr=0.00001", "b"),
        ("--where name=007", "007"),
        ("--where name=deep/*", "deep/a"),
        ("--where age<2d --where optim.name=adam", "b deep/a"),
        ("--where val/accuracy>0.75 --reverse", "deep/a b"),
        ("--sort val/accuracy", "b deep/a 007"),
        ("--sort val/loss --reverse", "007 deep/a b"),
        ("--sort optim.lr", "b deep/a 007"),
        ("--sort age", "deep/a b 007"),
        ("--sort tags --reverse", "007 b deep/a"),
    ],
)
def test_any_column_filters_and_sorts(rows, week, arguments, names):
    assert list(rows(*arguments.split())["name"]) == names.split()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--sort optim.lrr", "Did you mean optim.lr?"),
        ("--sort val/*", "takes one column"),
        ("--where optim.lr", "needs quotes"),
        ("--where optim.lr<big", "not a number"),
        ("--where age<2", "2d, 3h"),
        ("--where name=7", "No run has name=7"),
        ("-o table.xlsx", "must end in"),
        ("-o nowhere/table.csv", "does not exist"),
        ("runs/d", "runs/d does not exist"),
    ],
)
def test_a_mistake_gets_its_cause(compare, week, arguments, message):
    with pytest.raises(InputError, match=message):
        compare(*arguments.split())


def test_a_key_that_only_some_runs_have_shows_where_it_was_set(compare, rows):
    write_run("runs/a", {"args.dropout": 0})
    write_run("runs/b", {"optim": {"name": "sgd", "momentum": 0.9, "nesterov": False}})
    write_run("runs/c", {"task": "graph", "model.heads": 4})
    keys = {"task", "args.dropout", "optim.name", "optim.momentum"}
    assert set(rows().columns) == {"name", "status", "age", *keys}
    assert compare().split("\n\n")[1].split()[:6] == [
        "task:",
        "graph",
        "name",
        "status",
        "age",
        "c",
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("run.json", "{"),
        ("run.json", '{"format_version": 2}'),
        ("run.json", '{"format_version": 1, "status": "completed", "metrics": {"val/loss": []}}'),
        ("run.json", '{"format_version": 1, "status": [], "seconds": "x", "error": 5}'),
        ("config.yaml", "task: [\n"),
        ("config.yaml", ""),
        ("config.yaml", None),
        ("sweep.json", '{"format_version": 1}'),
    ],
)
def test_a_damaged_folder_gets_a_line(compare, rows, week, name, content):
    path = write_run("runs/broken") / name
    path.unlink() if content is None else path.write_text(content)
    found = rows().set_index("name")
    assert list(found["status"]).count("completed") == 3
    assert found["status"]["broken"] == "damaged" and len(found["error"]["broken"]) > 10
    compare("-o", "all.html")


def test_links_and_stray_files_add_no_rows(rows, week):
    Path("runs/a-latest").symlink_to("b")
    Path("runs/deep/up").symlink_to("..")
    Path("runs/notes.txt").touch()
    assert list(rows()["name"]) == ["007", "b", "deep/a"]


def test_seeds_and_folds_are_averaged_as_pandas_does(compare, rows, caplog):
    runs = [
        {"optim.lr": lr, "seed": seed, "data.fold": fold, "val/loss": lr + seed**2 + fold / 7}
        for lr in (0.1, 0.2)
        for seed in range(3)
        for fold in range(2)
    ][:-1]
    for number, run in enumerate(runs):
        keys = {key: value for key, value in run.items() if key != "val/loss"}
        write_run(f"runs/{number:02}", keys, {"val/loss": run["val/loss"]})
    write_run("runs/dead", {"optim.lr": 0.2, "seed": 2, "data.fold": 1}, status="failed")
    expected = pd.DataFrame(runs).groupby("optim.lr")["val/loss"].agg(["mean", "std", "count"])
    found = rows("--average", "--where", "status=completed")
    assert found[["val/loss", "val/loss std", "count"]].values == pytest.approx(expected.values)
    assert list(rows("--average")["status"]) == ["completed", "completed", "failed"]
    assert rows("--average-over", "optim.lr")["count"][0] == 11 and not caplog.text
    assert "1.838 ± 1.864" in compare("--average")

    shutil.copytree("runs/00", "runs/again")
    compare("--average")
    assert "same seed and config twice" in caplog.text


def test_a_sweep_is_its_winner_and_alone_lists_its_trials(rows):
    losses = {0.1: [1.0, 2.0], 0.2: [0.5, 2.9], 0.3: [1.3, 1.5]}
    trials = [({"optim.lr": lr}, loss) for lr, each in losses.items() for loss in each]
    write_sweep("runs/search", {"optim.lr": "0.1,0.2,0.3"}, trials, "grid", seeds=2)
    write_run("runs/single", metrics={"val/loss": 3.0})
    winner = rows().set_index("name").loc["search"]
    assert (winner["optim.lr"], winner["val/loss"], winner["count"]) == (0.3, 1.4, 2)
    assert winner["val/loss std"] == pytest.approx(statistics.stdev(losses[0.3]))
    assert list(rows("runs/search")["val/loss"]) == [loss for _, loss in trials]
    assert list(rows("runs/search", "--average")["val/loss"]) == [1.5, 1.7, 1.4]


@pytest.fixture
def hostile():
    for number, name in enumerate(HOSTILE):
        write_run(f"runs/{number}", {"tracking.name": name}, {"val/my_loss": -2.5e-7 * number})


def test_users_text_stays_text_in_a_spreadsheet_markdown_and_a_terminal(compare, rows, hostile):
    assert list(rows()["name"]) == [*HOSTILE[:2], "'=1+1", HOSTILE[3]]
    compare("--columns", "name,val/*", "-o", "table.md")
    tokens = MarkdownIt().enable("table").parse(Path("table.md").read_text())
    cells = [[(x.type, x.content) for x in token.children] for token in tokens if token.children]
    assert cells[2::2] == [[("text", name)] for name in HOSTILE]
    write_run("runs/x", {"tracking.name": "\x1b[2Ja\nb"})
    assert r"\x1b[2Ja\nb" in compare()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on the PATH")
def test_the_latex_table_compiles_and_shows_names_as_they_are(compare, hostile):
    compare("-o", "table.tex")
    packages = r"\usepackage[T1]{fontenc}\usepackage{lmodern,booktabs}"
    paper = rf"\documentclass{{article}}{packages}\begin{{document}}\input{{table}}\end{{document}}"
    Path("paper.tex").write_text(paper)
    subprocess.run(["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"], check=True)
    text = subprocess.check_output(["pdftotext", "-layout", "paper.pdf", "-"], text=True)
    for expected in [*HOSTILE, "val/my_loss", "−2.5 × 10−7"]:
        assert expected.replace(" ", "") in text.replace(" ", "")


def test_two_real_runs_show_the_diff_of_their_config_and_code(cli, gated, compare, caplog):
    cli.train("probe", "one", "probe.x=1")
    gated("tasks/probe.py", '"trees": 17}', '"trees": 18}')
    cli.train("probe", "two", "probe.x=2")
    cli.train("probe", "three", "probe.x=1", "seed=1")
    lines = compare("one", "two").splitlines()
    changed = [line for line in lines if line.startswith(("-", "+"))]
    assert "  probe.x: 1.0 -> 2.0" in lines and len(changed) == 4
    assert changed[0] == "--- a/tasks/probe.py" and '"trees": 18}' in changed[3]
    assert "The code is the same." in compare("two", "three")
    compare("one", "three", "--average")
    assert "over different code: tasks/probe.py" in caplog.text


def test_a_killed_run_and_a_killed_sweep_show_as_interrupted(cli, rows):
    def statuses():
        return dict(rows()[["name", "status"]].values)

    hang = ["-c", cli.config("probe"), "probe.do=hang"]
    run = cli.start("train.py", *hang, "--run-dir", "runs/run")
    sweep = cli.start_sweep("probe", "runs/sweep", "probe.do=ok,hang", "sweep.parallel=1")
    until(lambda: all(Path("runs", x, "attempts").exists() for x in ("run", "sweep/trials/1")))
    assert statuses() == {"run": "running", "sweep": "running"}
    for each in (run, sweep):
        os.kill(each.pid, signal.SIGKILL)
    until(lambda: statuses() == {"run": "interrupted", "sweep": "interrupted"})
    cli.run("sweep.py", "--resume", "runs/sweep", "--finish")
    assert statuses()["sweep"] == "completed"


def test_the_releases_folders_are_listed_without_torch_and_left_as_they_are(project, released):
    before = contents(released / "runs")
    script = [sys.executable, "-X", "importtime", project / "compare.py"]
    done = subprocess.run([*script, released / "runs", "-o", "all.csv"], capture_output=True)
    assert done.returncode == 0 and b"pydantic" in done.stderr and b"torch" not in done.stderr
    found = {row["name"]: row for row in results(Path(), "all.csv")}
    assert found.keys() == {path.name for path in (released / "runs").iterdir()}
    for name, row in found.items():
        if name.endswith(("finished", "interrupted")):
            run = record(released / "runs" / name)
            assert row["status"] == ("completed" if name.endswith("finished") else "interrupted")
            assert all(json.loads(row[key]) == value for key, value in run["metrics"].items())
    assert "damaged" not in [row["status"] for row in found.values()]
    assert contents(released / "runs") == before


def test_a_damaged_trial_leaves_the_rest_of_its_sweep_readable(compare, rows):
    trials = [({"size": size}, 1.0 + n) for n, size in enumerate(["auto", 16, 128])]
    sweep = write_sweep("runs/search", {"size": "auto,16,128"}, trials)
    (sweep / "trials" / "0" / "run.json").write_text("{")
    assert list(rows(sweep)["status"]) == ["damaged", "completed", "completed"]
    assert list(rows(sweep, "--where", "size>20", "--where", "optim.name=adam")["name"]) == [
        "trial 2"
    ]
    (winner,) = rows().to_dict("records")
    assert winner["val/loss"] == 2 and "run.json is damaged" in winner["error"]
    compare(sweep, "-o", "report.html")


def test_a_metric_called_like_a_column_is_kept_and_a_number_of_folds_is_no_fold(rows):
    for folds in (5, 10):
        write_run(f"runs/{folds}", {"args.k_fold": folds}, {"error": 1 / folds})
    assert list(rows("--average", "--sort", "args.k_fold")["metric/error"]) == [0.2, 0.1]
