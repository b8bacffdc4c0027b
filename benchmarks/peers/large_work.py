"""The transformer and the data of large_models.py, and its peers: `python large_work.py PEER`."""

import json
import os
import resource
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

LAYERS, IS_FROZEN = int(os.environ["LAYERS"]), "FROZEN" in os.environ
EPOCHS, STEPS, BATCH, TOKENS, WIDTH, LR = int(os.environ["EPOCHS"]), 5, 8, 32, 1024, 1e-5


class Encoder(nn.Module):
    """A classifier of token sequences, with 12.6M parameters in each layer."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.head = nn.Embedding(1000, WIDTH), nn.Linear(WIDTH, 2)
        options: Any = {"dropout": 0.0, "batch_first": True, "norm_first": True}
        layers = (
            nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, **options) for _ in range(LAYERS)
        )
        self.blocks = nn.Sequential(*layers)
        self.requires_grad_(not IS_FROZEN).head.requires_grad_(True)

    def forward(self, tokens: Tensor) -> Any:
        return self.head(self.blocks(self.embedding(tokens)).mean(1))


def data() -> dict[str, Any]:
    """The validation samples are among those of training, so that each epoch is a new best."""
    tokens = torch.randint(
        1000, (STEPS * BATCH, TOKENS), generator=torch.Generator().manual_seed(0)
    )
    labels = tokens[:, 0] % 2
    return {"train": TensorDataset(tokens, labels), "val": TensorDataset(tokens[:16], labels[:16])}


class StepLog:
    """Writes when each step of this rank begins, and its peak memory by then."""

    def __init__(self) -> None:
        self.rows: list[tuple[float, int]] = []

    def add(self) -> None:
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        self.rows.append((time.perf_counter(), peak_mb))
        Path(f"steps-{os.environ.get('RANK', 0)}.json").write_text(json.dumps(self.rows))


def plain_loop(fused: bool) -> None:
    """Save the last state after each epoch, and the model if it is the best."""
    sets, model, best = data(), Encoder(), float("inf")
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=fused or None)
    for _ in range(EPOCHS):
        model.train()
        for tokens, labels in DataLoader(sets["train"], BATCH, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(tokens), labels).backward()
            optimizer.step()
        model.eval()
        with torch.no_grad():
            batches = DataLoader(sets["val"], BATCH)
            loss = sum(nn.functional.cross_entropy(model(x), y).item() for x, y in batches)
        torch.save(
            {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "run/last.pt"
        )
        if loss < best:
            best = loss
            torch.save(model.state_dict(), "run/best.pt")


def sharded_loop() -> None:
    from torch.distributed.fsdp import fully_shard

    rank, store = int(os.environ["RANK"]), Path("store").absolute().as_uri()
    torch.distributed.init_process_group("gloo", store, rank=rank, world_size=2)
    model, log = Encoder(), StepLog()
    for unit in [*model.blocks, model]:
        fully_shard(unit)
    optimizer = torch.optim.AdamW(model.parameters(), LR, fused=True)
    for _ in range(EPOCHS):
        for tokens, labels in DataLoader(data()["train"], BATCH):
            log.add()
            optimizer.zero_grad()
            nn.functional.cross_entropy(
                model(tokens.chunk(2)[rank]), labels.chunk(2)[rank]
            ).backward()
            optimizer.step()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    sharded_loop() if sys.argv[1] == "sharded" else plain_loop(fused=sys.argv[1] == "fused")
