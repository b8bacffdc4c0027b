"""Turn a tree of written values into a config, or into a list of mistakes with their places.

Pydantic decides what is valid and what the defaults are. This module reads each scalar as the type
that its key declares, and hands the sections to pydantic from the inside out, so that a config
class's own validators are given finished sections.
"""

import contextlib
import datetime
import enum
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, TypeVar, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from engine.config import messages, variables
from engine.config.annotations import names_of, options, sections_in, tag_of
from engine.config.sections import Section, Select
from engine.config.syntax import Node
from engine.errors import InputError, refuse_all

S = TypeVar("S", bound=Section)
_INVALID = object()  # stands for a value whose mistake has been reported


def validate(tree: Node, config_type: type[S], problems: list[str]) -> S:
    """Return the config, or raise with all of its mistakes and the `problems` found so far."""
    config: S = _Validator(config_type, problems).section(tree, [config_type], "", None)
    refuse_all(problems)
    return config


def read_value(node: Node, annotation: Any, key: str) -> Any:
    """Return what a written value becomes under a declared type, or its text if it is invalid."""
    value = _Validator(Section, problems := list[str]()).value(node, annotation, key)
    return node.text() if problems else value


@dataclass
class _Validator:
    config_type: type[Section]
    problems: list[str]

    def section(self, node: Node, variants: list[type[Section]], key: str, default: Any) -> Any:
        if not (chosen := self.variant(node, variants, key, default)):
            return _INVALID
        chosen = type(default) if isinstance(default, chosen) else chosen  # perhaps a subclass
        problems_before, values, invalid = len(self.problems), node.data(), []
        if node.value == "" or isinstance(node.value, dict):  # or else a validator may take it
            node = replace(node, value=_written(node, chosen, variants))
            values = self.read(node, chosen, key, default)
            invalid = [name for name, value in values.items() if value is _INVALID]
            values = {name: value for name, value in values.items() if name not in invalid}
        if invalid and all(_has_validator(chosen, name) for name in invalid):
            with contextlib.suppress(Exception):  # it may turn what was written into a section
                as_written = {name: node.children[name].data() for name in invalid}
                section = chosen.model_validate(values | as_written)
                del self.problems[problems_before:]
                return section
        try:
            section = chosen.model_validate(values)
            return _INVALID if invalid else section
        except ValidationError as error:
            errors = [e for e in error.errors() if e["type"] != "default_factory_not_called"]
        if invalid:  # leave out the errors that only follow from those keys
            errors = [each for each in errors if each["loc"] and each["loc"][0] not in invalid]
        self.problems += messages.explain(errors, node, key, variants, self.config_type)
        return _INVALID

    def variant(
        self, node: Node, variants: list[type[Section]], key: str, default: Any
    ) -> type[Section] | None:
        """Choose between `A | B` by the `name` that was written, or else by the default."""
        tag = tag_of(variants)
        name = node.children.get(tag)
        if len(variants) == 1 or name is None:
            ordered = sorted(variants, key=lambda variant: variant is not type(default))
            unnamed = [variant for variant in ordered if tag not in variant.model_fields]
            fitting = [v for v in unnamed if node.children.keys() <= v.model_fields.keys()]
            return (fitting or ordered)[0]
        spellings = {str(name.value), *[name.text().lower()] * (key == "optim")}  # as in RMSprop
        matching = [v for v in variants if spellings & set(map(str, names_of(v, tag)))]
        if found := matching or [v for v in variants if not names_of(v, tag)]:
            return found[0]
        known = [str(each) for variant in variants for each in names_of(variant, tag)]
        self.problems.append(
            f"{name.place}: {key}.{tag} must be one of {', '.join(known)}, got {name.text()}."
            + messages.value_hint(name, str(known))
        )
        unknown = [k for k in node.children if all(k not in v.model_fields for v in variants)]
        errors = [{"type": "extra_forbidden", "loc": [each]} for each in unknown]
        self.problems += messages.explain(errors, node, key, variants, self.config_type)
        return None

    def read(self, node: Node, chosen: type[Section], key: str, default: Any) -> dict[str, Any]:
        """Return the values for one section: those written, over those set in its `default`."""
        inherited = _inherited(default, chosen, node)
        values = inherited | {name: child.data() for name, child in node.children.items()}
        so_far: dict[str, Any] = {}  # a default_factory may ask for the keys above it
        for name, field in chosen.model_fields.items():
            fallback = inherited[name] if name in inherited else _default(field, so_far)
            child = node.children.get(name)
            if not child and isinstance(fallback, Path):  # to make it absolute
                child = Node(str(fallback), node.place, node.cwd, True, variables={}, saved=True)
            elif not child and sections_in(field.annotation):
                is_section = isinstance(fallback, Section | dict) or field.is_required()
                child = Node({}, node.place, node.cwd) if is_section else None
            if child:
                dotted = f"{key}.{name}" if key else name
                values[name] = self.value(child, field.annotation, dotted, fallback)
            so_far[name] = values.get(name, fallback)
        return values

    def value(self, node: Node, annotation: Any, key: str, default: Any = None) -> Any:
        """Read a written value as the kind that its key declares."""
        allowed, variants = options(annotation), sections_in(annotation)
        data = node.data()
        if data is None and type(None) in allowed:
            return None
        only_sections = len(variants) == len(allowed) - (type(None) in allowed)
        if variants and (isinstance(data, dict | None) or only_sections):
            return self.section(node, variants, key, default)
        if isinstance(node.value, str):
            try:
                return self.scalar(node, allowed, key)
            except InputError as error:
                self.problems.append(str(error))
                return _INVALID
        for option in allowed:
            kind, inner = get_origin(option) or option, get_args(option) or (Any, ...)
            if kind in (dict, Mapping) and isinstance(node.value, dict) and get_args(option):
                names = [Node(name, node.place, quoted=inner[0] is str) for name in node.value]
                read = [self.value(v, inner[1], f"{key}.{k}") for k, v in node.value.items()]
                items = dict(zip([self.value(n, inner[0], key) for n in names], read, strict=True))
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
        if str in allowed or Any in allowed:
            variables.check_text(node, key)
        if data is None or type(data) in allowed or Any in allowed:
            return data
        if type(data) is int and float in allowed:
            return float(data)
        if type(data) is float and int in allowed and "e" in text.lower() and data.is_integer():
            return int(data)  # 1e6
        if Path in allowed and text not in literals:
            if not text or "\0" in text or text == "???":
                hint = variables.hydra_hint(text)
                raise InputError(f"{node.place}: {key} must be a path, got {text!r}.{hint}")
            return Path(os.path.abspath(os.path.join(node.cwd, variables.expand_path(node, key))))
        if datetime.date in allowed:
            with contextlib.suppress(ValueError):
                return datetime.date.fromisoformat(text)
        for option in allowed:
            if isinstance(option, enum.EnumMeta):
                members: Any = option
                return next((m for m in members if m.value in (data, text)), data)
        return text if str in allowed or text in literals else data


def _written(node: Node, chosen: type[Section], variants: list[type[Section]]) -> dict[str, Node]:
    """Return the keys under their fields' names, without those that a former `name` had."""
    aliases = {
        alias: name
        for name, field in chosen.model_fields.items()
        for alias in getattr(field.validation_alias, "choices", [field.validation_alias])
        if isinstance(alias, str)
    }
    others = {name for v in variants for name in v.model_fields} - chosen.model_fields.keys()
    return {
        aliases.get(name, name): child
        for name, child in node.children.items()
        if not (child.renamed and name in others)
    }


def _default(field: FieldInfo, so_far: dict[str, Any]) -> Any:
    if not field.default_factory:
        return field.default
    with contextlib.suppress(Exception):  # a factory that fails will do so again in pydantic
        return field.get_default(call_default_factory=True, validated_data=so_far)


def _inherited(default: Any, chosen: type[Section], node: Node) -> dict[str, Any]:
    """Return what a task set in a section's default. It holds when a file sets other keys."""
    if not isinstance(default, chosen):
        return dict(default) if isinstance(default, dict) else {}
    values = {name: getattr(default, name) for name in default.model_fields_set}
    with contextlib.suppress(ValidationError):  # what a validator derives is to be derived anew
        for name in (bare := chosen()).model_fields_set - Select.model_fields.keys():
            values = {k: v for k, v in values.items() if (k, v) != (name, getattr(bare, name))}
    metric = node.children.get("metric")
    if isinstance(default, Select) and metric and metric.value != default.metric:
        values.pop("mode", None)  # it was the direction of another metric
    return values


def _has_validator(section: type[Section], name: str) -> bool:
    validators = section.__pydantic_decorators__.field_validators.values()
    return bool(section.model_fields[name].metadata) or any(
        name in validator.info.fields for validator in validators
    )
