"""Pydantic's errors, reworded with the place in the YAML file, the cause and the fix."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

from engine.config.annotations import dotted_keys, names_of, tag_of
from engine.config.hints import hint_for
from engine.config.sections import Section
from engine.config.syntax import COMMAND_LINE, Node
from engine.config.variables import HYDRA_KEYS, hydra_hint
from engine.errors import did_you_mean

_EXPECTED = {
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


def explain(
    errors: Sequence[Any], node: Node, key: str, variants: list[type[Section]], root: type[Section]
) -> Iterator[str]:
    """Give a message for each faulty key of the section that was written at `node`."""
    by_key = defaultdict(list)  # a union reports one error for each of its types
    for error in errors:
        by_key[str(error["loc"][0]) if error["loc"] else ""].append(error)
    for name, (first, *others) in by_key.items():
        dotted, child = ".".join(filter(None, [key, name])), node.children.get(name, node)
        own = [e for e in (first, *others) if e["type"] in ("value_error", "assertion_error")]
        if own:
            text = f"{dotted or 'config'}: {own[0]['ctx']['error']}"
            text = text if text.endswith((".", "?")) else f"{text}."
        elif first["type"] == "extra_forbidden" and len(first["loc"]) == 1:
            yield from _unknown_keys(child, dotted.removesuffix(name), name, variants, root)
            continue
        elif first["type"] == "model_type" and not name:
            example = f"{key}.{next(iter(variants[0].model_fields), 'key')}"
            hint = " A colon needs a space after it." if re.search(r":\S", node.text()) else ""
            hint = hydra_hint(node.value if isinstance(node.value, str) else "") or hint
            text = f"{key} holds keys such as {example}, got {node.text()}.{hint}"
        elif child is node and first["type"] == "missing":
            text = f"missing key {dotted}."
        else:
            wanted = " or ".join({_EXPECTED.get(e["type"], e["msg"]): 0 for e in (first, *others)})
            wanted = wanted.replace("Input should be ", "").replace("an instance of Path", "a path")
            inside = any(isinstance(part, int) for part in first["loc"])
            what = f"each item of {dotted}" if inside and "list" not in wanted else dotted
            got = first["input"] if child is node else child.text()  # a default can be wrong too
            text = f"{what} must be {wanted}, got {got}.{value_hint(child, wanted)}"
        yield f"{child.place}: {text}"


def _unknown_keys(
    node: Node, prefix: str, name: str, variants: list[type[Section]], root: type[Section]
) -> Iterator[str]:
    """Report an unknown key, and those keys inside it for which there is a hint."""
    key, tag, place = prefix + name, tag_of(variants), node.place
    if owners := [variant for variant in variants if name in variant.model_fields]:
        names = ", ".join(str(each) for owner in owners for each in names_of(owner, tag))
        yield f"{place}: {key} applies only when {prefix}{tag} is {names or 'another name'}."
        return
    known = list(dotted_keys(root))
    siblings = {field for variant in variants for field in variant.model_fields}
    elsewhere = [each for each in known if not key.startswith(f"{each}.")]  # than its own section
    if key in known:
        hint = f" In a file, nest it: {name.replace('.', ': {')}: ...{'}' * name.count('.')}"
    elif not (hint := hint_for(key, root)):
        hint = did_you_mean(name, siblings if prefix else {*siblings, "base"})
        hint = hint.replace("mean ", f"mean {prefix}") or did_you_mean(key, elsewhere)
        hint = hint or f" The keys here are {', '.join(sorted(siblings))}."
    while place == COMMAND_LINE and len(node.children) == 1:  # name the whole key that was typed
        ((inner, node),) = node.children.items()
        key += f".{inner}"
        hint = hint_for(key, root) or did_you_mean(key, known) or hint
    yield f"{place}: unknown key {key}.{hint}"
    for rest, child in () if name in HYDRA_KEYS else _keys_inside(node):
        said = ("", hint, hint.replace("?", f"{rest}?"))  # as for the keys of a misspelt section
        if (own_hint := hint_for(key + rest, root)) not in said:
            yield f"{child.place}: unknown key {key}{rest}.{own_hint}"


def _keys_inside(node: Node, path: str = "") -> Iterator[tuple[str, Node]]:
    """Yield the keys at every depth, also in lists, as `.a.b`."""
    for item in node.value if isinstance(node.value, list) else ():
        yield from _keys_inside(item, path)
    for name, child in node.children.items():
        yield f"{path}.{name}", child
        yield from _keys_inside(child, f"{path}.{name}")


def value_hint(node: Node, wanted: str) -> str:
    """Return a sentence about the likely cause of a refused value, or nothing."""
    if hint := hydra_hint(node.value if isinstance(node.value, str) else node.text()):
        return hint
    if not isinstance(node.value, str):
        return ""
    if any("\uff01" <= character <= "\uff5e" for character in node.value):
        return " It holds full-width characters."
    if node.place == COMMAND_LINE and re.search(r"[,(]", node.value):
        return " To sweep over values, add -m or use sweep.py."
    if "whole" in wanted and re.fullmatch(r"-?[0-9]+\.0", node.value):
        return " Leave out the .0, or in a sweep write int(interval(...))."
    if node.value.lower() == "lbfgs":
        return " LBFGS needs a closure, so it takes a Task with a loop of its own."
    if node.quoted and not isinstance(Node(node.value, "").data(), str):
        return " Remove the quotes."
    return did_you_mean(node.value, re.findall(r"'([^']+)'", wanted))
