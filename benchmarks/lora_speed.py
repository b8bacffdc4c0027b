"""The LoRA recipe beside Hugging Face's Trainer, as whole commands taking turns.

Both train the same adapter on the same batches, and validate and save after each epoch. Their
validation losses show that they have done the same work.
"""

import itertools
import json
import os
import sys
import time
from pathlib import Path

import torch

from comparison import in_turn, show, spread
from scratch import PEERS, in_project, start, timed

MODEL, TRAIN, VAL, BATCH, EPOCHS = "HuggingFaceTB/SmolLM2-135M-Instruct", 96, 16, 8, 2
OURS = ["train.py", "-c", "recipes/lora.yaml", "data.path=pairs.jsonl", f"model.name={MODEL}"]
OURS += [f"loader.batch_size={BATCH}", "schedule={name: constant, warmup_steps: 0}"]


def write_job() -> None:
    from engine.training.data.seeding import derive
    from recipes.lora import bookings

    pairs = itertools.islice(dict(bookings()).items(), TRAIN + VAL)
    rows = [
        {"input": text, "output": output, "split": "train" if n < TRAIN else "val"}
        for n, (text, output) in enumerate(pairs)
    ]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)))
    generators = [torch.Generator().manual_seed(derive(0, "order", n)) for n in range(EPOCHS)]
    orders = [torch.randperm(TRAIN, generator=each).tolist() for each in generators]
    job = {"model": MODEL, "rows": rows, "orders": orders, "batch_size": BATCH}
    Path("job.json").write_text(json.dumps(job | {"seed": derive(0, "model")}))


def measured(*arguments: object) -> tuple[float, float, float]:
    """Return a command's seconds, the peak MiB of its largest process, and its validation loss."""
    started = time.perf_counter()
    _, status, usage = os.wait4(start(*arguments).pid, 0)
    seconds = time.perf_counter() - started
    if status:
        sys.exit(Path("stderr.txt").read_text())
    result = json.loads(Path("stdout.txt").read_text().splitlines()[-1])
    return seconds, usage.ru_maxrss / 1024, result["metrics"]["val/loss"]


os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
with in_project():
    sys.path.insert(0, os.getcwd())
    write_job()
    timed(*OURS, "train.epochs=0", "--run-dir", "download")
    results = in_turn(
        {
            "ours": lambda n: measured(*OURS, f"train.epochs={EPOCHS}", "--run-dir", f"ours-{n}"),
            "Trainer": lambda n: measured(PEERS / "hf_trainer.py", f"trainer-{n}"),
        }
    )
times = {side: [seconds for seconds, _, _ in runs] for side, runs in results.items()}
show(f"LoRA on {MODEL}, {EPOCHS * TRAIN // BATCH} steps (s)", times, targets={"Trainer": 1})
for side, runs in results.items():
    _, peaks, losses = zip(*runs, strict=True)
    print(f"  {side}: a peak of {spread(peaks, '.0f')} MiB, val/loss {spread(losses, '.4f')}")
