"""A run's copy of the code: what is in it, and what an edit does to a resume."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from harness import assert_same_run, commit, open_gates, record, until, weights

RUN = Path("run")
KILL = {"TOY_SIGNAL": "SIGKILL in training pass 22", "status": -9}
SAVED = ["new.py", "lib/deep/net.py", "lib/deep/vocabulary.json", "configs/a b/é.yaml", "lib/k.cu"]
SAVED += ["tasks/data/read.py", "lib/kept.py", "configs/sweep.json", "configs/prompt.md"]
IGNORED = ["secret.py", "lib/generated.py", "build/x.py", "personal.py"]
NO_CODE = ["data/x.py", "runs/x.py", "env/pyvenv.cfg", "env/lib/x.py", "old/run.json", "old/x.py"]
NO_CODE += ["old/train.log"]
NO_CODE += ["table.csv", "corpus/a.txt", "corpus/a.json", "token.json", ".env", "tasks/weights.pt"]


def saved(run=RUN):
    paths = (path for path in (run / "code").rglob("*") if "__pycache__" not in path.parts)
    return {path.relative_to(run / "code").as_posix() for path in paths if path.is_file()}


@pytest.mark.parametrize("has_git", [False, True])
def test_code_is_saved_and_nothing_else(cli, gated, has_git):
    if has_git:
        commit(cli.project)
    for name in [*SAVED, *IGNORED, *NO_CODE]:
        (cli.project / name).parent.mkdir(parents=True, exist_ok=True)
        (cli.project / name).write_text("#")
    with (cli.project / ".gitignore").open("a") as file:
        file.write("secret.py\r\nbuild/\n")
    (cli.project / "lib/.gitignore").write_text("/*.py\n!kept.py\n")
    Path("own/git").mkdir(parents=True)
    Path("own/git/ignore").write_text("personal.*\n")
    (cli.project / "lib/loop").symlink_to(cli.project)
    own = {"XDG_CONFIG_HOME": str(Path("own").absolute())}
    cli.train("probe", RUN, **own, **({} if has_git else {"PATH": "/nowhere"}))
    assert saved() >= {*SAVED, "train.py", "engine/training/loop.py", "tasks/probe.py"}
    assert not saved() & {*IGNORED, *NO_CODE} and not (RUN / "code/lib/loop").exists()
    if has_git:
        ask = ["git", "-C", cli.project, "check-ignore", *IGNORED, *saved()]
        assert subprocess.check_output(ask, text=True, env=os.environ | own).split() == IGNORED


def test_what_is_past_the_limits_is_named_and_still_runs(cli, gated):
    (cli.project / "helper.py").write_text("TENS = 4\n" + "#" * 2**20)
    (cli.project / "vendor").mkdir()
    for number in range(25):
        (cli.project / f"vendor/{number}.py").write_text("#" * 2**20)
    open_gates(0)
    done = cli.train("gated", RUN)
    assert "lacks helper.py, vendor/" in done.err and "20 MiB in all" in done.err
    assert sum((RUN / "code" / name).stat().st_size for name in saved()) <= 20 * 2**20
    assert done.result["metrics"]["val/loss"] == 141 and "helper.py is not in the saved" in done.err


def test_a_late_import_gets_the_code_that_was_saved(cli, gated):
    running = cli.start("train.py", "-c", cli.config("gated"), "--run-dir", RUN)
    until(Path("waiting-0").exists)
    gated("helper.py", "1", "2")
    open_gates(0)
    running.wait()
    assert record(RUN)["metrics"]["val/loss"] == 111


def test_a_run_is_repeated_from_its_folder_alone(cli, gated):
    gated("tasks/toy.py", "nn.ReLU()", "nn.Tanh()")
    cli.train("toy", RUN)
    shutil.rmtree(cli.project)
    cli.project = (RUN / "code").absolute()
    cli.run("train.py", "-c", RUN / "config.yaml", "--run-dir", "again", fresh=True)
    assert_same_run(RUN, Path("again"))


def test_a_resume_with_other_code_names_it_and_keeps_both(cli, gated, reference):
    cli.train("toy", RUN, **KILL)
    gated("tasks/toy.py", "nn.ReLU()", "nn.Tanh()")
    assert "not exact: the code has changed in tasks/toy.py." in cli.train("toy", RUN).err
    assert (record(RUN)["exact"], record(RUN)["code"]) == (False, "code-2")
    assert record(RUN)["resumes"][0]["changed_files"] == ["tasks/toy.py"]
    assert cli.run("evaluate.py", RUN).result["test/loss"] == record(RUN)["metrics"]["test/loss"]
    assert "ReLU" in (RUN / "code/tasks/toy.py").read_text()
    assert "Tanh" in (RUN / "code-2/tasks/toy.py").read_text()
    assert not torch.equal(weights(RUN)["0.weight"], weights(reference)["0.weight"])


def test_other_configs_and_new_scripts_leave_a_resume_exact(cli, gated, reference):
    cli.train("toy", RUN, **KILL)
    gated("configs/starter.yaml", "task: starter", "task:  starter")
    (cli.project / "analysis.py").write_text("print()")
    assert "Warning" not in cli.train("toy", RUN).err and record(RUN)["exact"] is True
    assert_same_run(RUN, reference)


def test_a_fix_before_the_first_checkpoint_replaces_the_copy(cli, gated):
    cli.train("toy", RUN, TOY_RAISE_IN="training pass 1", status=1)
    gated("tasks/toy.py", "nn.ReLU()", "nn.Tanh()")
    cli.train("toy", RUN)
    assert record(RUN)["exact"] is True and not (RUN / "code-2").exists()
    assert "Tanh" in (RUN / "code/tasks/toy.py").read_text()


def test_an_edit_while_the_task_is_imported_does_not_run(cli, gated):
    editing = 'Path(__file__).parents[1].joinpath("helper.py").write_text("TENS = 2")'
    gated("tasks/gated.py", "ONES = 1", f"{editing}\nimport helper\nONES = 1")
    open_gates(0)
    assert cli.train("gated", RUN).result["metrics"]["val/loss"] == 111


def test_isolated_gets_the_saved_code_and_packages_find_their_files(cli, own):
    (cli.project / "lib/names").mkdir(parents=True)
    (cli.project / "lib/__init__.py").write_text("def one(): return 1")
    (cli.project / "lib/names/inner.py").touch()
    (cli.project / "lib/names/table.csv").write_text("20")
    own("""
        import importlib.resources, pathlib, sys, engine

        class Own(Task):
            def fit(self, run):
                sys.path.append(None)
                import lib.names.inner

                pathlib.Path(lib.__file__).write_text("def one(): return 222")
                first = importlib.resources.files("lib").joinpath("names/table.csv").read_text()
                second = pathlib.Path(lib.names.__path__[0], "table.csv").read_text()
                return {"val/loss": engine.isolated(lib.one) + int(first) + int(second)}
    """)()
    assert record(RUN)["metrics"] == {"val/loss": 41}


def test_code_that_crashed_before_a_checkpoint_does_not_count(cli, gated, reference):
    cli.train("toy", RUN, **KILL)
    original = (task := cli.project / "tasks/toy.py").read_text()
    gated("tasks/toy.py", "cross_entropy", "cross_entropie")
    cli.train("toy", RUN, status=1)
    task.write_text(original)
    cli.train("toy", RUN)
    assert record(RUN)["exact"] is True and "Warning" not in cli.run("evaluate.py", RUN).err
    assert_same_run(RUN, reference)


def test_a_trial_without_its_sweep_cannot_vouch_for_the_code(cli):
    cli.sweep("toy", "sweep", "sweep.seeds=[0]", "schedule.name=constant")
    shutil.copytree("sweep/trials/0", RUN)
    assert "is missing. Add --new-code" in cli.run("evaluate.py", RUN, status=2).err
    cli.run("train.py", "--resume", RUN, "train.epochs=5")
    assert record(RUN)["exact"] is False
