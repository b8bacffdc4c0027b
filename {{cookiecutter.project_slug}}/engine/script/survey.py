"""Finding a program's project, and telling its files from its large data folders."""

import contextlib
import itertools
import os
from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from engine.config.project import PROJECT, STANDARD_LIBRARY
from engine.script.command import Command, named_file, path_of
from engine.script.config import ScriptConfig
from engine.script.program import hides
from engine.storage import sources

CODE = (*sources.CODE, ".bash", ".jl", ".lua", ".m", ".r", ".R")
SETTINGS = (*sources.SETTINGS, ".args", ".conf", ".gin", ".jsonnet", ".libsonnet")
MAX_DATA, MAX_ENTRIES = 1000, 20_000  # entries below a folder without code, and entries in all
_TOP_MARKS = (".git", "pyproject.toml", "setup.py", "requirements.txt")
_NOT_THE_PROGRAMS = ("wandb", "mlruns", "mlflow.db", "node_modules")


@dataclass
class Survey:
    folders: list[Path] = field(default_factory=list)  # those that were looked into
    files: list[Path] = field(default_factory=list)
    large: list[Path] = field(default_factory=list)  # folders with too many entries
    foreign: list[Path] = field(default_factory=list)  # what is shared, or is not of the project


def named_files(config: ScriptConfig) -> list[Path]:
    """Return the code and config files that the command and `args` name, also with `-m`."""
    words = [*config.script.words(), *map(str, Command(config, Path()).values().values())]
    paths = [path_of(config.script, named_file(word)) for word in words]
    package = dict(itertools.pairwise(words[:4])).get("-m", "").partition(".")[0]
    if package.isidentifier() and not hides(config.script.cwd, package):
        paths += [Path(spec.origin or "")] if (spec := find_spec(package)) else []
    return [
        path
        for path in paths
        if path.name.endswith((*CODE, *SETTINGS, ".json")) and os.path.isfile(path)
        if "site-packages" not in path.parts and not path.is_relative_to(STANDARD_LIBRARY)
    ]


def survey(config: ScriptConfig, wanted: Iterable[Path] = ()) -> Survey:
    """List the projects of the working folder and of the command's code, and what is around them.

    The folders that lead to a `wanted` file are looked into, whatever their size.
    """
    script, named = config.script, named_files(config)
    starts = {script.cwd, *(path.parent for path in named if path.name.endswith(CODE))}
    starts |= set(map(_top, starts))
    shared = {path_of(script, name) for name in script.shared}
    # A program may read ../../data, but it hardly reaches that far up to /home or /tmp.
    near = {p for each in [*starts, *named] for p in each.parents[:3] if p.parts[2:]}
    near |= {each.parent for each in starts}
    needed = starts | {parent for path in [*starts, *named, *wanted] for parent in path.parents}
    on_the_way = defaultdict[Path, set[Path]](set)
    for path in needed - {Path("/")}:
        on_the_way[path.parent].add(path)
    # A folder comes with the room that it shares with the others below the last one with code.
    found, queue = Survey(), deque([(Path("/"), False, [MAX_DATA])])
    while queue:
        folder, is_inside, room = queue.popleft()
        if folder in needed:
            limit = None if is_inside or folder in starts else MAX_DATA * (folder in near)
        else:
            is_full = room[0] <= 0 or len(found.files) + len(found.folders) > MAX_ENTRIES
            limit = 0 if is_full else 5 * MAX_DATA
        names = _names(folder, limit)
        is_inside = folder in starts or (is_inside and not sources.is_foreign(set(names)))
        has_code = folder in needed or any(name.endswith(CODE) for name in names)
        data = 0 if has_code else sum(not name.endswith(SETTINGS) for name in names)
        if folder in shared or not (is_inside or folder in needed):
            found.foreign.append(folder)
        elif folder not in needed and (len(names) == limit or data > room[0]):
            found.large.append(folder)
            room[0] -= 100  # Looking has its cost, and there may be a thousand such folders.
        else:
            found.folders.append(folder)
            room[0] -= data
            for path in sorted({folder / name for name in names} | on_the_way[folder]):
                is_own = is_inside and path.name not in _NOT_THE_PROGRAMS and path not in shared
                if path in needed or (is_own and _is_plain_folder(path)):
                    queue.append((path, is_inside, [MAX_DATA] if has_code else room))
                else:
                    (found.files if is_own and os.path.isfile(path) else found.foreign).append(path)
    return found


def _top(folder: Path) -> Path:
    """Return the top of the project that a folder is part of. A home folder is none."""
    above = [each for each in (folder, *folder.parents) if not Path.home().is_relative_to(each)]
    marked = (each for mark in _TOP_MARKS for each in above if os.path.exists(each / mark))
    is_part = folder.name in ("src", "scripts", "tools") or (folder / "__init__.py").exists()
    return next(marked, None) or (_top(folder.parent) if is_part else folder)


def _names(folder: Path, limit: int | None) -> list[str]:
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        names = (entry.name for entry in entries if entry.name != "__pycache__")
        return list(itertools.islice(names, limit))
    return []


def _is_plain_folder(path: Path) -> bool:
    """Tell a folder from a hidden one, from the engine, and from a link that leads in a circle."""
    if path.name.startswith(".") or path == PROJECT / "engine" or not os.path.isdir(path):
        return False
    return not (path.is_symlink() and path.parent.resolve().is_relative_to(path.resolve()))
