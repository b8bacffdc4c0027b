"""The precision of the arithmetic: autocast for 16 bits, and TF32 within float32."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch

from engine.task import nested

_B: Any = torch.backends
_SWITCHES = [_B.cuda.matmul, _B.cudnn.conv, _B.cudnn.rnn]  # for a GPU, and then for the CPU
_SWITCHES += [_B.mkldnn.matmul, _B.mkldnn.conv, _B.mkldnn.rnn]


def autocast_for(precision: str, device: torch.device) -> Callable[[], Any]:
    """Return what makes the context for a forward pass in `hardware.precision`."""
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(precision)
    return partial(torch.autocast, device.type, dtype) if dtype else contextlib.nullcontext


def widened(data: Any) -> Any:
    """Return the data with its 16-bit floats as float32, which NumPy and a long sum need."""

    def widen(leaf: Any) -> Any:
        is_narrow = isinstance(leaf, torch.Tensor) and leaf.dtype in (torch.bfloat16, torch.float16)
        return leaf.float() if is_narrow else leaf

    return nested.map_leaves(widen, data)


@contextlib.contextmanager
def tf32(allowed: bool) -> Iterator[None]:
    """Allow TF32 on a GPU, or forbid every shortcut in float32, for the length of the block."""
    before = [switch.fp32_precision for switch in _SWITCHES]
    _set_fp32_precisions(["tf32"] * 3 + before[3:] if allowed else ["ieee"] * 6)
    try:
        yield
    finally:
        _set_fp32_precisions(before)


def _set_fp32_precisions(values: list[str]) -> None:
    # torch raises where its older switches disagree with the newer, so both are set.
    matmul = "medium" if values[3] == "bf16" else "high" if values[0] == "tf32" else "highest"
    torch.set_float32_matmul_precision(matmul)
    torch.backends.cudnn.allow_tf32 = values[1] == "tf32"
    for switch, value in zip(_SWITCHES, values, strict=True):
        switch.fp32_precision = value
