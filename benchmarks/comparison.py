"""Measuring several sides in turn, and showing their medians, ranges and ratios."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

T = TypeVar("T")


def in_turn(sides: Mapping[str, Callable[[int], T]], repeats: int = 3) -> dict[str, list[T]]:
    """Each side is called with the repeat's number. Every other repeat runs in reverse order."""
    found: dict[str, list[T]] = {name: [] for name in sides}
    for repeat in range(repeats):
        for name in reversed(list(sides)) if repeat % 2 else sides:
            found[name].append(sides[name](repeat))
    return found


def spread(values: Sequence[float], style: str = ".3g") -> str:
    low, middle, high = min(values), statistics.median(values), max(values)
    return f"{middle:{style}} ({low:{style}} to {high:{style}})"


def show(
    title: str,
    figures: Mapping[str, Sequence[float]],
    style: str = ".3g",
    rates: bool = False,
    targets: Mapping[str, float] = {},
) -> None:
    """The first side is ours. The figures are times, or else `rates`, of which more is better."""
    print(title)
    ours, *peers = figures
    print(f"  {ours}: {spread(figures[ours], style)}")
    for name in peers:
        ratio = statistics.median(figures[name]) / statistics.median(figures[ours])
        ratio = 1 / ratio if rates else ratio
        line = f"  {name}: {spread(figures[name], style)}; we are {ratio:.2f} times as fast"
        if name in targets:
            line += f", and {'meet' if ratio >= targets[name] else 'MISS'} {targets[name]:.3g}"
        print(line, flush=True)
