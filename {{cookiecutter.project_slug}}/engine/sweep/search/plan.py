"""What a sweep was asked to do: a config's layers, and a space of values to put on top."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from itertools import count, islice
from typing import Any, NamedTuple

from engine.config import changes, load, variants
from engine.config.layers import Layer, merge, split_override
from engine.config.sections import Config
from engine.config.syntax import Node, parse_value, quoted
from engine.errors import InputError, did_you_mean, refuse_all
from engine.sweep.records.trials import Point, Trial
from engine.sweep.search.grid import Grid
from engine.sweep.search.space import Choice, Dimension, Interval, parse_space

MAX_GRID = 10_000
FIXED = ("task", "output_dir", "select", "sweep", "slurm", "format_version")
FIXED_KEYS = ("tracking", "tracking.name", "tracking.tags", "tracking.send_to")
FIRST_FRESH_SEED = 1001


class Place(NamedTuple):
    """Says what a trial is in a plan."""

    position: int  # of its point, in its group's search; this is `Trial.index`
    group: str
    fold: str | None  # its value of `average_over`
    seed: int | None  # None unless the sweep sets it
    is_fresh: bool = False  # It confirms its point on a fresh seed.


@dataclass(frozen=True)
class Known:
    """Holds what a plan has learned from the task, or keeps from the sweep's beginning."""

    found: tuple[str, list[str]] | None = None  # what `Task.values_of` gave for `sweep.for_each`
    shape: dict[str, Any] | None = None  # from `variants.shape`; else the engine's keys' is taken
    own_point: Point | None = None  # the config's own values, for `sweep.include_base`
    first_point: Point | None = None  # whose config and data a resume compares with today's
    joined: Point = field(default_factory=dict)  # the old values of keys that a resume has swept
    groups: Sequence[str] = ()  # They stay in this order, before any new ones.


class Plan:
    """Trials are numbered repeat by repeat, then group by group, then point by point.

    So raising `sweep.trials` only adds numbers. A point's repeats are its seeds, for each value of
    `average_over`. A sweep without `for_each` has one group, "".
    """

    def __init__(self, layers: list[Layer], space: list[Layer], known: Known | None = None) -> None:
        """Each layer of `space` is a KEY=SPACE. Makes the checks that need no task code."""
        self.layers, self.space, self.known = layers, space, known or Known()
        self.dimensions, self.sources = _dimensions(space)
        typed = [layer for layer in layers if not layer.is_file]
        self.keys = [*self.dimensions, *(layer.text.partition("=")[0] for layer in typed)]
        written = changes.flatten(merge(layers, []).data())
        apart = [written.get("sweep.for_each"), written.get("sweep.average_over")]
        self.choices = {k: v.values for k, v in self.dimensions.items() if isinstance(v, Choice)}
        self.shape = self.known.shape or {}
        if self.known.shape is None:
            self.shape = variants.shape(Config, self.choices, self.keys)
        for key, repeats in self.shape.get("repeats", {}).items():
            self.dimensions[key] = Choice(tuple(v for v in self.choices[key] if v not in repeats))
        self.swept = dict(self.dimensions)  # with the keys of `for_each` and `average_over`
        conditions = {  # each group and each repeat must have the same points
            key: each
            for key, each in self.shape.get("conditions", {}).items()
            if not any(name in apart for name in [key, *each])
        }
        # A fixed KEY=VALUE that only some points have is added to those, in `overrides`.
        self.sometimes = [each for each in typed if _key(each) in conditions]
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
        self.folds = self._take_folds()
        seeds: Sequence[int | None] = self.settings.seeds or [None]
        self.repeats = [(fold, seed) for fold in self.folds for seed in seeds]
        self.grid = Grid(self.dimensions, conditions)
        first, own = self.known.first_point, self.known.own_point
        self.first_point = first or self.whole(self.locate(0), next(self.grid.corners()))
        self.own_point = None if own is None else self.updated(own)
        self.points = self._count_points()
        self.trials = self.points * len(self.groups) * len(self.repeats)

    @classmethod
    def from_arguments(cls, layers: list[Layer], arguments: Sequence[str]) -> "Plan":
        """Build a plan. An argument adds a key to the file's space, replaces one, or fixes it."""
        layers = layers + _fixed(arguments)
        written = merge(layers, []).children.get("sweep", Node({}, "")).children.get("space")
        return cls(layers, _amended(dict(_space_in(written)) if written else {}, arguments))

    @classmethod
    def from_record(cls, record: dict[str, Any], arguments: Sequence[str] = ()) -> "Plan":
        """Build the plan in sweep.json, with arguments as in `from_arguments`."""
        layers, saved = ([Layer(**each) for each in record[part]] for part in ("layers", "space"))
        space = _amended({_key(layer): layer for layer in saved}, arguments)
        swept = set(map(_key, space))
        layers = [each for each in layers if each.is_file or _key(each) not in swept]
        known = Known(**{name: record[name] for name in asdict(Known())})
        return cls(layers + _fixed(arguments), space, known if space == saved else None)

    def to_record(self) -> dict[str, Any]:
        known = replace(self.known, shape=self.shape, first_point=self.first_point)
        layers, space = list(map(asdict, self.layers)), list(map(asdict, self.space))
        record = asdict(known) | {"layers": layers, "space": space, "seeds": len(self.repeats)}
        return record | {"group_key": self.group_key, "groups": self.groups}

    def knowing(self, **more: Any) -> "Plan":
        return Plan(self.layers, self.space, replace(self.known, **more))

    def _take_groups(self) -> tuple[str | None, list[str]]:
        """Return the `for_each` key and its values, and remove it from the keys to search over."""
        key, values = self.known.found or (self.settings.for_each, [])
        if key and key in self.dimensions:
            earlier = filter(None, map(self.dimensions[key].find, self.known.groups))
            return key, list(dict.fromkeys([*earlier, *self._take(key, "for_each")]))
        if key and values:
            self.sources[key] = Layer("", "sweep.for_each")
            return key, list(map(quoted, values))
        return None, [""]

    def _take_folds(self) -> Sequence[str | None]:
        """Do the same for the `average_over` key."""
        if not (key := self.settings.average_over):
            return [None]
        if key not in self.dimensions:
            raise InputError(
                f"sweep.average_over is {key}, so the space needs its values, as in {key}=0,1,2."
                + did_you_mean(key, self.dimensions)
            )
        return self._take(key, "average_over")

    def _take(self, key: str, setting: str) -> list[str]:
        dimension = self.dimensions.pop(key)
        if isinstance(dimension, Interval) or dimension.count > MAX_GRID:
            raise InputError(f"sweep.{setting} needs a list of up to {MAX_GRID:,} {key} values.")
        return [dimension.at(index) for index in range(dimension.count)]

    def lacks_shape(self) -> bool:
        """Tell whether the task's types could make one of its keys conditional, or values equal."""
        own = {k: v for k, v in self.choices.items() if k.split(".")[0] not in Config.model_fields}
        for key, texts in own.items() if self.known.shape is None else ():
            values = [parse_value(text).data() for text in texts]
            siblings = {k for k in self.keys if k.startswith(key.rpartition(".")[0])} - {key}
            if siblings and isinstance(values[0], str) or any(values.count(v) > 1 for v in values):
                return True
        return False

    def lacks_groups(self) -> bool:
        """Tell whether the task has yet to be asked for the values of `for_each`."""
        return bool(self.settings.for_each and not self.group_key and not self.known.found)

    def locate(self, number: int) -> Place:
        rest, repeat = divmod(number, len(self.repeats))
        index, group = divmod(rest, len(self.groups))
        return Place(index, self.groups[group], *self.repeats[repeat])

    def new_number(self, place: Place, taken: Collection[int]) -> int:
        """Do the reverse of `locate`. A trial that the first plan lacked gets a later number."""
        if place.is_fresh:
            return max(taken) + 1
        point = place.position * len(self.groups) + self.groups.index(place.group)
        number = point * len(self.repeats) + self.repeats.index((place.fold, place.seed))
        return max(taken) + 1 if number in taken else number

    def place_of(self, trial: Trial) -> Place:
        is_fresh = trial.confirms is not None
        seed = trial.seed if self.settings.seeds or is_fresh else None
        fold = trial.point.get(self.settings.average_over or "")
        return Place(trial.index, trial.group(self.group_key), fold, seed, is_fresh)

    def fresh_repeats(self) -> list[tuple[str | None, int]]:
        """Return the repeats of a point that is confirmed. All such points share these seeds."""
        used = self.settings.seeds or [self.config.seed]
        unused = (seed for seed in count(FIRST_FRESH_SEED) if seed not in used)
        seeds = islice(unused, self.settings.confirm_seeds)
        return [(fold, seed) for seed in seeds for fold in self.folds]

    def whole(self, place: Place, point: Point) -> Point:
        """Return a point of the search with a trial's values of `for_each` and `average_over`."""
        group = {self.group_key: place.group} if self.group_key else {}
        fold = {} if place.fold is None else {str(self.settings.average_over): place.fold}
        return group | point | fold

    def updated(self, point: Point) -> Point:
        """Return an earlier point as today's space spells it, with any keys that have joined it."""
        point = point | {k: self.swept[k].find(v) or v for k, v in point.items() if k in self.swept}
        joined = {key: text for key, text in self.known.joined.items() if key not in point}
        return point | {key: text for key, text in joined.items() if self.grid.applies(key, point)}

    def _count_points(self) -> int:
        settings = self.settings
        if not (self.space or settings.seeds or self.group_key or self.lacks_groups()):
            raise InputError(
                "There is nothing to sweep. Give a space such as optim.lr=0.01,0.001, "
                "or set sweep.space or sweep.seeds."
            )
        for key in ("seeds", "confirm_seeds"):
            if getattr(settings, key) and "seed" in [*self.dimensions, settings.average_over]:
                raise InputError(f"Sweep over seed, or set sweep.{key}, but not both.")
        if settings.sampler != "grid" and not settings.trials:
            raise InputError(f"sweep.sampler is {settings.sampler}, so set sweep.trials.")
        if settings.sampler == "grid" and self.grid.size is None:
            key = next(k for k, each in self.dimensions.items() if isinstance(each, Interval))
            raise InputError(
                f"A grid cannot cover the interval of {key}. "
                "Use range(...), or set sweep.sampler to random or tpe."
            )
        is_outside = self.own_point is not None and self.own_point not in self.grid
        size = self.grid.size and self.grid.size + is_outside
        points = min(filter(None, [settings.trials, size]))
        if settings.sampler == "grid" and points * len(self.repeats) > MAX_GRID:
            raise InputError(
                f"This grid has {points * len(self.repeats):,} trials, past the limit of "
                f"{MAX_GRID:,}. Narrow it, or set sweep.sampler to random or tpe."
            )
        return points

    def corners(self) -> Iterator[Point]:
        """Yield a point for each choice and each bound, in the first group and the first repeat."""
        return (self.whole(self.locate(0), point) for point in self.grid.corners())

    def points_to_check(self) -> list[tuple[str, Point]]:
        """Return the points to validate, with their groups: all of the first's, one of others'."""
        points = list(self.grid.corners())
        if self.settings.sampler == "grid":
            points = list(map(self.grid.at, range(min(self.points, self.grid.size or 0))))
        points += [] if self.own_point is None else [self.own_point]
        first = self.locate(0)
        found = [(first.group, self.whole(first, point)) for point in points]
        if found[0][1] != (began_with := self.updated(self.first_point)):
            found.insert(0, (first.group, began_with))
        return found + [(at.group, self.whole(at, points[0])) for at in self.other_places()]

    def other_places(self) -> list[Place]:
        """Return a place in each group and fold but the first. One seed will do."""
        first, *others = map(self.locate, range(len(self.groups) * len(self.repeats)))
        return [place for place in others if place.seed == first.seed]

    def overrides(self, point: Point, seed: int | None = None) -> list[Layer]:
        layers = [replace(self.sources[key], text=f"{key}={text}") for key, text in point.items()]
        # Names go first: a later change of name would quietly drop a file's swept key.
        layers.sort(key=lambda layer: not layer.text.partition("=")[0].endswith(".name"))
        layers += [x for x in self.sometimes if self.grid.applies(_key(x), point)]
        return layers if seed is None else [*layers, Layer(f"seed={seed}")]

    def refuse_too_many(self) -> None:
        """Refuse a new sweep whose groups take it past the limit."""
        points = self.points if self.settings.sampler == "grid" else 1
        if (trials := points * len(self.groups) * len(self.repeats)) > MAX_GRID:
            raise InputError(
                f"With {len(self.groups):,} value(s) of sweep.for_each, this sweep has {trials:,} "
                f"trials or more, past the limit of {MAX_GRID:,}. Narrow its grid, set "
                "sweep.sampler to random or tpe, or sweep some of the values at a time."
            )


def _key(layer: Layer) -> str:
    return split_override(layer.text)[0]


def _fixed(arguments: Sequence[str]) -> list[Layer]:
    """Return the arguments that give a key one value."""
    return [layer for layer in map(Layer, arguments) if _parse(layer) is None]


def _amended(space: dict[str, Layer], arguments: Sequence[str]) -> list[Layer]:
    for layer in map(Layer, arguments):
        if _parse(layer):
            space[_key(layer)] = layer
        else:
            space.pop(_key(layer), None)
    return list(space.values())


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
