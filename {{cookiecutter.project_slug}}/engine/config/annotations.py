"""Reading the types that config classes declare."""

from collections.abc import Iterator
from types import UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from engine.config.sections import Section


def options(annotation: Any) -> list[Any]:
    """Return the plain types that an annotation allows, without unions and constraints."""
    if get_origin(annotation) is Annotated:
        return options(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return [option for member in get_args(annotation) for option in options(member)]
    return [annotation]


def sections_in(annotation: Any) -> list[type[Section]]:
    return [o for o in options(annotation) if isinstance(o, type) and issubclass(o, Section)]


def names_of(section: type[Section], tag: str = "name") -> tuple[Any, ...]:
    """Return the values of `tag` that choose this section, or none if it takes any."""
    field = section.model_fields.get(tag)
    return get_args(field.annotation) if field and get_origin(field.annotation) is Literal else ()


def tag_of(variants: list[type[Section]]) -> str:
    """Return the key that tells the sections of a union apart. It is usually `name`."""
    literals = [key for key in variants[0].model_fields if all(names_of(v, key) for v in variants)]
    return literals[0] if literals and not any(map(names_of, variants)) else "name"


def dotted_keys(section: type[Section], prefix: str = "") -> Iterator[str]:
    for name, field in section.model_fields.items():
        yield prefix + name
        for inner in sections_in(field.annotation):
            if inner is not section:
                yield from dotted_keys(inner, f"{prefix}{name}.")


def json_schema(config_type: type[Section]) -> dict[str, Any]:
    """Return the JSON Schema that gives completion in editors."""
    schema = config_type.model_json_schema()
    for section in [schema, *schema["$defs"].values()]:
        section.pop("required", None)  # a base may supply any key
    base: dict[str, Any] = {"type": ["string", "array"], "items": {"type": "string"}}
    base["description"] = "YAML files to start from, in order, relative to this one."
    schema["properties"] = {"base": base, **schema["properties"]}
    schema["patternProperties"] = {"^x-": {"description": "Ignored: a place for anchors."}}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **schema}
