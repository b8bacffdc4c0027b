"""The project's folder, the saved copy that a process takes its code from, and the tasks there."""

import contextlib
import functools
import json
import linecache
import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from pathlib import Path
from types import CodeType
from typing import Any

log = logging.getLogger(__name__)

_VARIABLE = "ENGINE_PROJECT"
CODE = Path(__file__).resolve().parents[2]  # the project, or a copy that a run or a sweep has saved
PROJECT = Path(json.loads(os.environ.get(_VARIABLE, "{}")).get(str(CODE), CODE))
STANDARD_LIBRARY = Path(os.__file__).parent  # With conda, it may lie inside the project.


def environment_for(code: Path) -> dict[str, str]:
    """Return what tells a process that starts from a saved copy where its project is."""
    return {} if code == PROJECT else {_VARIABLE: json.dumps({str(code): str(PROJECT)})}


class _SavedLoader(SourceFileLoader):
    """Runs saved source as the file in the project, since tasks find their data relative to it."""

    def __init__(self, name: str, path: str, source: bytes) -> None:
        super().__init__(name, path)
        self.source = source

    def get_code(self, fullname: str | None = None) -> CodeType:
        lines = decode_source(self.source).splitlines(keepends=True)
        linecache.cache[self.path] = (0, None, lines, self.path)  # for tracebacks and inspect
        return self.source_to_code(self.source, self.path)


class _Finder:
    """Imports the project's modules as they were saved, in a copy or else in `sources`."""

    def __init__(self, copy: Path, sources: Mapping[str, bytes]) -> None:
        self.copy, self.sources = copy, sources
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)

    def find_spec(self, name: str, path: Sequence[str] | None, _: Any = None) -> ModuleSpec | None:
        if name.partition(".")[0] == "engine":
            return None  # it stays where this process found it
        folders = [each for each in (sys.path if path is None else path) if isinstance(each, str)]
        spec = PathFinder.find_spec(
            name, [each for f in folders for each in (*self._path_in_copy(f), f)]
        )
        if not (spec and spec.origin) or "site-packages" in spec.origin:
            is_namespace = spec and not spec.origin  # whose first folder is to be the project's
            return (is_namespace and PathFinder.find_spec(name, path)) or spec
        saved = _inside(spec.origin, self.copy) if self.copy != PROJECT else None
        own = saved or _inside(spec.origin, PROJECT)
        if own and own.endswith(".py") and (saved or own in self.sources):
            source = Path(spec.origin).read_bytes() if saved else self.sources[own]
            loader = _SavedLoader(name, str(PROJECT / own), source)
            return spec_from_file_location(name, loader.path, loader=loader)
        if own and own.endswith(".py") and not spec.origin.startswith(sys.base_prefix):
            log.warning(f"{own} is not in the saved code, so an edit to it would go unnoticed.")
        return spec

    def _path_in_copy(self, folder: str) -> list[str]:
        return [] if (own := _inside(folder, PROJECT)) is None else [str(self.copy / own)]


_real = functools.cache(os.path.realpath)


def _inside(path: str, folder: Path) -> str | None:
    """Return a path relative to a folder, if it lies in it."""
    for each in (path := os.path.abspath(path), _real(path)):
        if (whole := f"{each}{os.sep}").startswith(start := f"{folder}{os.sep}"):
            return whole.removeprefix(start).rstrip(os.sep).replace(os.sep, "/")
    return None


@contextlib.contextmanager
def importing_from(saved: Path | Mapping[str, bytes] | None) -> Iterator[None]:
    """Import from a copy, or from sources not yet written, so that no later edit gets in."""
    if not saved:
        yield
        return
    finder = _Finder(saved, {}) if isinstance(saved, Path) else _Finder(PROJECT, saved)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def current_code() -> Path:
    """Return the copy that this process imports from, or else its own engine's folder."""
    return next((root for root in roots() if root != PROJECT), CODE)


def roots() -> list[Path]:
    """Return the folders in which this process looks for the project's code, in order."""
    return [*(each.copy for each in sys.meta_path if isinstance(each, _Finder)), PROJECT]


def task_module(name: str) -> str:
    """Return the module that `task:` names. A task hides a recipe of the same name."""
    if is_script(name):
        return f"{__name__.partition('.')[0]}.script.task"
    places = [(root, package) for root in roots() for package in ("tasks", "recipes")]
    package = next((package for root, package in places if name in _names(root / package)), "tasks")
    return f"{package}.{name}"


def is_script(task: object) -> bool:
    """Tell whether `task:` names the engine's task for outside programs, and no task hides it."""
    return task == "script" and task not in task_names()


def task_names(package: str = "tasks") -> list[str]:
    return sorted({name for root in roots() for name in _names(root / package)})


def _names(folder: Path) -> list[str]:
    modules = [path.stem for path in folder.glob("*.py")]
    packages = [path.parent.name for path in folder.glob("*/__init__.py")]
    return [name for name in modules + packages if not name.startswith(("_", "."))]


if CODE != PROJECT:
    _Finder(CODE, {})
    sys.path.append(str(PROJECT))
