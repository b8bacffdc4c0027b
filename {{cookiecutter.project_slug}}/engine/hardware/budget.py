"""How much of this machine is ours. `os.cpu_count()` and free RAM describe the whole host."""

import contextlib
import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

MB = 2**20
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def cpu_cores(root: Path = Path("/")) -> int:
    """Return the least of the affinity mask, the cgroup quota and the Slurm allocation."""
    limits = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for group in _cgroups(root, "cpu"):
        quota = _numbers(group / "cpu.max") or (
            _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        )
        if len(quota) == 2:
            limits.append(quota[0] // quota[1])
    if slurm := number_in("SLURM_CPUS_PER_TASK") or number_in("SLURM_CPUS_ON_NODE"):
        limits.append(slurm)
    return max(1, min(limits))


def free_memory_mb(root: Path = Path("/")) -> int:
    """Return the least of the host's free RAM, the room in our cgroups and Slurm's allocation."""
    limits = [psutil.virtual_memory().available]
    for group in _cgroups(root, "memory"):
        if limit := _numbers(group / "memory.max") or _numbers(group / "memory.limit_in_bytes"):
            words = _read(group / "memory.stat").split()
            used = dict(zip(words[::2], map(int, words[1::2]), strict=True))
            # File cache is left out: the kernel gives it back when we need the room.
            kinds = ("anon", "shmem") if "anon" in used else ("total_rss", "total_shmem")
            limits.append(limit[0] - sum(used.get(kind, 0) for kind in kinds))
    per_cpu = number_in("SLURM_MEM_PER_CPU") * number_in("SLURM_CPUS_ON_NODE")
    if slurm := number_in("SLURM_MEM_PER_NODE") or per_cpu:
        limits.append(slurm * MB)
    return max(0, int(min(limits)) // MB)


def free_shm_mb() -> int:
    """Return the room in /dev/shm, through which loader workers hand over their batches."""
    has_shm = os.path.isdir("/dev/shm")
    return shutil.disk_usage("/dev/shm").free // MB if has_shm else free_memory_mb()


def peak_memory_mb() -> float:
    """Return the most RAM that this process has held."""
    # getrusage would also count the process that started us, up to our exec.
    for line in _read(Path("/proc/self/status")).splitlines():
        if line.startswith("VmHWM:"):
            return round(int(line.split()[1]) / 1024, 1)
    memory = psutil.Process().memory_info()
    return round(float(getattr(memory, "peak_wset", memory.rss)) / MB, 1)


def reuse_freed_memory() -> None:
    """Have glibc keep a step's freed tensors. The kernel would zero them anew for the next step."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if sys.platform == "linux" and not is_tuned:
        with contextlib.suppress(AttributeError):  # another C library
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_TRIM_THRESHOLD, 256 * MB)
            mallopt(_M_MMAP_THRESHOLD, 32 * MB)  # the most that it allows


def return_freed_memory() -> None:
    """Have glibc give back what it has kept, such as a model that is gone."""
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # another C library
            ctypes.CDLL(None).malloc_trim(0)


def number_in(name: str) -> int:
    """Return the whole number in an environment variable, or 0."""
    value = os.environ.get(name, "")
    return int(value) if value.isdigit() else 0


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield our cgroup and its ancestors, for cgroup v2 and v1. Each can set a limit."""
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(name.lstrip("/"))
            for each in (group, *group.parents):
                yield root / "sys/fs/cgroup" / controllers / each


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text()
    return ""


def _numbers(path: Path) -> list[int]:
    """Return the file's numbers, or none if it says "max" or -1, which both mean no limit."""
    words = _read(path).split()
    return [int(word) for word in words] if all(word.isdigit() for word in words) else []
