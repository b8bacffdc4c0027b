"""What goes around a model in training: DDP, DataParallel, compile, autocast."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from engine.config.sections import Hardware
from engine.errors import InputError
from engine.task.supervised import Loss
from engine.training.devices import ranks
from engine.training.devices.precision import autocast_for
from engine.training.model import device_of, has_batch_norm


class DataParallel(nn.DataParallel[nn.Module]):
    """Tells its threads autocast's dtype. torch's own leaves them at float16, even under bf16."""

    def parallel_apply(self, replicas: Sequence[Any], inputs: Any, kwargs: Any) -> list[Any]:
        """Call each replica in its thread, under the caller's autocast."""
        kind = self.src_device_obj.type
        state = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        wrapped = [torch.autocast(kind, *state)(replica) for replica in replicas]
        return super().parallel_apply(wrapped, inputs, kwargs)


class WrappedModel:
    """Holds the wrappers, so that everything else, checkpoints included, sees the bare model.

    A task's own `train_step` calls the model's parts, past any wrapper. So with `is_bare` there is
    none, and the ranks' gradients are averaged after the backward pass.
    """

    def __init__(self, model: nn.Module, hardware: Hardware, strategy: str, is_bare: bool) -> None:
        self.model, self.hardware, self.device = model, hardware, device_of(model)
        self.is_bare = is_bare
        self.is_shared = False  # with other ranks, once training has started
        is_data_parallel = (strategy, self.device.type) == ("dp", "cuda")
        self.gpus = torch.cuda.device_count() if is_data_parallel else 0
        self.outermost: Any = DataParallel(model) if self.gpus else model
        self.ddp: DistributedDataParallel | None = None
        self.built = {name: p.requires_grad for name, p in model.named_parameters()}
        self.autocast = autocast_for(hardware.precision, self.device)

    def add_ddp_and_compile(self) -> None:
        """Add DDP and torch.compile. Until then, a pass needs no other rank."""
        self.is_shared, self.averaged_by_us = ranks.world_size() > 1, [*self.model.parameters()]
        if self.is_shared and self.is_bare:
            ranks.share(self.model.parameters())
        elif self.is_shared:
            # DDP's buckets decide the order of its sums, which an exact resume must keep. So it is
            # shown the parameters as they were built. Looking for unused ones stops it regrouping.
            changed = self.requires_grad_changes()
            self.set_requires_grad(self.built)
            gpu = [self.device.index] if self.device.type == "cuda" else None
            self.ddp = DistributedDataParallel(self.model, gpu, find_unused_parameters=True)
            self.averaged_by_us = [p for p in self.model.parameters() if not p.requires_grad]
            self.set_requires_grad(changed)
            self.outermost = self.ddp
        if self.hardware.compile:
            self.outermost = torch.compile(self.outermost)

    def module_for(self, size: int) -> Any:
        """Return the module to call. DataParallel must not leave BatchNorm one sample on a GPU."""
        each = math.ceil(size / max(1, self.gpus))
        is_lone = self.gpus > 1 and (each == 1 or size % each == 1)
        return self.model if is_lone and has_batch_norm(self.model) else self.outermost

    def explain(self, error: AttributeError) -> None:
        """Name the cause if a task has looked for a part of its model on a wrapper."""
        is_wrapper = isinstance(error.obj, DistributedDataParallel | DataParallel)
        if is_wrapper and hasattr(self.model, error.name or ""):
            raise InputError(
                f"On several devices, a task's forward() gets the model in a wrapper, which has no "
                f"`{error.name}`. Move what uses it into the model's own forward()."
            ) from None

    def mean_over_dp_gpus(self, loss: Loss) -> Loss:
        """Average the losses of a model that computes its own on each of DataParallel's GPUs."""
        if self.gpus > 1 and isinstance(loss, Mapping):
            return {name: self.mean_over_dp_gpus(part) for name, part in loss.items()}
        if self.gpus > 1 and isinstance(loss, Tensor) and loss.shape == (self.gpus,):
            return loss.mean()
        return loss

    def before_update(self) -> None:
        """Give all ranks rank 0's buffers, as DDP does by itself."""
        if self.is_shared and self.is_bare:
            ranks.share(self.model.buffers())

    def gradient_sync(self, is_last: bool) -> contextlib.AbstractContextManager[None]:
        """Have DDP average the gradients in an update's last backward pass, and in no earlier."""
        return self.ddp.no_sync() if self.ddp and not is_last else contextlib.nullcontext()

    def average_gradients(self, parameters: list[nn.Parameter]) -> None:
        """Average the gradients that DDP has not: a bare model's, or those of thawed layers."""
        if self.is_shared:
            ours = set(self.averaged_by_us)
            ranks.average_gradients([p for p in parameters if p in ours])

    def requires_grad_changes(self) -> dict[str, bool]:
        """Return `requires_grad` for the parameters where it has changed since `build_model`."""
        now = {name: p.requires_grad for name, p in self.model.named_parameters()}
        return {name: flag for name, flag in now.items() if flag != self.built.get(name)}

    def set_requires_grad(self, flags: dict[str, bool]) -> None:
        """Thaw or freeze the named parameters."""
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(flags.get(name, parameter.requires_grad))
