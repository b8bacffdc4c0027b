"""Writes the config reference from the config classes: `make generated`."""

import json
from collections import defaultdict
from pathlib import Path
from typing import get_args, get_origin

from pydantic_core import PydanticUndefined

from engine import Config
from engine.config.annotations import names_of, sections_in
from harness import TEMPLATE

PAGE = TEMPLATE / "docs" / "keys.md"


def rows(section, prefix=""):
    for name, field in section.model_fields.items():
        variants = sections_in(field.annotation)
        if get_origin(field.annotation) is dict and (
            inner := sections_in(get_args(field.annotation)[1])
        ):
            yield from rows(inner[0], f"{prefix}{name}.NAME.")
            continue
        if not variants:
            yield prefix + name, field.default, field.description
        found, others = {}, defaultdict(str)
        for variant in variants:
            for key, value, text in rows(variant, f"{prefix}{name}."):
                found.setdefault(key, (value, text, []))[2].append(variant)
                if value != found[key][0] and key != f"{prefix}{name}.name":
                    others[key] += (
                        f" With `{names_of(variant)[0]}`, the default is {default(value)}."
                    )
        for key, (value, text, owners) in found.items():
            names = ", ".join(f"`{each}`" for owner in owners for each in names_of(owner))
            if key == f"{prefix}{name}.name" and names:
                text = f"One of {names}."
            elif len(owners) < len(variants):
                text = f"With {names}. {text}"
            yield key, value, text + others[key]


def default(value):
    if value is PydanticUndefined:
        return "required"
    return f"`{value if isinstance(value, str | Path) else json.dumps(value)}`"


def page():
    lines = ["# The engine's config keys", ""]
    lines += [
        "Generated from `engine/config/sections.py`. `data` and `model` belong to the task.",
        "",
    ]
    lines += ["| Key | Default | Meaning |", "|---|---|---|"]
    for key, value, text in rows(Config):
        meaning = text.replace("*", "\\*")
        lines.append(f"| `{key}` | {default(value)} | {meaning} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
