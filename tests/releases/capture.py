"""Archive what a release stores: `python tests/releases/capture.py COMMIT`.

The archive holds a project generated from that commit, and small run and sweep folders that its
own code wrote. The tests open them with today's engine, and resume them with both engines.
It follows the newest release. An older archive was made by this file as it was then.
"""

import os
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent

SMALL = {
    "starter": ["data.samples=400", "model.hidden=4", "train.epochs=3", "optim.l2=1e-3"],
    "image": ["model={hidden: 2, layers: 1}", "loader.batch_size=256", "train.epochs=2"],
    "graph": ["model.hidden=4", "data.parts=3", "train.epochs=3"],
    "reversi": [
        "model={channels: 2, layers: 1}",
        "play={games: 4, batches_per_epoch: 5, memory: 160, warmup_moves: 16}",
        "dqn={lookahead: 2, target_every_batches: 3}",
        "matches={val_games: 4, test_games: 4}",
        "loader.batch_size=8",
        "train={epochs: 2, eval_every_epochs: 1}",
    ],
    "tabular": ["model={rounds: 20, num_leaves: 4}", "data.folds=2"],
}
TOY = """\
task: toy
model: {hidden: 4}
loader: {batch_size: 8, num_workers: 0}
optim: {lr: 0.02, l2: 1e-3}
schedule: {name: cosine, warmup_epochs: 1}
train: {epochs: 3, accumulate: 2}
hardware: {device: cpu, threads: 1}
"""
# It relies on each default that has changed since.
HABITS = """\
import torch
from torch import nn
from torch.utils.data import TensorDataset, random_split

from engine import SupervisedTask


class Habits(SupervisedTask):
    def load_data(self):
        x = torch.randn(60, 4)
        train, val = random_split(TensorDataset(x, x.sum(1, keepdim=True)), [40, 20])
        return {"train": train, "val": val, "test": val}

    def build_model(self):
        layer = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        return nn.Sequential(layer, nn.Sequential(nn.Linear(4, 1), nn.Dropout()).eval())

    def loss(self, outputs, targets):
        return nn.functional.mse_loss(outputs, targets)
"""
# Runs train.py, and sends it SIGTERM in its 7th optimizer step or after its first logged point.
INTERRUPTING = """
import itertools, os, runpy
from engine.training.run import TrainingRun as Run
from torch.optim.optimizer import register_optimizer_step_post_hook
steps, log = itertools.count(1), Run.log
stop = lambda: os.kill(os.getpid(), 15)
register_optimizer_step_post_hook(lambda *_: stop() if next(steps) == 7 else None)
Run.log = lambda *arguments: (log(*arguments), stop())
runpy.run_path("train.py", run_name="__main__")
"""


def python(*arguments, status=0, **environment):
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | environment
    done = subprocess.run([sys.executable, *arguments], env=environment, start_new_session=True)
    assert done.returncode == status


def train_everything():
    for task, keys in SMALL.items():
        command = ["-c", f"configs/{task}.yaml", *keys, "hardware.threads=1", "--run-dir"]
        python("train.py", *command, f"runs/{task}-finished")
        python("-c", INTERRUPTING, *command, f"runs/{task}-interrupted", status=143)

    Path("toy.yaml").write_text(TOY)
    command = ["train.py", "-c", "toy.yaml", "hardware.devices=2", "--run-dir"]
    python(*command, "runs/ranks-finished")
    python(*command, "runs/ranks-interrupted", status=143, TOY_SIGNAL="SIGTERM in training pass 16")

    def sweep(name, config, *keys, **environment):
        folder = ["--sweep-dir", f"runs/{name}", "sweep.parallel=1"]
        python("sweep.py", "-c", config, *folder, *keys, **environment)

    # With batches of 8 a trial gets as far as the signal, and with 16 it ends before.
    sweep("grid", "toy.yaml", "loader.batch_size=16,8", TOY_SIGNAL="SIGTERM in training pass 20")
    search = ["sweep={sampler: tpe, trials: 8, pruner: median}", "train.epochs=6"]
    sweep(
        "tpe",
        "toy.yaml",
        *search,
        "optim.eps=tag(log,interval(1e-3,10))",
        TOY_SECONDS_PER_PASS="0.01",
    )
    Path("tasks/habits.py").write_text(HABITS)
    habits = "task: habits\nseed: 3\ntrain: {epochs: 3, ema: 0.8}\nloader: {batch_size: 8}\n"
    Path("habits.yaml").write_text(habits + "hardware: {device: cpu, threads: 1}\n")
    python("train.py", "-c", "habits.yaml", "--run-dir", "runs/habits-finished")
    command = ["-c", INTERRUPTING, "-c", "habits.yaml", "--run-dir", "runs/habits-interrupted"]
    python(*command, status=143)
    sweep("habits", "habits.yaml", "loader.batch_size=8,16", "seed=1,2", "sweep.trials=1")
    rows = [f"{shop},{x},{x * slope % 17}" for slope, shop in enumerate("ab", 2) for x in range(60)]
    Path("sales.csv").write_text("\n".join(["shop,x,units", *rows, ""]))
    table = "data={name: csv, path: sales.csv, target: units, group: shop, folds: 2}"
    search = ["sweep={sampler: random, trials: 2, for_each: data.group}"]
    search += ["model={rounds: 10, min_data_in_leaf: 3}", "model.num_leaves=range(2,9)"]
    sweep("for_each", "configs/tabular.yaml", table, *search)


def anonymise(project):
    for path in project.glob("runs/**/*"):
        if path.suffix in (".json", ".yaml", ".log", ".html"):
            text = path.read_text().replace(str(project), "/home/user/project")
            path.write_text(text.replace(f'"{platform.node()}"', '"host"'))


def main(commit):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name).resolve()
        source, project = folder / "source", folder / "project"
        source.mkdir()
        tree = subprocess.check_output(["git", "archive", commit], cwd=HERE.parents[1])
        subprocess.run(["tar", "-x", "-C", source], input=tree, check=True)
        answers = ["--no-input", "project_slug=project", "tasks=all"]
        python("-m", "cookiecutter", source, "-o", folder, *answers)
        shutil.copy(source / "tests/fixture_tasks/toy.py", project / "tasks")
        os.chdir(project)
        os.environ |= {"PYTHONDONTWRITEBYTECODE": "1", "XDG_CACHE_HOME": str(folder / "cache")}
        train_everything()
        anonymise(project)
        shutil.rmtree("data")
        for report in Path().glob("runs/*/report.html"):  # It is large, and is written anew.
            report.unlink()
        with tarfile.open(HERE / f"{commit}.tar.xz", "w:xz", preset=9) as archive:
            archive.add(project, "project")


if __name__ == "__main__":
    main(sys.argv[1])
