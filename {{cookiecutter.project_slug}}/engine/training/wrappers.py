"""What goes around a model in training: DDP, DataParallel, compile, autocast."""

import contextlib
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from engine.config.sections import Hardware
from engine.training.devices import ranks
from engine.training.model import device_of, has_batch_norm


class WrappedModel:
    """Holds the wrappers, so that everything else, checkpoints included, sees the bare model."""

    def __init__(self, model: nn.Module, hardware: Hardware, strategy: str) -> None:
        self.model, self.hardware, self.device = model, hardware, device_of(model)
        is_data_parallel = (strategy, self.device.type) == ("dp", "cuda")
        self.gpus = torch.cuda.device_count() if is_data_parallel else 0
        self.outermost: Any = nn.DataParallel(model) if self.gpus else model
        self.ddp: DistributedDataParallel | None = None
        self.built = {name: p.requires_grad for name, p in model.named_parameters()}
        self.autocast: Any = contextlib.nullcontext
        if dtype := {"bf16": torch.bfloat16, "fp16": torch.float16}.get(hardware.precision):
            self.autocast = partial(torch.autocast, self.device.type, dtype)

    def add_ddp_and_compile(self) -> None:
        """Add DDP and torch.compile. Until then, a pass needs no other rank."""
        if ranks.world_size() > 1:
            # DDP's buckets decide the order of its sums, which an exact resume must keep. So it is
            # shown the parameters as they were built. Looking for unused ones stops it regrouping.
            changed = self.requires_grad_changes()
            self.set_requires_grad(self.built)
            gpu = [self.device.index] if self.device.type == "cuda" else None
            self.ddp = DistributedDataParallel(self.model, gpu, find_unused_parameters=True)
            self.unknown_to_ddp = [p for p in self.model.parameters() if not p.requires_grad]
            self.set_requires_grad(changed)
            self.outermost = self.ddp
        if self.hardware.compile:
            self.outermost = torch.compile(self.outermost)

    def module_for(self, size: int) -> Any:
        """Return the module to call. DataParallel must not leave BatchNorm one sample on a GPU."""
        each = math.ceil(size / max(1, self.gpus))
        is_lone = self.gpus > 1 and (each == 1 or size % each == 1)
        return self.model if is_lone and has_batch_norm(self.model) else self.outermost

    def mean_over_dp_gpus(self, loss: Tensor) -> Tensor:
        """Average the losses of a model that computes its own on each of DataParallel's GPUs."""
        return loss.mean() if self.gpus > 1 and loss.shape == (self.gpus,) else loss

    @contextlib.contextmanager
    def gradient_sync(self, is_last: bool) -> Iterator[None]:
        """Have DDP average the gradients in a step's last backward pass, and in no earlier one."""
        with self.ddp.no_sync() if self.ddp and not is_last else contextlib.nullcontext():
            yield
        if self.ddp and is_last:
            ranks.average_gradients(self.unknown_to_ddp)  # any that have been thawed since

    def requires_grad_changes(self) -> dict[str, bool]:
        """Return `requires_grad` for the parameters where it has changed since `build_model`."""
        now = {name: p.requires_grad for name, p in self.model.named_parameters()}
        return {name: flag for name, flag in now.items() if flag != self.built.get(name)}

    def set_requires_grad(self, flags: dict[str, bool]) -> None:
        """Thaw or freeze the named parameters."""
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(flags.get(name, parameter.requires_grad))
