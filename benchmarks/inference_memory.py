"""Peak memory of evaluate.py and predict.py over a few batches and over many."""

import os
from pathlib import Path

from PIL import Image

from scratch import in_project, start, timed

# The manual's task for IoU, on masks of 512x512 pixels that are made as they are read.
LARGE_MASKS = """
class Generated(list):
    def __getitem__(self, index):
        return (image := torch.randn(CLASSES, 512, 512)), image.argmax(0)


class LargeMasks(Masks):
    def load_data(self):
        return {"train": Generated(range(8)), "test": Generated(range(self.config.seed))}
"""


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

    example = Path("docs/tasks.md").read_text().partition("# tasks/masks.py")[2].partition("```")[0]
    Path("tasks/masks.py").write_text(example + LARGE_MASKS)
    Path("masks.yaml").write_text("task: masks\nloader: {batch_size: 8, num_workers: 0}\n")
    for count in (40, 400, 1600):  # the seed doubles as the number of masks
        timed("train.py", "-c", "masks.yaml", "--run-dir", count, f"seed={count}", "train.epochs=1")
        print(f"IoU of {count} masks: evaluate {peak_mb('evaluate.py', count):.0f} MiB")
