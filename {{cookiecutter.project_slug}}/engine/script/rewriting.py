"""A copy of the program's own YAML or JSON file, with the values of `args` in it."""

import copy
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from engine.errors import InputError, did_you_mean


def rewritten(path: Path, values: Mapping[str, Any]) -> str:
    """Return the file's text with each dotted key set. A key that is new must begin with +."""
    try:
        if path.suffix.lower() == ".json":
            data = json.loads(path.read_bytes())
            for key, value in values.items():
                _set_in_json(data, key, value)
            return json.dumps(data, indent=2) + "\n"
        # Nodes keep the file's tags and spellings, so its other values mean what they did.
        root: Any = yaml.compose(path.read_bytes(), yaml.SafeLoader)
        for key, value in values.items():
            _set_in_yaml(root, key, value)
        return str(yaml.serialize(root, allow_unicode=True))
    except OSError as error:
        raise InputError(f"script.command: cannot read {path}: {error.strerror}.") from None
    except (ValueError, yaml.YAMLError) as error:
        raise InputError(f"{path}: {error}") from None


def _next_name(key: str, rest: str, names: list[str] | None) -> tuple[str, str]:
    """Split off the name that comes next at this level. A name may have dots of its own."""
    if names is None:
        raise ValueError(f"args.{key} lies inside a value that is not a mapping.")
    name = max((n for n in names if f"{rest}.".startswith(f"{n}.")), key=len, default="")
    if not name and not key.startswith("+"):
        hint = did_you_mean(rest.partition(".")[0], names)
        raise ValueError(f"it has no key {key}.{hint} To add one, write args.+{key}.")
    name = name or rest.partition(".")[0]
    return name, rest[len(name) + 1 :]


def _set_in_json(data: Any, key: str, value: Any) -> None:
    rest = key.removeprefix("+")
    while rest:
        name, rest = _next_name(key, rest, list(data) if isinstance(data, dict) else None)
        data[name] = data.get(name, {}) if rest else value
        data = data[name]


def _set_in_yaml(node: Any, key: str, value: Any) -> None:
    """Set a key as an editor would: an anchor's aliases change with it, and an alias alone."""
    rest = key.removeprefix("+")
    while rest:
        names = None
        if isinstance(node, yaml.MappingNode):
            yaml.SafeLoader("").flatten_mapping(merged := copy.deepcopy(node))  # resolves <<
            visible = {str(name.value): child for name, child in merged.value}
            names = list(visible)
        name, rest = _next_name(key, rest, names)
        own = [pair for pair in node.value if pair[0].value == name]
        if own and _is_written_here(*own[-1]):
            node = own[-1][1]
        else:
            child = visible.get(name) or _node({})
            kept = [pair for pair in node.value if pair not in own]
            node.value, node = [*kept, (own[-1][0] if own else _node(name), child)], child
    new = _node(value)
    node.__class__ = type(new)
    vars(node).update(vars(new) | {"start_mark": node.start_mark})


def _is_written_here(name: yaml.Node, child: yaml.Node) -> bool:
    """Tell it from an alias, whose node is written further up."""
    marks = name.start_mark, child.start_mark
    return not all(marks) or marks[0].index < marks[1].index


def _node(value: Any) -> Any:
    node = yaml.representer.SafeRepresenter().represent_data(value)
    if isinstance(value, str) and value[:1].isdigit():  # some readers take 1e3 for a number
        node.style = "'"  # type: ignore[attr-defined]
    return node
