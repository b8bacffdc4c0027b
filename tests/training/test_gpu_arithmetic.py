"""What a card would compute, as far as torch's own switches and threads show it without one."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from engine import Config
from engine.training.data.batch import Batch
from engine.training.data.micro_batches import InferenceBatches
from engine.training.devices.data_parallel import AutocastDataParallel
from engine.training.devices.memory import explain
from engine.training.model import inferring

B = torch.backends


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
def test_data_parallels_threads_compute_in_the_callers_dtype(monkeypatch, dtype):
    """The CPU stands in for two cards. Its autocast has the other default, bfloat16."""
    stand_ins = {"current_stream": contextlib.nullcontext, "device_index": contextlib.nullcontext}
    stand_ins |= {"is_available": lambda: True}
    stand_ins |= {"current_accelerator": lambda: SimpleNamespace(type="cpu")}
    model = nn.Linear(2, 2)
    parallel = AutocastDataParallel(model)
    parallel.device_ids, parallel.src_device_obj = [0, 1], torch.device("cpu")
    for name, value in stand_ins.items():
        monkeypatch.setattr(torch.accelerator, name, value)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        outputs = parallel.parallel_apply([model] * 2, [torch.ones(1, 2)] * 2, None)
    assert {output.dtype for output in outputs} == {dtype}


@pytest.mark.parametrize(
    "turn_on",
    [
        lambda: setattr(B, "fp32_precision", "tf32"),
        lambda: setattr(B.cudnn, "fp32_precision", "tf32"),
        lambda: setattr(B.cudnn.conv, "fp32_precision", "tf32"),
        lambda: setattr(B.cuda.matmul, "allow_tf32", True),
        lambda: torch.set_float32_matmul_precision("medium"),
    ],
)
def test_evaluation_has_no_tf32_however_it_was_turned_on(turn_on):
    switches = [B.cuda.matmul, B.cudnn.conv, B.cudnn.rnn, B.mkldnn.matmul, B.mkldnn.conv]
    with inferring(nn.Identity()):  # which restores the switches for other tests
        for each in (*switches, B.cudnn):
            each.fp32_precision = "none"
        turn_on()
        before = [each.fp32_precision for each in switches]
        with inferring(nn.Identity()):
            inside = {each.fp32_precision for each in switches}
            older = B.cuda.matmul.allow_tf32, B.cudnn.allow_tf32
        after = [each.fp32_precision for each in switches]
        B.fp32_precision = B.cudnn.fp32_precision = "none"
    assert inside == {"ieee"} and older == (False, False) and "tf32" in before and after == before


@pytest.mark.parametrize(
    "message",
    [
        "GET was unable to find an engine to execute this computation",
        "Unable to find a valid cuDNN algorithm to run convolution",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "Invalid buffer size: 58.07 GB",
        "MPS backend out of memory (MPS allocated: 17.99 GB)",
        'NVML_SUCCESS == r INTERNAL ASSERT FAILED at "CUDACachingAllocator.cpp":1016',
        "miopenStatusAllocFailed",
    ],
)
def test_each_librarys_lack_of_memory_halves_the_batch(message):
    def work(pieces):
        if pieces[0].size > 2:
            raise RuntimeError(message)
        return [piece.size for piece in pieces]

    task = SimpleNamespace(splittable=True, config=Config(task="t"))
    assert InferenceBatches(task, nn.Identity(), None).run(work, Batch.whole(torch.zeros(8))) == [
        2,
        2,
        2,
        2,
    ]
    assert ("If memory is free" in str(explain(RuntimeError(message)))) == ("to find" in message)
