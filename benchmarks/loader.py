"""`loader.num_workers: auto` beside fixed counts, on uncached JPEGs and data that waits on I/O.

Each figure is the median time of the epochs after the first, over three runs in rotating order.
`auto` measures anew in each run.
"""

import json
import os
import statistics
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from PIL import Image

from scratch import harness, in_project, timed

JPEG = [
    "configs/image.yaml",
    "data={name: folder, path: photos, cache: false, augment: {rotate: 10}}",
]
CASES = {
    "jpeg": ([*JPEG], [0, 1, 2]),
    "jpeg-1-thread": ([*JPEG, "hardware.threads=1"], [0, 1, 2]),
    "waiting": (
        [
            "toy.yaml",
            "data={train: 2048, wait: 0.002}",
            "loader.batch_size=16",
            "model.hidden=16384",
        ],
        [0, 2, 4, 8, 16],
    ),
}


def write_photos() -> None:
    rng = np.random.default_rng(0)
    for index in range(800):
        coarse = Image.fromarray(rng.integers(0, 255, (48, 64, 3), dtype=np.uint8))
        (folder := Path("photos", str(index % 4))).mkdir(parents=True, exist_ok=True)
        coarse.resize((500, 375), Image.Resampling.BICUBIC).save(
            folder / f"{index}.jpg", quality=90
        )


def compare(name: str, arguments: list[str], counts: list[int]) -> None:
    seconds, chosen = defaultdict[int | str, list[float]](list), []
    options: list[int | str] = [*counts, "auto"]
    for repeat in range(3):
        for workers in options[repeat:] + options[:repeat]:
            run = Path(f"{name}-{workers}-{repeat}")
            os.environ["XDG_CACHE_HOME"] = f"{run.absolute()}-cache"
            epochs = 2 if (name, workers) == ("waiting", 0) else 4
            overrides = [f"loader.num_workers={workers}", f"train.epochs={epochs}"]
            timed("train.py", "--run-dir", run, "-c", *arguments, *overrides)
            rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
            times = [row["time/epoch_seconds"] for row in rows if "time/epoch_seconds" in row]
            seconds[workers] += times[1:]
            chosen += [harness.record(run)["resolved"]["num_workers"]] * (workers == "auto")
    medians = {workers: statistics.median(seconds[workers]) for workers in options}
    table = ", ".join(f"{workers}: {value:.2f} s" for workers, value in medians.items())
    ratio = medians["auto"] / min(medians[count] for count in counts)
    print(f"{name}: {table}. auto chose {chosen}: {ratio - 1:+.0%} on the best", flush=True)


with in_project():
    write_photos()
    for case in sys.argv[1:] or CASES:
        compare(case, *CASES[case])
