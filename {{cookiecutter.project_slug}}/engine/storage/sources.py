"""Which of the project's files are its code, with or without git."""

import contextlib
import itertools
import logging
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from engine.config import secrets
from engine.config.project import PROJECT
from engine.errors import listed
from engine.hardware.budget import MB
from engine.storage.provenance import git

log = logging.getLogger(__name__)

Sources = dict[str, bytes]  # by their paths in the project
Rules = list[tuple[Path, GitIgnoreSpec]]  # each with the folder that it is for, the nearest first

FILE_LIMIT, TOTAL_LIMIT = 1 * MB, 20 * MB
MAX_BARREN = 5000  # entries in a row without Python; the rest of that top folder is taken for data
CODE = (".py", ".pyi", ".pyx", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".sh", "Makefile")
SETTINGS = (".yaml", ".yml", ".toml", ".cfg", ".ini", "requirements.txt", ".gitignore")
RESOURCES = (".json", ".txt", ".html", ".css", ".js", ".jinja", ".j2")
_NO_CODE = ("data", "runs", "wandb", "mlruns", "node_modules")  # at the project's top
# A folder that holds one of these is an environment, a run or a sweep.
_MARKS = {"pyvenv.cfg", "conda-meta", ".run.lock", ".sweep.lock"}
# So is one with a record beside one of these, since a copy may have lost its hidden files.
_RECORDS, _BESIDE_A_RECORD = {"run.json", "sweep.json"}, {"original", "train.log", "trials"}
_FIRST = ("engine", "tasks", "recipes", "configs")


def current_sources() -> Sources:
    """Read the project's code as it is now, as far as the limits allow."""
    sources, room, left_out = {}, TOTAL_LIMIT, []
    for path in _Walk().files(PROJECT, _rules_outside(), frozenset()):
        name = path.relative_to(PROJECT).as_posix()
        with contextlib.suppress(OSError):  # it is unreadable, or an editor is just replacing it
            if (size := path.stat().st_size) <= min(room, FILE_LIMIT):
                sources[name], room = path.read_bytes(), room - size
            elif size <= FILE_LIMIT or name.endswith(CODE):  # a large text is data
                left_out.append(name)
    if left_out:
        log.warning(
            f"The saved code lacks {listed(left_out)}: the limits are {FILE_LIMIT // MB} MiB for a "
            f"file and {TOTAL_LIMIT // MB} MiB in all. Put what is not your code in .gitignore."
        )
    return {name: content for name, content in sources.items() if not _is_private(name, content)}


def _is_private(name: str, content: bytes) -> bool:
    """Tell a config with a secret, which may be another run's. A run saves its own anyway."""
    is_config = name.endswith((".yaml", ".yml"))
    return is_config and any(secrets.found_in(content.decode(errors="replace")))


class _Walk:
    barren = 0

    def files(self, folder: Path, rules: Rules, around: frozenset[Path]) -> Iterator[Path]:
        """Yield the files to save. `around` are the folders above, to which a link may lead."""
        is_top, entries = not around, []
        with contextlib.suppress(OSError), os.scandir(folder) as found:
            entries = list(itertools.islice(found, None if is_top else MAX_BARREN))
        names = {entry.name for entry in entries}
        real = folder.resolve()
        if real in around or (is_foreign(names) and not is_top):
            return
        if ".gitignore" in names:
            rules = [(folder, _spec(folder / ".gitignore")), *rules]
        has_python = any(name.endswith(".py") for name in names)
        self.barren = 0 if has_python else self.barren + len(entries)
        kinds: tuple[str, ...] = CODE + (SETTINGS if has_python else ())
        kinds += RESOURCES if has_python and not is_top else ()
        if folder.is_relative_to(PROJECT / "configs"):  # A task may read any file there.
            kinds = () if folder.name == "schemas" else ("",)
        for entry in sorted(entries, key=lambda entry: (entry.name not in _FIRST, entry.name)):
            self.barren = 0 if is_top else self.barren
            if entry.name.startswith((".", "__pycache__")) and entry.name != ".gitignore":
                continue
            if entry.is_dir():
                is_data = (
                    is_top and entry.name in _NO_CODE and not Path(entry, "__init__.py").exists()
                )
                is_data |= self.barren >= MAX_BARREN
                if not is_data and not _is_ignored(f"{entry.path}/", rules):
                    yield from self.files(Path(entry), rules, around | {real})
            elif entry.is_file() and entry.name.endswith(kinds):
                yield from [] if _is_ignored(entry.path, rules) else [Path(entry)]


def is_foreign(names: set[str]) -> bool:
    """Tell from a folder's entries whether it is an environment, a run or a sweep."""
    return bool(names & _MARKS or (names & _RECORDS and names & _BESIDE_A_RECORD))


def ignored(paths: Sequence[Path]) -> set[Path]:
    """Return the files that git ignores, inside the project or not. It needs no repository."""
    own = _users_rules()
    rules = {
        top: [(top, _spec(top / ".gitignore")), *_rules_around(top, len(top.parents), own)]
        for top in {path.parent for path in paths}
    }
    return {path for path in paths if _is_ignored(str(path), rules[path.parent])}


def _rules_outside() -> Rules:
    # Those that ignore the whole project, as in a scratch folder, do not count.
    rules = _rules_around(PROJECT, 0, _users_rules())
    return [rule for rule in rules if not _is_ignored(f"{PROJECT}/train.py", [rule])]


def _users_rules() -> Path:
    config = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    return Path(git("config", "--path", "core.excludesFile") or config / "git" / "ignore")


def _rules_around(inner: Path, outermost: int, own: Path) -> Rules:
    """Return the user's rules, and those up to the repository's top or else so many folders up."""
    folders = [inner, *inner.parents]
    depth = next((n for n, folder in enumerate(folders) if (folder / ".git").exists()), outermost)
    rules = [(folder, _spec(folder / ".gitignore")) for folder in folders[1 : depth + 1]]
    rules += [(folders[depth], _spec(path)) for path in (folders[depth] / ".git/info/exclude", own)]
    return rules


def _spec(path: Path) -> GitIgnoreSpec:
    try:
        return GitIgnoreSpec.from_lines(path.read_text("utf-8-sig", "replace").splitlines())
    except (OSError, ValueError):
        return GitIgnoreSpec.from_lines([])


def _is_ignored(path: str, rules: Rules) -> bool:
    if path.startswith(f"{PROJECT}/engine/"):  # no copy could start without it
        return False
    verdicts = (spec.check_file(path.removeprefix(f"{base}/")).include for base, spec in rules)
    return next((verdict for verdict in verdicts if verdict is not None), False)
