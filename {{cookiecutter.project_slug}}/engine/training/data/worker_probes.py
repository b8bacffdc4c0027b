"""Whether a loader worker would give the batches that the training process itself gives."""

import pickle

from engine.process import forks
from engine.training.data.datasets import Datasets
from engine.training.data.fingerprint import sums_of
from engine.training.run import TrainingRun

HAS_STATE = "the data set has a random generator or other state of its own"
UNPICKLABLE = "a worker cannot hand over a batch that does not pickle"


def why_no_workers(datasets: Datasets, split: str) -> str:
    """Read a small batch twice in a fork, as a worker would, and return what speaks against one."""

    def look() -> str:
        batch = datasets.head(split, 2)
        first = sums_of("batch", batch)
        try:
            pickle.dumps(batch)
        except Exception:  # A worker would lose such a batch, and the run would wait for ever.
            return UNPICKLABLE
        is_same = split in datasets.streams or sums_of("batch", datasets.head(split, 2)) == first
        return "" if is_same else HAS_STATE

    if split in datasets.in_memory or split not in datasets.splits or not forks.SUPPORTED:
        return ""
    why = forks.in_fork(look, patient=True) if datasets.can_fork else None
    return "the data set cannot be read in a forked process" if why is None else why


def follows_the_step(datasets: Datasets, run: TrainingRun) -> bool:
    """Tell whether a stream's first batch would be another one later in the run.

    Its worker reads ahead by itself, and so cannot be told the step of each batch.
    """

    def first_batch(step: int, epoch: int) -> object:
        def look() -> object:
            run.progress.step, run.progress.epoch = step, epoch
            return sums_of("batch", datasets.head("train", 2))

        return forks.in_fork(look, patient=True)

    last = (run.progress.total_steps or 10**6) - 1, datasets.task.config.train.epochs - 1
    early = first_batch(0, 0)
    return early != first_batch(*last) and early == first_batch(0, 0)
