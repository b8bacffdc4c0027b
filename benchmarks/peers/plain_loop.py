"""A Hydra application over the loop of PyTorch's tutorials, with TensorBoard and checkpoints."""

import json
import math
import time
from pathlib import Path
from typing import Any

import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.tensorboard import SummaryWriter

import networks


@torch.no_grad()
def evaluate(model: nn.Module, loader: DataLoader[Any], device: str) -> tuple[float, float]:
    model.eval()
    loss, right, samples = 0.0, 0, 0
    for x, y in loader:
        x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
        outputs = model(x)
        loss += nn.functional.cross_entropy(outputs, y, reduction="sum").item()
        right += (outputs.argmax(1) == y).sum().item()
        samples += len(y)
    return loss / samples, right / samples


@hydra.main(config_path=".", config_name="config", version_base="1.3")
def main(cfg: DictConfig) -> None:
    out, device = Path(HydraConfig.get().runtime.output_dir), cfg.device
    torch.manual_seed(cfg.seed)
    data = torch.load(cfg.data)
    loaders = {
        split: DataLoader(
            TensorDataset(*tensors), cfg.batch_size, split == "train", pin_memory=device == "cuda"
        )
        for split, tensors in data.items()
    }
    side = data["train"][0].shape[-1]
    model = networks.cnn(cfg.model.hidden, cfg.model.layers, cfg.model.dropout, side).to(device)
    optimizer = torch.optim.Adam(model.parameters(), cfg.lr)
    warmup = len(loaders["train"])

    def factor(step: int) -> float:
        if step < warmup:
            return (step + 1) / warmup
        return (1 + math.cos(math.pi * (step - warmup) / (warmup * (cfg.epochs - 1)))) / 2

    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    best, step, epoch_ends = -1.0, 0, []
    with SummaryWriter(out / "tensorboard") as writer:
        for epoch in range(cfg.epochs):
            model.train()
            for x, y in loaders["train"]:
                x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
                optimizer.zero_grad()
                loss = nn.functional.cross_entropy(model(x), y)
                loss.backward()
                optimizer.step()
                scheduler.step()
                step += 1
                if step % cfg.log_every_steps == 0:
                    writer.add_scalar("train/loss", loss.item(), step)
            val_loss, accuracy = evaluate(model, loaders["val"], device)
            writer.add_scalar("val/loss", val_loss, step)
            writer.add_scalar("val/accuracy", accuracy, step)
            epoch_ends.append(time.time())
            state = {"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
            torch.save({"model": model.state_dict(), "epoch": epoch, **state}, out / "last.pt")
            if accuracy > best:
                best = accuracy
                torch.save({"model": model.state_dict()}, out / "best.pt")
    model.load_state_dict(torch.load(out / "best.pt")["model"])
    result = {
        "accuracy": evaluate(model, loaders["test"], device)[1],
        "steps": step,
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "epoch_ends": epoch_ends,
    }
    (out / "result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
