"""A general task that scores at once, or misbehaves as told."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

from engine import Config, Section, Select, Task

if os.environ.get("PROBE_IMPORT") == "threads":
    torch.set_num_threads(2)
    torch.ones(1000, 1000).sum()

trials_served = []


class Probe(Section):
    do: str = "ok"
    x: float = 0.0
    y: int = 0
    seconds: float = 0.0
    epochs: int = 3
    marks: Path | None = None


class ProbeConfig(Config):
    probe: Probe = Probe()
    select: Select = Select(metric="val/loss")


def sleeper(**options):
    return subprocess.Popen([sys.executable, "-c", "import time; time.sleep(120)"], **options).pid


class ProbeTask(Task):
    config: ProbeConfig

    def prepare(self):
        marks = self.config.probe.marks
        if marks:
            with marks.open("a") as file:
                print(os.getpid(), file=file)

    def fit(self, run):
        probe = self.config.probe
        trials_served.append(1)
        facts = {"served": len(trials_served), "group": os.getpgrp(), "parent": os.getppid()}
        facts |= {"threads": torch.get_num_threads(), "started": time.time()}
        facts["mask"] = os.environ.get("CUDA_VISIBLE_DEVICES")
        with (run.dir / "attempts").open("a") as file:
            print(json.dumps(facts), file=file)
        self.misbehave(probe.do, run.dir)
        loss = float("nan") if probe.do == "nan" else (probe.x - 0.3) ** 2 + self.config.seed / 100
        for step in range(1, probe.epochs + 1):
            run.log({"val/loss": loss + 1 / step}, step)
            time.sleep(probe.seconds)
        (run.dir / "ended").write_text(str(time.time()))
        return {"val/loss": loss, "test/loss": -loss, "trees": 17}

    def misbehave(self, do, folder):
        if do in ("daemon", "deaf"):
            (folder / "helpers").write_text(f"{sleeper()} {sleeper(start_new_session=True)}")
        if do == "raise" or (
            do == "flaky" and len((folder / "attempts").read_text().splitlines()) < 2
        ):
            raise ValueError("boom <script>document.title='owned'</script>")
        if do == "segfault":
            ctypes.string_at(0)
        if do in ("exit", "daemon"):
            os._exit(0)
        if do == "thread":
            threading.Timer(0.5, (folder / "saved").touch).start()
            ThreadPoolExecutor(1).submit(print)
        if do == "linger":
            threading.Timer(100, print).start()
        if do == "wipe":
            shutil.rmtree(folder)
        if do == "scribble":
            (folder / "run.json").write_text("mine")
        if do == "sys_exit":
            sys.exit(3)
        if do == "deaf":
            for signum in (signal.SIGTERM, signal.SIGINT):
                signal.signal(signum, signal.SIG_IGN)
            (folder / "deaf").touch()
        if do == "leak":
            trials_served.append(b"x" * 100 * 2**20)
        if do == "hog":
            trials_served.append(b"x" * 1200 * 2**20)
        while do == "flood":
            print("x" * 10_000)
        if do in ("hang", "deaf", "hog"):
            time.sleep(120)
