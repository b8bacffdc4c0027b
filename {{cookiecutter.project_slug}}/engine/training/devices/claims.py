"""Choosing GPUs: those that torch can run on, with the fewest of our runs and the most room."""

import itertools
import logging
import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from engine.config.sections import Hardware
from engine.errors import InputError, RunError
from engine.hardware.gpus import Gpu, Survey, ask_torch, mask_variable, survey
from engine.storage import locks, scratch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TorchBuild:
    """Describes what an installed torch can run on."""

    cuda: str | None  # "13.0"; None for a build without CUDA
    architectures: Sequence[str]  # "sm_75", or "compute_120" for code that the driver compiles
    is_rocm: bool = False


def why_unusable(gpu: Gpu, found: Survey, build: TorchBuild) -> str:
    """Return why this torch cannot run on the GPU, or nothing if it can."""
    if gpu.fault or gpu.selector:  # one with a selector is from torch's own list
        return gpu.fault
    if not build.cuda:
        return "this torch was built without CUDA; install a CUDA build"
    if found.driver_cuda and int(build.cuda.partition(".")[0]) > found.driver_cuda // 1000:
        driver = f"{found.driver_cuda // 1000}.{found.driver_cuda % 1000 // 10}"
        return (
            f"this torch needs CUDA {build.cuda} and the driver runs up to {driver}; "
            "update the driver, or install a torch built for that CUDA"
        )
    if not gpu.capability:
        return ""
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


@dataclass(frozen=True)
class _Claim:
    found: Survey  # what this process saw before it hid any GPU
    mask: str | None  # as it was then
    slots: dict[Gpu, Path]  # the locks that it holds

    def own_mask(self) -> str:
        """Return the mask that shows these GPUs only."""
        return ",".join(gpu.selector or gpu.uuid for gpu in self.slots)


_held: _Claim | None = None


def reserve(hardware: Hardware, build: TorchBuild) -> bool:
    """Take GPUs as `claim` is going to, but quietly and at once. Tell whether enough had room.

    The driver reads the mask once, when it starts, and any import of the task's may start it. So
    this comes before that import, although the task's own defaults are not known yet.
    """
    if not _current():
        found = Survey() if hardware.device in ("cpu", "mps") else survey_for(build)
        gpus, roomy, wanted = _candidates(hardware, found, build)
        _take(found, roomy or gpus[:1], wanted)
        return len(roomy) >= wanted or len(gpus) < wanted  # no waiting would add a card
    return True


def claim(hardware: Hardware, build: TorchBuild) -> list[Gpu]:
    """Take GPUs for this process until it ends, and hide the others. `auto` may get none."""
    deadline = time.monotonic() + hardware.wait_seconds
    for attempt in itertools.count():
        if attempt:
            release()
        found = _as_first_seen(build)
        listing = "".join(f"\n  {describe(gpu, found, build)}" for gpu in found.gpus)
        gpus, roomy, wanted = _candidates(hardware, found, build)
        if not gpus and hardware.device == "auto":
            if found.gpus:
                log.warning(f"No GPU here can be used:{listing}")
            else:
                log.info(f"No GPU: {found.absence}.")
            return _take(found, [], 0)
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
    return _take(found, roomy, wanted)


def hide_all() -> None:
    """Give up any GPU, and hide them all. Even a CPU optimizer's step asks a visible one."""
    _take(held.found if (held := _current()) else Survey(), [], 0)


def release() -> None:
    """Give up the GPUs, and show the hidden ones again."""
    global _held
    if _held:
        for lock in _held.slots.values():
            locks.release(lock)
        if os.environ.get(name := mask_variable()) == _held.own_mask():
            del os.environ[name]
            os.environ.update({} if _held.mask is None else {name: _held.mask})
    _held = None


def _current() -> _Claim | None:
    """Return our claim, unless other code has set the mask since. Then we choose within that."""
    mask = os.environ.get(name := mask_variable())
    if _held and _held.slots and mask == _held.mask:  # as after `%run`; CUDA has kept the cards
        os.environ[name] = _held.own_mask()
    elif _held and mask != _held.own_mask():
        release()
    return _held


def count_with_room(hardware: Hardware, build: TorchBuild) -> int:
    """Return how many GPUs a sweep can fill. It is one if all are full, and none if none fits."""
    gpus, roomy, _ = _candidates(hardware, _as_first_seen(build), build)
    return len(roomy or gpus[:1])


def survey_for(build: TorchBuild) -> Survey:
    """Return the GPUs that the mask leaves, from the source that suits this torch."""
    if build.is_rocm:  # NVML would list cards that this torch cannot use
        found = ask_torch(os.environ.get(mask_variable()), is_nvidia=False)
        return Survey(found, absence="" if found else "this torch, built for ROCm, sees none")
    return survey()


def _as_first_seen(build: TorchBuild) -> Survey:
    """Return the survey that `reserve` went by, so that the same config gets the same cards."""
    if (held := _current()) and held.found != Survey():
        return held.found
    release()
    return survey_for(build)


def _candidates(
    hardware: Hardware, found: Survey, build: TorchBuild
) -> tuple[list[Gpu], list[Gpu], int]:
    """Return the usable GPUs, those of them that have room, and how many are wanted."""
    gpus = sorted(usable(hardware, found, build), key=lambda gpu: -(gpu.free_mb or 0))
    if hardware.devices != 1:  # NCCL cannot join MIG slices
        gpus = [gpu for gpu in gpus if not gpu.uuid.startswith("MIG-")] or gpus[:1]
    roomy = [gpu for gpu in gpus if gpu.has_free(hardware.min_free_mb)]
    return gpus, roomy, max(1, len(roomy)) if hardware.devices == "all" else hardware.devices


def _take(found: Survey, gpus: list[Gpu], wanted: int) -> list[Gpu]:
    """Lock a slot on each chosen GPU, since runs that start together see the same free memory.

    Those that are ours already come first. Then every GPU's first slot goes before any's second.
    """
    global _held
    name, wanted = mask_variable(), min(wanted, len(gpus))
    mask, before = (_held.mask, _held.slots) if _held else (os.environ.get(name), {})
    slots = dict([(gpu, lock) for gpu, lock in before.items() if gpu in gpus][:wanted])
    for gpu in before.keys() - slots.keys():
        locks.release(before[gpu])
    slot = 0
    while len(slots) < wanted:
        for gpu in gpus:
            lock = scratch.cache_dir("gpus") / f"{gpu.uuid.replace('/', '-')}.{slot}"
            if len(slots) < wanted and gpu not in slots and locks.acquire(lock):
                slots[gpu] = lock
                if slot:
                    log.info(f"Sharing {gpu} with another of your runs.")
        slot += 1
    _held = _Claim(found, mask, slots)
    os.environ[name] = _held.own_mask()
    return list(slots)
