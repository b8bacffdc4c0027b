"""The points that several dimensions make, where some keys exist only beside a certain `name`."""

import itertools
import math
from collections.abc import Iterator, Mapping

from engine.config.variants import Conditions
from engine.sweep.records.trials import Point
from engine.sweep.search.space import Choice, Dimension, Interval


class Grid:
    """Has a branch for each combination of the names that other keys depend on."""

    def __init__(self, dimensions: Mapping[str, Dimension], conditions: Conditions) -> None:
        self.conditions = conditions
        selectors = [key for key in dimensions if any(key in each for each in conditions.values())]
        combinations = itertools.product(*(dimensions[key].bounds() for key in selectors))
        named = [self.active(dict(zip(selectors, each, strict=True))) for each in combinations]
        self.branches = [
            {
                key: Choice((names[key],)) if key in names else dimension
                for key, dimension in dimensions.items()
                if self.applies(key, names)
            }
            for names in {tuple(each.items()): each for each in named}.values()
        ]
        is_endless = any(isinstance(each, Interval) for each in dimensions.values())
        self.size = None if is_endless else sum(map(_size, self.branches))

    def applies(self, key: str, point: Point) -> bool:
        return all(point.get(name) in texts for name, texts in self.conditions.get(key, {}).items())

    def active(self, point: Point) -> Point:
        """Return the point without the keys that its names do not have."""
        return {key: text for key, text in point.items() if self.applies(key, point)}

    def __contains__(self, point: Point) -> bool:
        return any(
            branch.keys() == point.keys() and all(branch[k].find(point[k]) for k in point)
            for branch in self.branches
        )

    def at(self, index: int) -> Point:
        """Return the point at an index. Within a branch, the last key changes fastest."""
        for branch in self.branches:
            if index < _size(branch):
                break
            index -= _size(branch)
        point = {}
        for key, dimension in reversed(branch.items()):
            assert not isinstance(dimension, Interval)
            index, position = divmod(index, dimension.count)
            point[key] = dimension.at(position)
        return {key: point[key] for key in branch}

    def corners(self) -> Iterator[Point]:
        """Yield a point for each choice and each bound, with the other keys at their first."""
        for branch in self.branches:
            first = {key: dimension.bounds()[0] for key, dimension in branch.items()}
            yield first
            for key, dimension in branch.items():
                yield from (first | {key: value} for value in dimension.bounds()[1:])


def _size(branch: Mapping[str, Dimension]) -> int:
    return math.prod(dimension.count or 1 for dimension in branch.values())
