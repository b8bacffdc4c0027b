"""The optimizers that the `optim` section describes, and the explicit L2 penalty."""

import copy
import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from engine.config.sections import Optim
from engine.errors import InputError, did_you_mean
from engine.training.devices import shards
from engine.training.optim.groups import REST, Groups

CLASSES = {name.lower(): getattr(torch.optim, name) for name in torch.optim.__all__}
Named = list[tuple[str, nn.Parameter]]


def from_config(model: nn.Module, config: Optim, groups: Groups) -> Optimizer | dict[str, Any]:
    """Build the optimizer over all parameters, so that one which is thawed later learns too.

    Muon takes only matrices and SparseAdam only sparse tables, so a second one gets the rest.
    """
    check(config)
    named = [(n, p) for n, p in model.named_parameters() if p.is_floating_point() or p.is_complex()]
    options = options_of(config)
    if config.name not in ("muon", "sparseadam"):
        decays = any(groups.strength(p, "weight_decay") for p in sparse_tables(model))
        if sparse_tables(model) and (decays or config.name not in ("sgd", "adagrad")):
            raise InputError(
                "Sparse gradients need sparseadam, or sgd or adagrad without weight_decay. "
                "Or set sparse=False."
            )
        return _build(config.name, named, config, groups, options)
    is_muon = config.name == "muon"
    taken = {p for _, p in named if p.dim() == 2} if is_muon else sparse_tables(model)
    if not taken:
        raise InputError(f"optim.name: the model has no parameter that {config.name} can take.")
    first, rest = ([(n, p) for n, p in named if (p in taken) == side] for side in (True, False))
    built = {config.name: _build(config.name, first, config, groups, options)}
    name, options = ("adamw", {}) if is_muon else ("adam", options)
    return built | ({name: _build(name, rest, config, groups, options)} if rest else {})


def _build(name: str, named: Named, config: Optim, groups: Groups, options: Any) -> Optimizer:
    sorted_into = defaultdict(list)
    for key, p in named:
        # Frozen ones come last, so the others have the same numbers with them as without.
        kind = groups.name_of.get(p, ""), not p.requires_grad, p in groups.exempt
        sorted_into[kind].append((key, p))
    parameter_groups = []
    for (group, *_), members in sorted(sorted_into.items()):
        lr = config.lr * config.groups.get(group, REST).lr_factor
        parameter_groups.append({"params": members, "name": group, "lr": lr})
        decay = groups.strength(members[0][1], "weight_decay")
        if "weight_decay" in inspect.signature(CLASSES[name]).parameters:
            parameter_groups[-1]["weight_decay"] = decay
        elif decay:
            raise InputError(f"{name} has no weight_decay. Set it to 0 for its parameters.")
    speed = {}
    if not options.keys() & {"fused", "foreach", "differentiable"}:
        if name in ("adam", "adamw"):
            speed["fused"] = all(p.is_floating_point() for _, p in named)
        elif name in ("sgd", "radam"):
            speed["foreach"] = True
    optimizer: Optimizer = CLASSES[name](parameter_groups, config.lr, **speed, **options)
    return optimizer


def options_of(config: Optim) -> dict[str, Any]:
    """Return the class's arguments: `optim.args`, and the keys such as `optim.betas`."""
    own = {k: getattr(config, k) for k in type(config).model_fields if k not in Optim.model_fields}
    for key in config.args:
        is_set_twice = key in own and own[key] != type(config).model_fields[key].default
        if is_set_twice or key in ("lr", "weight_decay"):
            raise InputError(f"optim.args.{key}: set optim.{key} alone.")
    return own | {k: tuple(v) if isinstance(v, list) else v for k, v in config.args.items()}


def check(config: Optim) -> None:
    """Refuse `optim.args` that the optimizer does not take, by trying them on a tiny matrix."""
    if not config.args:
        return
    kind, options = CLASSES[config.name], options_of(config)
    known = inspect.signature(kind).parameters.keys() - {"params", "lr", "weight_decay"}
    if unknown := sorted(config.args.keys() - known):
        raise InputError(
            f"optim.args.{unknown[0]}: torch.optim.{kind.__name__} takes only "
            f"{', '.join(sorted(known))}.{did_you_mean(unknown[0], known)}"
        )
    matrix = nn.Parameter(torch.ones(2, 2))
    if config.name != "sparseadam" and not options.get("capturable"):  # which needs a GPU
        matrix.grad = torch.ones(2, 2)
    try:
        kind([matrix], config.lr, **options).step()
    except Exception as error:
        raise InputError(f"optim.args: {kind.__name__} refuses {config.args}: {error}") from None


def sparse_tables(model: nn.Module) -> set[Any]:
    """Return the trainable embedding weights whose gradients are sparse."""
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag)]
    return {table.weight for table in tables if table.sparse and table.weight.requires_grad}


def named(optimizers: dict[str, Optimizer], name: str | None) -> dict[str, Optimizer]:
    """Return the optimizers that `Step.update` means by a name. Without one, it means all."""
    if name is None:
        return optimizers
    if found := {k: v for k, v in optimizers.items() if f"{k}.".startswith(f"{name}.")}:
        return found
    known = ", ".join(optimizers) or "one without a name"
    raise InputError(f"train_step() names the optimizer {name!r}; build_optimizer() gave {known}.")


def parameters_of(*optimizers: Optimizer) -> list[nn.Parameter]:
    """Return every parameter that the optimizers update."""
    found = [p for each in optimizers for group in each.param_groups for p in group["params"]]
    return list(dict.fromkeys(found)) if optimizers[1:] else found


def restore(optimizer: Optimizer, saved: dict[str, Any], with_groups: bool) -> None:
    """Load the moments. Rates are loaded too where the task, not the config, decides them."""
    if not with_groups:
        groups, state = optimizer.state_dict()["param_groups"], saved["state"]
        if "param_names" in saved["param_groups"][0]:  # the order depends on what is frozen
            then, now = _numbers(saved["param_groups"]), _numbers(groups)
            state = {now[k]: state[n] for k, n in then.items() if n in state and k in now}
        saved = {"state": state, "param_groups": groups}
    # The moments are copied out of the file first, or torch would put them whole on the device.
    numbers = [number for group in saved["param_groups"] for number in group["params"]]
    owners = dict(zip(numbers, parameters_of(optimizer), strict=False))
    state = {n: _own_copy(moments, owners.get(n)) for n, moments in saved["state"].items()}
    try:
        optimizer.load_state_dict(saved | {"state": state})
    except ValueError as error:
        raise InputError(
            f"The optimizer has other groups than the one in last.pt: {error}"
        ) from None


def _own_copy(moments: Any, parameter: Tensor | None) -> Any:
    """Copy a parameter's state. Fused kernels walk raw memory, so a moment needs its layout."""
    if parameter is not None and isinstance(moments, dict):
        return {name: _own_copy(value, parameter) for name, value in moments.items()}
    is_moment = isinstance(moments, Tensor) and moments.dim()
    if parameter is not None and is_moment and moments.shape == parameter.shape:
        return shards.laid_out_like(parameter, moments)
    return copy.deepcopy(moments)


def _numbers(groups: list[dict[str, Any]]) -> dict[str, int]:
    return {k: n for g in groups for k, n in zip(g["param_names"], g["params"], strict=True)}


def gradient_norm(parameters: list[nn.Parameter]) -> Tensor:
    """Return the norm of all gradients together, which all ranks have alike."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    dense = [each.coalesce().values() if each.is_sparse else each for each in gradients]
    norm: Tensor = shards.whole(nn.utils.get_total_norm(dense))
    return norm


def step_unless_overflowed(
    optimizers: list[Optimizer], scaler: torch.amp.GradScaler, is_skipped: bool
) -> None:
    """Step on unscaled fp16 gradients, and adapt the scale. One overflow stops all optimizers."""
    used = [each for each in optimizers if any(p.grad is not None for p in parameters_of(each))]
    gradients = [
        p.grad for p in parameters_of(*used) if p.grad is not None and not p.grad.is_sparse
    ]
    # With several optimizers, this waits for the GPU.
    if not is_skipped and (len(used) == 1 or nn.utils.get_total_norm(gradients).isfinite()):
        for optimizer in used:
            scaler.step(optimizer)
    scaler.update(None if used else scaler.get_scale())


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
    norms = [shards.whole(norm) for norm in torch._foreach_norm(list[Tensor](parameters))]
    return l2 * torch.stack(norms).square().sum().item()
