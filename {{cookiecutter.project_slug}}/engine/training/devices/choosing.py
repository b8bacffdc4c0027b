"""Where a run trains: what each `auto` of the hardware section becomes."""

import contextlib
import logging
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from engine.config.sections import Config, Hardware
from engine.errors import InputError
from engine.hardware import budget, threads
from engine.hardware.gpus import Gpu, has_driver
from engine.process.request import under_torchrun
from engine.training.devices import claims

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Placement:
    """Says on which devices and with how many threads a run trains."""

    device: str  # cpu, cuda or mps
    devices: int = 1
    strategy: str = "single"
    threads: int = 1
    cores: int = 1  # for each training process and its loader workers
    gpus: tuple[str, ...] = ()  # their names
    sweep_dir: Path | None = None  # whose trials share one measurement of the loader
    uuids: tuple[str, ...] = ()  # of the claimed cards, where CUDA knows them by the same

    @property
    def ranks(self) -> int:
        """Return the number of training processes."""
        return self.devices if self.strategy in ("ddp", "fsdp") else 1

    @property
    def starts_ranks(self) -> bool:
        """Tell whether the engine has to start the ranks, which torchrun has not."""
        return self.ranks > 1 and not under_torchrun()

    def __str__(self) -> str:
        where = ", ".join(self.gpus) or self.device.upper().replace("CPU", "the CPU")
        how = "" if self.strategy == "single" else f" ({self.strategy} over {self.devices})"
        return f"{where}{how}, {self.threads} CPU thread(s)"


def torch_build() -> claims.TorchBuild:
    """Return the CUDA version and the architectures that this torch was built for."""
    # torch.cuda.get_arch_list() would start CUDA, and is empty if the driver is too old.
    flags = getattr(torch._C, "_cuda_getArchFlags", lambda: None)() or ""
    return claims.TorchBuild(torch.version.cuda, flags.split(), bool(torch.version.hip))


def choose_devices(
    hardware: Hardware,
    cores: int | None = None,
    earlier: Mapping[str, Any] = {},
    sweep_dir: Path | None = None,
) -> Placement:
    """Choose the devices, and hide every other GPU. `earlier` holds choices to make again."""
    placement = None
    if "device" in earlier:
        again = {key: earlier[key] for key in ("device", "devices", "strategy") if key in earlier}
        if hardware.device.startswith("cuda:"):
            del again["device"]
        with contextlib.suppress(InputError):  # this machine has less than that one had
            placement = _claim_devices(hardware.model_copy(update=again))
    placement = placement or _claim_devices(hardware)
    if placement.device != "cuda":
        claims.hide_all()
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", placement.ranks))
    cores = max(1, (cores or budget.cpu_cores()) // local_ranks)
    count = hardware.threads
    if count == "auto":
        # Beside a GPU the cores are better spent on loader workers.
        usual = threads.default_count(cores if placement.device == "cpu" else min(cores, 4))
        count = earlier.get("threads", usual)
    if count > cores:
        log.warning(f"{count} threads on {cores} core(s) will be slow. See hardware.threads.")
    return replace(placement, threads=count, cores=cores, sweep_dir=sweep_dir)


def _claim_devices(hardware: Hardware) -> Placement:
    if under_torchrun():
        return _as_torchrun_says(hardware)
    device, count = "cpu", 1 if hardware.devices == "all" else hardware.devices
    taken: list[Gpu] = []
    if hardware.device == "mps" or (hardware.device == "auto" and torch.mps.is_available()):
        if not torch.mps.is_available():
            raise InputError("hardware.device is mps, which this machine lacks. Try auto or cpu.")
        device, count = "mps", 1
    elif hardware.device != "cpu" and (taken := claims.claim(hardware, torch_build())):
        log.info(f"Took {', '.join(map(str, taken))}.")
        device, count = "cuda", len(taken)
    strategy = "dp" if hardware.strategy == "dp" else _for_ranks(hardware, count)
    # A MIG slice, or a card that hides its memory as a partitioned one does, has two UUIDs.
    is_whole = all(gpu.uuid.startswith("GPU-") and gpu.free_mb is not None for gpu in taken)
    uuids = tuple(gpu.uuid for gpu in taken if is_whole)
    return Placement(device, count, strategy, gpus=tuple(gpu.name for gpu in taken), uuids=uuids)


def _as_torchrun_says(hardware: Hardware) -> Placement:
    count = int(os.environ["WORLD_SIZE"])
    if count > 1 and hardware.strategy in ("single", "dp"):
        raise InputError(
            f"torchrun started {count} ranks, so hardware.strategy must be ddp or fsdp."
        )
    visible = 0 if hardware.device == "cpu" else torch.cuda.device_count()
    needed = int(os.environ["LOCAL_RANK"]) + 1
    if visible < needed and (visible or hardware.device not in ("auto", "cpu")):
        raise InputError(f"torchrun started more ranks here than there are GPUs ({visible}).")
    return Placement("cuda" if visible else "cpu", count, _for_ranks(hardware, count))


def _for_ranks(hardware: Hardware, count: int) -> str:
    return "single" if count == 1 else "fsdp" if hardware.strategy == "fsdp" else "ddp"


def activate_device(placement: Placement, config: Config) -> torch.device:
    """Set this process up for its share of the placement, and return its device."""
    threads.set_count(placement.threads)
    budget.reuse_freed_memory()
    if config.train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if not has_driver():  # Each optimizer step asks for CUDA, and NVML is slow to say no.
        os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)
    if placement.device != "cuda":
        return torch.device(placement.device)
    index = int(os.environ["LOCAL_RANK"]) if placement.ranks > 1 else 0
    torch.cuda.init()
    is_parallel = placement.strategy == "dp"
    _require_claimed(placement, range(torch.cuda.device_count()) if is_parallel else [index])
    torch.cuda.set_device(index)
    torch.backends.cudnn.benchmark = not config.train.deterministic
    return torch.device("cuda", index)


def _require_claimed(placement: Placement, indices: Iterable[int]) -> None:
    """Check that CUDA's devices are the claimed cards, since a mask that came late is ignored."""
    for index in indices if placement.uuids else ():
        if (uuid := f"GPU-{torch.cuda.get_device_properties(index).uuid}") not in placement.uuids:
            raise InputError(
                f"This run took {', '.join(placement.uuids)}, but CUDA gives it {uuid}. The driver "
                "had been started with other cards: by an earlier run in this process, or as the "
                "task was imported. Put the task's hardware defaults in the YAML file, and set "
                "CUDA_VISIBLE_DEVICES in the shell, not in code."
            )
