"""The CPU threads of torch, LightGBM and BLAS: how many there are, and how they wait."""

import os
import sys

import psutil

from engine.hardware.budget import number_in

COUNT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
_in_force = {name: os.environ.get(name) for name in COUNT_VARIABLES}
_blas_limit: int | None = None


def without_spinning() -> dict[str, str]:
    """Return the variables that make idle threads sleep, except where the user has set their own.

    By default a thread spins for milliseconds while it waits for the others. If one of those has
    lost its core to another program, every small operation then takes that long. The libraries
    read these variables as they load. They change no result.
    """
    wanted = {"OPENBLAS_THREAD_TIMEOUT": "12"}  # 2**12 cycles
    if "OMP_WAIT_POLICY" not in os.environ:
        wanted |= {"GOMP_SPINCOUNT": "1000", "KMP_BLOCKTIME": "0"}  # GNU's; Intel's and LLVM's
    return {name: value for name, value in wanted.items() if name not in os.environ}


def default_count(cores: int) -> int:
    """Return the count that torch would take by itself, but at most `cores`.

    The machine's load has no say, since another count would round differently.
    """
    own = number_in("OMP_NUM_THREADS") or number_in("MKL_NUM_THREADS")
    return min(cores, own or psutil.cpu_count(logical=False) or cores)


def variables(count: int) -> dict[str, str]:
    """Return the variables for a thread count. A lower one of the user's for NumPy's BLAS stays."""
    global _blas_limit
    if _blas_limit is None:  # asked once, since `set_count` overwrites it
        _blas_limit = number_in("OPENBLAS_NUM_THREADS")
    blas = min(count, _blas_limit or count)
    return dict(zip(COUNT_VARIABLES, map(str, (count, count, blas)), strict=True))


def set_count(count: int) -> None:
    """Set the thread count of the libraries that are loaded, and of those that load later."""
    os.environ.update(wanted := variables(count))
    if wanted != _in_force:  # searching the loaded libraries is a tenth of a short trial
        from threadpoolctl import threadpool_limits

        threadpool_limits({"openmp": count, "blas": int(wanted["OPENBLAS_NUM_THREADS"])})
        _in_force.update(wanted)
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)
