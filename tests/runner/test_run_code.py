"""A finished run means the same after the project has changed, and runs no stranger's code."""

import os
import shutil
import sysconfig
from pathlib import Path

import pytest
import torch

from harness import ROOT, contents, record

RUN = Path("run")
TASK = """
    from lib.scale import FACTOR

    class Own(zoo.Plain, SupervisedTask):
        def forward(self, model, inputs):
            from lib.shift import OFFSET
            return model(inputs * FACTOR + OFFSET)
        def read_inputs(self, inputs):
            return [(text, torch.full([4], float(text))) for text in inputs]
"""
SOMEONE_ELSE = {"XDG_STATE_HOME": "/nowhere"}


@pytest.fixture
def edit(cli, own):
    """Trains a task with two helper modules, and returns a function that rewrites a file."""

    def write(name, text):
        (cli.project / name).parent.mkdir(exist_ok=True)
        (cli.project / name).write_text(text)

    write("lib/scale.py", "FACTOR = 1")
    write("lib/shift.py", "OFFSET = 0")
    own(TASK)()
    return write


def loss(cli, *flags, **options):
    return cli.run("evaluate.py", RUN, "--split=val", *flags, **options).result["val/loss"]


def trained_loss():
    return pytest.approx(record(RUN)["metrics"]["val/loss"])


@pytest.mark.parametrize(
    ("name", "text"), [("lib/scale.py", "FACTOR = -30"), ("lib/shift.py", "OFFSET = 30")]
)
def test_an_edit_to_a_helper_changes_no_result_until_it_is_asked_for(cli, edit, name, text):
    before = cli.run("predict.py", RUN, "1").out
    edit(name, text)
    assert loss(cli) == trained_loss() != loss(cli, "--new-code")
    assert cli.run("predict.py", RUN, "1").out == before


def test_a_run_needs_nothing_of_todays_task_and_its_folder_stays_as_it_is(cli, edit):
    expected, before = cli.run("predict.py", RUN, "1").out.split()[1], contents(RUN)
    shutil.rmtree(cli.project / "lib")
    (cli.project / "tasks/own.py").unlink()
    assert loss(cli, "hardware.devices=2") == trained_loss()
    cli.run("export.py", RUN, "-o", "model.pt2")
    outputs = torch.export.load("model.pt2").module()(torch.ones(1, 4))[0].tolist()
    assert outputs == pytest.approx([float(x) for x in expected.split(",")[1:]], rel=1e-4)
    assert contents(RUN) == before


def test_runs_with_different_code_live_in_one_process(cli, edit):
    edit("lib/shift.py", "OFFSET = 30")
    cli.train("own", "second")
    expected = [cli.run("predict.py", run, "1").out.split()[1] for run in (RUN, "second")]
    edit("lib/shift.py", "OFFSET = -1000")
    edit(
        "both.py",
        """if True:
        import engine, lib.shift
        runs = [engine.load_run(name) for name in ("run", "second")]
        for run in runs * 2:
            print(*run.predict(["1"])[0].values(), sep=",")
        print(__import__("lib.shift").shift.OFFSET)
        """,
    )
    assert cli.run("both.py").out.split() == [*expected * 2, "-1000"]


def test_a_task_pickles_after_an_edit_to_another_task(cli, edit):
    edit("tasks/starter.py", "")
    edit("use.py", "import engine, pickle\nprint(pickle.dumps(type(engine.load_run('run')._task)))")
    assert "tasks.own" in cli.run("use.py").out


def test_an_error_that_todays_code_would_mend_says_so(cli, own):
    own("class Own(zoo.Plain, SupervisedTask): pass")()
    own("""
        class Own(zoo.Plain, SupervisedTask):
            def read_inputs(self, inputs): return [(x, torch.ones(4)) for x in inputs]
    """)
    refused = cli.run("predict.py", RUN, "1", status=2).err
    assert "read_inputs" in refused and "add --new-code" in refused
    cli.run("predict.py", RUN, "1", "--new-code")


def test_someone_elses_code_runs_only_on_request(cli, edit):
    assert loss(cli, **SOMEONE_ELSE) == trained_loss()  # It is the same as today's.
    (RUN / "code/lib/scale.py").write_text("FACTOR = 1; open('ran', 'w')")
    for command in (["evaluate.py"], ["predict.py", "1"], ["export.py", "-o", "model.pth"]):
        refused = cli.run(command[0], RUN, *command[1:], status=2)
        assert "--saved-code" in refused.err and "--new-code" in refused.err
    assert loss(cli, "--new-code") == trained_loss() and not Path("ran").exists()
    assert loss(cli, "--saved-code") == trained_loss() and Path("ran").exists()


def test_a_copy_whose_signature_was_removed_is_not_run(cli, edit):
    (RUN / "code/.signature").unlink()
    (RUN / "code/lib/scale.py").write_text("FACTOR = 1; open('ran', 'w')")
    assert "no signature" in cli.run("evaluate.py", RUN, "--split=val").err
    assert not Path("ran").exists()


def test_an_own_run_from_before_there_were_signatures_keeps_its_code(cli, edit):
    (RUN / "code/.signature").unlink()
    edit("lib/scale.py", "FACTOR = -30")
    loss(cli, "--saved-code")  # Time passes.
    (cli.project / "engine/storage/migrations.py").touch()  # as an update of the engine does
    assert loss(cli) == trained_loss()


def test_someone_elses_sweep_goes_on_only_with_a_choice_of_code(cli, edit):
    cli.sweep("own", "sweep", "seed=0,1", "sweep.trials=1")
    edit("lib/scale.py", "FACTOR = -30")
    more = ["sweep.py", "--resume", "sweep", "sweep.trials=2"]
    assert "--saved-code" in cli.run(*more, status=2, **SOMEONE_ELSE).err
    cli.run(*more, "--saved-code", **SOMEONE_ELSE)
    assert record(Path("sweep/trials/1"))["metrics"]["val/loss"] < 2


def test_an_edit_to_the_saved_config_counts_only_with_new_code(cli, edit):
    config = RUN / "config.yaml"
    config.write_text(config.read_text().replace("task: own", "task: gone"))
    assert loss(cli) == trained_loss()
    assert cli.run("predict.py", RUN, "1").err.count("count only with --new-code") == 1
    assert "gone" in cli.run("evaluate.py", RUN, "--new-code", status=2).err


def test_a_python_inside_the_project_keeps_its_standard_library(cli, edit):
    """That is where `conda create -p ./env` puts it."""
    for name in ("conda-meta", "lib"):
        (cli.project / "env" / name).mkdir(parents=True)
    library = Path(os.__file__).parent
    (cli.project / "env/lib" / library.name).symlink_to(library)
    paths = os.pathsep.join([sysconfig.get_path("purelib"), str(ROOT / "tests")])
    conda = {"PYTHONHOME": cli.project / "env", "PYTHONPATH": paths}
    edit(
        "lib/shift.py",
        "import pathlib, engine.config.sections as ours\nOFFSET = 0\n"
        "assert pathlib.Path is ours.Path",
    )
    shutil.rmtree(RUN)
    cli.train("own", RUN)
    edit("lib/scale.py", "FACTOR = -30")
    assert loss(cli, fresh=True, **conda) == trained_loss()
