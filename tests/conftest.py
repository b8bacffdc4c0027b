import contextlib
import functools
import gc
import itertools
import os
import pickle
import pty
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from hypothesis import settings

from engine.process.entry_points import TORCH
from engine.process.launcher import Launcher
from harness import (
    ROOT,
    Command,
    converse,
    on_two_ranks,
    project_with_test_tasks,
    released_project,
    set_nohup,
    until,
)
from unattended import Shell

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure():
    # With more ranks than cores, gloo's thread would displace the one whose lock it then spins on.
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def pytest_collection_finish():
    gc.freeze()  # or each full collection walks through all the libraries that the tests import


@pytest.fixture(scope="session", autouse=True)
def signing_key(tmp_path_factory):
    """One key for all commands of the session, and not the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def project(tmp_path_factory):
    return project_with_test_tasks(tmp_path_factory.mktemp("generated"))


@pytest.fixture(scope="session")
def released(tmp_path_factory):
    return released_project(tmp_path_factory.mktemp("released"))


@pytest.fixture(scope="session")
def warm(project):
    libraries = ["torchvision", "tensorboard.compat.proto.event_pb2", "lightgbm", "sklearn.metrics"]
    libraries += ["torch_geometric", "threadpoolctl", "torch.utils.serialization"]
    libraries += ["torch.distributed.fsdp", "torch.distributed.tensor.experimental"]
    libraries += ["tensorboard.summary.writer.record_writer", "optuna", "sqlite3", "warm_engine"]
    with Launcher([*TORCH, *libraries]) as launcher:
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("PYTHONPATH", str(ROOT / "tests"))
            patch.setenv("WARM_PROJECT", str(project))
            launcher.start("os:getpid")  # starts the warm process
        yield launcher


@pytest.fixture
def data_cache(tmp_path, monkeypatch):
    """For tests that call a task's code directly: its cache must stay out of the template."""
    monkeypatch.setattr("tasks._files.cache.FOLDER", tmp_path / "cache")
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def private_folders(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("MPLCONFIGDIR", str(tmp_path_factory.getbasetemp() / "matplotlib"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # tests run side by side
    monkeypatch.chdir(tmp_path)


class Cli:
    """Commands run in the test's own folder.

    Importing torch takes seconds, so they are forks of a process that has it, and what they leave
    behind is ended with them. With `unattended=True`, or a `Shell`, it lives until the test ends.
    With `fresh=True` they are plain `python script.py`, and nobody cleans up after them.
    """

    def __init__(self, project, warm, logs):
        self.project, self.warm, self.logs = project, warm, logs
        self.numbers = itertools.count()
        self.processes = []
        self.requests = None

    def preload(self, *names):
        """Import "module" or "module:name" once for the test's later commands, all unattended."""
        os.mkfifo(pipe := self.logs / "requests")
        self.warm.start("unattended:serve", names, pipe)
        self.requests = pipe

    def start(self, script, *arguments, fresh=False, unattended=False, launcher=(), **environment):
        argv = [str(self.project / script), *map(str, arguments)]
        environment = {name: str(value) for name, value in environment.items()}
        out, err = (self.logs / f"{next(self.numbers)}.txt" for _ in range(2))
        with out.open("w") as stdout, err.open("w") as stderr:
            if fresh or launcher:
                process = subprocess.Popen(
                    [sys.executable, *launcher, *argv],
                    stdin=subprocess.DEVNULL,
                    stdout=stdout,
                    stderr=stderr,
                    env=os.environ | environment,
                    start_new_session=True,
                    preexec_fn=set_nohup,
                )
                self.processes.append(process)
                return Command(process.pid, process.poll, out, err)
        options = {"output": (out, err), "environment": environment}
        if not (unattended or self.requests):
            child = self.warm.start("harness:run_script", argv, **options)
            return Command(child.pid, lambda: self.warm.wait(0) or child.exit_status, out, err)
        shell = unattended if isinstance(unattended, Shell) else Shell()
        pid, status = out.with_suffix(".pid"), out.with_suffix(".status")
        if self.requests:
            request = (argv, shell, pid, status), (out, err), os.environ | environment, os.getcwd()
            self.requests.write_bytes(pickle.dumps(request))
        else:
            self.warm.start("unattended:keep", argv, shell, pid, status, **options)
        until(lambda: pid.exists() or status.exists())
        assert pid.exists(), err.read_text()
        poll = lambda: int(status.read_text()) if status.exists() else None  # noqa: E731
        return Command(int(pid.read_text()), poll, out, err)

    def on_a_terminal(self, script, *arguments, typed=None, **environment):
        """What a command that succeeds shows on stderr, or with `typed` on the whole terminal."""
        ours, theirs = pty.openpty()
        shell = Shell(dict.fromkeys([2] if typed is None else [0, 1, 2], theirs))
        environment = {"TERM": "xterm", "COLUMNS": "120"} | environment
        command = self.start(script, *arguments, unattended=shell, **environment)
        shown = converse(ours, theirs, typed)
        until(lambda: command.poll() is not None)
        assert command.poll() == 0, shown
        return shown

    def run(self, script, *arguments, status=0, **options):
        return self.start(script, *arguments, **options).wait(status)

    def on_ranks(self, count, *command, status=0, **environment):
        return on_two_ranks(functools.partial(self.start, *command), status, count, **environment)

    def config(self, name):
        shipped = self.project / "configs" / f"{name}.yaml"
        return shipped if shipped.exists() else self.project / f"{name}.yaml"

    def train(self, name, run_dir, *overrides, **options):
        return self.run(
            "train.py", "-c", self.config(name), "--run-dir", run_dir, *overrides, **options
        )

    def start_sweep(self, name, sweep_dir, *arguments, **options):
        """Unattended by default, since a test that watches a sweep often kills it."""
        arguments = ["-c", self.config(name), "--sweep-dir", sweep_dir, *arguments]
        return self.start("sweep.py", *arguments, **{"unattended": True} | options)

    def sweep(self, *arguments, status=0, **options):
        return self.start_sweep(*arguments, **{"unattended": False} | options).wait(status)

    def close(self):
        self.warm.kill_all()
        for process in self.processes:
            process.kill()
            process.wait()


@pytest.fixture
def cli(project, warm, tmp_path_factory):
    commands = Cli(project, warm, tmp_path_factory.mktemp("logs"))
    yield commands
    commands.close()


@pytest.fixture(scope="session")
def reference(project, warm, tmp_path_factory):
    """The toy run, uninterrupted."""
    folder = tmp_path_factory.mktemp("reference")
    Cli(project, warm, folder).train("toy", folder / "run")
    return folder / "run"


HEADER = """\
import os
import numpy as np
import torch
from torch import nn
from conformance import open_loop, zoo
from engine import BatchSource, Config, Run, Select, SupervisedTask, Task
CASES = zoo.CASES | open_loop.CASES
"""


@pytest.fixture
def own(cli):
    """Puts a task in a copy of the project, and returns a function that trains it."""
    cli.project = Path(shutil.copytree(cli.project, "project")).absolute()
    config = "task: own\nloader: {batch_size: 8, num_workers: 0}\ntrain: {epochs: 2}\n"
    (cli.project / "own.yaml").write_text(config + "hardware: {device: cpu, threads: 1}\n")

    def write(code):
        (cli.project / "tasks" / "own.py").write_text(HEADER + textwrap.dedent(code))
        return lambda *overrides, **options: cli.train("own", "run", *overrides, **options)

    return write


@pytest.fixture
def gated(cli):
    """Gives `cli` a project of its own for the gated task, and returns a function that edits it."""
    cli.project = project = Path(shutil.copytree(cli.project, "project")).absolute()
    (project / "gated.yaml").write_text("task: gated\nhardware: {device: cpu}\n")
    (project / "helper.py").write_text("TENS = 1\n")
    (project / "data").mkdir(exist_ok=True)
    (project / "data" / "hundreds.txt").write_text("1")

    def edit(name, old, new):
        assert old in (text := (project / name).read_text())
        (project / name).write_text(text.replace(old, f"{new} "))  # Python's cache goes by the size

    return edit


@pytest.fixture(scope="module")
def once(project, warm, tmp_path_factory):
    """For a module's fixture: commands in a new folder, whose outcome several tests look at."""

    @contextlib.contextmanager
    def commands():
        folder = tmp_path_factory.mktemp("once")
        with contextlib.chdir(folder), pytest.MonkeyPatch.context() as patch:
            patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
            patch.setenv("OMP_NUM_THREADS", "1")
            yield (cli := Cli(project, warm, tmp_path_factory.mktemp("logs")))
            cli.close()

    return commands
