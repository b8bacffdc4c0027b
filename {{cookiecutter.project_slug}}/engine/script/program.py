"""The libraries that a program imports, which a warm process can import for it."""

import ast
import contextlib
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.machinery import PathFinder
from importlib.util import decode_source
from pathlib import Path

from engine.script.command import path_of
from engine.script.config import Script

_SETS_VARIABLES = r"environ\[.*\] *=[^=]|environ\.(setdefault|update)\(|putenv\(|load_dotenv\("


def python_file(argv: list[str]) -> int:
    """Return the place of the file in `python [-u] file.py ...`, or 0 for any other command."""
    place = 2 if argv[1:2] == ["-u"] else 1
    is_ours = argv[0] in ("python", "python3") or os.path.abspath(argv[0]) == sys.executable
    return place if is_ours and argv[place:] and argv[place].endswith(".py") else 0


@dataclass
class Imports:
    """Follows the imports of a Python file, in order, through the modules beside it."""

    folder: Path
    files: list[Path] = field(default_factory=list)
    early: list[str] = field(default_factory=list)  # libraries that can be imported beforehand
    late: set[str] = field(default_factory=set)  # packages that must see its variables first
    setting: str = _SETS_VARIABLES  # the pattern grows by the functions that do so
    has_set_variables: bool = False
    has_set_path: bool = False

    @classmethod
    def of(cls, file: Path) -> "Imports":
        found = cls(file.resolve().parent)
        found.follow(file.resolve(), is_certain=True)
        return found

    def follow(self, file: Path, is_certain: bool) -> None:
        """`is_certain` is false for a module that only a function or a branch imports."""
        if file in self.files or not file.is_file():
            return
        self.files.append(file)
        with contextlib.suppress(SyntaxError, ValueError, OSError):  # the run will report it
            lines = (source := decode_source(file.read_bytes())).split("\n")
            for statement in ast.parse(source).body:
                before = self.has_set_variables
                for node in _simple_statements(statement):
                    if isinstance(node, ast.Import | ast.ImportFrom):
                        self.take(node, file, is_certain and node is statement)
                    self.has_set_variables |= bool(re.search(self.setting, lines[node.lineno - 1]))
                    self.has_set_path |= "sys.path.insert" in lines[node.lineno - 1]
                if isinstance(statement, ast.FunctionDef) and self.has_set_variables > before:
                    self.setting += rf"|\b{statement.name}\("  # it counts once it is called
                    self.has_set_variables = before

    def take(self, node: ast.Import | ast.ImportFrom, file: Path, is_certain: bool) -> None:
        module, level = getattr(node, "module", None), getattr(node, "level", 0)
        base = file.parents[level - 1] if 0 < level <= len(file.parents) else self.folder
        for alias in node.names:
            parts = [*(module.split(".") if module else []), *alias.name.split(".")]
            parts = [part for part in parts if part != "*"] or ["__init__"]
            if level or not _is_library(parts[0], self.folder):
                for end in range(1, len(parts) + 1):
                    self.follow(base.joinpath(*parts[:end], "__init__.py"), is_certain)
                    self.follow(base.joinpath(*parts[:end]).with_suffix(".py"), is_certain)
            elif not self.has_set_variables:
                self.early += [".".join(parts)] if is_certain and not self.has_set_path else []
            elif all(name.partition(".")[0] != parts[0] for name in self.early):
                self.late.add(parts[0])


def _simple_statements(node: ast.AST) -> Iterator[ast.stmt]:
    if isinstance(node, ast.stmt) and not hasattr(node, "body") and not hasattr(node, "cases"):
        yield node
    else:
        for child in ast.iter_child_nodes(node):
            yield from () if isinstance(child, ast.expr) else _simple_statements(child)


def _is_library(name: str, folder: Path) -> bool:
    """Tell whether the name is an installed package's, which no file of the program hides."""
    installed = [each for each in sys.path if each.endswith(("site-packages", "dist-packages"))]
    return not hides(folder, name) and PathFinder.find_spec(name, installed) is not None


def hides(folder: Path, name: str) -> bool:
    return os.path.exists(f"{folder}/{name}.py") or os.path.exists(f"{folder}/{name}/__init__.py")


def libraries(script: Script) -> list[str]:
    """Return what a warm process should import for this program."""
    place = python_file(words := script.words())
    return Imports.of(path_of(script, words[place])).early if place else []


def libraries_of(module: str, root: Path) -> list[str]:
    """Return the libraries that a module under `root` imports at its top."""
    found, path = Imports(root), root.joinpath(*module.split("."))
    for file in (path / "__init__.py", path.with_suffix(".py")):
        found.follow(file, is_certain=True)
    return found.early
