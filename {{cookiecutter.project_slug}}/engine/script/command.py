"""The command line of one run: the user's words, and `args` in the program's style."""

import json
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from engine.config.changes import flatten
from engine.config.syntax import NUMBER
from engine.errors import InputError
from engine.script.config import PLACEHOLDERS, Script, ScriptConfig

OUTPUT = "output"  # in the run folder. The program's config.yaml or train.log must not replace ours
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({'|'.join(PLACEHOLDERS)})\}}")


@dataclass(frozen=True)
class Command:
    config: ScriptConfig
    run_dir: Path
    switches: Mapping[str, list[list[str]]] = field(default_factory=dict)  # for false and true

    @property
    def trial_dir(self) -> Path:
        return self.run_dir / OUTPUT

    def filled(self, value: Any) -> Any:
        """Replace the placeholders in a text, or in the texts of a list."""
        if isinstance(value, list):
            return list(map(self.filled, value))
        if value == "{seed}":
            return self.config.seed
        known = {"trial_dir": str(self.trial_dir), "seed": str(self.config.seed)}
        return _PLACEHOLDER.sub(lambda m: known[m[1]], value) if isinstance(value, str) else value

    def values(self) -> dict[str, Any]:
        return {key: self.filled(value) for key, value in flatten(self.config.args).items()}

    def config_copy(self) -> Path:
        """Return where the rewritten copy of the program's config file goes."""
        return self.run_dir / "args" / Path(config_file(self.config.script)).name

    def words(self) -> list[str]:
        script = self.config.script
        words = [str(self.filled(word)) for word in script.words()]
        if script.style == "file":
            old, new = config_file(script), str(self.config_copy())
            return [w.removesuffix(old) + new if named_file(w) == old else w for w in words]
        for key, value in self.values().items():
            if script.style == "hydra":
                words.append(f"{key}={_hydra(value)}")
            elif isinstance(value, bool):
                words += self.switches.get(key, [[], [flag_of(key)]])[value]
            elif value is not None:
                words += _flag(flag_of(key), value, script.style)
        return words

    def argv(self) -> list[str]:
        """Return the words to run. A bare `python` is the project's, active or not."""
        first, *rest = self.words()
        first = sys.executable if first in ("python", "python3") else os.path.expanduser(first)
        return [first, *(os.path.expanduser(w) if w.startswith("~/") else w for w in rest)]


def named_file(word: str) -> str:
    """Return the path in a word such as `main.py` or `--config=main.yaml`."""
    return re.sub(r"^([-\w.]+=|@)", "", word)


def path_of(script: Script, name: str) -> Path:
    return Path(os.path.normpath(script.cwd / os.path.expanduser(name)))


def config_file(script: Script) -> str:
    """Return the program's own config file, as the command names it."""
    names = list(map(named_file, script.words()))
    found = {name for name in names if name.lower().endswith((".yaml", ".yml", ".json"))}
    if script.file:
        if script.file not in names:
            raise InputError(f"script.file is {script.file}, which script.command does not name.")
        return script.file
    if len(found) != 1:
        raise InputError(
            "With script.style: file, the command must name the program's YAML or JSON file. "
            + (f"It names {', '.join(sorted(found))}: set script.file to one." if found else "")
        )
    return found.pop()


def flag_of(key: str) -> str:
    return key if key.startswith("-") else f"--{key}"


def _flag(flag: str, value: Any, style: str) -> list[str]:
    texts = list(map(_plain, value if isinstance(value, list) else [value]))
    is_like_a_flag = isinstance(value, str) and value.startswith("-")
    return [f"{flag}={','.join(texts)}"] if style == "equals" or is_like_a_flag else [flag, *texts]


def _plain(value: Any) -> str:
    if isinstance(value, float) and value < 0:  # argparse takes -1e-05 for a flag
        return f"{Decimal(repr(value)):f}"
    return json.dumps(value) if isinstance(value, list | dict | bool | None) else str(value)


def _hydra(value: Any) -> str:
    """Write a value in the grammar of Hydra's overrides."""
    if isinstance(value, list):
        return f"[{','.join(map(_hydra, value))}]"
    if isinstance(value, dict):
        return "{" + ",".join(f"{key}:{_hydra(each)}" for key, each in value.items()) + "}"
    if not isinstance(value, str):
        return repr(value) if isinstance(value, float) else json.dumps(value)
    is_typed = NUMBER.fullmatch(value.replace("_", ""))
    is_typed = is_typed or re.fullmatch(r"(?i)true|false|null|nan|[-+]?inf", value)
    if re.fullmatch(r"[\w./:+@-]+", value, re.ASCII) and not is_typed:
        return value
    # A backslash is special only before a quote, the closing one included.
    return "'" + re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + (m[2] and "\\'"), value) + "'"
