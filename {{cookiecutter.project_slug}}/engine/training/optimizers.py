"""The optimizer, and the explicit L2 penalty."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from engine.config.sections import Adam, Sgd
from engine.errors import InputError


def penalised(model: nn.Module, config: Adam | Sgd) -> list[nn.Parameter]:
    """Return the parameters that l2 and weight_decay act on while they are not frozen."""
    exempt = set()
    for module in model.modules() if config.exempt_bias_and_norm else ():
        is_norm = any("Norm" in kind.__name__ for kind in type(module).__mro__)
        exempt |= {
            p for name, p in module.named_parameters(recurse=False) if is_norm or "bias" in name
        }
    return [p for p in model.parameters() if p not in exempt]


def build_optimizer(model: nn.Module, config: Adam | Sgd) -> torch.optim.Optimizer:
    """Build an optimizer over all parameters, so that one which is thawed later learns too."""
    named = [(n, p) for n, p in model.named_parameters() if p.is_floating_point() or p.is_complex()]
    if not any(p.requires_grad for _, p in named):
        raise InputError("The model has no parameter to train.")
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    plain_sgd = isinstance(config, Sgd) and not config.l2 and not config.weight_decay
    if not plain_sgd and any(table.sparse and table.weight.requires_grad for table in tables):
        raise InputError("Sparse gradients need sgd without l2 or weight_decay. Set sparse=False.")
    decayed = set(penalised(model, config))
    # Frozen parameters come last, so that a checkpoint without their names still numbers alike.
    groups: list[dict[str, Any]] = [
        {
            "params": [(n, p) for n, p in named if (p.requires_grad, p in decayed) == kind],
            "weight_decay": config.weight_decay if kind[1] else 0.0,
        }
        for kind in [(True, True), (True, False), (False, True), (False, False)]
    ]
    groups = [group for group in groups if group["params"]]
    if isinstance(config, Sgd):
        momentum, nesterov = config.momentum, config.nesterov
        return torch.optim.SGD(groups, config.lr, momentum, nesterov=nesterov, foreach=True)
    if config.name == "radam":
        return torch.optim.RAdam(groups, config.lr, config.betas, config.eps, foreach=True)
    kind = torch.optim.AdamW if config.name == "adamw" else torch.optim.Adam
    fused = all(p.is_floating_point() for _, p in named)
    return kind(groups, config.lr, config.betas, config.eps, fused=fused)


def restore_optimizer(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    """Load the moments. The groups hold only what the config and this machine decide."""
    groups, state = optimizer.state_dict()["param_groups"], saved["state"]
    if "param_names" in saved["param_groups"][0]:  # the order depends on what is frozen by now
        then, now = (
            {name: n for g in each for name, n in zip(g["param_names"], g["params"], strict=True)}
            for each in (saved["param_groups"], groups)
        )
        state = {now[name]: state[n] for name, n in then.items() if n in state and name in now}
    optimizer.load_state_dict({"state": state, "param_groups": groups})
    for parameter, moments in optimizer.state.items():
        for name, value in moments.items():
            # Fused kernels walk raw memory: a moment must be laid out like its parameter.
            if isinstance(value, Tensor) and value.dim() and value.shape == parameter.shape:
                moments[name] = torch.empty_like(parameter).copy_(value)


@torch.no_grad()
def add_l2_gradient(parameters: list[nn.Parameter], l2: float) -> None:
    """Add 2 * l2 * w, the gradient of l2 * sum(w^2). Doing it directly spares autograd a graph."""
    gradients, parameters = [], [p for p in parameters if p.requires_grad]
    for parameter in parameters:
        if parameter.grad is None:  # the data did not reach it, but the penalty does
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad)
    if gradients:
        torch._foreach_add_(gradients, list[Tensor](parameters), alpha=2 * l2)


@torch.no_grad()
def l2_penalty(parameters: list[nn.Parameter], l2: float) -> float:
    """Return l2 * sum(w^2)."""
    if not (parameters := [p for p in parameters if p.requires_grad]):
        return 0.0
    return l2 * torch.stack(torch._foreach_norm(list[Tensor](parameters))).square().sum().item()


@contextlib.contextmanager
def discarding_new_gradients(parameters: list[nn.Parameter]) -> Iterator[None]:
    """Make a backward pass in this block add zeros, whatever it computes."""
    hooks = [p.register_hook(torch.zeros_like) for p in parameters if p.requires_grad]
    try:
        yield
    finally:
        for hook in hooks:
            hook.remove()
