"""Kill a run with SIGKILL at 100 seeded random moments, and compare it with one left in peace.

The image task, with dropout, augmentation, BatchNorm, a cosine schedule and accumulation. Much of
its time goes into writing checkpoints, so kills also land inside those writes.
"""

import random
import sys
import time
from pathlib import Path

from scratch import harness, in_project, start, timed

KILLS = 100
COMMAND = [
    *("train.py", "-c", "configs/image.yaml", "data.augment={rotate: 10, shift: 0.1}"),
    "train={epochs: 400, accumulate: 2, checkpoint_every_steps: 3, log_every_steps: 4}",
    *("model.hidden=16", "optim.l2=1e-4", "hardware.threads=1"),
]

with in_project():
    timed(*COMMAND, "--run-dir", "whole")
    rng, run, torn_writes, moments = random.Random(0), Path("killed"), 0, set()
    for kill in range(KILLS):
        process = start(*COMMAND, "--run-dir", run, f"loader.num_workers={kill % 3}")
        # Most of a start goes into importing torch, where a kill proves nothing.
        sign = "Training in" if kill % 10 == 0 else "epoch "
        harness.until(lambda sign=sign: sign in Path("stderr.txt").read_text())
        time.sleep(rng.uniform(0, 0.4))
        process.kill()
        if process.wait() != -9:
            sys.exit(f"The run ended by itself after {kill} kills.")
        torn_writes += any(run.glob(".*.partial"))
        moments.add((run / "metrics.jsonl").stat().st_size if kill else 0)
    timed(*COMMAND, "--run-dir", run)
    harness.assert_same_run(run, Path("whole"))
    print(f"{KILLS} kills at {len(moments)} points of the history, {torn_writes} inside a write:")
    print("last.pt's and best.pt's weights, the history and the final metrics are bit-identical.")
