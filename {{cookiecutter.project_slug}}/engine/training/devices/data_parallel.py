"""`hardware.strategy: dp`: one process, with a thread and a replica for each GPU."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from engine.task.supervised import Loss
from engine.training.devices.parallel import Parallel


class AutocastDataParallel(nn.DataParallel[nn.Module]):
    """Tells its threads autocast's dtype. torch's own leaves them at float16, even under bf16."""

    def parallel_apply(self, replicas: Sequence[Any], inputs: Any, kwargs: Any) -> list[Any]:
        """Call each replica in its thread, under the caller's autocast."""
        kind = self.src_device_obj.type
        state = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        wrapped = [torch.autocast(kind, *state)(replica) for replica in replicas]
        return super().parallel_apply(wrapped, inputs, kwargs)


class DataParallel(Parallel):
    """Divides each micro-batch among all visible GPUs."""

    def wrap(self) -> nn.Module:
        """Return the model in torch's DataParallel."""
        self.gpus = torch.cuda.device_count()
        norm = nn.modules.batchnorm._BatchNorm
        self.has_batch_norm = any(isinstance(module, norm) for module in self.model.modules())
        return AutocastDataParallel(self.model)

    def module_for(self, samples: int) -> Any:
        """Return the bare model where a GPU would get one sample, which BatchNorm refuses."""
        each = math.ceil(samples / self.gpus)
        is_lone = self.gpus > 1 and (each == 1 or samples % each == 1)
        return self.model if is_lone and self.has_batch_norm else self.wrapped

    def gather_loss(self, loss: Loss) -> Loss:
        """Average the losses of a model that computes its own on each GPU."""
        if self.gpus > 1 and isinstance(loss, Mapping):
            return {name: self.gather_loss(part) for name, part in loss.items()}
        if self.gpus > 1 and isinstance(loss, Tensor) and loss.shape == (self.gpus,):
            return loss.mean()
        return loss
