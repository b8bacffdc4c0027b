"""Which code uses a trained run: the copy that it has saved, unless today's is asked for."""

import contextlib
import importlib
import logging
import os
import sys
import weakref
from collections.abc import Collection, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from types import ModuleType
from typing import Literal

import psutil
import yaml

from engine.config import project
from engine.config.layers import Layer, read_layers
from engine.errors import InputError, listed
from engine.storage import code, migrations
from engine.storage.folders import RunFolder
from engine.storage.scratch import temporary_folder
from engine.storage.sources import Sources, current_sources

log = logging.getLogger(__name__)

Choice = Literal["saved", "new"] | None


class RunCode:
    """Holds one version of the project's modules, which `active` lets this process import.

    Several versions can live in one process. Each has its own entries for `sys.modules`.
    """

    def __init__(self, folders: Collection[RunFolder], choice: Choice) -> None:
        if choice not in ("saved", "new", None):
            raise InputError(f'code must be "saved" or "new", got {choice!r}.')
        self.choice, today = choice, current_sources()
        self.guard = _Guard()
        self.sources, *others = (self._sources_for(folder, today) for folder in folders)
        if any(code.differences(self.sources, other, "") for other in others):
            raise InputError("These runs were trained with different code. Add --new-code.")
        self.edited = code.differences(self.sources, today, "")  # since the run was trained
        self.modules: dict[str, ModuleType] = {}
        self.copy: Path | None = None
        if self.edited:  # Ranks import from a folder. This one has only what was checked.
            exits = contextlib.ExitStack()
            self.copy = code.save(exits.enter_context(temporary_folder()), self.sources)
            weakref.finalize(self, exits.close)
            log.info(f"Today's code differs in {listed(self.edited)}. The saved code is used.")
            if read := [name for name in self.edited if name in code.resources(self.sources)]:
                log.warning(f"If the task reads {listed(read)}, it gets today's, which differs.")

    def layers(self, folder: RunFolder) -> list[Layer]:
        """Return the config that a run was trained with. New code may need an edited one."""
        layers, edits = folder.saved_layers(), folder.config_edits()
        if edits and self.choice != "new":
            log.warning(f"The edits to {folder.config_file} count only with --new-code.")
            return read_layers(folder.config_that_ran)[0]
        if edits:
            log.warning(edits)
        return layers

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Import this version during the block, in place of any other that is loaded."""
        others = _project_modules()
        # Today's code shares the caller's modules where it can, so that their classes are one.
        is_apart = bool(self.edited or self.modules or self.guard.refusals)
        is_apart = is_apart or not all(map(_is_current, others.values()))
        if is_apart:
            _swap(others, self.modules)
        sys.meta_path.insert(0, self.guard)
        try:
            with project.importing_from(self.copy or self.sources):
                yield
        except Exception as error:
            if not self.edited:
                raise
            hint = f"That was the run's saved code. Today's differs in {listed(self.edited)}."
            hint += ' To use it, add --new-code, or for load_run code="new".'
            if isinstance(error, InputError):
                raise InputError(f"{error}\n{hint}") from None
            error.add_note(hint)
            raise
        finally:
            sys.meta_path.remove(self.guard)
            if is_apart:
                self.modules = _project_modules()
                _swap({} if self._can_stay_beside(others) else self.modules, others)

    def _can_stay_beside(self, others: dict[str, ModuleType]) -> bool:
        """Tell whether all that was imported is today's code too. pickle then finds its classes."""
        is_alone = all(others.get(name, each) is each for name, each in self.modules.items())
        return is_alone and all(map(_is_current, self.modules.values()))

    def _sources_for(self, folder: RunFolder, today: Sources) -> Sources:
        folder.saved_layers()  # This refuses what is no run.
        record, copy = folder.record(), folder.saved_code()
        with contextlib.suppress(yaml.YAMLError, KeyError, TypeError):
            if project.is_script(yaml.safe_load(folder.config_file.read_bytes())["task"]):
                return today  # No code of the project's can load a program's model.
        if self.choice == "new" or (not self.choice and "code" not in record):
            return today  # A run of the first release has saved none.
        if not copy:
            raise InputError(f"The saved code of {folder.path} is missing. Add --new-code.")
        saved = code.read(copy)
        sources = code.with_current_engine(saved, today)
        edited = code.differences(sources, today, "")
        if not edited:
            return today
        if self.choice == "saved" or code.is_own(copy, saved):
            return sources
        if code.is_signed(copy):  # Today's code will do, as long as it needs none of those files.
            error = code.not_own(folder.path, edited)
            if not all(name.endswith(".py") for name in edited):
                raise error
            self.guard.refusals |= dict.fromkeys(edited, error)
        elif migrations.is_own_unsigned(copy, record):
            return sources
        else:
            log.warning(
                f"The code has changed in {listed(edited)} since {copy} trained this run. That "
                "copy has no signature, so today's is used. If you trust it, add --saved-code."
            )
        return today


class _Guard:
    """Refuses the import of certain files of the project, and leaves all else to other finders."""

    def __init__(self) -> None:
        self.refusals: dict[str, InputError] = {}

    def find_spec(self, name: str, *_: object) -> None:
        stem = name.replace(".", "/")
        for file, error in self.refusals.items():
            # A folder that is no package may be on sys.path, but tasks/ and recipes/ are packages.
            start = "" if file.startswith(("tasks/", "recipes/")) else "*"
            if any(
                fnmatchcase(f"/{file}", f"{start}/{stem}{end}") for end in (".py", "/__init__.py")
            ):
                raise error


def _is_current(module: ModuleType) -> bool:
    """Tell whether a loaded module was made from what its file holds now."""
    path = Path(vars(module).get("__file__") or "")
    if not path.is_file():
        return not path.name  # A namespace package has no file.
    if (source := getattr(vars(module).get("__loader__"), "source", None)) is not None:
        return bool(source == path.read_bytes())
    return path.stat().st_mtime < psutil.Process().create_time()


def _project_modules() -> dict[str, ModuleType]:
    """Return the loaded modules whose files lie in the project, but for the engine's."""
    inside, found = f"{project.PROJECT}{os.sep}", {}
    for name, module in sys.modules.copy().items():
        about = getattr(module, "__dict__", {})
        is_ours = name.partition(".")[0] in ("engine", "__main__", "__mp_main__")
        place = str(about.get("__file__") or next(iter(_namespace_folders(about)), ""))
        is_library = place.startswith(str(project.STANDARD_LIBRARY)) or "site-packages" in place
        if place.startswith(inside) and not (is_ours or is_library):
            found[name] = module
    return found


def _namespace_folders(about: dict[str, object]) -> list[str]:
    with contextlib.suppress(Exception):
        return list(getattr(about.get("__spec__"), "submodule_search_locations", None) or ())
    return []


def _swap(old: dict[str, ModuleType], new: dict[str, ModuleType]) -> None:
    for name in old:
        del sys.modules[name]
    sys.modules.update(new)
    importlib.invalidate_caches()
