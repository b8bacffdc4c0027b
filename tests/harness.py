"""Running a generated project's commands as real processes."""

import compileall
import contextlib
import csv
import json
import os
import pty
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import tarfile
import textwrap
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

import holding

ROOT = Path(__file__).resolve().parents[1]
TEMPLATE = ROOT / "{{cookiecutter.project_slug}}"

TOY = """\
task: toy
loader: {batch_size: 8, num_workers: 0}
optim: {lr: 0.02, l2: 1e-3}
schedule: {name: cosine, warmup_epochs: 1}
train: {epochs: 4, accumulate: 2, log_every_steps: 2}
hardware: {device: cpu, threads: 1}
"""
TOY_STEPS = 5  # in an epoch: 70 samples are 9 batches, taken two at a time
FINGERPRINT_READS = 16  # training samples that each start reads, to recognise the data


def generate(folder, *answers):
    command = [sys.executable, "-m", "cookiecutter", ROOT, "--no-input", "-o", folder, *answers]
    return subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL)


def project_with_test_tasks(folder):
    generate(folder, "project_slug=project", "tasks=all").check_returncode()
    project = Path(folder) / "project"
    for task in (ROOT / "tests" / "fixture_tasks").glob("*.py"):
        shutil.copy(task, project / "tasks")
    (project / "toy.yaml").write_text(TOY)
    for name in ("probe", "shops"):
        (project / f"{name}.yaml").write_text(f"task: {name}\nhardware: {{device: cpu}}\n")
    compileall.compile_dir(project, quiet=1)  # once, even under PYTHONDONTWRITEBYTECODE
    return project


def released_project(folder, commit="c13cf92"):
    """A release's project, with its folders in runs/. By default it is the first."""
    with tarfile.open(ROOT / "tests" / "releases" / f"{commit}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    project = Path(folder) / "project"
    for part in ("engine", "tasks"):
        compileall.compile_dir(project / part, quiet=1)
    return project


def users_environment():
    """Ours, without what make and pytest have put there."""
    ours = ("MAKE", "PYTEST", "PYTHONDONTWRITEBYTECODE")
    return {name: value for name, value in os.environ.items() if not name.startswith(ours)}


def switch_to(project):
    """Import `engine` and `tasks` from this project from now on."""
    if Path(sys.modules["engine"].__file__).parents[1] != Path(project):
        for name in [name for name in sys.modules if name.partition(".")[0] in ("engine", "tasks")]:
            del sys.modules[name]
    sys.path[:] = [project, *(p for p in sys.path if p != str(TEMPLATE))]


def set_nohup(nohup=False):
    """In a new process, which would otherwise ignore SIGHUP if the suite runs under nohup."""
    if nohup or signal.getsignal(signal.SIGHUP) == signal.SIG_IGN:
        signal.signal(signal.SIGHUP, signal.SIG_IGN if nohup else signal.SIG_DFL)


def run_script(argv, nohup=False):
    """In a fork of the warm process."""
    set_nohup(nohup)
    holding.install()
    switch_to(os.path.dirname(argv[0]))
    sys.argv[:] = argv
    runpy.run_path(argv[0], run_name="__main__")


@dataclass
class Command:
    pid: int
    poll: object
    out_file: Path
    err_file: Path

    @property
    def out(self):
        return self.out_file.read_text()

    @property
    def err(self):
        return self.err_file.read_text()

    @property
    def result(self):
        return json.loads(self.out)

    def wait(self, status=0, seconds=180):
        until(lambda: self.poll() is not None, seconds)
        assert self.poll() == status, f"exit status {self.poll()}\n{self.err}"
        return self

    def until_held(self, file="held"):
        """See holding.py."""
        until(lambda: Path(file).exists() or self.poll() is not None)
        assert self.poll() is None, self.err
        return self

    def descendants(self):
        return psutil.Process(self.pid).children(recursive=True)


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.01)
    return value


@contextlib.contextmanager
def reserved_port():
    """It refuses connections until a server takes it, and is given to nobody else meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def on_two_ranks(start, status=0, count=2, **environment):
    """Start the ranks as a Slurm job's are, which spares an import of torch, and wait for all."""
    Path("store").unlink(missing_ok=True)
    environment |= {"WORLD_SIZE": count, "ENGINE_RANKS_FILE": "store", "GLOO_SOCKET_IFNAME": "lo"}
    ranks = [start(RANK=number, LOCAL_RANK=number, **environment) for number in range(count)]
    return [rank.wait(status) for rank in ranks][0]


def alive(process):
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def record(run):
    return json.loads((run / "run.json").read_text())


def history(run):
    """metrics.jsonl without the timings."""
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [
        {key: value for key, value in row.items() if not key.startswith("time/")} for row in rows
    ]


def results(sweep, name="results.csv"):
    with (sweep / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def table(command):
    """The CSV on its stdout."""
    return list(csv.DictReader(command.out.splitlines()))


def config_of(name, *overrides):
    """A shipped config, for tests that call the task's code directly."""
    from engine.config.layers import read_layers
    from engine.config.load import parse
    from engine.task.discovery import load_config

    return load_config(parse(read_layers(TEMPLATE / "configs" / f"{name}.yaml", overrides)[0]))


def real_data(name):
    import pytest

    if not (path := Path(os.environ.get("REAL_DATA", "/nowhere"), name)).exists():
        pytest.skip(f"REAL_DATA names no folder with {name}")
    return path


def weights(run, name="last.pt"):
    import torch

    return torch.load(run / name)["model"]


def assert_same_run(one, two, new_metrics=()):
    import torch

    def measured(run):
        rows = [*history(run), record(run)["metrics"]]
        return [{k: v for k, v in row.items() if k not in new_metrics} for row in rows]

    for name in ("last.pt", "best.pt"):
        torch.testing.assert_close(weights(one, name), weights(two, name), rtol=0, atol=0)
    assert measured(one) == measured(two)


def write_mnist_pngs(root):
    names = "zero one two three four five six seven eight nine".split()  # noqa: SIM905
    table = np.loadtxt(
        Path(os.environ["REAL_DATA"]) / "mnist_5k.csv.gz", delimiter=",", dtype=np.uint8
    )
    for index, row in enumerate(table):
        (root / names[row[-1]]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(row[:-1].reshape(28, 28)).save(root / names[row[-1]] / f"{index}.png")


def on_a_terminal(*arguments, typed=None, **environment):
    """What a command that succeeds shows on stderr, or with `typed` input on the whole terminal."""
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"} | environment
    command = [sys.executable, *arguments]
    others = subprocess.DEVNULL if typed is None else theirs
    process = subprocess.Popen(command, stdin=others, stdout=others, stderr=theirs, env=environment)
    shown = converse(ours, theirs, typed)
    assert process.wait() == 0, shown
    return shown


def converse(ours, theirs, typed):
    """Type into a terminal, and return what it has shown by the time its command lets go of it."""
    os.write(ours, (typed or "").encode())
    os.close(theirs)
    shown = b""
    with contextlib.suppress(OSError):  # how a pty says that its other end has closed
        while chunk := os.read(ours, 4096):
            shown += chunk
    os.close(ours)
    return shown.decode()


def write_idx_files(folder, images, labels, is_test):
    """MNIST's own files, as torchvision leaves them after a download."""
    folder.mkdir(parents=True)
    for kind, array in (("images-idx3", images), ("labels-idx1", labels)):
        for name, part in (("train", np.delete(array, is_test, 0)), ("t10k", array[is_test])):
            header = np.array([0x800 + part.ndim, *part.shape], ">i4").tobytes()
            (folder / f"{name}-{kind}-ubyte").write_bytes(header + part.astype("u1").tobytes())


def like(case, body=""):
    """The source of a task that is a case of the zoo, with further lines in its class."""
    lines = textwrap.indent(textwrap.dedent(body), "    ")
    return f"class Own(CASES[{case!r}], SupervisedTask):\n    config: Config\n{lines}"


def assert_refused_before_training(done, message):
    assert message in done.err and "Traceback" not in done.err and not Path("run").exists()


def edit_starter(cli, old, new):
    """Have `cli` use a copy of the project, with one change to the starter task."""
    cli.project = Path(shutil.copytree(cli.project, "project")).absolute()
    task = cli.project / "tasks" / "starter.py"
    assert old in task.read_text()
    task.write_text(task.read_text().replace(old, new))


def open_gates(*gates):
    for gate in gates:
        Path(f"open-{gate}").touch()


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def commit(project):
    """Commit all of a project, and return the commit."""
    git = ["git", "-C", project, "-c", "user.name=t", "-c", "user.email=t@example.org"]
    for arguments in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "-"]):
        subprocess.run([*git, *arguments], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()
