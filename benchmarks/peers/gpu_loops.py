"""gpu_speed.py's peers: python gpu_loops.py plain|lightning WORK DEVICE OUT

Both validate, log to TensorBoard and save the last and the best model in each epoch. They have
pinned memory, channels-last and cuDNN's search, as we do. Neither needs Hydra.
"""

import json
import math
import sys
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter

from gpu_work import WORKS

side, name, device, out = sys.argv[1:]
work, epoch_ends = WORKS[device][name], list[float]()
torch.manual_seed(0)
torch.backends.cudnn.benchmark = True
loaders = {
    split: DataLoader(data, work.batch_size, split == "train", pin_memory=device == "cuda")
    for split, data in work.data().items()
}
model = work.network().to(memory_format=torch.channels_last)


def loss_of(batch: list[Tensor]) -> Tensor:
    images, labels = (each.to(device, non_blocking=True) for each in batch)
    return nn.functional.cross_entropy(model(images / 255), labels)


def plain() -> int:
    optimizer = torch.optim.Adam(model.to(device).parameters(), 1e-3)
    best, step = math.inf, 0
    with SummaryWriter(out) as writer:
        for _ in range(work.epochs):
            model.train()
            for batch in loaders["train"]:
                optimizer.zero_grad()
                with torch.autocast(device, torch.bfloat16, enabled=work.bf16):
                    loss = loss_of(batch)
                loss.backward()
                optimizer.step()
                step += 1
                if step % 100 == 0:
                    writer.add_scalar("train/loss", loss.item(), step)
            model.eval()
            with torch.no_grad():
                score = torch.stack([loss_of(batch) for batch in loaders["val"]]).mean().item()
            writer.add_scalar("val/loss", score, step)
            epoch_ends.append(time.time())
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            torch.save(state, Path(out, "last.pt"))
            if score < best:
                best = score
                torch.save(model.state_dict(), Path(out, "best.pt"))
    return step


def with_lightning() -> int:
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import TensorBoardLogger

    class Classifier(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def training_step(self, batch: list[Tensor], number: int) -> Tensor:
            self.log("train/loss", loss := loss_of(batch))
            return loss

        def validation_step(self, batch: list[Tensor], number: int) -> None:
            self.log("val/loss", loss_of(batch))

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return torch.optim.Adam(self.parameters(), 1e-3)

        def on_train_epoch_end(self) -> None:
            float(self.trainer.callback_metrics["val/loss"])  # waits for the device
            epoch_ends.append(time.time())

    trainer = lightning.Trainer(
        accelerator=device,
        devices=1,
        precision="bf16-mixed" if work.bf16 else "32-true",
        max_epochs=work.epochs,
        logger=TensorBoardLogger(out),
        log_every_n_steps=100,
        callbacks=[
            ModelCheckpoint(out, "last"),
            ModelCheckpoint(out, "best", monitor="val/loss", save_weights_only=True),
        ],
        enable_progress_bar=False,
    )
    trainer.fit(Classifier(), loaders["train"], loaders["val"])
    return trainer.global_step


result = {
    "steps": {"plain": plain, "lightning": with_lightning}[side](),
    "parameters": sum(parameter.numel() for parameter in model.parameters()),
    "epoch_ends": epoch_ends,
}
Path(out, "result.json").write_text(json.dumps(result))
