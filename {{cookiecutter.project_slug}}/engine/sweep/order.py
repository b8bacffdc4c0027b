"""Which trial goes next. Were a long one to start last, the other cores would wait for it."""

import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping

from engine.sweep.folder import Trial
from engine.sweep.plan import Point

LAST_ROUNDS = 4  # before those, trials start in their order


def longest(points: Mapping[int, Point], trials: Iterable[Trial]) -> int:
    """The number of the point whose values have made the completed trials slowest."""
    timed = [
        (t.point, math.log(t.seconds)) for t in trials if t.status == "completed" and t.seconds
    ]
    usual = statistics.fmean(seconds for _, seconds in timed) if timed else 0.0
    excess: dict[tuple[str, str], list[float]] = defaultdict(list)
    for point, seconds in timed:
        for value in point.items():
            excess[value].append(seconds - usual)
    effect = {value: statistics.fmean(each) for value, each in excess.items()}
    return max(points, key=lambda n: sum(effect.get(value, 0.0) for value in points[n].items()))
