"""What a sweep was asked to do: a config's layers, and a space of values to put on top."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from typing import Any

from engine.config import changes, load
from engine.config.layers import Layer, merge, split_override
from engine.config.syntax import Node, quoted
from engine.errors import InputError, refuse_all
from engine.sweep.records.trials import Point
from engine.sweep.search.space import Choice, Dimension, Interval, parse_space

log = logging.getLogger(__name__)

MAX_GRID = 10_000
FIXED = ("task", "output_dir", "select", "sweep", "slurm", "format_version")
CHANGEABLE = (
    *changes.MOVABLE,
    *(f"sweep.{key}" for key in ("trials", "parallel", "trials_per_gpu", "timeout", "retries")),
    *(f"sweep.{key}" for key in ("grace_seconds", "*_limit_mb", "give_up_after", "start")),
)

Found = tuple[str, list[str]]  # what `Task.values_of` gave for `sweep.for_each`


class Plan:
    """Trials are numbered seed by seed, then group by group, then point by point.

    So raising `sweep.trials` only adds numbers. A sweep without `for_each` has one group, "".
    """

    def __init__(self, layers: list[Layer], space: list[Layer], found: Found | None = None) -> None:
        """Each layer of `space` is a KEY=SPACE. Makes the checks that need no task code."""
        self.layers, self.space, self.found = layers, space, found
        self.dimensions: dict[str, Dimension] = {}
        self.sources: dict[str, Layer] = {}
        problems = []
        for layer in space:
            try:
                key, text = split_override(layer.text)
                self.dimensions[key], self.sources[key] = _parse(layer) or Choice((text,)), layer
                if key.partition(".")[0] in FIXED:
                    hint = f" A list is written [{text}]." if key == "sweep.seeds" else ""
                    problems.append(f"{layer.place}: {key} cannot be swept.{hint}")
            except InputError as error:
                problems.append(str(error))
        refuse_all(problems)
        for point in list(self.corners())[:100]:
            try:
                self.config = load.check_engine_keys([*layers, *self.overrides(point)])
            except InputError as error:
                problems += str(error).splitlines()
        refuse_all(problems)
        self.settings = self.config.sweep
        self.seeds: Sequence[int | None] = self.settings.seeds or [None]
        self.group_key, self.groups = self._take_groups()
        counts = [dimension.count for dimension in self.dimensions.values()]
        self.size = None if None in counts else math.prod(filter(None, counts))
        self.points = self._count_points()
        self.trials = self.points * len(self.groups) * len(self.seeds)

    @classmethod
    def from_arguments(cls, layers: list[Layer], arguments: Sequence[str]) -> "Plan":
        """Build a plan. An argument adds a key to the file's space, replaces one, or fixes it."""
        typed = [Layer(text) for text in arguments]
        layers = layers + [layer for layer in typed if _parse(layer) is None]
        written = merge(layers, []).children.get("sweep", Node({}, "")).children.get("space")
        space = dict(_space_in(written)) if written else {}
        for layer in typed:
            key, _ = split_override(layer.text)
            if _parse(layer):
                space[key] = layer
            else:
                space.pop(key, None)
        return cls(layers, list(space.values()))

    def _take_groups(self) -> tuple[str | None, list[str]]:
        """Return the `for_each` key and its values, and remove it from the keys to search over."""
        key, values = self.found or (self.settings.for_each, [])
        if key and key in self.dimensions:
            dimension = self.dimensions.pop(key)
            if isinstance(dimension, Interval) or dimension.count > MAX_GRID:
                raise InputError(f"sweep.for_each needs a list of up to {MAX_GRID:,} {key} values.")
            return key, [dimension.at(index) for index in range(dimension.count)]
        if key and values:
            self.sources[key] = Layer("", "sweep.for_each")
            return key, list(map(quoted, values))
        return None, [""]

    def lacks_groups(self) -> bool:
        """Tell whether the task has yet to be asked for the values of `for_each`."""
        return bool(self.settings.for_each and not self.group_key and not self.found)

    def locate(self, number: int) -> tuple[int, str, int | None]:
        """Return a trial's index in its group's search, its group, and any seed of the sweep's."""
        rest, repeat = divmod(number, len(self.seeds))
        index, group = divmod(rest, len(self.groups))
        return index, self.groups[group], self.seeds[repeat]

    def in_group(self, group: str, point: Point) -> Point:
        return {self.group_key: group} | point if self.group_key else point

    def _count_points(self) -> int:
        settings = self.settings
        if not (self.dimensions or settings.seeds or self.group_key or self.lacks_groups()):
            raise InputError(
                "There is nothing to sweep. Give a space such as optim.lr=0.01,0.001, "
                "or set sweep.space or sweep.seeds."
            )
        if settings.seeds and "seed" in self.dimensions:
            raise InputError("Sweep over seed, or set sweep.seeds, but not both.")
        if settings.sampler != "grid" and not settings.trials:
            raise InputError(f"sweep.sampler is {settings.sampler}, so set sweep.trials.")
        if settings.sampler == "grid" and self.size is None:
            key = next(k for k, each in self.dimensions.items() if isinstance(each, Interval))
            raise InputError(
                f"A grid cannot cover the interval of {key}. "
                "Use range(...), or set sweep.sampler to random or tpe."
            )
        points = min(filter(None, [settings.trials, self.size]))
        if settings.sampler == "grid" and points * len(self.seeds) > MAX_GRID:
            raise InputError(
                f"This grid has {points * len(self.seeds):,} trials, past the limit of "
                f"{MAX_GRID:,}. Narrow it, or set sweep.sampler to random or tpe."
            )
        return points

    def grid_point(self, index: int) -> Point:
        """Return the grid's point at an index. The last key changes fastest."""
        point = {}
        for key, dimension in reversed(self.dimensions.items()):
            assert not isinstance(dimension, Interval)
            index, position = divmod(index, dimension.count)
            point[key] = dimension.at(position)
        return {key: point[key] for key in self.dimensions}

    def corners(self) -> Iterator[Point]:
        """Yield a point for each choice and each bound, with the other keys at their first."""
        first = {key: dimension.bounds()[0] for key, dimension in self.dimensions.items()}
        yield first
        for key, dimension in self.dimensions.items():
            yield from (first | {key: value} for value in dimension.bounds()[1:])

    def points_to_check(self) -> list[tuple[str, Point]]:
        """Return the points to validate, with their groups: all of the first's, one of others'."""
        points = list(self.corners())
        if self.settings.sampler == "grid":
            points = [self.grid_point(index) for index in range(self.points)]
        pairs = [(self.groups[0], point) for point in points]
        pairs += [(group, points[0]) for group in self.groups[1:]]
        return [(group, self.in_group(group, point)) for group, point in pairs]

    def overrides(self, point: Point, seed: int | None = None) -> list[Layer]:
        layers = [replace(self.sources[key], text=f"{key}={text}") for key, text in point.items()]
        # Names go first: a later change of name would quietly drop a file's swept key.
        layers.sort(key=lambda layer: not layer.text.partition("=")[0].endswith(".name"))
        return layers if seed is None else [*layers, Layer(f"seed={seed}")]

    def continuing(self, saved: "Plan", trials_so_far: int, place: object) -> "Plan":
        """Return the plan to go on with, and refuse a change that would alter the trials."""
        differences = changes.diff(saved.outline(), self.outline())
        advice = f"A sweep can change {', '.join(CHANGEABLE)}. For anything else, start a new one."
        changes.refuse_changes(differences, CHANGEABLE, place, advice)
        plan = Plan(self.layers, self.space, saved.found) if saved.found else self
        if plan.trials >= trials_so_far:
            return plan
        log.info(f"{place} has begun trial {trials_so_far - 1}, so its total stays {saved.trials}.")
        return Plan([*self.layers, Layer(f"sweep.trials={saved.points}")], self.space, saved.found)

    def written(self) -> dict[str, Any]:
        return changes.flatten(merge(self.layers, []).data())

    def outline(self) -> dict[str, Any]:
        """Return the written keys and the sweep's defaults, which tell two plans apart."""
        defaults = changes.flatten(self.config.model_dump(mode="json", include={"sweep"}))
        outline = self.written() | defaults
        ignored = ("sweep.space", "output_dir", "select.mode")  # the task's check compares that
        outline = {key: value for key, value in outline.items() if not key.startswith(ignored)}
        spaces = dict(split_override(layer.text.replace(" ", "")) for layer in self.space)
        return outline | spaces | {"the order of the swept keys": list(spaces)}

    def to_record(self) -> dict[str, Any]:
        layers, space = list(map(asdict, self.layers)), list(map(asdict, self.space))
        groups = {"found": self.found, "group_key": self.group_key, "groups": self.groups}
        return {"layers": layers, "space": space, "seeds": len(self.seeds), **groups}

    @classmethod
    def from_record(cls, record: dict[str, Any], overrides: Sequence[str] = ()) -> "Plan":
        layers, space = ([Layer(**each) for each in record[part]] for part in ("layers", "space"))
        swept = {split_override(layer.text)[0] for layer in space}
        if clash := [t for t in overrides if split_override(t)[0] in swept or _parse(Layer(t))]:
            raise InputError(f"{clash[0]}: a sweep's space cannot change. Start a new sweep.")
        return cls(layers + list(map(Layer, overrides)), space, record.get("found"))


def _parse(layer: Layer) -> Dimension | None:
    key, text = split_override(layer.text)
    try:
        return parse_space(text)
    except ValueError as error:
        reason = str(error) if str(error).endswith((".", "?")) else f"{error}."
        raise InputError(f"{layer.place}: {key}={text}: {reason}") from None


def _space_in(node: Node, prefix: str = "") -> Iterator[tuple[str, Layer]]:
    """Yield the keys of `sweep.space`, dotted or nested, as layers. A list is a choice."""
    for name, child in node.children.items():
        key = prefix + name
        if isinstance(child.value, dict):
            yield from _space_in(child, f"{key}.")
        else:
            is_list = isinstance(child.value, list)
            text = f"choice({child.text()[1:-1]})" if is_list else child.value
            yield key, Layer(f"{key}={text}", child.place, cwd=child.cwd)
