"""A tree of written values + a config class -> a config, or every mistake with its place."""

import contextlib
import datetime
import enum
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import ValidationError

from engine.config.sections import Section, Select
from engine.config.syntax import COMMAND_LINE, Node
from engine.errors import did_you_mean

_INVALID = object()  # stands for a value whose mistake has been reported


def options(annotation: Any) -> list[Any]:
    """The plain types that an annotation allows, without unions and constraints."""
    if get_origin(annotation) is Annotated:
        return options(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [option for member in get_args(annotation) for option in options(member)]
    return [annotation]


def sections_in(annotation: Any) -> list[type[Section]]:
    return [o for o in options(annotation) if isinstance(o, type) and issubclass(o, Section)]


def names_of(section: type[Section]) -> tuple[str, ...]:
    """The values of `name` that choose this section; none if it takes any name."""
    field = section.model_fields.get("name")
    return get_args(field.annotation) if field else ()


def dotted_keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for inner in sections_in(field.annotation):
            if inner is not section:
                yield from dotted_keys(inner, f"{prefix}{name}.")


class Validator:
    """Walks the tree beside the declared types. Pydantic then judges each section's values."""

    def __init__(self, config_type: type[Section]) -> None:
        self.config_type = config_type
        self.problems: list[str] = []

    def validate(self, tree: Node) -> Any:
        config = self.section(tree, [self.config_type], "", None)
        return None if self.problems else config

    def report(self, node: Node, message: str) -> object:
        self.problems.append(f"{node.place}: {message}")
        return _INVALID

    def section(self, node: Node, variants: list[type[Section]], key: str, default: Any) -> Any:
        if node.value != "" and not isinstance(node.value, dict):
            example = f"{key}.{next(iter(variants[0].model_fields), 'key')}"
            hint = " A colon needs a space after it." if re.search(r":\S", node.text()) else ""
            return self.report(
                node, f"{key} holds keys such as {example}, got {node.text()}.{hint}"
            )
        chosen = self.variant(node, variants, key, default)
        if chosen is None:
            return _INVALID
        prefix = f"{key}." if key else ""
        values = _inherited(default, chosen, node)
        for name, child in node.children.items():
            if name not in chosen.model_fields:
                self.unknown(child, prefix, name, variants)
        for name, field in chosen.model_fields.items():
            fallback = values.get(name, field.default)
            if name in node.children:
                child = node.children[name]
            elif isinstance(fallback, Path):
                child = Node(str(fallback), node.place, node.cwd, quoted=True)
            elif sections_in(field.annotation) and fallback is not None:
                child = Node({}, node.place, node.cwd)
            else:
                continue
            values[name] = self.value(child, field.annotation, prefix + name, fallback)
        try:
            return chosen.model_validate({k: v for k, v in values.items() if v is not _INVALID})
        except ValidationError as error:
            self.explain(error, node, key, values)
            return _INVALID

    def variant(
        self, node: Node, variants: list[type[Section]], key: str, default: Any
    ) -> type[Section] | None:
        """Of `A | B`, the section whose `name` matches."""
        name = node.children.get("name")
        if len(variants) == 1 or name is None:
            return type(default) if type(default) in variants else variants[0]
        matching = [v for v in variants if name.value in names_of(v)]
        if found := matching or [v for v in variants if not names_of(v)]:
            return found[0]
        known = [each for variant in variants for each in names_of(variant)]
        message = f"{key}.name must be one of {', '.join(known)}, got {name.text()}."
        self.report(name, message + _hint(name, str(known)))
        for other, child in node.children.items():
            if not any(other in variant.model_fields for variant in variants):
                self.unknown(child, f"{key}.", other, variants)
        return None

    def unknown(self, node: Node, prefix: str, name: str, variants: list[type[Section]]) -> None:
        key = prefix + name
        if owners := [v for v in variants if name in v.model_fields]:
            if not node.renamed:
                names = ", ".join(n for owner in owners for n in names_of(owner)) or "another name"
                self.report(node, f"{key} applies only when {prefix}name is {names}.")
            return
        known = list(dotted_keys(self.config_type))
        siblings = {field for variant in variants for field in variant.model_fields}
        elsewhere = [each for each in known if each.rpartition(".")[2] == name]
        if key in known:
            hint = f" In a file, nest it: {name.replace('.', ': {')}: ...{'}' * name.count('.')}"
        elif elsewhere:
            hint = f" Did you mean {elsewhere[0]}?"
        else:
            hint = did_you_mean(name, siblings if prefix else {*siblings, "base"})
            hint = hint.replace("mean ", f"mean {prefix}") or did_you_mean(key, known)
            hint = hint or f" The keys here are {', '.join(sorted(siblings))}."
        if node.place == COMMAND_LINE:  # name the whole key that was typed
            while len(node.children) == 1:
                ((inner, node),) = node.children.items()
                key += f".{inner}"
            hint = did_you_mean(key, known) if key != prefix + name else hint
        self.report(node, f"unknown key {key}.{hint}")

    def value(self, node: Node, annotation: Any, key: str, default: Any = None) -> Any:
        """Read a written value as the kind that its key declares."""
        allowed = options(annotation)
        data = node.data()
        if data is None and type(None) in allowed:
            return None
        if variants := sections_in(annotation):
            return self.section(node, variants, key, default)
        if isinstance(node.value, str):
            return self.scalar(node, allowed, key)
        for option in allowed:
            kind, inner = get_origin(option), get_args(option)
            if kind is dict and isinstance(node.value, dict):
                items = {
                    self.value(
                        Node(name, child.place, quoted=inner[0] is str), inner[0], key
                    ): self.value(child, inner[1], f"{key}.{name}")
                    for name, child in node.value.items()
                }
                return _INVALID if _INVALID in items.values() else items
            if kind in (list, tuple, Sequence) and isinstance(node.value, list):
                fixed = kind is tuple and Ellipsis not in inner and len(inner) == len(node.value)
                types = inner if fixed else inner[:1] * len(node.value)
                read = [self.value(v, t, key) for v, t in zip(node.value, types, strict=True)]
                return _INVALID if _INVALID in read else read if kind is list else tuple(read)
        return data

    def scalar(self, node: Node, allowed: list[Any], key: str) -> Any:
        text, data = str(node.value), node.data()
        literals = [each for o in allowed if get_origin(o) is Literal for each in get_args(o)]
        if data is None and any(get_origin(option) is dict for option in allowed):
            return {}
        if data is None or type(data) in allowed or Any in allowed:
            return data
        if type(data) is int and float in allowed:
            return float(data)
        if type(data) is float and int in allowed and "e" in text.lower() and data.is_integer():
            return int(data)  # 1e6
        if Path in allowed and text not in literals:
            if not text or "\0" in text:
                return self.report(node, f"{key} must be a path, got {text!r}.")
            return Path(os.path.abspath(os.path.join(node.cwd, os.path.expanduser(text))))
        if datetime.date in allowed:
            with contextlib.suppress(ValueError):
                return datetime.date.fromisoformat(text)
        for option in allowed:
            if isinstance(option, enum.EnumMeta):
                members: Any = option
                return next((m for m in members if m.value in (data, text)), data)
        return text if str in allowed or text in literals else data

    def explain(self, error: ValidationError, node: Node, key: str, values: dict[str, Any]) -> None:
        by_field: dict[str, list[Any]] = {}
        for detail in error.errors():
            by_field.setdefault(str(detail["loc"][0]) if detail["loc"] else "", []).append(detail)
        for name, details in by_field.items():
            dotted = ".".join(filter(None, [key, name]))
            child = node.children.get(name, node)
            if values.get(name) is _INVALID or (not name and _INVALID in values.values()):
                continue
            if own := [d["ctx"]["error"] for d in details if d["type"] == "value_error"]:
                text = f"{dotted or 'config'}: {own[0]}"
                self.report(child, text if text.endswith((".", "?")) else f"{text}.")
            elif child is node:
                self.report(node, f"missing key {dotted}.")
            else:
                wanted = " or ".join(dict.fromkeys(map(_expectation, details)))
                hint = _hint(child, wanted)
                inside = any(isinstance(part, int) for part in details[0]["loc"])
                what = f"each item of {dotted}" if inside and "list" not in wanted else dotted
                self.report(child, f"{what} must be {wanted}, got {child.text()}.{hint}")


def _inherited(default: Any, chosen: type[Section], node: Node) -> dict[str, Any]:
    """What a task set in a section's default still holds when a file sets other keys."""
    if not isinstance(default, chosen):
        return {}
    values = {name: getattr(default, name) for name in default.model_fields_set}
    metric = node.children.get("metric")
    if isinstance(default, Select) and metric and metric.value != default.metric:
        values.pop("mode", None)  # it was the direction of another metric
    return values


def _expectation(detail: Any) -> str:
    plain = {
        "int_type": "a whole number",
        "float_type": "a number",
        "bool_type": "true or false",
        "string_type": "text",
        "tuple_type": "a list such as [1, 2]",
        "list_type": "a list such as [1, 2]",
        "dict_type": "a mapping of keys to values",
        "missing": "a longer list",
        "too_short": "a longer list",
        "too_long": "a shorter list",
        "none_required": "null",
    }
    text: str = plain.get(detail["type"], detail["msg"]).removeprefix("Input should be ")
    return text.replace("an instance of Path", "a path")


def _hint(node: Node, wanted: str) -> str:
    if not isinstance(node.value, str):
        return ""
    if any("\uff01" <= character <= "\uff5e" for character in node.value):
        return " It holds full-width characters."
    if node.place == COMMAND_LINE and re.search(r"[,(]", node.value):
        return " To sweep over values, add -m or use sweep.py."
    if "whole" in wanted and re.fullmatch(r"-?[0-9]+\.0", node.value):
        return " Leave out the .0, or in a sweep write int(interval(...))."
    if node.quoted and not isinstance(Node(node.value, "").data(), str):
        return " Remove the quotes."
    return did_you_mean(node.value, re.findall(r"'([^']+)'", wanted))
