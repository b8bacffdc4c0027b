"""A Hydra application over Lightning's Trainer, with TensorBoard and checkpoints.

It has no progress bar, as we have none outside a terminal.
"""

import json
import time
from pathlib import Path
from typing import Any

import hydra
import lightning
import torch
from hydra.core.hydra_config import HydraConfig
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from omegaconf import DictConfig
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import networks


class Classifier(lightning.LightningModule):
    def __init__(self, hidden: int, lr: float) -> None:
        super().__init__()
        self.model, self.lr = networks.mlp(hidden), lr
        self.first_step = 0.0
        self.epoch_ends: list[float] = []

    def training_step(self, batch: list[Tensor], number: int) -> Tensor:
        loss = nn.functional.cross_entropy(self.model(batch[0]), batch[1])
        self.log("train/loss", loss)
        return loss

    def validation_step(self, batch: list[Tensor], number: int) -> None:
        self.score(batch, "val")

    def test_step(self, batch: list[Tensor], number: int) -> None:
        self.score(batch, "test")

    def score(self, batch: list[Tensor], split: str) -> None:
        outputs = self.model(batch[0])
        self.log(f"{split}/loss", nn.functional.cross_entropy(outputs, batch[1]))
        self.log(f"{split}/accuracy", (outputs.argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), self.lr)

    def on_train_batch_end(self, *arguments: Any) -> None:
        self.first_step = self.first_step or time.time()

    def on_train_epoch_end(self) -> None:
        self.epoch_ends.append(time.time())


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> None:
    out = Path(HydraConfig.get().runtime.output_dir)
    lightning.seed_everything(cfg.seed)
    loaders = {
        split: DataLoader(
            TensorDataset(*tensors),
            cfg.batch_size if split == "train" else cfg.eval_batch_size,
            shuffle=split == "train",
            pin_memory=cfg.device == "cuda",
        )
        for split, tensors in torch.load(cfg.data).items()
    }
    model = Classifier(cfg.model.hidden, cfg.lr)
    trainer = lightning.Trainer(
        accelerator=cfg.device,
        devices=1,
        max_epochs=cfg.epochs,
        logger=TensorBoardLogger(out),
        log_every_n_steps=cfg.log_every_steps,
        callbacks=[ModelCheckpoint(out, monitor="val/accuracy", mode="max", save_last=True)],
        enable_progress_bar=False,
    )
    trainer.fit(model, loaders["train"], loaders["val"])
    steps = trainer.global_step
    tested = trainer.test(model, loaders["test"], ckpt_path="best", verbose=False)
    result = {
        "accuracy": tested[0]["test/accuracy"],
        "steps": steps,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "epoch_ends": model.epoch_ends,
        "first_step": model.first_step,
    }
    (out / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
