import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import yaml

from engine.run.folder import new_folder
from engine.training.nested import leaves
from harness import (
    FINGERPRINT_READS,
    TOY_STEPS,
    assert_same_run,
    history,
    on_a_terminal,
    record,
    weights,
)

RUN = Path("run")


def test_the_run_folder_holds_what_really_ran(cli):
    given = "base: sub/toy.yaml  # コメント\r\nseed: 3\r\n".encode("utf-16")
    Path("toy.yaml").write_bytes(given)
    Path("sub").mkdir()
    shutil.copy(cli.config("toy"), "sub/toy.yaml")
    done = cli.run("train.py", "--train_cfg", "toy.yaml", "optim.lr=0.05")
    (run,) = Path("runs").absolute().iterdir()
    facts = record(run)
    assert done.result == {"run": str(run), "metrics": facts["metrics"]}
    assert (run / "original/toy.yaml").read_bytes() == given
    assert (run / "original/sub/toy.yaml").read_bytes() == cli.config("toy").read_bytes()
    config = yaml.safe_load((run / "config.yaml").read_text())
    assert (config["seed"], config["optim"]["lr"], config["optim"]["eps"]) == (3, 0.05, 1e-8)
    assert (facts["format_version"], facts["status"], facts["pid"]) == (1, "completed", done.pid)
    assert facts["versions"]["torch"] == torch.__version__.partition("+")[0]
    assert (
        facts["resolved"] | {"device": "cpu", "threads": 1, "num_workers": 0} == facts["resolved"]
    )
    assert facts["seconds"] > 0 and facts["peak_memory_mb"] > 50
    assert "Total params: 146" in (run / "summary.txt").read_text()  # 4*16+16 + 2*16 + 16*2+2
    assert "epoch 4/4" in (run / "train.log").read_text()
    assert "\x1b" not in done.err and "\r" not in done.err
    cli.run("train.py", "-c", run / "config.yaml", "--run-dir", "again")
    assert_same_run(run, Path("again"))


def test_checkpoints_open_without_the_project(reference):
    code = "import sys, torch; print(*(torch.load(p)['format_version'] for p in sys.argv[1:]))"
    command = [sys.executable, "-I", "-c", code, reference / "last.pt", reference / "best.pt"]
    assert subprocess.check_output(command, text=True).split() == ["1", "1"]
    assert next(iter(weights(reference))) == "0.weight"
    tensors = [x for x in leaves(torch.load(reference / "last.pt")) if torch.is_tensor(x)]
    assert {tensor.device.type for tensor in tensors} == {"cpu"}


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


def test_dry_run_prints_the_resolved_config_and_writes_nothing(cli):
    done = cli.train("toy", RUN, "--dry-run", "optim.weight_decay=0.1")
    assert yaml.safe_load(done.out)["model"] == {"hidden": 16, "batch_norm": True, "dropout": 0.2}
    assert "optim.l2 and optim.weight_decay are both set" in done.err
    assert not os.listdir()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.hiden=3", "Did you mean model.hidden?"),
        ("optim.lr=0.1,0.2", "add -m"),
        ("task=toi", "Did you mean toy?"),
        ("select.metric=val/acuracy", "set select.mode"),
        ("select={metric: val/acuracy, mode: max}", "Did you mean val/accuracy?"),
        ("train.init_from=none.pt", "cannot read"),
        ("data.val=0", "The val set is empty"),
        ("nonsense", "is not KEY=VALUE"),
    ],
)
def test_a_mistake_exits_2_without_a_traceback_or_a_folder(cli, override, message):
    done = cli.train("toy", RUN, override, status=2)
    assert message in done.err and "Traceback" not in done.err
    assert not os.listdir()


def test_a_folder_of_other_files_is_left_alone(cli):
    RUN.mkdir()
    (RUN / "config.yaml").write_text("mine")
    assert "holds other files" in cli.train("toy", RUN, status=2).err
    assert os.listdir(RUN) == ["config.yaml"] and (RUN / "config.yaml").read_text() == "mine"


def test_a_bug_in_a_task_gets_its_traceback(cli):
    done = cli.train("toy", RUN, TOY_RAISE="train:3", status=1)
    assert done.err.count("Traceback") == 1 and "toy.py" in done.err
    assert "toy.py" in (RUN / "train.log").read_text()
    assert (record(RUN)["status"], record(RUN)["error"]) == (
        "failed",
        "ZeroDivisionError: a bug in the task",
    )


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(cli):
    done = cli.train("toy", RUN, "train.checkpoint_every_steps=1", TOY_NAN="train:12", status=1)
    assert "The loss is nan at step 7" in done.err and "Traceback" not in done.err
    assert record(RUN)["status"] == "failed" and torch.load(RUN / "last.pt")["step"] == 6
    cli.run("train.py", "--resume", RUN)
    assert all(tensor.isfinite().all() for tensor in weights(RUN).values())


def test_nan_is_never_the_best(cli):
    cli.train("toy", RUN, "train.epochs=2", TOY_NAN="eval:3")
    assert [row["val/loss"] is None for row in history(RUN) if "val/loss" in row] == [True, False]
    assert torch.load(RUN / "best.pt")["epoch"] == 2


def test_best_and_early_stopping_follow_the_chosen_metric(cli):
    overrides = ["select={metric: val/loss, mode: max}", "train.patience=2", "train.epochs=30"]
    assert "prefers a worse val/loss" in cli.train("toy", RUN, *overrides).err
    scores = [row["val/loss"] for row in history(RUN) if "val/loss" in row]
    assert scores.index(max(scores)) == len(scores) - 3
    assert record(RUN)["metrics"]["val/loss"] == max(scores)
    assert cli.run("evaluate.py", RUN, "--split", "val").result["val/loss"] == max(scores)
    assert cli.run("evaluate.py", RUN).result["test/loss"] == record(RUN)["metrics"]["test/loss"]


def test_validation_runs_as_often_as_asked_and_changes_nothing(cli, reference):
    cli.train("toy", RUN, "train.eval_every_epochs=3")
    assert [row["step"] for row in history(RUN) if "val/loss" in row] == [
        3 * TOY_STEPS,
        4 * TOY_STEPS,
    ]
    torch.testing.assert_close(weights(RUN), weights(reference), rtol=0, atol=0)


def test_metrics_equal_one_pass_over_the_whole_split_for_any_batch_size(cli, reference):
    x = torch.randn(257, 4, generator=torch.Generator().manual_seed(2))
    y = (x[:, 0] + x[:, 1] > 0).long()
    nn = torch.nn
    model = nn.Sequential(
        nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(), nn.Linear(16, 2)
    )
    model.load_state_dict(weights(reference, "best.pt"))
    out = model.eval()(x).detach()
    expected = {
        "test/loss": nn.functional.cross_entropy(out, y).item(),
        "test/accuracy": (out.argmax(1) == y).double().mean().item(),
        "test/rmse": (out[:, 1] - y).square().mean().sqrt().item(),
        "test/count": 257,
    }
    moved = shutil.copytree(reference, "moved")
    for override in ("loader.batch_size=1", "loader={batch_size: 100, num_workers: 2}"):
        assert cli.run("evaluate.py", moved, override).result == pytest.approx(expected, rel=1e-5)
    assert "model.hidden: 16 -> 3" in cli.run("evaluate.py", moved, "model.hidden=3", status=2).err


def test_the_training_loss_is_weighted_by_sample_and_logged_apart_from_l2(cli):
    still = [
        "optim.lr=1e-20",
        "model={batch_norm: false, dropout: 0}",
        "train.epochs=1",
        "optim.l2=0.5",
    ]
    cli.train("toy", "uneven", *still, "loader.batch_size=30", "train.accumulate=1")
    cli.train("toy", "whole", *still, "loader.batch_size=70", "optim.l2=0")
    row = history(Path("uneven"))[-1]
    assert row["train/loss"] == pytest.approx(history(Path("whole"))[-1]["train/loss"], rel=1e-6)
    squares = sum(tensor.square().sum().item() for tensor in weights(Path("uneven")).values())
    assert row["train/l2"] == pytest.approx(0.5 * squares, rel=1e-5)


def test_accumulation_equals_a_larger_batch(cli):
    plain = "model={batch_norm: false, dropout: 0}"
    cli.train("toy", "two_of_8", plain)
    cli.train("toy", "one_of_16", plain, "loader.batch_size=16", "train.accumulate=1")
    torch.testing.assert_close(weights(Path("two_of_8")), weights(Path("one_of_16")))


def test_a_last_batch_of_one_sample_is_trained_on_with_batch_norm(cli):
    cli.train("toy", RUN, "data.train=17", "train.epochs=1", TOY_READS="reads")
    assert sorted(map(int, Path("reads").read_text().split()[FINGERPRINT_READS:])) == list(
        range(17)
    )


@pytest.mark.parametrize(
    "prefix", ["module.", "_orig_mod.", "module._orig_mod.", "_orig_mod.module."]
)
def test_init_from_takes_wrapped_weights_and_reports_the_rest(cli, reference, prefix):
    foreign = {prefix + key: value for key, value in weights(reference).items() if key != "0.bias"}
    torch.save(
        {"state_dict": foreign | {"extra": torch.ones(1), prefix + "4.bias": torch.ones(9)}}, "w.pt"
    )
    done = cli.train("toy", RUN, "train={init_from: w.pt, epochs: 1}", "optim.lr=1e-20", "seed=1")
    assert torch.equal(weights(RUN)["0.weight"], weights(reference)["0.weight"])
    for line in ("not in the file: 0.bias", "not in the model: extra", "of another shape: 4.bias"):
        assert line in done.err


def test_init_from_keeps_a_real_submodule_called_module():
    from engine.training.weights import init_from

    source, target = (torch.nn.ModuleDict({"module": torch.nn.Linear(2, 2)}) for _ in range(2))
    torch.save({f"module.{key}": value for key, value in source.state_dict().items()}, "w.pt")
    init_from(target, Path("w.pt"))
    torch.testing.assert_close(target.state_dict(), source.state_dict())


def test_the_summary_leaves_the_model_and_the_rng_alone():
    from engine.training.summary import summarize_model

    class Noisy(torch.nn.Sequential):
        def forward(self, x):
            return super().forward(x + torch.rand(1))

    class Task:
        def forward(self, model, inputs):
            return model(inputs)

    model = Noisy(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2).eval())
    state = torch.get_rng_state()
    assert "[2, 2]" in summarize_model(Task(), model, torch.ones(2, 3))
    assert torch.equal(state, torch.get_rng_state())
    assert (model.training, model[1].training) == (True, False)
    assert "Total params: 12" in summarize_model(Task(), model, "untraceable")


def test_predict_and_load_run_need_only_the_moved_folder(cli):
    assert cli.train("starter", RUN).result["metrics"]["test/accuracy"] > 0.95
    RUN.rename("moved")
    table = 'input,prediction\n"0,0",inside\n"0.9,0.9",outside\n'
    assert cli.run("predict.py", "moved", "0,0", "0.9,0.9").out == table
    assert cli.run("predict.py", "moved", "-0.1,0").out.endswith('"\'-0.1,0",inside\n')
    cli.run("predict.py", "moved", "0,0", "0.9,0.9", "-o", "out.csv")
    assert (
        "'x' is not a point"
        in cli.run("predict.py", "moved", "0,0", "x", "-o", "out.csv", status=2).err
    )
    assert Path("out.csv").read_text() == table

    from engine import load_run

    run = load_run("moved")
    assert run.predict(["0,0"]) == [{"input": "0,0", "prediction": "inside"}]
    assert (run.config.model.hidden, run.metrics) == (32, record(Path("moved"))["metrics"])
    assert not run.model.training and run.model(torch.zeros(1, 2)).argmax() == 1


@pytest.mark.parametrize("name", ["run.json", "best.pt"])
def test_newer_formats_are_refused(cli, reference, name):
    shutil.copytree(reference, RUN)
    if name == "run.json":
        (RUN / name).write_text(json.dumps(record(RUN) | {"format_version": 2}))
    else:
        torch.save(torch.load(RUN / name) | {"format_version": 2}, RUN / name)
    assert f"{name}: format_version is 2" in cli.run("evaluate.py", RUN, status=2).err


def test_a_terminal_gets_a_bar_with_an_eta(project):
    shown = on_a_terminal(project / "train.py", "-c", project / "toy.yaml", TOY_SLOW="0.01")
    assert "━" in shown and "ETA" in shown


IN_A_NOTEBOOK = """
import os, runpy, signal, sys, threading
def state():
    signals = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
    names = "ENGINE_RUN_DIR", "CUDA_VISIBLE_DEVICES"
    own = [*map(signal.getsignal, signals), *map(os.environ.get, names)]
    return own, signal.set_wakeup_fd(-1), threading.active_count()
before, sys.argv = state(), sys.argv[1:]
sys.path.insert(0, os.path.dirname(sys.argv[0]))
for expected in (143, 0):  # what interrupted the first must not stop the second
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        assert (end.code, state()) == (expected, before)
"""


def test_train_py_leaves_a_notebooks_signal_handlers_as_they_were(cli):
    done = cli.train("toy", RUN, launcher=["-c", IN_A_NOTEBOOK], TOY_SIGNAL="train:3:15")
    assert "Continuing after step 2" in done.err
