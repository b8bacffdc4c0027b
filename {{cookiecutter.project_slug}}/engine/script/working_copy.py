"""A trial's own copy of the program's project, so that it shares neither edits nor outputs.

It has the saved code and config files. Every other file is a link: to a private copy in a temporary
folder, or else to the original. Afterwards only what the program has written is left.
"""

import contextlib
import os
import shutil
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from engine.config import project
from engine.errors import InputError, listed
from engine.hardware.budget import MB
from engine.script.command import named_file
from engine.script.config import ScriptConfig
from engine.script.snapshot import Snapshot
from engine.script.survey import CODE, Survey, survey
from engine.storage import files, scratch, status
from engine.storage.sources import RESOURCES

COPY_LIMIT = 256 * MB  # of the newest files, which are the likeliest to be written again
_UNTOUCHED = 10**18  # The saved files get this time, so that any write to them shows.
_LINKED = ".linked"  # All links lead through this folder, so those that a kill leaves lead nowhere.


@dataclass(frozen=True)
class WorkingCopy:
    """The default is no copy: every path stays as it is."""

    root: Path = Path("/")
    saved: frozenset[Path] = frozenset()

    def path(self, original: Path) -> Path:
        return self.root / original.relative_to("/")

    def word(self, word: str) -> str:
        """Have a word of the command name the copy, if it is the full path of a saved file."""
        name = named_file(word)
        is_saved = Path(name) in self.saved
        return word.removesuffix(name) + str(self.path(Path(name))) if is_saved else word

    def variables(self) -> dict[str, str]:
        """Have Python import from the copy what PYTHONPATH or `pip install -e` would find."""
        given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
        known = [each for each in sys.path if each not in (str(project.PROJECT), os.getcwd())]
        for name in [name for name in sys.modules if name.startswith("__editable__")]:
            known += map(os.path.dirname, getattr(sys.modules[name], "MAPPING", {}).values())
        folders = {str(parent) for path in self.saved for parent in path.parents}
        found = [str(self.path(Path(each))) for each in [*given, *known] if each in folders]
        return {"PYTHONPATH": os.pathsep.join(filter(None, [*found, *given]))} if found else {}


@contextlib.contextmanager
def working_copy(config: ScriptConfig, snapshot: Snapshot, folder: Path) -> Iterator[WorkingCopy]:
    """Make the copy in a trial's folder, around what an earlier attempt has written there."""
    found = survey(config, snapshot.contents)
    folders = set(found.folders)  # A shared folder is not among them.
    saved = frozenset(path for path in snapshot.contents if path.parent in folders)
    copy, shortcut = WorkingCopy(folder / "working-copy", saved), folder / "work"
    found.files = [path for path in found.files if not (path in saved or snapshot.is_newer(path))]
    scratch.remove_abandoned()  # A trial that was killed has left its private copies.
    with scratch.temporary_folder() as temporary:
        with files.writing(copy.root):
            _remove_links(copy.root, {})
            for each in found.folders:
                copy.path(each).mkdir(exist_ok=True)
            for path in saved:
                _write(copy.path(path), snapshot.contents[path], os.access(path, os.X_OK))
            private, too_large = _link(copy, found, temporary / _LINKED)
            shortcut.unlink(missing_ok=True)
            shortcut.symlink_to(copy.path(config.script.cwd).relative_to(folder))
        too_large += [each for each in found.large if each not in folder.parents]
        before = {path: _stamp(path) for path in [*private, *too_large]}
        try:
            yield copy
        finally:
            with files.writing(copy.root):
                for path in map(copy.path, saved):
                    if _stamp(path)[0] == _UNTOUCHED:
                        path.unlink()
                _remove_links(copy.root, {path: before[path] for path in private})
                if not shortcut.exists():
                    shortcut.unlink()
    if written := [str(path) for path in too_large if _stamp(path) != before[path]]:
        raise InputError(
            f"{status.DATA_CHANGED} in {listed(written)}, which is too large for each trial to "
            "have a copy. If the program's outputs go there, move the old ones away. If trials "
            "are meant to write there together, list it in script.shared."
        )


def _write(path: Path, content: bytes, is_executable: bool) -> None:
    """Write a saved file, unless it is an output that an earlier attempt has changed."""
    if path.suffix not in RESOURCES or _stamp(path)[0] in (0, _UNTOUCHED):
        path.unlink(missing_ok=True)
        path.write_bytes(content)
        path.chmod(0o755 if is_executable else 0o644)
        os.utime(path, ns=(_UNTOUCHED, _UNTOUCHED))


def _link(copy: WorkingCopy, found: Survey, temporary: Path) -> tuple[list[Path], list[Path]]:
    """Link what is not saved. Return the private copies, and the files that had no room there."""
    own, originals = WorkingCopy(temporary / "own"), WorkingCopy(temporary / "originals")
    temporary.mkdir()
    originals.root.symlink_to("/")
    links = {path: originals.path(path) for path in [*found.foreign, *found.large, *found.files]}
    private, too_large, room = [], [], COPY_LIMIT
    # Code is not copied. It looks for its parts beside the end of its link, and /tmp may be noexec.
    data = [path for path in found.files if not path.name.endswith((*CODE, ".so", ".dylib"))]
    data = [path for path in data if path.suffix or not os.access(path, os.X_OK)]
    for path in sorted(data, key=_stamp, reverse=True):
        if (size := _stamp(path)[1]) <= room and _copied(path, own.path(path)):
            links[path], room = own.path(path), room - size
            private.append(links[path])
        else:
            too_large.append(path)
    # Compiled modules would otherwise bring private code into the run's folder.
    modules = [path for path in [*copy.saved, *found.files] if path.suffix == ".py"]
    for cache in {path.parent / "__pycache__" for path in modules}:
        links[cache] = own.path(cache)
        links[cache].mkdir(parents=True)
    for path, target in links.items():
        with contextlib.suppress(FileExistsError):
            copy.path(path).symlink_to(target)
    return private, too_large


def _stamp(path: Path) -> tuple[int, int]:
    with contextlib.suppress(OSError):
        return (found := path.stat()).st_mtime_ns, found.st_size
    return 0, 0


def _copied(path: Path, target: Path) -> bool:
    with contextlib.suppress(OSError):  # It is unreadable, or the temporary folder is full.
        target.parent.mkdir(parents=True, exist_ok=True)
        return bool(shutil.copy2(path, target))
    return False


def _remove_links(root: Path, stamps: dict[Path, tuple[int, int]]) -> None:
    """Remove our links and the empty folders. A private copy that was written to moves in."""
    for folder, subfolders, names in os.walk(root, topdown=False):
        for path in (Path(folder, name) for name in subfolders + names):
            if path.is_symlink() and _LINKED in (target := path.readlink()).parts:
                path.unlink()
                if target in stamps and _stamp(target) not in (stamps[target], (0, 0)):
                    shutil.copy2(target, path)
        with contextlib.suppress(OSError):
            os.rmdir(folder)
