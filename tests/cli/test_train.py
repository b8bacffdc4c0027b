import os
from pathlib import Path

import pytest
import yaml

RUN = Path("run")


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


def test_a_terminal_gets_a_bar_with_an_eta(cli):
    shown = cli.on_a_terminal("train.py", "-c", cli.config("toy"), TOY_SECONDS_PER_PASS=0.01)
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
    done = cli.train(
        "toy", RUN, launcher=["-c", IN_A_NOTEBOOK], TOY_SIGNAL="SIGTERM in training pass 3"
    )
    assert "Continuing after step 2" in done.err


def test_several_config_files_merge_in_order(cli):
    Path("a.yaml").write_text("task: starter\nseed: 1\noptim: {lr: 0.5}")
    Path("b.yaml").write_text("seed: 2")
    merged = yaml.safe_load(cli.run("train.py", "-c", "a.yaml", "-c", "b.yaml", "--dry-run").out)
    assert (merged["seed"], merged["optim"]["lr"]) == (2, 0.5)
