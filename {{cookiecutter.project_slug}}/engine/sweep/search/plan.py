"""What a sweep was asked to do: a config's layers, and a space of values to put on top."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

from engine.config import changes, load, variants
from engine.config.layers import KEPT, Layer, merge, split_override
from engine.config.sections import Config
from engine.config.syntax import Node, parse_value, quoted
from engine.errors import InputError, did_you_mean, refuse_all
from engine.sweep.records.trials import Point
from engine.sweep.search.grid import Grid
from engine.sweep.search.space import Choice, Dimension, Interval, parse_space

log = logging.getLogger(__name__)

MAX_GRID = 10_000
FIXED = ("task", "output_dir", "select", "sweep", "slurm", "format_version")
FIXED_KEYS = ("tracking", "tracking.name", "tracking.tags", "tracking.send_to")
CHANGEABLE = (
    *changes.MOVABLE,
    *(f"sweep.{key}" for key in ("trials", "parallel", "trials_per_gpu", "timeout", "retries")),
    *(f"sweep.{key}" for key in ("grace_seconds", "*_limit_mb", "give_up_after", "start")),
    *("sweep.max_minutes", "sweep.keep_checkpoints"),
)

Found = tuple[str, list[str]]  # what `Task.values_of` gave for `sweep.for_each`


class Plan:
    """Trials are numbered repeat by repeat, then group by group, then point by point.

    So raising `sweep.trials` only adds numbers. A point's repeats are its seeds, for each value of
    `average_over`. A sweep without `for_each` has one group, "".
    """

    def __init__(
        self,
        layers: list[Layer],
        space: list[Layer],
        found: Found | None = None,
        shape: dict[str, Any] | None = None,
    ) -> None:
        """Each layer of `space` is a KEY=SPACE. Makes the checks that need no task code.

        `shape` is from `variants.shape`. Without it, that of the engine's own keys is taken.
        """
        self.layers, self.space, self.found = layers, space, found
        self.dimensions, self.sources = _dimensions(space)
        typed = [layer for layer in layers if not layer.is_file]
        self.keys = [*self.dimensions, *(layer.text.partition("=")[0] for layer in typed)]
        written = changes.flatten(merge(layers, []).data())
        apart = [written.get("sweep.for_each"), written.get("sweep.average_over")]
        self.choices = {k: v.values for k, v in self.dimensions.items() if isinstance(v, Choice)}
        self.is_shaped = shape is not None
        self.shape = variants.shape(Config, self.choices, self.keys) if shape is None else shape
        for key, repeats in self.shape.get("repeats", {}).items():
            self.dimensions[key] = Choice(tuple(v for v in self.choices[key] if v not in repeats))
        conditions = {  # each group and each repeat must have the same points
            key: each
            for key, each in self.shape.get("conditions", {}).items()
            if not any(name in apart for name in [key, *each])
        }
        # A fixed KEY=VALUE that only some points have is added to those, in `overrides`.
        self.sometimes = [each for each in typed if split_override(each.text)[0] in conditions]
        self.base = [layer for layer in layers if layer not in self.sometimes]
        self.grid, problems = Grid(self.dimensions, conditions), []
        for point in islice(self.grid.corners(), 100):
            try:
                self.config = load.parse([*self.base, *self.overrides(point)]).engine
            except InputError as error:
                problems += str(error).splitlines()
        refuse_all(problems)
        self.settings = self.config.sweep
        self.group_key, self.groups = self._take_groups()
        seeds: Sequence[int | None] = self.settings.seeds or [None]
        self.repeats = [(values, seed) for values in self._take_averaged() for seed in seeds]
        self.grid = Grid(self.dimensions, conditions)
        self.points = self._count_points()
        self.trials = self.points * len(self.groups) * len(self.repeats)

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
            return key, self._take(key, "for_each")
        if key and values:
            self.sources[key] = Layer("", "sweep.for_each")
            return key, list(map(quoted, values))
        return None, [""]

    def _take_averaged(self) -> list[Point]:
        """Do the same for the `average_over` key."""
        if not (key := self.settings.average_over):
            return [{}]
        if key not in self.dimensions:
            raise InputError(
                f"sweep.average_over is {key}, so the space needs its values, as in {key}=0,1,2."
                + did_you_mean(key, self.dimensions)
            )
        return [{key: text} for text in self._take(key, "average_over")]

    def _take(self, key: str, setting: str) -> list[str]:
        dimension = self.dimensions.pop(key)
        if isinstance(dimension, Interval) or dimension.count > MAX_GRID:
            raise InputError(f"sweep.{setting} needs a list of up to {MAX_GRID:,} {key} values.")
        return [dimension.at(index) for index in range(dimension.count)]

    def lacks_shape(self) -> bool:
        """Tell whether the task's types could make one of its keys conditional, or values equal."""
        own = {k: v for k, v in self.choices.items() if k.split(".")[0] not in Config.model_fields}
        for key, texts in {} if self.is_shaped else own.items():
            values = [parse_value(text).data() for text in texts]
            siblings = {k for k in self.keys if k.startswith(key.rpartition(".")[0])} - {key}
            if siblings and isinstance(values[0], str) or any(values.count(v) > 1 for v in values):
                return True
        return False

    def lacks_groups(self) -> bool:
        """Tell whether the task has yet to be asked for the values of `for_each`."""
        return bool(self.settings.for_each and not self.group_key and not self.found)

    def locate(self, number: int) -> tuple[int, str, int | None]:
        """Return a trial's index in its group's search, its group, and any seed of the sweep's."""
        rest, repeat = divmod(number, len(self.repeats))
        index, group = divmod(rest, len(self.groups))
        return index, self.groups[group], self.repeats[repeat][1]

    def whole(self, number: int, point: Point) -> Point:
        """Return a point of the search with a trial's values of `for_each` and `average_over`."""
        group = {self.group_key: self.locate(number)[1]} if self.group_key else {}
        return group | point | self.repeats[number % len(self.repeats)][0]

    def first_of(self, group: str) -> int:
        """Return the number of a group's first trial."""
        return self.groups.index(group) * len(self.repeats)

    def _count_points(self) -> int:
        settings = self.settings
        if not (self.space or settings.seeds or self.group_key or self.lacks_groups()):
            raise InputError(
                "There is nothing to sweep. Give a space such as optim.lr=0.01,0.001, "
                "or set sweep.space or sweep.seeds."
            )
        if settings.seeds and "seed" in [*self.dimensions, settings.average_over]:
            raise InputError("Sweep over seed, or set sweep.seeds, but not both.")
        if settings.sampler != "grid" and not settings.trials:
            raise InputError(f"sweep.sampler is {settings.sampler}, so set sweep.trials.")
        if settings.sampler == "grid" and self.grid.size is None:
            key = next(k for k, each in self.dimensions.items() if isinstance(each, Interval))
            raise InputError(
                f"A grid cannot cover the interval of {key}. "
                "Use range(...), or set sweep.sampler to random or tpe."
            )
        points = min(filter(None, [settings.trials, self.grid.size]))
        if settings.sampler == "grid" and points * len(self.repeats) > MAX_GRID:
            raise InputError(
                f"This grid has {points * len(self.repeats):,} trials, past the limit of "
                f"{MAX_GRID:,}. Narrow it, or set sweep.sampler to random or tpe."
            )
        return points

    def corners(self) -> Iterator[Point]:
        """Yield a point for each choice and each bound, in the first group and the first repeat."""
        return (self.whole(0, point) for point in self.grid.corners())

    def points_to_check(self) -> list[tuple[str, Point]]:
        """Return the points to validate, with their groups: all of the first's, one of others'."""
        points = list(self.grid.corners())
        if self.settings.sampler == "grid":
            points = [self.grid.at(index) for index in range(self.points)]
        others = range(1, len(self.groups) * len(self.repeats))
        pairs = [(0, point) for point in points] + [(n, points[0]) for n in others]
        return [
            (self.locate(number)[1], self.whole(number, point))
            for number, point in pairs
            if self.locate(number)[2] == self.repeats[0][1]  # one seed will do
        ]

    def overrides(self, point: Point, seed: int | None = None) -> list[Layer]:
        layers = [replace(self.sources[key], text=f"{key}={text}") for key, text in point.items()]
        # Names go first: a later change of name would quietly drop a file's swept key.
        layers.sort(key=lambda layer: not layer.text.partition("=")[0].endswith(".name"))
        layers += [x for x in self.sometimes if self.grid.applies(split_override(x.text)[0], point)]
        return layers if seed is None else [*layers, Layer(f"seed={seed}")]

    def continuing(self, saved: "Plan", trials_so_far: int, place: object) -> "Plan":
        """Return the plan to go on with, and refuse a change that would alter the trials."""
        written = self.written()
        kept = [each for each in saved.layers if each.place == KEPT]
        kept = [each for each in kept if split_override(each.text)[0] not in written]
        plan = Plan([*kept, *self.layers], self.space, self.found, self.shape)
        differences = changes.diff(saved.outline(), plan.outline())
        advice = f"A sweep can change {', '.join(CHANGEABLE)}. For anything else, start a new one."
        changes.refuse_changes(differences, CHANGEABLE, place, advice)
        plan = Plan(plan.layers, self.space, saved.found, saved.shape)  # the same numbering
        if plan.trials >= trials_so_far:
            return plan
        log.info(f"{place} has begun trial {trials_so_far - 1}, so its total stays {saved.trials}.")
        return plan.with_key(f"sweep.trials={saved.points}")

    def refuse_too_many(self) -> None:
        """Refuse a new sweep whose groups take it past the limit."""
        points = self.points if self.settings.sampler == "grid" else 1
        if (trials := points * len(self.groups) * len(self.repeats)) > MAX_GRID:
            raise InputError(
                f"With {len(self.groups):,} value(s) of sweep.for_each, this sweep has {trials:,} "
                f"trials or more, past the limit of {MAX_GRID:,}. Narrow its grid, set "
                "sweep.sampler to random or tpe, or sweep some of the values at a time."
            )

    def with_key(self, override: str) -> "Plan":
        return Plan([*self.layers, Layer(override)], self.space, self.found, self.shape)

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
        numbering = {"seeds": len(self.repeats), "shape": self.shape}
        return {"layers": layers, "space": space, **numbering, **groups}

    @classmethod
    def from_record(cls, record: dict[str, Any], overrides: Sequence[str] = ()) -> "Plan":
        layers, space = ([Layer(**each) for each in record[part]] for part in ("layers", "space"))
        swept = {split_override(layer.text)[0] for layer in space}
        if clash := [t for t in overrides if split_override(t)[0] in swept or _parse(Layer(t))]:
            raise InputError(f"{clash[0]}: a sweep's space cannot change. Start a new sweep.")
        layers += map(Layer, overrides)
        return cls(layers, space, record["found"], record["shape"])


def _dimensions(space: list[Layer]) -> tuple[dict[str, Dimension], dict[str, Layer]]:
    """Parse each KEY=SPACE, and return the dimensions with the layers that they come from."""
    dimensions, sources, problems = {}, {}, []
    for layer in space:
        try:
            key, text = split_override(layer.text)
            dimensions[key], sources[key] = _parse(layer) or Choice((text,)), layer
            if key.partition(".")[0] in FIXED or key in FIXED_KEYS:
                is_list = key in ("sweep.seeds", "tracking.tags", "tracking.send_to")
                hint = f" A list is written [{text}]." if is_list else ""
                problems.append(f"{layer.place}: {key} cannot be swept.{hint}")
        except InputError as error:
            problems.append(str(error))
    refuse_all(problems)
    return dimensions, sources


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
