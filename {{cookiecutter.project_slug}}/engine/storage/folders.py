"""The folders that runs and sweeps live in: a unique name, one owner at a time, and a record."""

import contextlib
import itertools
import os
import shlex
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import yaml

from engine.config import changes, syntax
from engine.config.layers import Layer, merge, read_layers
from engine.config.sections import Tracking
from engine.errors import InputError, listed
from engine.storage import files, locks, migrations

SWEEP_FORMAT_VERSION = 2


@dataclass(frozen=True)
class Folder:
    path: Path
    kind: ClassVar[str]  # "run" or "sweep"
    format_version: ClassVar[int]

    @property
    def record_file(self) -> Path:
        return self.path / f"{self.kind}.json"

    @property
    def lock_file(self) -> Path:
        return self.path / f".{self.kind}.lock"

    def record(self) -> dict[str, Any]:
        return files.read_record(self.record_file, self.format_version)

    def update(self, **fields: Any) -> None:
        record = self.record() | fields
        files.write_record(self.record_file, {"format_version": self.format_version} | record)

    def owner(self) -> tuple[str | None, int | None]:
        """Return the host and the process of the latest attempt."""
        return (record := self.record()).get("host"), record.get("pid")

    def refuse_foreign(self) -> None:
        """Refuse a folder that holds other files than a run's or a sweep's."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, not a {self.kind} folder.")
        if not self.record() and not self.lock_file.exists() and any(self.path.glob("*")):
            raise InputError(
                f"{self.path} holds other files and is not a {self.kind} folder. "
                "Choose a new or an empty folder."
            )

    def is_live(self, wait_seconds: float = 0.1) -> bool:
        """Tell whether its lock is held. Asking takes it briefly, so wait for other askers."""
        if not self.lock_file.exists() or not os.access(self.lock_file, os.W_OK):
            return False
        if is_free := locks.acquire(self.lock_file, wait_seconds):
            locks.release(self.lock_file)
        return not is_free

    def refuse_live(self, wait_seconds: float = 0.5) -> None:
        if self.is_live(wait_seconds):
            raise self._in_use()

    def _in_use(self) -> InputError:
        host, pid = self.owner()
        return InputError(
            f"{self.path} is in use: its {self.kind} is still running "
            f"(pid {pid or '?'} on {host or '?'})."
        )

    @contextlib.contextmanager
    def owned(self) -> Iterator[None]:
        """Hold the folder's lock. The wait lets a process that is just now dying let go."""
        self.refuse_foreign()
        locks.verify()
        with contextlib.ExitStack() as stack:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
                self.lock_file.open("ab").close()
                stack.enter_context(locks.pinned(self.lock_file))
                if not locks.acquire(self.lock_file, wait_seconds=0.5):
                    raise self._in_use()
            except OSError as error:
                raise InputError(f"Cannot write in {self.path}: {error.strerror}.") from None
            stack.callback(locks.release, self.lock_file)
            with files.writing(self.path):
                for partial in self.path.glob(".*.partial"):  # left by a killed write
                    shutil.rmtree(partial) if partial.is_dir() else partial.unlink()
            yield

    def clear(self, keeping_folder: bool) -> None:
        """Take back all that a command has written, after a mistake that it found at its start."""
        with files.writing(self.path):
            for path in self.path.iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            if not keeping_folder:
                self.path.rmdir()

    def saved_code(self, name: str | None = None) -> Path | None:
        """Return the named copy of the code or the one that ran last, if that is still there."""
        if not (name := name or self.record().get("code")):
            return None
        copy = (self.path / name).resolve()
        is_ours = not name.startswith("..") or is_sweep(copy.parent)  # a trial may have been moved
        return copy if is_ours and copy.is_dir() else None

    def save_originals(self, originals: Mapping[Path, bytes]) -> None:
        """Copy the YAML files. They keep their relative places, so `base:` still holds."""
        paths = {path: Path(os.path.normpath(path)) for path in originals}
        for path, raw in originals.items():
            top = os.path.commonpath([each.parent for each in paths.values()])
            copy = self.path / "original" / paths[path].relative_to(top)
            with files.writing(copy):
                copy.parent.mkdir(parents=True, exist_ok=True)
            with files.atomic_write(copy) as partial:
                partial.write_bytes(raw)

    def originals(self) -> dict[Path, bytes]:
        copies = (self.path / "original").rglob("*")
        return {copy: copy.read_bytes() for copy in copies if copy.is_file()}


@dataclass(frozen=True)
class RunFolder(Folder):
    checkpoint: str | None = None  # the file whose model is to be used, in place of best.pt
    kind = "run"
    format_version = 1

    @classmethod
    def named(cls, path: Path) -> "RunFolder":
        """Return the run that a user has named by its folder, or by one of its checkpoints."""
        if path.suffix != ".pt" or path.is_dir():
            return cls(path)
        (folder := cls(path.parent, None if path.name == "best.pt" else path.name)).saved_layers()
        if folder.checkpoint and not path.exists():
            kept = sorted(each.name for each in path.parent.glob("*.pt") if each.stem != "example")
            raise InputError(f"{path} does not exist. The run has {listed(kept) or 'none'}.")
        return folder

    def record(self) -> dict[str, Any]:
        return migrations.of_run(super().record(), self.path)

    @property
    def config_file(self) -> Path:
        return self.path / "config.yaml"

    @property
    def _twin(self) -> Path:
        return self.path / ".config.yaml"

    @property
    def config_that_ran(self) -> Path:
        """The hidden twin of config.yaml, which no edit has reached, if the run has one."""
        return self._twin if self._twin.exists() else self.config_file

    @property
    def log_file(self) -> Path:
        return self.path / "train.log"

    def write_config(self, text: str) -> None:
        """Write config.yaml, and the hidden twin by which an edit of it is noticed."""
        with files.writing(self.path):
            # It goes first, or a kill in between would look like an edit.
            self._twin.unlink(missing_ok=True)
        files.write_text(self.config_file, text)
        files.write_text(self._twin, text)

    def write_tracking(self, tracking: Tracking) -> None:
        """Change this section of config.yaml, and leave the others as they ran."""
        saved = yaml.safe_load(self.config_file.read_bytes())
        self.write_config(syntax.dump(saved | {"tracking": tracking.model_dump(mode="json")}))

    def config_edits(self) -> str:
        """Describe how config.yaml's values have been edited, if they have."""
        twin = self._twin
        if not twin.exists() or twin.read_bytes() == self.config_file.read_bytes():
            return ""
        old, new = (merge(read_layers(path)[0], []).data() for path in (twin, self.config_file))
        lines = [f"  {key}: {a} -> {b}" for key, (a, b) in changes.diff(old, new).items()]
        undo = shlex.join(["cp", str(twin), str(self.config_file)])
        advice = f"Undo that with: {undo}\nThen give any change as KEY=VALUE, or start a new run."
        return "\n".join([f"{self.config_file} has been edited:", *lines, advice]) if lines else ""

    def saved_layers(self) -> list[Layer]:
        if is_sweep(self.path):
            raise InputError(
                f"{self.path} is a sweep. Give one of its trials/<number> folders, "
                "or continue it with sweep.py --resume."
            )
        if not (self.record() or self.lock_file.exists()) or not self.config_file.exists():
            problem = "has no config.yaml and run.json" if self.path.is_dir() else "does not exist"
            problem = "is a file; give its folder" if self.path.is_file() else problem
            raise InputError(f"{self.path} is not a run folder: it {problem}.")
        return read_layers(self.config_file)[0]

    def code_history(self) -> list[str]:
        """Return the names of the copies that have trained it, in order."""
        record = self.record()
        earlier = [each.get("earlier_code") for each in record.get("resumes", [])]
        return list(filter(None, [*earlier, record.get("code")]))

    def status(self) -> str | None:
        """Return the recorded status, or "interrupted" for a killed run."""
        status: str | None = self.record().get("status")
        return "interrupted" if status == "running" and not self.is_live() else status

    def require_checkpoints(self) -> None:
        if self.record().get("checkpoints_removed"):
            again = shlex.join(["python", "train.py", "-c", str(self.config_file)])
            raise InputError(
                f"sweep.keep_checkpoints has removed the checkpoints of {self.path}. "
                f"To train it again: {again}"
            )

    def is_finished(self) -> bool:
        """Tell whether `Task.finish` has run, which in a sweep it does for the winners only."""
        return self.record().get("finished") is not False


def sweep_record(path: Path) -> dict[str, Any]:
    """Return a folder's sweep.json, or nothing if it has none."""
    record = files.read_record(path / "sweep.json", SWEEP_FORMAT_VERSION)
    return record and migrations.of_sweep(record, path)


def is_sweep(path: Path) -> bool:
    return (path / "sweep.json").exists()


def new_id() -> str:
    """Return what tells a run or a sweep from all others, whatever its folder is called."""
    return uuid.uuid4().hex[:16]


def new_folder(parent: Path, label: str) -> Path:
    """Make a folder named after the time. mkdir is atomic, so no two runs get the same one."""
    stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{label}"
    try:
        parent.mkdir(parents=True, exist_ok=True)
        for number in itertools.count(1):
            path = parent / (stem if number == 1 else f"{stem}-{number}")
            with contextlib.suppress(FileExistsError):
                path.mkdir()
                break
    except OSError as error:
        message = f"output_dir: cannot make a folder in {parent}: {error.strerror}."
        raise InputError(message) from None
    return path.resolve()
