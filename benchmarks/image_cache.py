"""The image task with its cache and without: an epoch on JPEG files, and a start on 100,000 files.

An epoch is timed with its validation and its checkpoints, as the time between two epochs' lines in
the log. Each figure is a run's median over the epochs after the first.
"""

import io
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from comparison import in_turn, show, spread
from scratch import harness, in_project, parse_arguments, timed

CACHES = {"with the cache": "true", "without": "false"}
LOAD = """
import time
from pathlib import Path
from tasks.image.config import Folder, ImageConfig
from tasks.image.task import ImageTask
task = ImageTask(ImageConfig(task="image", data=Folder(path=Path({!r}))))
for hook in (task.prepare, task.load_data):
    started = time.perf_counter()
    hook()
    print(time.perf_counter() - started)
"""
NETWORK_ALONE = """
import time, torch
from engine.hardware import budget
from tasks.image.config import Cnn
from tasks.image.models import small_cnn
budget.reuse_freed_memory()
model = small_cnn(Cnn(), 3, 64, 4).to(memory_format=torch.channels_last)
images = torch.rand(64, 3, 64, 64).contiguous(memory_format=torch.channels_last)
optimizer, labels = torch.optim.Adam(model.parameters(), fused=True), torch.arange(64) % 4
for epoch in range(6):
    started = time.perf_counter()
    for step in range(10):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model.train()(images), labels).backward()
        optimizer.step()
    with torch.no_grad():
        model.eval()(images), model(images[:16])
    print(time.perf_counter() - started)
"""


def write_photos(root: Path, count: int, size: tuple[int, int]) -> Path:
    """Write JPEG files in four classes. Past the first 800 they repeat."""
    rng, photos = np.random.default_rng(0), []
    for _ in range(min(count, 800)):
        coarse = Image.fromarray(rng.integers(0, 255, (48, 64, 3), dtype=np.uint8))
        coarse.resize(size, Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG", quality=90)
        photos.append(file.getvalue())
    for index in range(count):
        (folder := root / str(index % 4)).mkdir(parents=True, exist_ok=True)
        (folder / f"{index}.jpg").write_bytes(photos[index % 800])
    return root.absolute()


def epoch() -> None:
    photos = write_photos(Path("photos"), 800, (500, 375))

    def train(side: str, repeat: int) -> float:
        command = [sys.executable, "train.py", "-c", "configs/image.yaml", "train.epochs=6"]
        command += ["data.name=folder", f"data.path={photos}", f"data.cache={CACHES[side]}"]
        command += ["--run-dir", f"{side}-{repeat}"]
        with subprocess.Popen(
            command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        ) as process:
            ends = [time.perf_counter() for line in process.stderr or () if b"val/loss" in line]
        assert process.returncode == 0 and len(ends) == 7  # the last line has the final metrics
        return statistics.median(b - a for a, b in itertools.pairwise(ends[:6]))

    def network_alone(repeat: int) -> float:
        timed("-c", NETWORK_ALONE)
        return statistics.median(map(float, Path("stdout.txt").read_text().split()[1:]))

    sides: dict[str, Callable[[int], float]] = {side: partial(train, side) for side in CACHES}
    seconds = in_turn({**sides, "the network alone": network_alone})
    show("Seconds for an epoch on 800 files of 500x375", seconds)
    for repeat in range(3):
        ours, theirs = (harness.weights(Path(f"{side}-{repeat}")) for side in CACHES)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    print("  The weights are identical.")


def start() -> None:
    code = LOAD.format(str(write_photos(Path("many"), 100_000, (64, 48))))

    def load() -> list[float]:
        timed("-c", code)
        return [float(line) for line in Path("stdout.txt").read_text().split()]

    print(f"Checking and caching 100,000 files of 64x48, once: {load()[0]:.3g} s")
    found = [load() for _ in range(3)]
    print(f"A later start: {spread(list(map(sum, found)))} s")
    print(f"In a trial: {spread([each[1] for each in found])} s")


parts = parse_arguments(__doc__, epoch, start).parts
with in_project():
    for part in parts:
        part()
