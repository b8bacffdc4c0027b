"""The textbook training loop, fed the engine's batches and seeds. It shares no code with it."""

import hashlib
import random

import numpy as np
import torch

EPOCHS, BATCH, LR, MOMENTUM, DECAY = 3, 8, 0.05, 0.9, 0.01


def train(case, cut=lambda step: 1):
    """Return the weights, and each epoch's metrics. `cut` gives a step's number of pieces."""
    torch.set_num_threads(1)  # as in the runs: the count changes how sums round
    seed("data")
    data = case.load_data()
    seed("model")
    model, step, history = case.build_model(), 0, []
    case.before_training(model)
    optimizer = torch.optim.SGD(model.parameters(), LR, MOMENTUM, weight_decay=DECAY)
    for epoch in range(EPOCHS):
        case.start_epoch(model.train())
        order = torch.randperm(len(data["train"]), generator=generator("order", epoch))
        for rows in order.split(BATCH):
            pieces = [batch(case, data, "train", epoch, p.tolist()) for p in rows.chunk(cut(step))]
            seed("step", step, 0)
            optimizer.zero_grad()
            for inputs, targets in pieces:
                (mean_loss(case, case.forward(model, inputs), targets) / len(pieces)).backward()
            optimizer.step()
            step += 1
        history.append(validate(case, model.eval(), data))
    case.start_epoch(model.train())
    return model.state_dict(), history


@torch.no_grad()
def validate(case, model, data):
    losses, counts, hits = [], [], []
    for rows in torch.arange(len(data["val"])).split(BATCH):
        inputs, targets = batch(case, data, "val", 0, rows.tolist())
        seed("val", *rows[:1][rows[:1] > 0].tolist())
        outputs = case.forward(model, inputs)
        losses.append(mean_loss(case, outputs, targets).nan_to_num().item())
        counts.append(float(case.weight_of(targets)))
        hits.append(case.measure(outputs, targets)["accuracy"])
    accuracy = torch.cat(hits).double().mean().item()
    return {"val/loss": np.average(losses, weights=counts), "val/accuracy": accuracy}


def mean_loss(case, outputs, targets):
    loss = case.loss(outputs, targets)
    return loss.sum() / case.weight_of(targets) if loss.dim() else loss


def batch(case, data, split, epoch, rows):
    samples = []
    for row in rows:
        seed(split, epoch, row)
        samples.append(data[split][row])
    return getattr(case, "collate", torch.utils.data.default_collate)(samples)


def derived(*position):
    """The engine's seeds are hashes of the run's seed, which is 0 here, and of a position."""
    return int.from_bytes(hashlib.blake2b(repr((0, *position)).encode(), digest_size=8).digest())


def generator(*position):
    return torch.Generator().manual_seed(derived(*position))


def seed(*position):
    random.seed(derived(*position))
    np.random.seed(derived(*position) >> 32)
    torch.default_generator.manual_seed(derived(*position))  # far quicker than torch.manual_seed
