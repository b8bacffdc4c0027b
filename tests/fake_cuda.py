"""A stand-in for a CUDA card. Its tensors say "cuda:0" and compute on the CPU.

As a card does, it refuses to mix its tensors with the CPU's, and its memory can run out. It notes
each upload, and each operation at which the host would wait for it. Install it in a fork only.
"""

import json
import os
import time
import weakref
from dataclasses import replace
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map

aten, CUDA, CPU = torch.ops.aten, torch.device("cuda", 0), torch.device("cpu")
WAITING = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten._unique2, aten.masked_select}
MIXING = {aten.copy_, aten.index, aten.index_put_}


class OnCard(torch.Tensor):
    """To torch's C++ it is on the meta device, since autograd would ask CUDA for its streams."""

    device, is_cuda, is_meta = CUDA, True, False
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, held):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        self = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device="meta", **layout
        )
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return card.__torch_dispatch__(func, types, args, kwargs)

    def to(self, *args, **kwargs):
        args = ["meta" if isinstance(x, torch.device) and x.type == "cuda" else x for x in args]
        return super().to(*args, **kwargs)

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        twin = self.detach().clone().requires_grad_(self.requires_grad)
        return torch.nn.Parameter(twin) if isinstance(self, torch.nn.Parameter) else twin


class Card(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.events = []  # ("upload", bytes) and ("wait", the operation)
        self.free = 2**30  # what the driver reports
        self.largest = 2**30  # a larger tensor runs out of memory
        self.queued_seconds = 0  # of work, which the next wait must sit out
        self.uploaded = weakref.WeakSet()
        self.pinned = weakref.WeakSet()

    def bytes_uploaded_and_alive(self):
        return sum(storage.nbytes() for storage in self.uploaded)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.overloadpacket
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        ours = [x for x in given if isinstance(x, OnCard)]
        ends_here = kwargs["device"].type != "cpu" if kwargs.get("device") else bool(ours)
        if not ours and not ends_here:
            return func(*args, **kwargs)
        others = [x for x in given if not isinstance(x, OnCard) and x.dim()]
        if ours and others and name not in MIXING:
            raise RuntimeError(f"Expected all tensors to be on the same device, in {func}")
        is_upload = name is aten._to_copy and not ours
        if is_upload or ours and others and isinstance(args[0], OnCard):
            source = args[0] if is_upload else others[0]
            self.events.append(("upload", source.nbytes))
            if not (kwargs.get("non_blocking") and source.untyped_storage() in self.pinned):
                self.events.append(("wait", "a blocking or unpinned upload"))
        elif name in WAITING or ours and (others or not ends_here):
            self.events.append(("wait", str(name)))
            time.sleep(self.queued_seconds)
            self.queued_seconds = 0
        plain = kwargs | ({"device": CPU} if kwargs.get("device") else {})
        unwrapped = tree_map(lambda x: x.held if isinstance(x, OnCard) else x, (args, plain))
        out = func(*unwrapped[0], **unwrapped[1])
        if func._schema.is_mutable and func._schema.returns and name.__name__.endswith("_"):
            return args[0]
        if not ends_here:
            return out
        if isinstance(out, torch.Tensor) and not func.is_view and out.nbytes > self.largest:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        if is_upload:
            self.uploaded.add(out.untyped_storage())
        out = tree_map(lambda x: OnCard(x) if isinstance(x, torch.Tensor) else x, out)
        return return_and_correct_aliasing(func, args, kwargs, out) if func.is_view else out


card = Card()


def install():
    def pin(tensor):
        if not tensor.is_cpu:
            raise RuntimeError("only dense CPU tensors can be pinned")
        card.pinned.add((pinned := tensor.clone()).untyped_storage())
        return pinned

    torch.cuda._lazy_init = lambda: None
    torch.cuda.current_device = lambda: 0
    torch.cuda.mem_get_info = lambda device=None: (card.free, 2**30)
    torch.cuda.get_device_capability = lambda device=None: (8, 0)
    torch.Tensor.pin_memory = pin
    torch._C._ensureCUDADeviceGuardSet()
    torch.autograd.set_multithreading_enabled(False)
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    card.__enter__()


class OnTheCard:
    """Makes a task train on the card if $CARD is set, and write what each step did to card.json.

    A step's events run from its first forward pass to the next step's, or to the epoch's end.
    """

    def fit(self, run):
        if not os.environ.get("CARD"):
            return super().fit(run)
        install()
        card.free = int(os.environ.get("CARD_FREE", card.free))
        card.largest = int(os.environ.get("CARD_LARGEST", card.largest))
        card.steps = {}
        metrics = super().fit(replace(run, device="cuda:0"))
        if os.environ.get("RANK", "0") == "0":
            Path("card.json").write_text(json.dumps(card.steps))
        return metrics

    def forward(self, model, inputs):
        if os.environ.get("CARD") and torch.is_grad_enabled():
            card.events = card.steps.setdefault(self.run.step, [])
        return super().forward(model, inputs)
