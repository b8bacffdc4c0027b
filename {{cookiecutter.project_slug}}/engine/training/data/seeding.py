"""Random state is derived from the seed and a position, never carried along.

So a checkpoint needs only the position, and neither the loader's workers nor an evaluation, a
retry or a resume can shift what comes next.
"""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch


def derive(*position: object) -> int:
    """Return the seed for a position, such as `(seed, "step", 7)`."""
    return int.from_bytes(hashlib.blake2b(repr(position).encode(), digest_size=8).digest())


@contextlib.contextmanager
def preserved() -> Iterator[None]:
    """Restore the CPU's random state after the block."""
    python, numpy = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        yield
    random.setstate(python)
    np.random.set_state(numpy)


def reseed(*position: object, device: str = "cpu") -> None:
    """Seed `random`, NumPy and torch for a position."""
    seed = derive(*position)
    random.seed(seed)
    np.random.seed(seed >> 32)  # the other half than torch's, whose generator is the same
    torch.default_generator.manual_seed(seed)  # torch.manual_seed takes 25 times as long
    if device == "cuda":
        # A rank's own card gets the seed itself, and DataParallel's further cards get others.
        generators, own = torch.cuda.default_generators, torch.cuda.current_device()
        for index, generator in enumerate(generators):
            generator.manual_seed(seed ^ ((index - own) % len(generators)))
    elif device == "mps":
        torch.mps.manual_seed(seed)
