"""`hardware.strategy: fsdp`: each rank keeps only some rows of each weight, gradient and moment.

torch's `fully_shard` gathers the weights of one unit at a time, for its forward and its backward
pass. So all ranks must call the same units in the same order, which is checked at each call.
"""

import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.experimental import implicit_replication

from engine.errors import InputError, RunError, listed
from engine.task import nested
from engine.training.devices import blocks, ranks, shards
from engine.training.devices.ddp import Distributed, average_gradients

log = logging.getLogger(__name__)

_KEY = "hardware.shard"
CHECKED_UPDATES = 3  # in which the weights are compared before and after each forward pass


class _Root(nn.Module):
    """Is the unit of the weights in no other. They are whole during any function that it calls."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


class Sharded(Distributed):
    """Shards the model. A task gets the bare model, and may call any of its methods or parts."""

    is_sharded = True

    def place(self) -> None:
        """Move each unit to the device as it is sharded, so that the whole model never is there."""
        model = self.model
        _refuse_what_cannot_be_sharded(model)
        if len(set(ranks.gather(tuple(map(shards.checksum, model.parameters()))))) > 1:
            ranks.broadcast(model.parameters())  # `build_model` has drawn from no seeded source.
        # FSDP takes no scalar, so all ranks keep those whole.
        self.whole = {p for p in model.parameters() if not p.dim()}
        for parameter in self.whole:
            parameter.data = parameter.data.to(self.device)
        self.root: Any = _Root(model)
        units = _without_shared_weights(model, blocks.find(model, self.hardware.shard, _KEY))
        log.info(
            f"FSDP gathers {len(units)} block(s) one at a time, and the other weights at once."
        )
        mesh = init_device_mesh(self.device.type, (ranks.world_size(),))
        for number, unit in enumerate([*units, self.root]):
            names = [name for name, p in unit.named_parameters() if not shards.is_sharded(p)]
            fully_shard(unit, mesh=mesh, ignored_params=self.whole)
            self._watch(unit, number, {name: unit.get_parameter(name) for name in names})
        self.used: set[nn.Parameter] = set()  # by this rank, in this update
        self.hooked: set[nn.Parameter] = set()
        self.is_discarding = self.is_in_call = self.is_in_hook = False
        self.updates = 0

    def wrap(self) -> nn.Module:
        """Return the bare model, which `call` surrounds."""
        self.loss_scale, self.ddp, self.for_ddp = ranks.world_size(), None, set()
        return self.model

    def _watch(self, unit: Any, number: int, own: dict[str, nn.Parameter]) -> None:
        """Add hooks around FSDP's, between which the unit has whole copies of its `own` weights."""
        own = {name: sharded for name, sharded in own.items() if sharded not in self.whole}
        before: dict[str, int] = {}
        # All ranks must sum the same gradients, used or not. Newer versions of torch see to that.
        if fills_itself := hasattr(unit, "set_reduce_scatter_unused_params"):
            unit.set_reduce_scatter_unused_params(True, recurse=False)

        def gathered(*_: Any) -> None:
            if self.updates < CHECKED_UPDATES and not self.is_in_hook:
                before.update({name: shards.checksum(unit.get_parameter(name)) for name in own})

        def called(_: nn.Module, inputs: Any, outputs: Any) -> None:
            weights = [] if fills_itself else [unit.get_parameter(name) for name in own]
            for output in nested.tensors(outputs):
                if output.requires_grad:
                    output.register_hook(partial(self._before_backward, weights))
            for name, sharded in own.items():
                weight = unit.get_parameter(name)
                if name in before and before.pop(name) != shards.checksum(weight):
                    raise InputError(
                        f"The model changes its weight {name} in a forward pass, which FSDP would "
                        "lose. Make it a buffer, change it in after_step(), or use ddp."
                    )
                sharded.requires_grad_(weight.requires_grad)
                if self.is_in_hook and unit is self.root:
                    shards.fill(sharded, weight)
                if weight.requires_grad and weight not in self.hooked:
                    self.hooked.add(weight)
                    weight.register_hook(partial(self._on_gradient, sharded))

        eager = torch.compiler.disable
        unit.register_forward_pre_hook(eager(lambda *_: _require_same_unit(number)), prepend=True)
        unit.register_forward_pre_hook(eager(gathered))
        unit.register_forward_hook(eager(called), prepend=True)

    def _on_gradient(self, sharded: nn.Parameter, gradient: Tensor | None) -> Tensor | None:
        self.used.add(sharded)
        return torch.zeros_like(gradient) if self.is_discarding and gradient is not None else None

    def _before_backward(self, weights: list[nn.Parameter], _: Tensor) -> None:
        """Give each of these weights a gradient, and refuse a backward pass inside the loss."""
        for weight in weights:
            if weight.requires_grad and weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        if self.is_in_call:
            raise InputError(
                "The task takes gradients inside its loss, as for a gradient penalty. FSDP frees a "
                "block's weights after its first backward pass, so use ddp."
            )

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Call a function that uses the model, on all ranks together."""
        self.is_in_call = True
        try:
            result = self.root(partial(function, *arguments))
        except RuntimeError as error:
            if "mixed torch.Tensor and DTensor" not in str(error):
                raise
            raise InputError(
                "A block's weights are used outside of its forward(), where FSDP has only their "
                f"shards. Name other modules in {_KEY}, or use ddp. {error}"
            ) from error
        finally:
            self.is_in_call = False
        _require_same_unit(-1)
        if not torch.is_grad_enabled():  # Otherwise the backward pass frees them.
            self.root.reshard()
        return result

    def call_hook(self, hook: Callable[..., Any], *arguments: Any) -> Any:
        """Do the same for a hook, which may also change the weights."""
        self.is_in_hook = True
        try:
            with implicit_replication():  # Its own tensors are the same on all ranks.
                return self.call(hook, *arguments)
        finally:
            self.is_in_hook = False

    def passes_for(self, micro_batches: int) -> int:
        """Return the most micro-batches that any rank has."""
        return ranks.all_reduce_max(micro_batches)[0]

    def gather_loss(self, loss: Any) -> Any:
        """Return the loss as it is."""
        return loss

    @contextlib.contextmanager
    def discarding_gradients(self) -> Iterator[None]:
        """Make a backward pass in this block add zeros, whatever it computes."""
        self.is_discarding = True
        with super().discarding_gradients():
            yield
        self.is_discarding = False

    def reduce_gradients(self, parameters: list[nn.Parameter]) -> None:
        """Average the scalars' gradients. A weight that no rank has used gets None, not zeros."""
        self.root.reshard()  # A loss that no weight has a part in leaves them gathered.
        average_gradients([p for p in parameters if p in self.whole])
        sharded = [p for p in parameters if p not in self.whole]
        used = ranks.all_reduce_max(0, *[p in self.used for p in sharded])[1:]
        for parameter in itertools.compress(sharded, (not each for each in used)):
            parameter.grad = None
        self.used, self.updates = set(), self.updates + 1

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Load a whole state dict, of which each rank keeps its rows."""
        for name, own in self.model.state_dict().items():
            if shards.is_sharded(own):
                state[name] = shards.fill(own, state[name])
        self.model.load_state_dict(state)


def _require_same_unit(number: int) -> None:
    """Stop before the ranks gather the rows of different units into one weight."""
    if not ranks.all_equal(number):
        raise RunError(
            "The ranks have called different blocks of the model, which FSDP cannot serve. If it "
            f"skips or chooses blocks, name modules that are always called in {_KEY}. If it "
            "generates in evaluation, do that in measure_batch(). Or use ddp."
        )


def _without_shared_weights(model: nn.Module, units: list[nn.Module]) -> list[nn.Module]:
    """Leave to the root any unit whose weight is tied to one outside of it."""

    def uses(module: nn.Module) -> Counter[nn.Parameter]:
        return Counter(p for each in module.modules() for p in each.parameters(recurse=False))

    everywhere = uses(model)
    return [unit for unit in units if all(n == everywhere[p] for p, n in uses(unit).items())]


def _refuse_what_cannot_be_sharded(model: nn.Module) -> None:
    def has_sparse_gradients(module: nn.Module) -> bool:
        return isinstance(module, nn.Embedding | nn.EmbeddingBag) and module.sparse

    kinds: dict[str, Callable[[nn.Module], bool]] = {
        "is scripted": lambda module: isinstance(module, torch.jit.ScriptModule),
        "has sparse gradients": has_sparse_gradients,
        "has complex weights": lambda module: any(map(torch.is_complex, module.parameters(False))),
    }
    for problem, has_it in kinds.items():
        if names := [name or "the model" for name, each in model.named_modules() if has_it(each)]:
            raise InputError(f"FSDP cannot shard {listed(names)}, which {problem}. Use ddp.")
