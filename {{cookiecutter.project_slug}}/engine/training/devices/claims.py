"""Choosing GPUs: those that torch can run on, with the fewest of our runs and the most room."""

import itertools
import logging
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from engine.config.sections import Hardware
from engine.errors import InputError, RunError
from engine.hardware.gpus import Gpu, Survey, survey
from engine.storage import locks, scratch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TorchBuild:
    """Describes what an installed torch can run on."""

    cuda: str | None  # "13.0"; None for a build without CUDA
    architectures: Sequence[str]  # "sm_75", or "compute_120" for code that the driver compiles


def why_unusable(gpu: Gpu, found: Survey, build: TorchBuild) -> str:
    """Return why this torch cannot run on the GPU, or nothing if it can."""
    if gpu.fault:
        return gpu.fault
    if not build.cuda:
        return "this torch was built without CUDA; install a CUDA build"
    if int(build.cuda.partition(".")[0]) > found.driver_cuda // 1000:
        driver = f"{found.driver_cuda // 1000}.{found.driver_cuda % 1000 // 10}"
        return (
            f"this torch needs CUDA {build.cuda} and the driver runs up to {driver}; "
            "update the driver, or install a torch built for that CUDA"
        )
    for kind, number in re.findall(r"(sm|compute)_([0-9]+)", " ".join(build.architectures)):
        built = divmod(int(number), 10)
        # Binary code runs within its major version only.
        if built <= gpu.capability and (kind == "compute" or built[0] == gpu.capability[0]):
            return ""
    major, minor = gpu.capability
    return (
        f"it is sm_{major}{minor} and this torch was built for {' '.join(build.architectures)}; "
        "install a build that includes it"
    )


def describe(gpu: Gpu, found: Survey, build: TorchBuild) -> str:
    """Return lines on a GPU, on why it is unusable if it is, and on who holds it."""
    why = why_unusable(gpu, found, build)
    lines = [f"{gpu}: passed over, since {why}" if why else str(gpu), *map(str, gpu.holders)]
    return "\n    ".join(lines)


def usable(hardware: Hardware, found: Survey, build: TorchBuild) -> list[Gpu]:
    """Return the GPUs that the config allows and torch can run on, full or not."""
    gpus = found.gpus
    if number := hardware.device.partition(":")[2]:
        gpus = gpus[int(number) : int(number) + 1]
    return [gpu for gpu in gpus if not why_unusable(gpu, found, build)]


def claim(hardware: Hardware, build: TorchBuild) -> list[Gpu]:
    """Take GPUs for this process until it ends. If there are none, `auto` takes the CPU."""
    deadline = time.monotonic() + hardware.wait_seconds
    for attempt in itertools.count():
        found = survey()
        listing = "".join(f"\n  {describe(gpu, found, build)}" for gpu in found.gpus)
        gpus = usable(hardware, found, build)
        roomy = [gpu for gpu in gpus if gpu.free_mb >= hardware.min_free_mb]
        wanted = max(1, len(roomy)) if hardware.devices == "all" else hardware.devices
        if not gpus and hardware.device == "auto":
            if found.gpus:
                log.warning(f"No GPU here can be used:{listing}")
            else:
                log.info(f"No GPU: {found.absence}.")
            return []
        if len(gpus) < wanted:
            raise InputError(
                f"hardware.device={hardware.device} with hardware.devices={hardware.devices} asks "
                f"for more GPUs than there are: {found.absence or f'{len(gpus)} can be used'}."
                f"{listing}\nAsk for fewer, or set hardware.device=cpu."
            )
        if len(roomy) >= wanted:
            break
        full = f"Needed {wanted} GPU(s) with {hardware.min_free_mb:,} MiB free.{listing}"
        if time.monotonic() >= deadline:
            raise RunError(
                f"{full}\nSet hardware.wait_seconds to wait for one, lower hardware.min_free_mb, "
                "or set hardware.device=cpu."
            )
        if attempt == 0:
            log.info(f"{full}\nWaiting up to {hardware.wait_seconds:g} s.")
        time.sleep(min(2.0, hardware.wait_seconds / 10))
    for gpu in found.gpus:
        if why := why_unusable(gpu, found, build):
            log.info(f"Passing over {gpu}: {why}.")
    return _take_slots(sorted(roomy, key=lambda gpu: -gpu.free_mb), wanted)


def _take_slots(gpus: list[Gpu], wanted: int) -> list[Gpu]:
    """Lock a slot on each chosen GPU, since runs that start together see the same free memory.

    Every GPU's first slot goes before any GPU's second.
    """
    taken: list[Gpu] = []
    slot = 0
    while len(taken) < wanted:
        for gpu in gpus:
            lock = scratch.cache_dir("gpus") / f"{gpu.uuid.replace('/', '-')}.{slot}"
            if len(taken) < wanted and gpu not in taken and locks.acquire(lock):
                taken.append(gpu)
                if slot:
                    log.info(f"Sharing {gpu} with another of your runs.")
        slot += 1
    return taken
