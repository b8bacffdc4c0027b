"""The least that a grid can take: bare_grid.py DATA DEVICE SEED OUT RATES WIDTHS DEPTHS.

Two reused workers train and validate the networks of plain_loop.py, the largest first. They have
our channels-last tensors and fused Adam, and no isolation, checks, logs or checkpoints.
"""

import gc
import itertools
import json
import multiprocessing
import sys
from pathlib import Path

import torch
import torch._dynamo  # The optimizers need it, and the workers are to import nothing.
from torch import nn

import networks

EPOCHS, BATCH_SIZE, DROPOUT = 10, 64, 0.1

path, device, seed, out, *space = sys.argv[1:]


def train(point: tuple[str, ...]) -> None:
    lr, hidden, layers = float(point[0]), int(point[1]), int(point[2])
    torch.manual_seed(int(seed))
    data = torch.load(path, map_location=device)
    model = networks.cnn(hidden, layers, DROPOUT, data["train"][0].shape[-1])
    model.to(device).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters(), lr, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)

    @torch.inference_mode()
    def accuracy(split: str) -> float:
        inputs, targets = data[split]
        return float((model.eval()(inputs).argmax(1) == targets).float().mean())

    steps = 0
    for _ in range(EPOCHS):
        model.train()
        order = torch.randperm(len(data["train"][1]), device=device)
        for x, y in zip(*(each[order].split(BATCH_SIZE) for each in data["train"]), strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
            steps += 1
        schedule.step()
        accuracy("val")
    parameters = sum(each.numel() for each in model.parameters())
    result = {"accuracy": accuracy("test"), "steps": steps, "parameters": parameters}
    (folder := Path(out, "-".join(point))).mkdir(parents=True)
    (folder / "result.json").write_text(json.dumps(result))


gc.freeze()
points = list(itertools.product(*(each.split(",") for each in space)))
points.sort(key=lambda point: -int(point[1]) * int(point[2]))
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(train, points, chunksize=1)
