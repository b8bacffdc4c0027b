"""What the driver says about each GPU, through NVML. Nothing here starts CUDA in this process."""

import contextlib
import ctypes
import functools
import os
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import psutil
import pynvml

from engine.hardware.budget import MB

_LIBCUDA = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"


@dataclass(frozen=True)
class Holder:
    pid: int
    memory_mb: int | None  # None where the driver does not tell

    def __str__(self) -> str:
        memory = "an unknown amount" if self.memory_mb is None else f"{self.memory_mb:,} MiB"
        try:
            process = psutil.Process(self.pid)
            minutes = int(time.time() - process.create_time()) // 60
            age = f"{minutes // 60}h{minutes % 60:02}m"
            who = f"{process.name()}, user {process.username()}, {age} old"
        except psutil.Error:
            who = "not visible from here"
        return f"pid {self.pid} ({who}) holds {memory}"


@dataclass(frozen=True)
class Gpu:
    """Describes a card or a MIG slice. What the driver does not tell is None."""

    index: int  # as nvidia-smi numbers it
    uuid: str
    name: str
    capability: tuple[int, int] | None = None
    total_mb: int | None = None
    free_mb: int | None = None
    holders: tuple[Holder, ...] = ()
    fault: str = ""  # why nobody can use it now
    selector: str = ""  # what names it in the mask, where that is not its UUID

    def has_free(self, mb: int) -> bool:
        return self.free_mb is None or self.free_mb >= mb

    def __str__(self) -> str:
        if self.free_mb is None:
            return f"GPU {self.index} ({self.name}, free memory and other users unknown)"
        return f"GPU {self.index} ({self.name}, {self.free_mb:,} of {self.total_mb:,} MiB free)"


@dataclass(frozen=True)
class Survey:
    gpus: tuple[Gpu, ...] = ()  # within the mask, in its order
    driver_cuda: int | None = None  # the newest CUDA that the driver runs: 12040 is 12.4
    absence: str = ""  # why there is no GPU


def mask_variable() -> str:
    """Return the variable that hides GPUs. AMD's driver reads CUDA's unless its own is set."""
    return f"{'HIP' if 'HIP_VISIBLE_DEVICES' in os.environ else 'CUDA'}_VISIBLE_DEVICES"


@functools.cache
def has_driver() -> bool:
    """Tell whether this machine has AMD's or NVIDIA's driver, without starting it."""
    with contextlib.suppress(OSError):
        return os.path.exists("/dev/kfd") or bool(ctypes.CDLL(_LIBCUDA))
    return False


def survey() -> Survey:
    """Return the visible GPUs. Where NVML cannot list them, as on a Jetson, torch does."""
    mask = os.environ.get(mask_variable())
    try:
        pynvml.nvmlInit()
        try:
            found = _ask_nvml(mask)
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        found = Survey(absence=f"no NVIDIA driver answers ({error})")
    if any(gpu.uuid for gpu in found.gpus) or mask == "" or not has_driver():
        return found
    return Survey(seen) if (seen := ask_torch(mask, is_nvidia=True)) else found


def _ask_nvml(mask: str | None) -> Survey:
    gpus = [_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
    visible = gpus if mask is None else _within(mask, gpus)
    visible = [each for gpu in visible for each in _mig_slices(gpu) or [gpu]]
    hidden = f"CUDA_VISIBLE_DEVICES={mask!r} leaves no GPU" if gpus else "the driver lists no GPU"
    driver_cuda = _answer(pynvml.nvmlSystemGetCudaDriverVersion)
    return Survey(tuple(visible), driver_cuda, "" if visible else hidden)


def _answer(query: Callable[..., Any], *arguments: Any) -> Any:
    """Return NVML's answer, or None if it refuses this query. Only a lost card raises."""
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_GPU_IS_LOST:
            raise
    except pynvml.NVMLLibraryMismatchError:  # an old driver
        pass
    return None


def _gpu(index: int, mig_uuid: str = "") -> Gpu:
    try:
        if mig_uuid:
            handle = _answer(pynvml.nvmlDeviceGetHandleByUUID, mig_uuid)
            if handle is None:
                return Gpu(index, mig_uuid, "a MIG slice")
            board = _answer(pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle, handle) or handle
        else:
            handle = board = pynvml.nvmlDeviceGetHandleByIndex(index)
        holders = tuple(
            Holder(p.pid, None if p.usedGpuMemory is None else p.usedGpuMemory // MB)
            for p in _answer(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()
        )
        memory = _answer(pynvml.nvmlDeviceGetMemoryInfo, handle)
        total, free = (memory.total // MB, memory.free // MB) if memory else (None, None)
        mode, fault = _answer(pynvml.nvmlDeviceGetComputeMode, board), ""
        if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
            fault = "its compute mode is prohibited"
        if mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS and holders:
            total, free = total or 0, 0  # it admits one process only
        uuid = mig_uuid or _answer(pynvml.nvmlDeviceGetUUID, handle) or ""
        uuid = uuid if uuid.startswith(("GPU-", "MIG-")) else str(index)  # no mask takes a Jetson's
        name = _answer(pynvml.nvmlDeviceGetName, handle) or "name unknown"
        capability = _answer(pynvml.nvmlDeviceGetCudaComputeCapability, board)
        return Gpu(index, uuid, name, capability and tuple(capability), total, free, holders, fault)
    except pynvml.NVMLError as error:
        return Gpu(index, mig_uuid, "name unknown", fault=f"the driver cannot read it ({error})")


def _mig_slices(gpu: Gpu) -> list[Gpu]:
    """Return the slices of a partitioned card, which are what a process can use."""
    with contextlib.suppress(pynvml.NVMLError):
        card = pynvml.nvmlDeviceGetHandleByIndex(gpu.index)
        if gpu.uuid.startswith("GPU-") and pynvml.nvmlDeviceGetMigMode(card)[0]:
            places = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card))
            slices = (_answer(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, card, n) for n in places)
            return [_gpu(gpu.index, pynvml.nvmlDeviceGetUUID(each)) for each in slices if each]
    return []


def _within(mask: str, gpus: list[Gpu]) -> list[Gpu]:
    """Read the mask as CUDA does: numbers or UUID prefixes, up to the first invalid entry."""
    entries = [entry.strip() for entry in mask.split(",")]
    if any(entry.isdigit() for entry in entries) and len({gpu.name for gpu in gpus}) > 1:
        entries = _ask_cuda() or entries  # CUDA numbers different GPUs by speed, NVML by bus
    visible: list[Gpu] = []
    for entry in entries:
        if entry.startswith("MIG-"):
            found = [_gpu(len(visible), entry)]
        elif entry.isdigit():
            found = gpus[int(entry) : int(entry) + 1]
        else:
            found = [gpu for gpu in gpus if entry and gpu.uuid.startswith(entry)]
        if len(found) != 1 or found[0] in visible:
            break
        visible += found
    return visible


# A process reads the mask only once, so it is a child that asks CUDA or torch.

_START_CUDA = f"""
import ctypes, uuid
assert (cuda := ctypes.CDLL("{_LIBCUDA}")).cuInit(0) == 0
"""
_LIST_UUIDS = """
count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
assert cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for index in range(count.value):
    assert cuda.cuDeviceGet(ctypes.byref(device), index) == cuda.cuDeviceGetUuid(raw, device) == 0
    print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""
_LIST_DEVICES = """
import torch
for index in range(torch.cuda.device_count()):
    device = torch.cuda.get_device_properties(index)
    print(f"GPU-{device.uuid}", device.name)
"""


def _ask_cuda() -> list[str]:
    """Return the visible GPUs' UUIDs."""
    return _ask_child(_START_CUDA + _LIST_UUIDS)


@functools.cache
def ask_torch(mask: str | None, is_nvidia: bool) -> tuple[Gpu, ...]:
    """Return the GPUs that torch sees under the present mask. It takes seconds."""
    gpus, first = [], _START_CUDA if is_nvidia else ""  # which fails at once on a login node
    for index, line in enumerate(_ask_child(first + _LIST_DEVICES)):
        uuid, _, name = line.partition(" ")
        selector = mask.split(",")[index].strip() if mask else str(index)
        gpus.append(Gpu(index, uuid, name, selector=selector))
    return tuple(gpus)


def _ask_child(code: str) -> list[str]:
    done = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    lines = done.stdout.splitlines() if done.returncode == 0 else []
    return [line for line in lines if line.startswith("GPU-")]
