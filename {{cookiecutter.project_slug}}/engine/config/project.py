"""The project's folder, the saved copy that a process takes its code from, and the tasks there."""

import contextlib
import json
import linecache
import os
import sys
from collections.abc import Iterator, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import decode_source
from pathlib import Path

_VARIABLE = "ENGINE_PROJECT"
CODE = Path(__file__).resolve().parents[2]  # the project, or a copy that a run or a sweep has saved
PROJECT = Path(json.loads(os.environ.get(_VARIABLE, "{}")).get(str(CODE), CODE))


def environment_for(code: Path) -> dict[str, str]:
    """Return what tells a process that starts from a saved copy where its project is."""
    return {} if code == PROJECT else {_VARIABLE: json.dumps({str(code): str(PROJECT)})}


class _CopyFinder:
    """Imports the project's modules from a copy, and from the project only what the copy lacks.

    A module's `__file__` stays in the project, since tasks find their data relative to it.
    """

    def __init__(self, copy: Path) -> None:
        self.copy, self.shown = copy, list[str]()

    def find_spec(
        self, name: str, path: Sequence[str] | None, _: object = None
    ) -> ModuleSpec | None:
        folders: list[str] = []
        for folder in sys.path if path is None else path:
            twin = _moved(os.path.abspath(folder), PROJECT, self.copy)
            folders += filter(None, [twin or _moved(os.path.realpath(folder), PROJECT, self.copy)])
            folders.append(folder)
        is_engine = name.partition(".")[0] == "engine"  # it stays where this process found it
        spec = None if is_engine else PathFinder.find_spec(name, folders)
        if spec and spec.origin and (original := _moved(spec.origin, self.copy, PROJECT)):
            lines = decode_source(Path(spec.origin).read_bytes()).splitlines(keepends=True)
            linecache.cache[original] = (0, None, lines, original)  # for inspect.getsource
            self.shown.append(original)
            spec.origin = original
            if spec.submodule_search_locations:
                spec.submodule_search_locations = [os.path.dirname(original)]
        return spec

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(PathFinder), self)


def _moved(path: str, old: Path, new: Path) -> str | None:
    is_inside = f"{path}{os.sep}".startswith(f"{old}{os.sep}")
    return f"{new}{path.removeprefix(str(old))}" if is_inside else None


@contextlib.contextmanager
def importing_from(copy: Path) -> Iterator[None]:
    """Take whatever is imported during the block from a saved copy, so that no edit reaches it."""
    (finder := _CopyFinder(copy)).install()
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
        for name in finder.shown:
            linecache.cache.pop(name, None)


def roots() -> list[Path]:
    """Return the folders in which this process looks for the project's code, in order."""
    return [*(each.copy for each in sys.meta_path if isinstance(each, _CopyFinder)), PROJECT]


def task_module(name: str) -> str:
    """Return the module that `task:` names. A task hides a recipe of the same name."""
    places = [(root, package) for root in roots() for package in ("tasks", "recipes")]
    package = next((package for root, package in places if name in _names(root / package)), "tasks")
    return f"{package}.{name}"


def task_names(package: str = "tasks") -> list[str]:
    return sorted({name for root in roots() for name in _names(root / package)})


def _names(folder: Path) -> list[str]:
    modules = [path.stem for path in folder.glob("*.py")]
    packages = [path.parent.name for path in folder.glob("*/__init__.py")]
    return [name for name in modules + packages if not name.startswith(("_", "."))]


if CODE != PROJECT:
    _CopyFinder(CODE).install()
    sys.path.append(str(PROJECT))
