"""Environment variables in paths, and pointers for those who write Hydra's forms."""

import functools
import logging
import os
import re

from engine.config.syntax import Node
from engine.errors import InputError

log = logging.getLogger(__name__)

HYDRA_KEYS = {
    "defaults": "For Hydra's defaults list, name the files, as in base: [a.yaml, b.yaml].",
    "hydra": "Hydra's settings are not read; see output_dir, sweep and slurm in docs/keys.md.",
    "_target_": "Hydra's _target_ is not read; a section's name key chooses what the task builds.",
}
_NO_INTERPOLATION = (
    "There is no ${...} interpolation as in Hydra. Write the value, or share it with a YAML anchor"
    " (&name, *name); only a path expands $NAME and ${NAME}, from the environment."
)
_DOLLAR = re.compile(r"\$(?:\$|([A-Za-z_]\w*)|\{(\w+)\}|[{(])", re.ASCII)
_UNCHECKED = ("args", "script", "sweep.space")  # for another program, or checked in each trial


def path_variables(text: str) -> dict[str, str]:
    """Return the variables that a text seems to use in paths. Others may hold secrets."""
    return {
        name: os.environ[name]
        for word in text.split()
        for name in map("".join, _DOLLAR.findall(word))
        if name in os.environ and "://" not in word and "/" in word + os.environ[name][:1]
    }


def expand_path(node: Node, key: str) -> str:
    """Return a written path with `~`, `$NAME` and `${NAME}` expanded, and `$` for `$$`."""
    text, pinned = str(node.value), node.variables
    if pinned is None:
        return os.path.expanduser(text)
    if node.saved and os.path.isabs(text):
        if path_variables(text) and not os.path.exists(text):
            _warn_once(
                f"{node.place}: {key} stays {text}, as in any saved config. "
                "To expand it, remove the line format_version."
            )
        return text

    def value_of(found: re.Match[str]) -> str:
        if found[0] == "$$":
            return "$"
        if not (name := found[1] or found[2]):
            raise InputError(f"{node.place}: {key} is {text}. {_NO_INTERPOLATION}")
        if value := pinned.get(name) or os.environ.get(name):
            return value
        raise InputError(
            f"{node.place}: {key} is {text}, but the environment variable {name} is unset or "
            "empty. Export it, or write $$ for a $ that is part of the name."
            + (f" {_NO_INTERPOLATION}" if found[2] and not name.isupper() else "")
        )

    return os.path.expanduser(_DOLLAR.sub(value_of, text))


def hydra_hint(text: str) -> str:
    """Return a sentence on what we have instead of `???` or `${...}`, if the text is either."""
    if text == "???":
        return " Hydra's ??? marks a missing value. Write one, or give it as KEY=VALUE."
    return f" {_NO_INTERPOLATION}" if "${" in text else ""


def check_text(node: Node, key: str) -> None:
    """Refuse Hydra's forms where any text would pass. In quotes they are text."""
    is_free = any(f"{key}.".startswith(f"{each}.") for each in _UNCHECKED)
    if node.variables is None or node.saved or is_free or not (hint := hydra_hint(str(node.value))):
        return
    if not node.quoted:
        raise InputError(f"{node.place}: {key} is {node.value}.{hint} Quote it to keep it as text.")
    if re.search(r"^\?\?\?$|\$\{\w*[.:][\w%]", str(node.value)):
        _warn_once(f"{node.place}: {key} stays the text {node.value}.{hint}")


_warn_once = functools.cache(log.warning)
