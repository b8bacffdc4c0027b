"""A hand-tuned loop with no logging or checkpoints: tuned_loop.py DATA DEVICE EPOCHS SEED OUT.

All data lies on the device and is shuffled once an epoch, so a batch is a view. Adam is fused,
nothing is read back during an epoch, and the garbage collector is off. The benchmark sets the
variables that give it one thread and make glibc keep freed memory.
"""

import gc
import json
import sys
import time
from pathlib import Path

import torch
from torch import nn

import networks

HIDDEN, BATCH_SIZE, LR = 32, 64, 1e-2

path, device, epochs, seed, out = sys.argv[1:]
torch.manual_seed(int(seed))
data = torch.load(path, map_location=device)
model = networks.mlp(HIDDEN).to(device)
parameters = list(model.parameters())
optimizer = torch.optim.Adam(parameters, LR, fused=True)
gc.disable()


@torch.inference_mode()
def accuracy(split: str) -> float:
    inputs, targets = data[split]
    return float((model(inputs).argmax(1) == targets).float().mean())


steps, epoch_ends = 0, []
for _ in range(int(epochs)):
    order = torch.randperm(len(data["train"][1]), device=device)
    for x, y in zip(*(each[order].split(BATCH_SIZE) for each in data["train"]), strict=True):
        for parameter in parameters:  # faster than zero_grad()
            parameter.grad = None
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
        steps += 1
    accuracy("val")
    epoch_ends.append(time.time())
result = {
    "accuracy": accuracy("test"),
    "steps": steps,
    "parameters": sum(parameter.numel() for parameter in model.parameters()),
    "epoch_ends": epoch_ends,
}
Path(out).mkdir()
Path(out, "result.json").write_text(json.dumps(result))
