"""`optim.groups`: which parameters learn at what rate, with what penalty, and from when on."""

import contextlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from torch import nn

from engine.config.sections import Group, Optim
from engine.errors import InputError

log = logging.getLogger(__name__)

REST = Group(match="*")  # the settings of the parameters in no group, whose group name is ""
_NONE_FROZEN = contextlib.nullcontext(set[nn.Parameter]())
_WIDE_NORMS = nn.LayerNorm | nn.RMSNorm  # Their scale may have several dimensions.


class Groups:
    """Sorts a model's parameters and norm layers into the groups of the config."""

    def __init__(self, model: nn.Module, config: Optim) -> None:
        self.config = config
        aliases = defaultdict(list)  # a tied parameter has several names
        for name, parameter in model.named_parameters(remove_duplicate=False):
            aliases[parameter].append(name)
        self.name_of = {parameter: self._first_match(names) for parameter, names in aliases.items()}
        self.norms = {
            module: self._first_match([f"{name}.weight", f"{name}.running_mean"])
            for name, module in model.named_modules()
            if getattr(module, "track_running_stats", False)
        }
        self.exempt = set(_biases_and_norms(model) if config.exempt_bias_and_norm else ())
        self.members = {
            name: [p for p in aliases if self.name_of[p] == name] for name in [*config.groups, ""]
        }
        for name, group in config.groups.items():
            if not self.members[name] and name not in self.norms.values():
                raise InputError(
                    f"optim.groups.{name}.match: {group.match!r} matches no parameter that is not "
                    f"in an earlier group. The model has {_outline(model)}."
                )
            for parameter in self.members[name] if group.frozen else ():
                parameter.requires_grad_(False)

    def _first_match(self, names: list[str]) -> str:
        """Return the first group with a pattern for one of the names, or for a module around it."""
        for key, group in self.config.groups.items():
            for pattern in [group.match] if isinstance(group.match, str) else group.match:
                if any(fnmatchcase(n, pattern) or fnmatchcase(n, f"{pattern}.*") for n in names):
                    return key
        return ""

    def strength(self, parameter: nn.Parameter, key: str) -> float:
        """Return a parameter's "l2" or "weight_decay"."""
        own = getattr(self.config.groups.get(self.name_of.get(parameter, ""), REST), key)
        return (
            0.0 if parameter in self.exempt else getattr(self.config, key) if own is None else own
        )

    def penalised(self, parameters: Iterable[nn.Parameter]) -> dict[float, list[nn.Parameter]]:
        """Return those of the parameters that have an L2 penalty, by its strength."""
        found = defaultdict(list)
        for parameter in parameters:
            found[self.strength(parameter, "l2")].append(parameter)
        return {l2: members for l2, members in found.items() if l2}

    def frozen(self, epoch: int) -> contextlib.AbstractContextManager[set[nn.Parameter]]:
        """Hold the groups that are frozen in this epoch still, and give their parameters."""
        names = [k for k, g in self.config.groups.items() if g.frozen or epoch < g.frozen_epochs]
        return self._holding_still(names) if names else _NONE_FROZEN

    @contextlib.contextmanager
    def _holding_still(self, names: list[str]) -> Iterator[set[nn.Parameter]]:
        parameters = [p for name in names for p in self.members[name] if p.requires_grad]
        norms = [m for m, name in self.norms.items() if name in names and m.training]
        try:
            _set_learning(parameters, norms, False)
            yield {p for name in names for p in self.members[name]}
        finally:
            _set_learning(parameters, norms, True)

    def log_sizes(self) -> None:
        """Log a line for each group, if there are any."""
        for name, members in self.members.items() if self.config.groups else ():
            group = self.config.groups.get(name, REST)
            settings = group.model_dump(exclude={"match"}, exclude_defaults=True)
            facts = [f"{sum(p.numel() for p in members):,} parameters in {len(members)} tensors"]
            facts += [f"{key} {value}" for key, value in settings.items()]
            log.info(f"{f'Group {name}' if name else 'In no group'}: {', '.join(facts)}.")
            if group.frozen_epochs and not (group.frozen or any(p.requires_grad for p in members)):
                log.warning(f"build_model() froze the group {name}, so it will not be thawed.")


def _set_learning(parameters: list[nn.Parameter], norms: list[nn.Module], learning: bool) -> None:
    for parameter in parameters:
        parameter.requires_grad_(learning)
    for norm in norms:
        norm.training = learning


def _biases_and_norms(model: nn.Module) -> Iterator[nn.Parameter]:
    for module in model.modules():
        is_norm = any("Norm" in kind.__name__ for kind in type(module).__mro__)
        for name, parameter in module.named_parameters(recurse=False):
            # A matrix or a kernel is no norm's scale, though its layer may be called NormedLinear.
            is_scale = parameter.dim() != 2 and not hasattr(module, "kernel_size")
            is_scale = is_scale and parameter.squeeze().dim() <= 1
            if "bias" in name or (is_norm and is_scale) or isinstance(module, _WIDE_NORMS):
                yield parameter


def _outline(model: nn.Module, most: int = 30) -> str:
    """List the parameters' names. If there are many, list the deepest level that is short."""
    names = shown = [name for name, _ in model.named_parameters()]
    for depth in range(max((name.count(".") for name in names), default=0), 0, -1):
        if len(shown) > most:
            cut = (name.split(".") for name in names)
            shown = [*{".".join(p[:depth] + ["*"] * (len(p) > depth)): None for p in cut}]
    return ", ".join(shown[:most]) + (" and more" if shown[most:] else "")
