"""The copies of the project's code in a run or sweep folder: code/, then code-2/ and so on."""

import itertools
import os
import re
import shutil
from pathlib import Path

from engine.errors import InputError, listed
from engine.storage import files, signatures
from engine.storage.sources import CODE, RESOURCES, SETTINGS, Sources

PROGRAM = "outside-program/"  # the folder of a copy that holds the program of `task: script`
_SIGNATURE = ".signature"
# A file with one of these keys at its top is a config for the engine.
_ENGINES_KEYS = rb"task|base|sweep|optim|train|loader|hardware|schedule|slurm"
_ENGINES_CONFIG = rb'(?m)^(\xef\xbb\xbf)?\{? *"?(%b)"? *:' % _ENGINES_KEYS


def read(copy: Path, part: str = "") -> Sources:
    """Return the files of a copy or of one folder in it, without what running it has added."""
    paths = (path for path in (copy / part).rglob("*") if path.is_file())
    return {
        name: (copy / name).read_bytes()
        for name in (path.relative_to(copy).as_posix() for path in paths)
        if name.endswith(CODE + SETTINGS + RESOURCES) or name.startswith(("configs/", PROGRAM))
        if not name.startswith(("runs/", "configs/schemas/")) and "__pycache__" not in name
    }


def is_signed(copy: Path) -> bool:
    """Tell whether a copy has a signature, whoever's that is."""
    return (copy / _SIGNATURE).exists()


def is_own(copy: Path, sources: Sources) -> bool:
    """Tell whether this user has saved these very `sources` there, from this project."""
    if not is_signed(copy) or not signatures.is_users(copy):
        return False
    return signatures.matches((copy / _SIGNATURE).read_bytes(), executed(sources))


def not_own(folder: Path, edited: list[str]) -> InputError:
    """Return the error for saved code that differs from today's, and may be someone else's."""
    return InputError(
        f"The code in {folder} differs from today's in {listed(edited)}, and it is not as you "
        "saved it from this project. If you trust it, add --saved-code. To use today's, add "
        '--new-code. For load_run, that is code="saved" or code="new".'
    )


def copies(folder: Path) -> list[Path]:
    return [*folder.glob("code"), *folder.glob("code-[0-9]*")]


def save(folder: Path, sources: Sources) -> Path:
    """Return the folder's copy of this code, and write it if there is none."""
    for copy in copies(folder):
        saved = read(copy)
        if executed(saved) == executed(sources) and is_own(copy, saved):
            return copy
    numbered = (folder / ("code" if n == 1 else f"code-{n}") for n in itertools.count(1))
    copy, partial = next(each for each in numbered if not each.exists()), folder / ".code.partial"
    with files.writing(copy):
        shutil.rmtree(partial, ignore_errors=True)
        for parent in sorted({os.path.dirname(name) for name in sources}):
            (partial / parent).mkdir(parents=bool(parent), exist_ok=True)
        for name, content in sources.items():
            (partial / name).write_bytes(content)
        (partial / _SIGNATURE).write_bytes(signatures.sign(executed(sources)))
        partial.rename(copy)
    return copy


def executed(sources: Sources) -> Sources:
    """Leave out what no run executes or reads. A config is compared by its values elsewhere."""
    names = (name for name in sources if not name.startswith(("configs/", "tests/", "docs/")))
    code = {name: sources[name] for name in names if "/" in name or name.endswith(".py")}
    return code | resources(sources)


def resources(sources: Sources) -> Sources:
    """Return the files in configs/ that only a task can have a use for, such as a prompt."""
    return {
        name: content
        for name, content in sources.items()
        if name.startswith("configs/")
        if not (name.endswith((".yaml", ".yml", ".json")) and re.search(_ENGINES_CONFIG, content))
    }


def with_current_engine(saved: Sources, current: Sources) -> Sources:
    """Return saved code under today's engine, which opens all that earlier ones have stored."""
    sources = {name: text for name, text in saved.items() if not name.startswith("engine/")}
    return sources | {name: text for name, text in current.items() if name.startswith("engine/")}


def differences(old: Sources, new: Sources, task: str) -> list[str]:
    """Return the changed files, unless all are new ones, which nothing can have imported."""
    old, new = executed(old), executed(new)
    names = sorted(name for name in old.keys() | new.keys() if old.get(name) != new.get(name))
    own = (f"tasks/{task}.py", f"tasks/{task}/")
    return names if any(name in old or name.startswith(own) for name in names) else []
