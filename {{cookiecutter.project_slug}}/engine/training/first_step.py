"""doctor.py -c: whether a config gets as far as its first step."""

import time
from typing import Any

import torch

from engine.config.layers import Layer
from engine.hardware import budget
from engine.training import memory
from engine.training.batches import Reader, training_tickets
from engine.training.model import check_new_model, new_model
from engine.training.placement import occupy, place
from engine.training.preparation import prepare
from engine.training.step import Stepper
from engine.training.supervised import SupervisedTask
from engine.training.task import load_task


@memory.explained()
def try_step(layers: list[Layer]) -> dict[str, Any]:
    """Load the data and take one real optimizer step, on one device and without writing."""
    task = load_task(layers)
    config = task.config
    prepare(task)
    if not isinstance(task, SupervisedTask):
        return {"data": "prepared", "step": "not tried: the task trains in its own way"}
    placement = place(config.hardware)
    device = occupy(placement, config) if placement.ranks == 1 else torch.device(placement.device)
    reader = Reader(task)
    model, _ = new_model(reader, None, None)
    check_new_model(reader, model, device, None)
    stepper = Stepper(task, model, device, "single")
    started = time.perf_counter()
    if reader.source:
        reader.source.start(stepper.model)
        batch = reader.from_source(0, device)
    else:
        ticket = training_tickets(config, reader.size("train"), 0)[0]
        share = ticket.indices[: max(2, len(ticket.indices) // placement.devices)]
        batch = reader[ticket._replace(indices=share, total=len(share))]
    loss, _ = stepper.step([batch], 0, config.optim.lr)
    report = {
        "data": str(reader),
        "placement": str(placement),
        "first step": f"loss {loss.item():.4g} in {time.perf_counter() - started:.2f} s",
        "peak RAM": f"{budget.peak_memory_mb():,.0f} MiB",
    }
    if device.type == "cuda":
        report["peak GPU memory"] = f"{torch.cuda.max_memory_reserved() // budget.MB:,} MiB"
    return report
