"""Asynchronous successive halving, ASHA (Li et al., 2020): which trials go on from a rung.

It knows only the trials' curves, so a resumed sweep rebuilds it from the folders. Rungs are counted
in points of the curve.
"""

import bisect
import math
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence


class Halving:
    """Ranks one group's trials at each rung, by their best score up to it."""

    def __init__(self, first: int, reduction: int, mode: str) -> None:
        self.first, self.reduction, self.sign = first, reduction, 1 if mode == "min" else -1
        self.rungs: dict[int, list[tuple[float, int]]] = defaultdict(list)  # sorted, the best first
        self.reached: dict[int, dict[int, float]] = defaultdict(dict)  # each trial's, by rung

    def _rungs(self) -> Iterator[int]:
        rung = self.first
        while True:
            yield rung
            rung *= self.reduction

    def record(self, number: int, curve: Sequence[float]) -> None:
        """Enter a trial at each rung that it has reached. An empty curve takes it out again."""
        for rung, score in self.reached.pop(number, {}).items():
            self.rungs[rung].remove((score, number))
        for rung in self._rungs():
            if rung > len(curve):
                break
            finite = (self.sign * score for score in curve[:rung] if math.isfinite(score))
            self.reached[number][rung] = score = min(finite, default=math.inf)
            bisect.insort(self.rungs[rung], (score, number))

    def rung_of(self, number: int) -> int:
        return max(self.reached[number], default=0)

    def next_rung(self, number: int) -> int:
        return self.rung_of(number) * self.reduction or self.first

    def promotion(self, paused: Container[int], is_last_call: bool = False) -> int | None:
        """Return a paused trial among the best of its rung, from the highest rung that has one.

        A rung waits until enough trials have reached it, unless no more are to come.
        """
        for rung in sorted(self.rungs, reverse=True):
            if is_last_call or len(self.rungs[rung]) >= self._enough_at(rung):
                for _, number in self._best_of(rung):
                    if number in paused and self.rung_of(number) == rung:
                        return number
        return None

    def bars(self, number: int) -> dict[int, float | None]:
        """Return, for each rung ahead of a trial, the score by which it would be promoted at once.

        The last rung has None: too few trials have reached it to tell.
        """
        bars: dict[int, float | None] = {}
        rung = self.next_rung(number)
        while (with_it := len(self.rungs.get(rung, ())) + 1) >= self._enough_at(rung):
            last_to_go_on, _ = self.rungs[rung][self._places(with_it) - 1]
            bars[rung] = self.sign * last_to_go_on
            rung *= self.reduction
        return bars | {rung: None}

    def _enough_at(self, rung: int) -> int:
        """Return how many trials must have reached a rung before any goes on.

        The paper waits for `reduction` at each. At the later ones that takes many epochs, in which
        no trial can complete, so there the better of the first two goes on.
        """
        return self.reduction if rung == self.first else 2

    def _places(self, trials: int) -> int:
        return max(1, trials // self.reduction)

    def _best_of(self, rung: int) -> list[tuple[float, int]]:
        return self.rungs[rung][: self._places(len(self.rungs[rung]))]

    def leader(self, among: Container[int]) -> int | None:
        """Return the best of these trials at the highest rung that any of them has reached."""
        entries = (each for rung in sorted(self.rungs, reverse=True) for each in self.rungs[rung])
        return next((number for _, number in entries if number in among), None)

    def is_behind(self, number: int, rung: int) -> bool:
        """Tell whether a trial that cannot pause is to stop at a rung that it has just reached."""
        last_to_go_on, _ = self._best_of(rung)[-1]
        return self.reached[number][rung] > last_to_go_on
