"""Peak memory of evaluate.py and predict.py over a few batches and over thousands."""

import os
from pathlib import Path

from PIL import Image

from scratch import in_project, start, timed


def peak_mb(*arguments: object) -> float:
    _, status, usage = os.wait4(start(*arguments).pid, 0)
    assert status == 0, Path("stderr.txt").read_text()
    return usage.ru_maxrss / 1024


with in_project():
    timed("train.py", "-c", "configs/image.yaml", "--run-dir", "image", "loader.eval_batch_size=8")
    for batches in (50, 5000):
        run = f"toy-{batches}"
        sizes = [f"data.test={8 * batches}", "model.hidden=8192", "train.epochs=1"]
        timed("train.py", "-c", "toy.yaml", "--run-dir", run, *sizes)
        (folder := Path(f"images-{batches}")).mkdir()
        for index in range(8 * batches):
            Image.new("L", (8, 8), index % 256).save(folder / f"{index}.png")
        evaluating, predicting = peak_mb("evaluate.py", run), peak_mb("predict.py", "image", folder)
        print(f"{batches} batches: evaluate {evaluating:.0f} MiB, predict {predicting:.0f} MiB")
