"""Reading YAML into a tree that remembers where each value was written, and writing YAML.

PyYAML only parses here. Its own typing is not used: it reads `1e-3` as text, `010` as 8 and
`1:30` as 90, and lets the last duplicate key win.
"""

import re
import unicodedata
from dataclasses import dataclass, replace
from typing import Any

import yaml

from engine.errors import InputError, refuse_all

MAX_DEPTH = 32
MAX_VALUES = 20_000  # each use of an alias counts in full
COMMAND_LINE = "command line"

_WORDS: dict[str, bool | None] = {
    **dict.fromkeys(["true", "yes", "on"], True),
    **dict.fromkeys(["false", "no", "off"], False),
    **dict.fromkeys(["null", "~", ""]),
}
_INT = re.compile(r"[-+]?[0-9]{1,40}(_[0-9]{3}){0,12}")
NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_ODD_SPACE = "[\u00a0\u2000-\u200b\u202f\u3000\ufeff]"
_ODD_IN_VALUE = re.compile(rf"^{_ODD_SPACE}|{_ODD_SPACE}(?= *(#|$))")
_ODD_IN_KEY = re.compile(rf"{_ODD_SPACE}|[\uff1a\uff0c]")
_FAILED_KEY = re.compile(rf"[\w.-]+ *(\uff1a|:{_ODD_SPACE})")  # a value that was to be a key
_ODD_IN_LINE = re.compile(rf"\t|{_ODD_SPACE}|[\uff1a\uff0c]")
# Any space may fill a blank line, or precede a comment. Ordinary indentation stays there, since in
# a text of several lines that is no comment.
_SPACES = rf"(?:[ \t]|{_ODD_SPACE})++"
_IDLE_SPACES = re.compile(rf"^{_SPACES}$|^( *+){_SPACES}(?=#)", re.MULTILINE)
_TAGS = {f"tag:yaml.org,2002:{t}" for t in ("str", "int", "float", "bool", "null", "seq", "map")}


@dataclass(frozen=True)
class Node:
    """A value as written. Scalars stay text until the config's types say what they are."""

    value: "str | list[Node] | dict[str, Node]"
    place: str  # "configs/image.yaml:7"
    cwd: str = ""  # where a relative path starts
    quoted: bool = False
    renamed: bool = False  # inherited from a section that then changed its `name`
    variables: dict[str, str] | None = None  # as in `Layer`; with None, a $ is only a character
    saved: bool = False  # from a file that a run has saved, whose values are final

    @property
    def children(self) -> dict[str, "Node"]:
        return self.value if isinstance(self.value, dict) else {}

    def data(self) -> Any:
        """Return the value as plain Python data, without regard to any declared type."""
        if isinstance(self.value, dict):
            return {key: child.data() for key, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.data() for child in self.value]
        return self.value if self.quoted else scalar(self.value)

    def text(self) -> str:
        """Return the value on one line, in a form that `parse_value` reads back."""
        if isinstance(self.value, dict):
            return "{" + ", ".join(f"{k}: {v.text()}" for k, v in self.value.items()) + "}"
        if isinstance(self.value, list):
            return "[" + ", ".join(child.text() for child in self.value) + "]"
        if self.quoted or re.search(r"""[,\[\]{}()'"#]|: """, self.value):
            return "'" + self.value.replace("'", "''") + "'"
        return self.value or "null"


def scalar(text: str) -> str | int | float | bool | None:
    """Return the number, switch, null or text that an unquoted scalar stands for."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if _INT.fullmatch(text):
        return int(text)
    if NUMBER.fullmatch(text):
        return float(text)
    if re.fullmatch(r"[-+]?\.(inf|nan)", text.lower()):
        return float(text.replace(".", ""))
    return text


def parse_file(text: str, name: str, cwd: str, problems: list[str]) -> Node:
    """Parse a file's text. Mistakes that leave the rest readable go to `problems`; others raise."""
    text = _IDLE_SPACES.sub(r"\1", re.sub(r"\r\n?", "\n", text))
    try:
        return _Parser(text, name, cwd, problems).document()
    except yaml.YAMLError as error:
        raise InputError("\n".join(_explain(error, text, name))) from None


def parse_value(text: str, cwd: str = "", place: str = COMMAND_LINE) -> Node:
    """Parse a value from the command line, where only brackets, braces and quotes are syntax."""
    text = text.strip(" ")
    if not text.startswith(("[", "{", "'", '"')):
        return Node(text, place, cwd)
    problems: list[str] = []
    try:
        node = _Parser(text, place, cwd, problems, numbered=False).document()
    except (yaml.YAMLError, UnicodeError):
        raise InputError(f"{place}: cannot read {text}. Check its brackets and quotes.") from None
    refuse_all(problems)
    return node


class _Parser(yaml.composer.Composer):
    """Has PyYAML compose the text into nodes, and converts those within the limits."""

    def __init__(
        self, text: str, name: str, cwd: str, problems: list[str], numbered: bool = True
    ) -> None:
        super().__init__()
        # libyaml accepts a tab between a key and its value; the Python parser does not.
        source = getattr(yaml, "CBaseLoader", yaml.BaseLoader)(text)
        self.check_event, self.peek_event = source.check_event, source.peek_event
        self.get_event, self.text = source.get_event, text
        self.resolve = self.descend_resolver = self.ascend_resolver = lambda *_: None  # no typing
        self.name, self.cwd, self.problems, self.numbered = name, cwd, problems, numbered
        self.values = self.depth = 0

    def document(self) -> Node:
        written: Any = iter(lambda: self.check_node() and self.get_node(), False)
        roots = [self.node(each, "", 0) for each in written if each.value != ""]
        if roots[1:]:
            raise InputError(f"{roots[1].place}: a second document. Remove the --- above it.")
        return roots[0] if roots else Node({} if self.numbered else "", self.name, self.cwd, True)

    def compose_node(self, parent: Any, index: Any) -> Any:
        event = self.peek_event()
        place, self.depth = self.place_of(event, self.depth), self.depth + 1
        if not isinstance(event, yaml.AliasEvent):
            self.anchors.pop(event.anchor, None)  # YAML lets a name be used again
        elif not getattr(self.anchors.get(str(event.anchor)), "end_mark", None):
            raise InputError(f"{place}: alias *{event.anchor} has no finished anchor above it.")
        node, self.depth = super().compose_node(parent, index), self.depth - 1
        return node

    def place_of(self, written: Any, depth: int) -> str:
        place = f"{self.name}:{written.start_mark.line + 1}" if self.numbered else self.name
        if depth > MAX_DEPTH:
            raise InputError(f"{place}: nested deeper than the limit of {MAX_DEPTH} levels.")
        return place

    def node(self, written: Any, key: str, depth: int) -> Node:
        place, self.values = self.place_of(written, depth), self.values + 1
        if self.values > MAX_VALUES:
            limit = f"{MAX_VALUES:,} values, with aliases expanded"
            raise InputError(f"{place}: more than the limit of {limit}.")
        if written.tag and written.tag not in _TAGS:
            self.problems.append(f"{place}: the tag {written.tag} is not supported. Remove it.")
        if isinstance(written, yaml.MappingNode):
            return Node(self.mapping(written.value, key, depth + 1), place, self.cwd)
        if isinstance(written, yaml.SequenceNode):
            return Node([self.node(v, key, depth + 1) for v in written.value], place, self.cwd)
        quoted = written.tag.endswith(":str") if written.tag else bool(written.style)
        odd = _ODD_IN_VALUE.search(written.value) or _FAILED_KEY.match(written.value)
        if odd and not quoted and (odd.re is _ODD_IN_VALUE or self.starts_line(written.start_mark)):
            self.problems.append(_odd_character(place, odd[0][-1]))
        return Node(written.value, place, self.cwd, quoted)

    def starts_line(self, mark: Any) -> bool:
        line = re.split("[\n\x85\u2028\u2029]", self.text)[mark.line]  # as YAML counts them
        return self.numbered and not line[: mark.column].strip()

    def mapping(self, pairs: list[Any], prefix: str, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for written_key, written_value in pairs:
            key = self.node(written_key, prefix, depth)
            if not isinstance(key.value, str):
                raise InputError(f"{key.place}: a key must be a word, not a list or a mapping.")
            dotted = f"{prefix}.{key.value}" if prefix else key.value
            value = self.node(written_value, dotted, depth)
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


def _odd_character(place: str, character: str) -> str:
    name = "a tab" if character == "\t" else f"a {unicodedata.name(character).lower()}"
    name = name.replace("fullwidth", "full-width").replace("ideographic", "full-width")
    fix = {"\uff1a": "':' and a space", "\uff0c": "','"}.get(character, "ordinary spaces")
    return f"{place}: {name} (U+{ord(character):04X}) is not YAML syntax. Type {fix} instead."


def _explain(error: yaml.YAMLError, text: str, name: str) -> list[str]:
    """Explain a syntax error. Odd characters come first, as the parser fails some lines later."""
    messages, is_certain = [], False
    for number, line in enumerate(text.split("\n"), 1):
        code = re.sub(r"""(^|[ \t]+)#.*|"[^"]*"|'[^']*'""", "", line)
        if odd := _ODD_IN_LINE.search(code):
            messages.append(_odd_character(f"{name}:{number}", odd[0]))
            is_certain |= bool(re.fullmatch(r"[ -]*", code[: odd.start()]))
            is_certain |= bool(_FAILED_KEY.match(code.lstrip(" ")))
        elif line.startswith("```"):
            return [f"{name}:{number}: ``` is Markdown, not YAML. Remove such lines."]
        elif re.search(r"(:\s+|^\s*)[{\[].*\$\{", code):
            messages.append(
                f"{name}:{number}: inside brackets or braces, a path with ${{NAME}} needs quotes. "
                "There is no interpolation of other keys as in Hydra."
            )
    if is_certain:  # the parser's own complaint would point at a line that is fine
        return messages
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
        plain = plain and "${" not in text and text != "???"
        return self.represent_scalar("tag:yaml.org,2002:str", text, None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_text)


def quoted(text: str) -> str:
    """Return what to type after `KEY=` to get exactly this text."""
    return yaml.dump(text, default_style='"', allow_unicode=True, width=10**9).strip()


def dump(data: dict[str, Any]) -> str:
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=10**9)
