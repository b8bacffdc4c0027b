"""Bringing a saved config.yaml up to date, so that its run keeps the behaviour that it had."""

from dataclasses import replace

from engine.config.syntax import Node, parse_value

# The keys that are new in format_version 2, with the values that amount to version 1.
BEFORE_VERSION_2 = {
    "data_seed": "null",
    "loader.getitems": "false",
    "loader.seed_generators": "false",
    "train.ema_warmup": "false",
    "train.ema_buffers": "all",
    "train.keep_eval_modes": "true",
}


def of_file(root: Node) -> Node:
    """Return the tree of a YAML file as version 2. One that people write has no version."""
    version = root.children.get("format_version")
    if version is None or version.data() != 1:
        return root
    for key, text in BEFORE_VERSION_2.items():
        root = _with_default(root, key.split("."), parse_value(text, root.cwd, version.place))
    return replace(root, value=root.children | {"format_version": replace(version, value="2")})


def _with_default(node: Node, path: list[str], value: Node) -> Node:
    name, *inner = path
    child = node.children.get(name)
    if inner:
        child = _with_default(child or Node({}, node.place, node.cwd), inner, value)
    return replace(node, value=node.children | {name: child or value})
