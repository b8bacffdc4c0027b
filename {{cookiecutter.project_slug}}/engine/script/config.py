"""The keys of `task: script`."""

import hashlib
import re
import shlex
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import field_validator, model_validator

from engine.config.changes import flatten
from engine.config.migrations import BEFORE_VERSION_2
from engine.config.sections import Config, Section
from engine.errors import did_you_mean

PLACEHOLDERS = ("trial_dir", "seed")


class Source(Section):
    """Where a metric comes from: one of pattern, json_key and tensorboard."""

    pattern: str | None = None
    """A regular expression over the output, with the number in its one group."""
    json_key: str | None = None
    """A key, dotted if it is nested, of the JSON lines in the output or in `path`."""
    tensorboard: str | None = None
    """A scalar's tag in the event files under `path`, which is {trial_dir} by default."""
    path: str | None = None
    """The file of JSON lines, or the folder of event files."""

    @model_validator(mode="before")
    @classmethod
    def _text_is_a_pattern(cls, given: Any) -> Any:
        return {"pattern": given} if isinstance(given, str) else given

    @field_validator("path", mode="before")
    @classmethod
    def _path_as_meant(cls, path: Any) -> Any:
        return _unquoted_placeholders(path)

    @model_validator(mode="after")
    def _is_one_source(self) -> Self:
        if len(list(filter(None, [self.pattern, self.json_key, self.tensorboard]))) != 1:
            raise ValueError("give a pattern, a json_key or a tensorboard tag, and only one")
        if self.pattern:
            if self.path:
                raise ValueError("a pattern reads the program's output, so it takes no path")
            try:
                groups = re.compile(self.pattern).groups
            except re.error as error:
                raise ValueError(f"{self.pattern} is no regular expression: {error}") from None
            if groups != 1:
                raise ValueError(
                    f"the pattern needs one group, around the number, as in 'loss: (\\S+)'. It has "
                    f"{groups}; write any others as (?:...)"
                )
        return self


class Script(Section):
    command: str | tuple[str, ...]
    """The program and its fixed arguments, as text or a list. No shell runs it."""
    cwd: Path = Path()
    """The program's working folder."""
    shared: tuple[str, ...] = ()
    """Files and folders, such as a cache, of which a sweep's trials get no copies of their own."""
    style: Literal["flags", "equals", "hydra", "file"] = "flags"
    """How it gets `args`: --lr 0.1, --lr=0.1, lr=0.1, or in a copy of its own config file."""
    file: str | None = None
    """With style file, which one to copy, if the command names several."""
    metrics: dict[str, Source]
    """For each metric, a pattern or another source. Each match is a point of its curve."""
    score: Literal["last", "best"] = "last"
    """The point of select.metric's curve that is the run's result."""

    @model_validator(mode="after")
    def _is_one_command(self) -> Self:
        if not (words := self.words()):
            raise ValueError("script.command is empty")
        shells = [word for word in words if re.fullmatch(r"\||&&?|\|\||;|<|\d?>.*", word)]
        shells += words[:1] if re.match(r"\w+=", words[0]) else []
        if shells and isinstance(self.command, str):
            raise ValueError(
                f"no shell runs script.command, so {shells[0]} would not work. Put the line in a "
                'shell script that passes "$@" on, or write the command as a list'
            )
        if reserved := self.metrics.keys() & {"step", "epoch"}:
            raise ValueError(f"a metric cannot be named {reserved.pop()}")
        return self

    def identity(self) -> str:
        """Return what tells this program from a sweep's others, and shows no secret."""
        return hashlib.sha256(repr((self.words(), self.cwd.name)).encode()).hexdigest()[:16]

    def words(self) -> list[str]:
        if not isinstance(self.command, str):
            return list(self.command)
        try:
            return shlex.split(re.sub(r"\\\s*\n|\\ (?=-)", " ", self.command))  # pasted lines
        except ValueError as error:
            raise ValueError(f"script.command cannot be split into words: {error}") from None


class ScriptConfig(Config):
    script: Script
    args: dict[str, Any] = {}
    """The values that the program gets. Sweep them as args.NAME."""

    @field_validator("args")
    @classmethod
    def _nested(cls, args: dict[str, Any]) -> dict[str, Any]:
        """Nest dotted keys, unless a value is in the way, as Hydra's `model` and `model.depth`."""
        flat = flatten(_unquoted_placeholders(args))
        nested: dict[str, Any] = {}
        for key, value in flat.items():
            *parents, last = parts = key.split(".")
            if any(".".join(parts[:n]) in flat for n in range(1, len(parts))):
                parents, last = [], key
            place = nested
            for parent in parents:
                place = place.setdefault(parent, {})
            place[last] = value
        return nested

    @model_validator(mode="after")
    def _reaches_the_program(self) -> Self:
        if (metric := self.select.metric) not in self.script.metrics:
            raise ValueError(
                f"select.metric is {metric}, which is not in script.metrics. Name one of those, "
                f"beginning with val/.{did_you_mean(metric, self.script.metrics)}"
            )
        sections = {"loader", "optim", "schedule", "train"}
        usual = flatten(Config(task=self.task).model_dump(include=sections))
        for key, value in flatten(self.model_dump(include=sections)).items():
            if value != usual.get(key) and key not in BEFORE_VERSION_2:  # as a stored run has
                raise ValueError(f"{key} does not reach the program. Did you mean args.{key}?")
        return self


def _unquoted_placeholders(value: Any) -> Any:
    """Restore a bare {seed}, which YAML has read as a mapping."""
    if isinstance(value, dict):
        meant = [f"{{{name}}}" for name in PLACEHOLDERS if value == {name: None}]
        return meant[0] if meant else {k: _unquoted_placeholders(v) for k, v in value.items()}
    return list(map(_unquoted_placeholders, value)) if isinstance(value, list) else value
