"""The driver fixes the mask as it starts, which an import can cause. See fake_driver.c."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from engine.process.entry_points import LEAVE_THE_DRIVER_ALONE
from harness import ROOT, edit_starter

pytestmark = pytest.mark.skipif(
    not (torch.version.cuda and shutil.which("cc")), reason="needs cc and a CUDA build of torch"
)
FIRST_LINE = "import torch\n"
AS_PYG_DOES = "import torch\n\ntorch.__config__.show()\n"  # without the seconds that PyG takes


@pytest.fixture
def driver():
    (folder := Path("driver").absolute()).mkdir()
    for name in ("libcuda.so.1", "libnvidia-ml.so.1"):
        source = ROOT / "tests" / "fake_driver.c"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / name, source], check=True)
    return {"LD_LIBRARY_PATH": str(folder), "DRIVER_LOG": str(folder / "log")}


def masks():
    """Return those with which the driver has been started since the last call."""
    lines = (log := Path("driver/log")).read_text().splitlines()
    log.unlink()
    return set(lines)


def test_each_command_hides_the_other_cards_before_it_imports_the_task(cli, driver):
    edit_starter(cli, FIRST_LINE, AS_PYG_DOES)
    cli.train("starter", "trained", "train.epochs=1")
    config = cli.config("starter")
    for command in (
        ["train.py", "-c", config],
        ["evaluate.py", "trained"],
        ["doctor.py", "-c", config],
    ):
        done = cli.run(*command, status=1, fresh=True, **driver)  # there is no device after all
        assert "Took GPU 1 " in done.err and masks() == {"GPU-card1"}


def test_the_shipped_graph_task_imports_pyg_on_the_right_card(cli, driver):
    cli.run("doctor.py", "-c", cli.config("graph"), status=1, fresh=True, **driver)
    assert masks() == {"GPU-card1"}


def test_parallel_trials_each_start_the_driver_on_their_own_card(cli, driver):
    # The import holds each trial's card until both trials have one.
    both = """
import glob, os, time
if os.path.exists("sweep/sweep.json"):
    open(f"began-{os.getpid()}", "w").close()
    while len(glob.glob("began-*")) < 2:
        time.sleep(0.01)
"""
    edit_starter(cli, FIRST_LINE, AS_PYG_DOES + both)
    keys = ["seed=0,1", "sweep.parallel=2"]
    done = cli.sweep("starter", "sweep", *keys, status=1, fresh=True, **driver)
    logs = "".join(path.read_text() for path in Path("sweep").glob("trials/*/train.log"))
    assert "Took GPU 1 " in logs and "Took GPU 2 " in logs and "fresh interp" not in done.err
    assert masks() == {"GPU-card1", "GPU-card2"}


def test_what_a_warm_process_imports_leaves_the_driver_alone(driver):
    names = ", ".join(sorted(LEAVE_THE_DRIVER_ALONE - {"engine"}))
    code = f"import gc, os; gc.disable(); import {names}, torch._dynamo; open('driver/log', 'x')"
    code += "; import torch_geometric; os._exit(0)"
    environment = driver | {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"}
    subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    assert masks() == {"every card"}  # by torch_geometric
