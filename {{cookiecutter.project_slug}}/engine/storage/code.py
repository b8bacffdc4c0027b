"""The copies of the project's code in a run or sweep folder: code/, then code-2/ and so on."""

import itertools
import os
import shutil
from pathlib import Path

from engine.storage import files
from engine.storage.sources import CODE, RESOURCES, SETTINGS, Sources


def read(copy: Path) -> Sources:
    """Return a copy's files, without what running it has added."""
    paths = (p for p in copy.rglob("*") if p.name.endswith(CODE + SETTINGS + RESOURCES))
    named = {path.relative_to(copy).as_posix(): path for path in paths if path.is_file()}
    return {k: v.read_bytes() for k, v in named.items() if not k.startswith("runs/")}


def copies(folder: Path) -> list[Path]:
    return [*folder.glob("code"), *folder.glob("code-[0-9]*")]


def save(folder: Path, sources: Sources) -> Path:
    """Return the folder's copy of this code, and write it if there is none."""
    for copy in copies(folder):
        if executed(read(copy)) == executed(sources):
            return copy
    numbered = (folder / ("code" if n == 1 else f"code-{n}") for n in itertools.count(1))
    copy, partial = next(each for each in numbered if not each.exists()), folder / ".code.partial"
    with files.writing(copy):
        shutil.rmtree(partial, ignore_errors=True)
        for parent in sorted({os.path.dirname(name) for name in sources}):
            (partial / parent).mkdir(parents=bool(parent), exist_ok=True)
        for name, content in sources.items():
            (partial / name).write_bytes(content)
        partial.rename(copy)
    return copy


def executed(sources: Sources) -> Sources:
    """Leave out what no run executes. A config is compared by its values elsewhere."""
    names = (name for name in sources if not name.startswith(("configs/", "tests/", "docs/")))
    return {name: sources[name] for name in names if "/" in name or name.endswith(".py")}


def differences(old: Sources, new: Sources, task: str) -> list[str]:
    """Return the changed files, unless all are new ones, which nothing can have imported."""
    old, new = executed(old), executed(new)
    names = sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
    own = (f"tasks/{task}.py", f"tasks/{task}/")
    return names if any(name in old or name.startswith(own) for name in names) else []
