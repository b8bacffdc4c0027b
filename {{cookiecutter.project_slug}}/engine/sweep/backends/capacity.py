"""Dividing the machine's cores, memory and GPUs between trials."""

import logging
from dataclasses import dataclass

from engine.config.sections import Sweep
from engine.hardware import budget
from engine.process.request import SweepCheck

log = logging.getLogger(__name__)

SLURM_JOBS = 16  # for `parallel: auto`


@dataclass
class Capacity:
    parallel: int
    cores: int | None  # for each trial; None is all that its job was given
    memory_mb: float  # for all trials together; infinite when the user has set `parallel`
    trial_mb: float  # what a trial is thought to need; it rises as trials complete

    def share_between(self, trials: int) -> None:
        """Give each trial more cores, if fewer are left to run than fit."""
        if self.cores and trials < self.parallel:
            self.cores, self.parallel = self.cores * self.parallel // trials, trials

    def has_room(self, running: int) -> bool:
        fits = (running + 1) * self.trial_mb <= self.memory_mb
        return running == 0 or (running < self.parallel and fits)


def divide(settings: Sweep, trials: int, needs: SweepCheck, data_mb: float) -> Capacity:
    """Decide how many trials run at once. `data_mb` is a trial's RAM with only its data."""
    cores, devices, gpus = needs.cores, needs.devices, needs.gpus
    if settings.backend == "slurm":
        parallel = SLURM_JOBS if settings.parallel == "auto" else settings.parallel
        log.info(f"{trials} trials, as up to {parallel} Slurm job(s) at a time (sweep.parallel).")
        return Capacity(parallel, None, float("inf"), 0)
    all_cores, memory_mb = budget.cpu_cores(), 0.9 * budget.free_memory_mb()
    trial_mb = settings.memory_limit_mb or 1.5 * data_mb * (1 if gpus else devices)
    limits = {"the trials": trials}
    if settings.parallel == "auto":
        limits |= {"the cores": all_cores // cores, "memory": int(memory_mb // max(trial_mb, 1))}
        if gpus:
            limits["the GPUs with room"] = gpus * settings.trials_per_gpu // devices
    else:
        limits["sweep.parallel"], memory_mb = settings.parallel, float("inf")
    bound = min(limits, key=limits.__getitem__)
    parallel = max(1, limits[bound])
    each = max(1, all_cores // parallel)
    log.info(f"{trials} trials, {parallel} at a time (set by {bound}), {each} core(s) each.")
    return Capacity(parallel, each, memory_mb, trial_mb)
