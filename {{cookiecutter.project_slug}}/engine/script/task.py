"""The task that runs an outside program, and logs the metrics that it reports."""

import logging
import os
import shlex
import shutil
from pathlib import Path

from engine.config import project
from engine.errors import InputError, RunError
from engine.process import stop
from engine.process.launcher import Child
from engine.script import program, rewriting
from engine.script.command import Command, config_file, path_of
from engine.script.config import ScriptConfig
from engine.script.snapshot import Snapshot
from engine.script.watcher import Watcher
from engine.script.working_copy import WorkingCopy, working_copy
from engine.storage import files
from engine.storage.curves import read_rows
from engine.storage.sources import ignored
from engine.task.base import Run, Task

log = logging.getLogger(__name__)


class ScriptTask(Task):
    """Runs `script.command` with `args`. This process only watches it, and stays off the GPU."""

    config: ScriptConfig

    def prepare(self) -> None:
        """Refuse a command that could not start."""
        script, command = self.config.script, Command(self.config, self.config.output_dir)
        first = (argv := command.argv())[0]
        if not script.cwd.is_dir():
            raise InputError(f"script.cwd: there is no folder {script.cwd}.")
        if not shutil.which(str(script.cwd / first) if os.sep in first else first):
            hint = f" Did you mean python {first}?" if first.endswith(".py") else ""
            raise InputError(f"script.command: {first} is not found, or is not executable.{hint}")
        if (place := program.python_file(argv)) and not (script.cwd / argv[place]).is_file():
            raise InputError(f"script.command: there is no {argv[place]} in {script.cwd}.")
        if any("\0" in word for word in argv):
            raise InputError("A command cannot hold a null character.")
        if absent := [name for name in script.shared if not path_of(script, name).exists()]:
            raise InputError(f"script.shared: there is no {absent[0]} in {script.cwd}. Make it.")
        self._config_text(command, WorkingCopy())

    def _config_text(self, command: Command, copy: WorkingCopy) -> str:
        if (script := self.config.script).style != "file":
            return ""
        path = copy.path(path_of(script, config_file(script)))
        return rewriting.rewritten(path, command.values())

    def fit(self, run: Run) -> dict[str, float]:
        """Run the program to its end, and return its final metrics. A trial runs in a copy."""
        saved = Snapshot.read(project.current_code(), self.config.script.cwd)
        switches = saved.switches.get(self.config.script.identity(), {})
        command = Command(self.config, run.dir, switches)
        if not (run.dir / "trial.json").exists():
            return self._run(command, WorkingCopy(), run)
        with stop.deferred(), working_copy(self.config, saved, run.dir) as copy:
            return self._run(command, copy, run)

    def _run(self, command: Command, copy: WorkingCopy, run: Run) -> dict[str, float]:
        script = self.config.script
        with files.writing(command.trial_dir):
            command.trial_dir.mkdir(exist_ok=True)
            if text := self._config_text(command, copy):
                command.config_copy().parent.mkdir(exist_ok=True)
                files.write_text(command.config_copy(), text)
        log.info(f"Running: {shlex.join(command.words())}")
        if read_rows(run.dir):
            log.warning(
                "The program starts again, and so do its curves. If it goes on from a checkpoint, "
                "they lack the earlier points."
            )
        watcher = Watcher(command, copy, run)
        try:
            with stop.deferred():
                status = watcher.run_program()
        finally:
            if text and ignored([path_of(script, config_file(script))]):
                command.config_copy().unlink(missing_ok=True)  # It may hold keys.
        stop.check()
        ending = "\n".join(["The end of its output:", *(watcher.last_lines or ["(nothing)"])])
        if status:
            last_words = watcher.stderr.last_words() or watcher.stdout.last_words()
            raise RunError(f"The program {Child(0, status).ending()}. {last_words}".strip())
        for name in [name for name, curve in watcher.curves.items() if not curve]:
            source = self.config.script.metrics[name].model_dump(exclude_none=True)
            how = " and ".join(f"{key} {text}" for key, text in source.items())
            problem = f"The program never reported {name}: nothing matched its {how}\n{ending}"
            if name == self.config.select.metric:
                raise RunError(problem)
            log.warning(problem)
        return self._final({name: curve for name, curve in watcher.curves.items() if curve})

    def load_model(self, run_dir: Path) -> None:
        """Give no model, since only the program can read what it has saved."""

    def _final(self, curves: dict[str, list[float]]) -> dict[str, float]:
        """Return each curve's last point, or that of the best score where they run in step."""
        scores, at, best = curves[self.config.select.metric], -1, None
        for place, score in enumerate(scores if self.config.script.score == "best" else []):
            if self.config.select.improves(score, best):
                at, best = place, score
        return {name: c[at if len(c) == len(scores) else -1] for name, c in curves.items()}
