"""What the NVIDIA driver says about each GPU, through NVML. Nothing here starts CUDA."""

import contextlib
import os
import subprocess
import sys
import time
from dataclasses import dataclass

import psutil
import pynvml

from engine.hardware.budget import MB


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
    index: int  # as nvidia-smi numbers it
    uuid: str
    name: str
    capability: tuple[int, int] = (0, 0)
    total_mb: int = 0
    free_mb: int = 0
    holders: tuple[Holder, ...] = ()
    fault: str = ""  # why nobody can use it now

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.name}, {self.free_mb:,} of {self.total_mb:,} MiB free)"


@dataclass(frozen=True)
class Survey:
    gpus: tuple[Gpu, ...] = ()  # within CUDA_VISIBLE_DEVICES, in its order
    driver_cuda: int = 0  # the newest CUDA that the driver runs: 12040 is 12.4
    absence: str = ""  # why there is no GPU


def survey() -> Survey:
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return Survey(absence=f"no NVIDIA driver answers ({error})")
    try:
        gpus = [_gpu(index) for index in range(pynvml.nvmlDeviceGetCount())]
        driver_cuda = pynvml.nvmlSystemGetCudaDriverVersion()
        mask = os.environ.get("CUDA_VISIBLE_DEVICES")
        visible = gpus if mask is None else _within(mask, gpus)
    except pynvml.NVMLError as error:
        return Survey(absence=f"the NVIDIA driver fails ({error})")
    finally:
        pynvml.nvmlShutdown()
    hidden = f"CUDA_VISIBLE_DEVICES={mask!r} leaves no GPU" if gpus else "the driver lists no GPU"
    return Survey(tuple(visible), driver_cuda, "" if visible else hidden)


def _gpu(index: int, mig_uuid: str = "") -> Gpu:
    try:
        if mig_uuid:
            handle = pynvml.nvmlDeviceGetHandleByUUID(mig_uuid)
            board = pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
        else:
            handle = board = pynvml.nvmlDeviceGetHandleByIndex(index)
        holders: tuple[Holder, ...] = ()
        with contextlib.suppress(pynvml.NVMLError):
            holders = tuple(
                Holder(p.pid, None if p.usedGpuMemory is None else p.usedGpuMemory // MB)
                for p in pynvml.nvmlDeviceGetComputeRunningProcesses(handle)
            )
        try:
            memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
            total, free = memory.total, memory.free
        except pynvml.NVMLError as error:
            if error.value != pynvml.NVML_ERROR_NOT_SUPPORTED:
                raise
            host = psutil.virtual_memory()  # a chip that shares the host's memory
            total, free = host.total, host.available
        mode, fault = pynvml.nvmlDeviceGetComputeMode(board), ""
        if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
            fault = "its compute mode is prohibited"
        if mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS and holders:
            free = 0  # it admits one process only
        uuid, name = mig_uuid or pynvml.nvmlDeviceGetUUID(handle), pynvml.nvmlDeviceGetName(handle)
        capability = tuple(pynvml.nvmlDeviceGetCudaComputeCapability(board))
        return Gpu(index, uuid, name, capability, total // MB, free // MB, holders, fault)
    except pynvml.NVMLError as error:
        return Gpu(index, mig_uuid, "unknown", fault=f"the driver cannot read it ({error})")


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


_LIST_UUIDS = """
import ctypes, os, uuid
cuda = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
count, device, raw = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(16)
assert cuda.cuInit(0) == cuda.cuDeviceGetCount(ctypes.byref(count)) == 0
for index in range(count.value):
    assert cuda.cuDeviceGet(ctypes.byref(device), index) == cuda.cuDeviceGetUuid(raw, device) == 0
    print(f"GPU-{uuid.UUID(bytes=raw.raw)}")
"""


def _ask_cuda() -> list[str]:
    """Return the visible GPUs' UUIDs. A child asks, since a process reads the mask only once."""
    done = subprocess.run([sys.executable, "-I", "-c", _LIST_UUIDS], capture_output=True, text=True)
    return done.stdout.split() if done.returncode == 0 else []
