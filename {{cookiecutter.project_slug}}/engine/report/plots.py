"""The report's figures, as SVG to put inside the page."""

import io
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from engine.config.syntax import scalar

# Text stays text: the browser draws it, in any script, and `$` starts no formula.
STYLE: Any = {
    "svg.fonttype": "none",
    "text.parse_math": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#ececec",
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
}
NAMED_CURVES = 5


def curves(lines: Mapping[str, Mapping[int, float]], x_label: str, y_label: str) -> str:
    """Draw curves. The first few get a colour and a name, and the rest are grey."""
    axes = _axes(x_label, y_label)
    for place, (label, line) in enumerate(lines.items()):
        x, y, marker = list(line), list(line.values()), "." if len(line) < 30 else ""
        if place < NAMED_CURVES:
            axes.plot(x, y, marker=marker, label=label, zorder=10 - place)
        else:
            axes.plot(x, y, color="#c4c4c4", linewidth=0.8)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(lines) > 1:
        axes.legend(frameon=False)
    return _svg(axes)


def against(
    key: str, values: Sequence[str], metric: str, scores: Sequence[float], winners: int
) -> str:
    """Plot scores against a key's values. The first `winners` points are starred."""
    axes = _axes(key, metric)
    numbers = [float(n) for n in map(scalar, values) if type(n) in (int, float) and n is not None]
    if len(numbers) < len(values):
        names = sorted(set(values))
        numbers = [names.index(value) for value in values]
        axes.set_xticks(range(len(names)), [name[-24:] for name in names])
        axes.margins(x=0.2)
    else:
        low, high = min(numbers), max(numbers)
        if low > 0 and math.log10(high / low) >= 1:
            axes.set_xscale("log")
            axes.minorticks_off()
            axes.xaxis.set_major_formatter("{x:g}")
        ticks = sorted(set(numbers))
        places = [math.log(n) for n in ticks] if axes.get_xscale() == "log" else ticks
        room = (places[-1] - places[0]) / 10  # that a label needs
        if all(b - a >= room for a, b in itertools.pairwise(places)):
            axes.set_xticks(ticks, [f"{n:.3g}" for n in ticks])
    if all(isinstance(score, int) for score in scores):  # ranks
        axes.yaxis.set_major_locator(MaxNLocator(integer=True))
    axes.scatter(numbers[winners:], scores[winners:], s=18, alpha=0.6)
    axes.scatter(numbers[:winners], scores[:winners], s=90, marker="*", color="#d9480f")
    return _svg(axes)


def per_trial(values: Mapping[int, float], label: str) -> str:
    axes = _axes("trial", label)
    axes.plot(list(values), list(values.values()), "o", markersize=3.5)
    axes.set_ylim(0, 1.1 * max(values.values()))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    return _svg(axes)


def _axes(x_label: str, y_label: str) -> Axes:
    axes = Figure(figsize=(4.4, 2.9)).add_axes((0.17, 0.17, 0.8, 0.79))
    axes.set(xlabel=x_label, ylabel=y_label)
    return axes


def _svg(axes: Axes) -> str:
    text = io.StringIO()
    unsigned = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    assert isinstance(axes.figure, Figure)
    axes.figure.savefig(text, format="svg", metadata=unsigned)
    return "<svg" + text.getvalue().partition("<svg")[2]
