"""A config is a stack of layers: the bases, the file, then each KEY=VALUE. Later ones win."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from engine.config import migrations
from engine.config.project import is_script
from engine.config.syntax import COMMAND_LINE, MAX_DEPTH, Node, parse_file, parse_value
from engine.config.variables import HYDRA_KEYS, expand_path, path_variables
from engine.errors import InputError, did_you_mean, refuse_all

MAX_BYTES = 256 * 1024
MAX_BASES = 16
KEPT = "sweep.json"  # the place of a KEY=VALUE that keeps a stored sweep as it was


@dataclass(frozen=True)
class Layer:
    """The text of a YAML file, or one KEY=VALUE."""

    text: str
    place: str = COMMAND_LINE  # the file's name, or where the KEY=VALUE came from
    is_file: bool = False
    cwd: str = field(default_factory=os.getcwd)
    # The environment variables in its paths are kept, like cwd, so that a resumed sweep reads it
    # as it did at first. None expands nothing.
    variables: dict[str, str] | None = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.variables is not None:
            object.__setattr__(self, "variables", path_variables(self.text) | self.variables)


def read_layers(
    path: Path | Sequence[Path], overrides: Iterable[str] = (), content: bytes | None = None
) -> tuple[list[Layer], dict[Path, bytes]]:
    """Return the layers of files and their bases, and the bytes that each file had when read.

    With `content`, the one file itself need not exist.
    """
    layers: list[Layer] = []
    originals: dict[Path, bytes] = {}

    def add(path: Path, asked_at: str, chain: list[Path]) -> None:
        if os.path.realpath(path) in map(os.path.realpath, chain):
            cycle = " -> ".join(map(str, [*chain, path]))
            raise InputError(f"{asked_at}the bases form a cycle: {cycle}")
        if chain and os.path.realpath(path) in map(os.path.realpath, originals):
            return  # a base that two others share counts once, or it would undo the first of them
        if len(originals) > MAX_BASES:
            raise InputError(f"{asked_at}more than the limit of {MAX_BASES} bases.")
        raw = _read_bytes(path, asked_at) if chain or content is None else content
        originals[path.absolute()] = raw
        layer = Layer(_decode(raw, path), str(path), is_file=True)
        for base in _bases(parse_file(layer.text, str(path), "", [])):
            file = path.parent / expand_path(replace(base, variables={}), "base")
            add(file, f"{base.place}: base: ", [*chain, path])
        layers.append(layer)

    for each in [path] if isinstance(path, str | Path) else path:
        add(Path(os.path.expanduser(each)), "", [])
    return layers + [Layer(text) for text in overrides], originals


def _bases(root: Node) -> list[Node]:
    if (base := root.children.get("base")) is None or base.data() is None:
        return []
    bases = base.value if isinstance(base.value, list) else [base]
    if not all(isinstance(each.value, str) and "\0" not in each.value for each in bases):
        raise InputError(f"{base.place}: base must be the path of a YAML file, or a list of them.")
    return bases


def _read_bytes(path: Path, asked_at: str) -> bytes:
    try:
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    except OSError as error:
        hint = did_you_mean(str(path), map(str, path.parent.glob("*.y*ml")))
        raise InputError(f"{asked_at}cannot read {path}: {error.strerror}.{hint}") from None
    if len(raw) > MAX_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_BYTES // 1024} KiB for a config.")
    return raw


def _decode(raw: bytes, path: Path) -> str:
    try:
        return raw.decode(json.detect_encoding(raw))  # UTF-8, -16 or -32, with or without a BOM
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise InputError(
            f"{path}:{line}: this is not UTF-8 text; it may be in a legacy encoding such as "
            "Shift-JIS or Windows-1252. Save the file as UTF-8."
        ) from None


def split_override(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not re.fullmatch(rf"[^.\s]+(\.[^.\s]+){{0,{MAX_DEPTH}}}", key):
        raise InputError(f"{COMMAND_LINE}: {text!r} is not KEY=VALUE, such as optim.lr=0.01.")
    if key == "base":
        raise InputError(f"{COMMAND_LINE}: base can only be set in a YAML file.")
    return key, value


def merge(layers: Sequence[Layer], problems: list[str], onto: Node | None = None) -> Node:
    tree = onto or Node({}, COMMAND_LINE)
    for layer in layers:
        if layer.is_file:
            tree = replace(_overlay(tree, _file_tree(layer, problems), ""), place=layer.place)
            continue
        try:
            tree = _overlay(tree, _override_tree(layer, tree), "")
        except InputError as error:
            problems.append(str(error))
    if "defaults" in tree.children and "task" not in tree.children:
        problems.append(f"{tree.children['defaults'].place}: {HYDRA_KEYS['defaults']}")
    return tree


def _file_tree(layer: Layer, problems: list[str]) -> Node:
    root = parse_file(layer.text, layer.place, layer.cwd, problems)
    if not isinstance(root.value, dict):
        refuse_all([*problems, f"{root.place}: a config holds `key: value` lines."])
    # Keys that start with x- are there to hold anchors.
    keys = {k: v for k, v in root.children.items() if k != "base" and not k.startswith("x-")}
    root = migrations.of_file(replace(root, value=keys))
    return _with_variables(root, layer, saved="format_version" in keys)


def _override_tree(layer: Layer, tree: Node) -> Node:
    key, text = split_override(layer.text)
    node = _with_variables(parse_value(text, layer.cwd, layer.place), layer, saved=False)
    splits = 2 if key.startswith("sweep.space.") else -1
    if key.startswith("args.") and (task := tree.children.get("task")) and is_script(task.value):
        splits = 1  # a program may take both model=resnet and model.depth=18
    for part in reversed(key.split(".", splits)):
        node = Node({part: node}, layer.place, layer.cwd)
    return node


def _with_variables(node: Node, layer: Layer, saved: bool) -> Node:
    value = node.value
    if isinstance(value, dict):
        value = {key: _with_variables(child, layer, saved) for key, child in value.items()}
    elif isinstance(value, list):
        value = [_with_variables(child, layer, saved) for child in value]
    return replace(node, value=value, variables=layer.variables, saved=saved)


def _overlay(old: Node, new: Node, key: str) -> Node:
    if isinstance(old.value, dict) and new.value == "" and not new.quoted:
        return old  # a heading whose keys are all commented out
    if not (isinstance(old.value, dict) and isinstance(new.value, dict)) or key == "sweep.space":
        return new
    children = dict(old.value)
    if _changes("name", old, new):
        children = {
            name: child if _typed_together(child, new) else replace(child, renamed=True)
            for name, child in children.items()
        }
    new_metric = key == "select" and _changes("metric", old, new)
    if new_metric and "mode" in children and not _typed_together(children["mode"], new):
        del children["mode"]  # it was the direction of the other metric
    for name, child in new.value.items():
        dotted = f"{key}.{name}" if key else name
        children[name] = _overlay(children[name], child, dotted) if name in children else child
    return Node(children, new.place if key else old.place, new.cwd)


def _changes(key: str, old: Node, new: Node) -> bool:
    before, after = old.children.get(key), new.children.get(key)
    return after is not None and (before is None or before.value != after.value)


def _typed_together(one: Node, two: Node) -> bool:
    """Tell whether both are arguments. Their order must not drop one, as a base's would."""
    return one.place == two.place == COMMAND_LINE
