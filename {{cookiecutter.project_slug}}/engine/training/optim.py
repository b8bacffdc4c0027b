"""The optimizer, and the explicit L2 penalty."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from engine.config.sections import Adam, Sgd
from engine.errors import InputError


def penalised(model: nn.Module, config: Adam | Sgd) -> list[nn.Parameter]:
    """The parameters that l2 and weight_decay act on."""
    trainable, exempt = [p for p in model.parameters() if p.requires_grad], set()
    if not config.exempt_bias_and_norm:
        return trainable
    for module in model.modules():
        is_norm = any("Norm" in kind.__name__ for kind in type(module).__mro__)
        exempt |= {
            p for name, p in module.named_parameters(recurse=False) if is_norm or "bias" in name
        }
    return [p for p in trainable if p not in exempt]


def build_optimizer(model: nn.Module, config: Adam | Sgd) -> torch.optim.Optimizer:
    trainable = [p for p in model.parameters() if p.requires_grad]
    if not trainable:
        raise InputError("The model has no parameter to train.")
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    plain_sgd = isinstance(config, Sgd) and not config.l2 and not config.weight_decay
    if not plain_sgd and any(table.sparse and table.weight.requires_grad for table in tables):
        raise InputError("Sparse gradients need sgd without l2 or weight_decay. Set sparse=False.")
    decayed = set(penalised(model, config))
    groups: list[dict[str, Any]] = [
        {"params": [p for p in trainable if p in decayed], "weight_decay": config.weight_decay},
        {"params": [p for p in trainable if p not in decayed], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    if isinstance(config, Sgd):
        return torch.optim.SGD(
            groups, config.lr, config.momentum, nesterov=config.nesterov, foreach=True
        )
    if config.name == "radam":
        return torch.optim.RAdam(groups, config.lr, config.betas, config.eps, foreach=True)
    kind = torch.optim.AdamW if config.name == "adamw" else torch.optim.Adam
    fused = all(p.is_floating_point() for p in trainable)
    return kind(groups, config.lr, config.betas, config.eps, fused=fused)


def step(optimizer: Any) -> None:
    """`optimizer.step()`, without torch's wrapper for hooks and the profiler while none listens.

    That wrapper takes a tenth of a small model's whole step.
    """
    try:
        module, bare = sys.modules["torch.optim.optimizer"], type(optimizer).step.__wrapped__
        watched = (
            optimizer._optimizer_step_pre_hooks
            or optimizer._optimizer_step_post_hooks
            or module._global_optimizer_pre_hooks
            or module._global_optimizer_post_hooks
            or torch._C._autograd._profiler_enabled()
        )
    except (AttributeError, KeyError):  # the names are torch's own, and may change
        watched = True
    if watched:
        optimizer.step()
    else:
        bare(optimizer)


def restore_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    # The groups hold only what the config and this machine decide, so ours stay.
    optimizer.load_state_dict(saved | {"param_groups": optimizer.state_dict()["param_groups"]})
    for parameter, state in optimizer.state.items():
        for name, value in state.items():
            # Fused kernels walk raw memory: a moment must be laid out like its parameter.
            if isinstance(value, Tensor) and value.dim() and value.shape == parameter.shape:
                state[name] = torch.empty_like(parameter).copy_(value)


@torch.no_grad()
def add_l2_gradient(parameters: list[nn.Parameter], l2: float) -> None:
    """The gradient of l2 * sum(w^2) is 2 * l2 * w. Adding it directly spares autograd the graph."""
    gradients = []
    for parameter in parameters:
        if parameter.grad is None:  # the data did not reach it, but the penalty does
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad)
    if gradients:
        torch._foreach_add_(gradients, list[Tensor](parameters), alpha=2 * l2)


@torch.no_grad()
def l2_penalty(parameters: list[nn.Parameter], l2: float) -> float:
    if not parameters:
        return 0.0
    return l2 * torch.stack(torch._foreach_norm(list[Tensor](parameters))).square().sum().item()
