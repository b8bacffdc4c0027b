"""The task that runs an outside program, and logs the metrics that it reports."""

import contextlib
import logging
import math
import os
import select
import shlex
import shutil
import signal
import sys
import time
from collections import deque

from engine.errors import InputError, RunError
from engine.process import stop, trees
from engine.process.launcher import Child
from engine.script import metrics, program, rewriting
from engine.script.command import Command, config_file, path_of
from engine.script.config import ScriptConfig
from engine.script.events import EventFiles
from engine.script.starting import Process
from engine.storage import files
from engine.storage.folders import RunFolder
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
        self._config_text(command)

    def _config_text(self, command: Command) -> str:
        if (script := self.config.script).style != "file":
            return ""
        return rewriting.rewritten(path_of(script, config_file(script)), command.values())

    def fit(self, run: Run) -> dict[str, float]:
        """Run the program to its end, and return its final metrics."""
        command = Command(self.config, run.dir)
        with files.writing(command.trial_dir):
            command.trial_dir.mkdir(exist_ok=True)
            if text := self._config_text(command):
                command.config_copy().parent.mkdir(exist_ok=True)
                files.write_text(command.config_copy(), text)
        log.info(f"Running: {shlex.join(command.words())}")
        watcher = _Watcher(command, run)
        with stop.deferred():
            status = watcher.run_program()
        stop.check()
        ending = "\n".join(["The end of its output:", *(watcher.last_lines or ["(nothing)"])])
        if status:
            last = f": {watcher.last_lines[-1]}" if watcher.last_lines else "."
            raise RunError(f"The program {Child(0, status).ending()}{last}")
        for name in [name for name, curve in watcher.curves.items() if not curve]:
            source = self.config.script.metrics[name].model_dump(exclude_none=True)
            how = " and ".join(f"{key} {text}" for key, text in source.items())
            problem = f"The program never reported {name}: nothing matched its {how}\n{ending}"
            if name == self.config.select.metric:
                raise RunError(problem)
            log.warning(problem)
        return self._final({name: curve for name, curve in watcher.curves.items() if curve})

    def _final(self, curves: dict[str, list[float]]) -> dict[str, float]:
        """Return each curve's last point, or that of the best score where they run in step."""
        scores, at, best = curves[self.config.select.metric], -1, None
        for place, score in enumerate(scores if self.config.script.score == "best" else []):
            if self.config.select.improves(score, best):
                at, best = place, score
        return {name: c[at if len(c) == len(scores) else -1] for name, c in curves.items()}


class _Watcher:
    """Copies the program's output to the log, and turns what it reports into curves."""

    def __init__(self, command: Command, run: Run) -> None:
        self.command, self.run, self.script = command, run, command.config.script
        self.curves: dict[str, list[float]] = {name: [] for name in self.script.metrics}
        self.last_lines: deque[str] = deque(maxlen=15)
        self.json_files, self.event_files, self.next_look = [], [], 0.0
        for name, source in self.script.metrics.items():
            path = path_of(self.script, str(command.filled(source.path or "{trial_dir}")))
            if source.tensorboard:
                is_shared = not path.is_relative_to(command.trial_dir)
                self.event_files.append(EventFiles(path, name, source.tensorboard, is_shared))
            elif source.json_key and source.path:
                self.json_files.append(metrics.JsonFile(path, name, source.json_key))

    def run_program(self) -> int:
        """Return its exit status. A signal to stop is passed on, and it gets its time to save."""
        own = {"TRIAL_DIR": str(self.command.trial_dir)}
        process = Process(self.command.argv(), self.script.cwd, self.run.threads, own)
        for each in self.event_files:
            each.pids.add(process.pid)
        pipes = (process.stdout, process.stderr)
        streams = {pipe: metrics.Output(self.script.metrics, self.last_lines) for pipe in pipes}
        is_told = False
        try:
            while (status := process.poll()) is None:
                if (signum := stop.requested()) and not is_told:
                    is_told = True
                    with contextlib.suppress(ProcessLookupError):
                        os.killpg(
                            process.pid, signum if signum == signal.SIGINT else signal.SIGTERM
                        )
                self.read_output(streams, seconds=0.05 if streams else 0.005)
                self.read_files()
        finally:
            trees.kill_group(process.pid)
        deadline = time.monotonic() + 2  # a daemon of its own may still hold the pipes
        while streams and time.monotonic() < deadline:
            self.read_output(streams, seconds=0.05)
        for stream in streams.values():
            self.add(stream.feed(b"\n"))
        self.next_look = -math.inf
        self.read_files()
        if -status in stop.SIGNALS and not is_told:
            time.sleep(0.5)  # Slurm signals every process of a job, so ours may be on its way
        return status

    def read_output(self, streams: dict[int, metrics.Output], seconds: float) -> None:
        for pipe in select.select(list(streams), [], [], seconds)[0]:
            if data := os.read(pipe, 2**16):
                self.copy_to_log(data)
            self.add(streams[pipe].feed(data or b"\n"))
            if not data:
                os.close(pipe)
                del streams[pipe]

    def copy_to_log(self, data: bytes) -> None:
        with contextlib.suppress(OSError), RunFolder(self.run.dir).log_file.open("ab") as file:
            file.write(data)
            if not os.path.sameopenfile(file.fileno(), 2):  # as they are in a trial
                sys.stderr.buffer.write(data)
                sys.stderr.flush()

    def read_files(self) -> None:
        """Look for new points, for at most a tenth of the time, since a folder may be large."""
        if (started := time.monotonic()) >= self.next_look:
            for each in [*self.json_files, *self.event_files]:
                self.add(each.read())  # type: ignore[attr-defined]
            self.next_look = started + max(0.1, (time.monotonic() - started) * 10)

    def add(self, found: metrics.Found) -> None:
        for name, value in found:
            self.curves[name].append(value)
            self.run.log({name: value}, step=len(self.curves[name]))
