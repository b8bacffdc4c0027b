"""Finding the swept keys that change nothing, as when the task does not read them."""

import logging

from engine.storage.curves import read_rows
from engine.sweep.records.trials import Point, Trial

log = logging.getLogger(__name__)


class IdleKeys:
    """Compares the curves of completed trials that differ in one key alone.

    A sampled search has few such pairs. There a key shows only if all curves are the same.
    """

    def __init__(self, metric: str) -> None:
        self.prefixes = ("train/", "val/", metric)  # Timings always differ.
        self.first: dict[tuple[str, frozenset[tuple[str, str]]], tuple[Trial, int]] = {}
        self.earliest: tuple[Trial, int] | None = None
        self.same: dict[str, tuple[int, int]] = {}  # for each key, two trials with one curve
        self.active: set[str] = set()
        self.same_in_all: dict[str, tuple[int, int]] | None = {}  # None once two curves differ
        self.reported: set[str] = set()

    def observe(self, trial: Trial) -> None:
        """Compare a completed trial with the earlier ones."""
        rows = [*read_rows(trial.folder.path), trial.metrics]
        values = [(k, v) for row in rows for k, v in row.items() if k.startswith(self.prefixes)]
        point, curve = _with_seed(trial), hash(repr(values))
        for key in point:
            others = frozenset(pair for pair in point.items() if pair[0] != key)
            earlier, its_curve = self.first.setdefault((key, others), (trial, curve))
            if its_curve != curve:
                self.active.add(key)
            elif _with_seed(earlier)[key] != point[key]:
                self.same.setdefault(key, (earlier.number, trial.number))
        earlier, its_curve = self.earliest = self.earliest or (trial, curve)
        if its_curve != curve or self.same_in_all is None:
            self.same_in_all = None
        else:
            for key, _ in point.items() - _with_seed(earlier).items():
                self.same_in_all.setdefault(key, (earlier.number, trial.number))

    def found(self) -> dict[str, tuple[int, int]]:
        """Return each key that has changed no curve, with two trials that show it."""
        pairs = (self.same_in_all or {}) | self.same
        return {key: pairs[key] for key in sorted(pairs) if key not in self.active}

    def report(self) -> None:
        """Warn of each such key once."""
        for key, (one, other) in self.found().items():
            if key not in self.reported:
                self.reported.add(key)
                log.warning(
                    f"{key} has changed no curve so far: trials {one} and {other} differ in it, "
                    "and have the same. Does the task use it?"
                )


def _with_seed(trial: Trial) -> Point:
    return trial.point | {"seed": str(trial.seed)}
