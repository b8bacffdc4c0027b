"""A program's code and config files, as a run or a sweep saves them beside the project's code."""

import functools
import hashlib
import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from engine.config import secrets
from engine.script.command import path_of
from engine.script.config import ScriptConfig
from engine.script.survey import CODE, SETTINGS, named_files, survey
from engine.storage import code, files
from engine.storage.code import PROGRAM
from engine.storage.sources import FILE_LIMIT, RESOURCES, TOTAL_LIMIT, Sources, ignored

FORMAT_VERSION = 1
RECORD = f"{PROGRAM}.program.json"
TEXT_LIMIT = 100_000  # bytes; a larger JSON or text file is data, unless the command names it
FEW_FILES = 30  # So is one of more than these in a folder without code.
_YAML, _OUR_CONFIG = (".yaml", ".yml"), rb"(?m)^task: *script\b"


@dataclass(frozen=True)
class Snapshot:
    base: Path  # The saved names are relative to it.
    contents: dict[Path, bytes]
    checksums: dict[Path, str] | None  # of what is private or too large; None if never listed
    switches: dict[str, Any]  # by the command, as `switches.spellings` gives them

    @classmethod
    def take(cls, configs: Sequence[ScriptConfig]) -> Self:
        named = {path for config in configs for path in named_files(config)}
        paths = {path for config in configs for path in survey(config).files}
        programs = {path_of(each.script, each.script.words()[0]) for each in configs}
        paths = set(filter(_is_code_or_config, paths)) | (paths & programs)
        paths |= {path for path in named if path.name.endswith(SETTINGS)}
        paths |= {p for p in named if p.suffix == ".json" and files.size(p) <= FILE_LIMIT}
        private, room = ignored(list(paths)), TOTAL_LIMIT
        contents, checksums = {}, {}
        for path in sorted(paths, key=lambda path: (not path.name.endswith(CODE), path)):
            if not os.access(path, os.R_OK):
                continue
            content = path.read_bytes()
            if path not in named and path.suffix in _YAML and re.search(_OUR_CONFIG, content):
                continue  # The run saves that anyway, and compares it by its values.
            is_private = path in private or _holds_keys(path, content)
            if not is_private and len(content) <= min(room, FILE_LIMIT):
                contents[path], room = content, room - len(content)
            elif path in named or not _may_be_a_log(path):
                checksums[path] = _checksum(content)
        return cls(configs[0].script.cwd, contents, checksums, {})

    @classmethod
    @functools.lru_cache(maxsize=1)  # A trial asks twice, and a copy never changes.
    def read(cls, copy: Path, cwd: Path) -> Self:
        record = files.read_record(copy / RECORD, FORMAT_VERSION)
        base = Path(record.get("base") or cwd)
        saved = {name: text for name, text in code.read(copy, PROGRAM).items() if name != RECORD}
        checksums = {_path(name, base): each for name, each in record.get("checksums", {}).items()}
        contents = {_path(name, base): text for name, text in saved.items()}
        return cls(base, contents, checksums if record else None, record.get("switches", {}))

    def to_sources(self, has_one_cwd: bool) -> Sources:
        checksums = {self._name(path): each for path, each in (self.checksums or {}).items()}
        record = {"format_version": FORMAT_VERSION, "base": None if has_one_cwd else str(self.base)}
        text = json.dumps(record | {"checksums": checksums, "switches": self.switches}, indent=1)
        contents = {self._name(path): content for path, content in self.contents.items()}
        return contents | {RECORD: text.encode()}

    def is_newer(self, path: Path) -> bool:
        """Tell whether a code or config file has only come after the snapshot."""
        is_unknown = self.checksums is not None and path not in self.checksums
        return is_unknown and path.name.endswith(CODE + SETTINGS) and path not in self.contents

    def edited(self) -> list[str]:
        """Return the files that no longer have their checksums."""
        known = {path: each for path, each in (self.checksums or {}).items() if path.is_file()}
        return [str(path) for path in known if _checksum(path.read_bytes()) != known[path]]

    def _name(self, path: Path) -> str:
        return PROGRAM + os.path.relpath(path, self.base).replace("../", "up/")


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def _path(name: str, base: Path) -> Path:
    name = name.removeprefix(PROGRAM)
    if not (base / name).exists():  # or else the project has a folder that is named up
        name = re.sub("^(up/)+", lambda found: found[0].replace("up", ".."), name)
    return Path(os.path.normpath(base / name))


def _is_code_or_config(path: Path) -> bool:
    """Tell it from data. A JSON or text file may be either, so its size and its place decide."""
    if path.name.endswith(CODE + SETTINGS) or path.name.startswith(".env"):
        return True
    if path.suffix not in RESOURCES or files.size(path) > TEXT_LIMIT:
        return False
    is_data = any(re.fullmatch("data(sets?)?|runs", each) for each in path.parts[-4:-1])
    return _is_among_settings(path) or (not is_data and len(os.listdir(path.parent)) <= FEW_FILES)


def _is_among_settings(path: Path) -> bool:
    is_named_so = any(each.startswith(("conf", "cfg")) for each in path.parts[-4:-1])
    return is_named_so or any(path.parent.glob("*.py"))


def _may_be_a_log(path: Path) -> bool:
    is_setting = path.suffix == ".json" and _is_among_settings(path)
    return path.suffix in RESOURCES and not is_setting


def _holds_keys(path: Path, content: bytes) -> bool:
    if path.name.endswith(CODE):
        return False
    found = secrets.found_in(content.decode(errors="replace")) if path.suffix in RESOURCES else ()
    return path.name.startswith(".env") or secrets.is_secret(path.stem) or any(found)
