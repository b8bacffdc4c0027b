"""YAML text <-> a tree that remembers where each value was written, and how.

PyYAML only parses here. Its own typing is not used: it reads `1e-3` as text, `010` as 8 and
`1:30` as 90, and lets the last duplicate key win.
"""

import re
import unicodedata
from dataclasses import dataclass, replace
from typing import Any

import yaml

from engine.errors import InputError

MAX_DEPTH = 32
MAX_VALUES = 20_000  # each use of an alias counts in full
COMMAND_LINE = "command line"

_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    **dict.fromkeys(["null", "~", ""]),
}
_INT = re.compile(r"[-+]?[0-9]{1,40}(_[0-9]{3}){0,12}")
_FLOAT = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_ODD_SPACE = "[\u00a0\u2000-\u200b\u202f\u3000\ufeff]"
_ODD_IN_VALUE = re.compile(rf"^{_ODD_SPACE}|{_ODD_SPACE}(?= *(#|$))")
_ODD_IN_KEY = re.compile(rf"{_ODD_SPACE}|[\uff1a\uff0c]")
_FAILED_KEY = re.compile(rf"\w+ *(\uff1a|:{_ODD_SPACE})")  # reads as a value, meant as `key: value`
_ODD_IN_LINE = re.compile(rf"\t|{_ODD_SPACE}|[\uff1a\uff0c]")
_ODD_BLANK_LINE = re.compile(rf"^(?:[ \t]|{_ODD_SPACE})+(?=#|$)", re.MULTILINE)
_TAGS = {f"tag:yaml.org,2002:{t}" for t in ("str", "int", "float", "bool", "null", "seq", "map")}


@dataclass(frozen=True)
class Node:
    """A value as written. Scalars stay text until the config's types say what they are."""

    value: "str | list[Node] | dict[str, Node]"
    place: str  # "configs/image.yaml:7"
    cwd: str = ""  # where a relative path starts
    quoted: bool = False
    renamed: bool = False  # inherited from a section that then changed its `name`

    @property
    def children(self) -> dict[str, "Node"]:
        return self.value if isinstance(self.value, dict) else {}

    def data(self) -> Any:
        """The value that it spells when no declared type has a say."""
        if isinstance(self.value, dict):
            return {key: child.data() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.data() for child in self.value]
        return self.value if self.quoted else scalar(self.value)

    def text(self) -> str:
        """The value on one line, such that `parse_value` gives it back."""
        if isinstance(self.value, dict):
            return "{" + ", ".join(f"{k}: {v.text()}" for k, v in self.value.items()) + "}"
        if isinstance(self.value, list):
            return "[" + ", ".join(child.text() for child in self.value) + "]"
        if self.quoted or re.search(r"""[,\[\]{}()'"#]|: """, self.value):
            return "'" + self.value.replace("'", "''") + "'"
        return self.value or "null"


def scalar(text: str) -> str | int | float | bool | None:
    """What an unquoted scalar means."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INT.fullmatch(text):
        return int(text)
    if _FLOAT.fullmatch(text):
        return float(text)
    if re.fullmatch(r"[-+]?\.(inf|nan)", text.lower()):
        return float(text.replace(".", ""))
    return text


def parse_file(text: str, name: str, cwd: str, problems: list[str]) -> Node:
    """Mistakes that leave the rest readable go to `problems`; the others raise."""
    text = _ODD_BLANK_LINE.sub("", re.sub(r"\r\n?", "\n", text))
    try:
        return _Parser(text, name, cwd, problems).document()
    except yaml.YAMLError as error:
        raise InputError("\n".join(_explain(error, text, name))) from None


def parse_value(text: str, cwd: str = "", place: str = COMMAND_LINE) -> Node:
    """One value from the command line. Only brackets, braces and quotes have a meaning."""
    text = text.strip(" ")
    if not text.startswith(("[", "{", "'", '"')):
        return Node(text, place, cwd)
    problems: list[str] = []
    try:
        node = _Parser(text, place, cwd, problems, numbered=False).document()
    except (yaml.YAMLError, UnicodeError):
        raise InputError(f"{place}: cannot read {text}. Check its brackets and quotes.") from None
    if problems:
        raise InputError("\n".join(problems))
    return node


class _Parser:
    def __init__(
        self, text: str, name: str, cwd: str, problems: list[str], numbered: bool = True
    ) -> None:
        # libyaml accepts a tab between a key and its value; the Python parser does not.
        self.events = yaml.parse(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
        self.name, self.cwd, self.problems, self.numbered = name, cwd, problems, numbered
        self.anchors: dict[str, tuple[Node, int, int]] = {}  # the node, its size and its height
        self.lines = re.split("[\n\x85\u2028\u2029]", text)  # as YAML counts them
        self.values = 0
        self.deepest = 0

    def document(self) -> Node:
        root = None
        for event in self.events:
            if isinstance(event, yaml.NodeEvent):
                node = self.node(event, "", 0)
                if node.value == "":
                    continue
                if root:
                    raise InputError(f"{node.place}: a second document. Remove the --- above it.")
                root = node
        return root or Node("" if not self.numbered else {}, self.name, self.cwd, quoted=True)

    def node(self, event: Any, key: str, depth: int) -> Node:
        place = f"{self.name}:{event.start_mark.line + 1}" if self.numbered else self.name
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise InputError(f"{place}: alias *{event.anchor} has no finished anchor above it.")
            node, size, height = self.anchors[event.anchor]
            self.count(place, size, depth + height)
            return node
        values_before, deepest_before, self.deepest = self.values, self.deepest, 0
        self.count(place, 1, depth)
        if event.tag and event.tag not in _TAGS:
            self.problems.append(f"{place}: the tag {event.tag} is not supported. Remove it.")
        if isinstance(event, yaml.ScalarEvent):
            quoted = event.tag.endswith(":str") if event.tag else bool(event.style)
            node = Node(event.value, place, self.cwd, quoted)
            odd = _ODD_IN_VALUE.search(event.value) or _FAILED_KEY.match(event.value)
            if odd and not quoted and (odd.re is _ODD_IN_VALUE or self.starts_line(event)):
                self.problems.append(_odd_character(place, odd[0][-1]))
        elif isinstance(event, yaml.SequenceStartEvent):
            node = Node([self.node(item, key, depth + 1) for item in self.items()], place, self.cwd)
        else:
            node = Node(self.mapping(key, depth + 1), place, self.cwd)
        if event.anchor:
            self.anchors[event.anchor] = (node, self.values - values_before, self.deepest - depth)
        self.deepest = max(self.deepest, deepest_before)
        return node

    def starts_line(self, event: Any) -> bool:
        mark = event.start_mark
        return self.numbered and not self.lines[mark.line][: mark.column].strip()

    def items(self) -> Any:
        while not isinstance(event := next(self.events), yaml.CollectionEndEvent):
            yield event

    def mapping(self, prefix: str, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for event in self.items():
            key = self.node(event, prefix, depth)
            if not isinstance(key.value, str):
                raise InputError(f"{key.place}: a key must be a word, not a list or a mapping.")
            dotted = f"{prefix}.{key.value}" if prefix else key.value
            value = self.node(next(self.events), dotted, depth)
            if key.value == "<<" and not key.quoted:
                for source in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(source.value, dict):
                        self.problems.append(f"{key.place}: << takes a mapping, as in <<: *name.")
                    merged = source.children | merged
            elif not key.quoted and (odd := _ODD_IN_KEY.search(key.value)):
                self.problems.append(_odd_character(key.place, odd[0]))
            elif key.value in own:
                first = own[key.value].place
                self.problems.append(
                    f"{key.place}: duplicate key {dotted}, first set at {first}. Keep one of them."
                )
            else:
                own[key.value] = replace(value, place=key.place)
        return merged | own

    def count(self, place: str, values: int, depth: int) -> None:
        self.values += values
        self.deepest = max(self.deepest, depth)
        if depth > MAX_DEPTH:
            raise InputError(f"{place}: nested deeper than the limit of {MAX_DEPTH} levels.")
        if self.values > MAX_VALUES:
            raise InputError(
                f"{place}: more than the limit of {MAX_VALUES:,} values, with aliases expanded."
            )


def _odd_character(place: str, character: str) -> str:
    known = {
        "\t": "a tab",
        "\u3000": "a full-width space",
        "\uff1a": "a full-width colon",
        "\uff0c": "a full-width comma",
    }
    name = known.get(character) or f"a {unicodedata.name(character).lower()}"
    fix = {"\uff1a": "':' and a space", "\uff0c": "','"}.get(character, "ordinary spaces")
    return f"{place}: {name} (U+{ord(character):04X}) is not YAML syntax. Type {fix} instead."


def _explain(error: yaml.YAMLError, text: str, name: str) -> list[str]:
    """The parser often fails a line or two after an odd character, so name those first."""
    messages = []
    for number, line in enumerate(text.split("\n"), 1):
        code = re.sub(r"""(^|[ \t]+)#.*|"[^"]*"|'[^']*'""", "", line)
        if odd := _ODD_IN_LINE.search(code):
            messages.append(_odd_character(f"{name}:{number}", odd[0]))
    if isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        start = error.context_mark
        context = f" ({error.context} from line {start.line + 1})" if start else ""
        place = f"{name}:{error.problem_mark.line + 1}"
        return [*messages, f"{place}: YAML syntax: {error.problem}{context}."]
    line_number = text.encode()[: getattr(error, "position", 0)].count(b"\n") + 1
    return [*messages, f"{name}:{line_number}: {str(error).splitlines()[0]}."]


class _Dumper(yaml.SafeDumper):
    """Quotes the text that either `scalar` or a stock YAML reader would take for something else."""

    def represent_text(self, text: str) -> yaml.ScalarNode:
        plain = text.isprintable() and scalar(text) == text and not _ODD_IN_KEY.search(text)
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def quoted(text: str) -> str:
    """What to type after `KEY=` for exactly this text."""
    return yaml.dump(text, default_style='"', allow_unicode=True, width=10**9).strip()


def dump(data: dict[str, Any]) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**9)
