"""What a config's types say of swept keys: which depend on a `name`, and which values are equal."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, get_args, get_origin

from engine.config.annotations import names_of, options, sections_in, tag_of
from engine.config.sections import Section
from engine.config.syntax import parse_value
from engine.config.validate import read_value

Choices = Mapping[str, Sequence[str]]  # swept keys, with their values as they were typed
Conditions = dict[str, dict[str, list[str]]]  # a key exists where each of those has such a value


def shape(config_type: type[Section], choices: Choices, keys: Iterable[str]) -> dict[str, Any]:
    """Return the `conditions` of the keys, and the `repeats` among each choice's values."""
    conditions: Conditions = {}
    for key in keys:
        for selector, texts in choices.items():
            section, _, tag = selector.rpartition(".")
            variants = [each for a in _declared(config_type, section) for each in sections_in(a)]
            if key.startswith(f"{section}.") and variants[1:] and tag == tag_of(variants):
                inner = key.removeprefix(f"{section}.").partition(".")[0]
                having = [text for text in texts if _has(variants, tag, text, inner)]
                if 0 < len(having) < len(texts):  # with none, validation says what is wrong
                    conditions.setdefault(key, {})[selector] = having
    repeats: dict[str, list[str]] = {}
    for key, texts in choices.items():
        seen, declared = set(), _declared(config_type, key)
        for text in texts if declared else ():
            value = repr([read_value(parse_value(text), each, key) for each in declared])
            if value in seen:
                repeats.setdefault(key, []).append(text)
            seen.add(value)
    return {"conditions": conditions, "repeats": repeats}


def _declared(annotation: Any, key: str) -> list[Any]:
    """Return the types that a dotted key has, in any variant of the sections above it."""
    found = [annotation]
    for name in key.split("."):
        allowed = [option for each in found for option in options(each)]
        found = [get_args(o)[1] for o in allowed if get_origin(o) is dict]
        found += [Any] if Any in allowed or dict in allowed else []
        fields = [each.model_fields.get(name) for o in allowed for each in sections_in(o)]
        found += [field.annotation for field in fields if field]
    return found


def _has(variants: list[type[Section]], tag: str, text: str, field: str) -> bool:
    name = str(parse_value(text).value).lower()
    named = [v for v in variants if name in (str(each).lower() for each in names_of(v, tag))]
    return any(field in v.model_fields for v in named or variants if named or not names_of(v, tag))
