"""Watching a running program: its output, its files, and the signals that it must get."""

import contextlib
import os
import select
import signal
import sys
import time
from collections import deque
from pathlib import Path

from engine.config import secrets
from engine.process import stop
from engine.script.command import Command
from engine.script.events import EventFiles
from engine.script.metrics import Found, JsonFile, Output
from engine.script.starting import Process
from engine.script.working_copy import WorkingCopy
from engine.storage.folders import RunFolder
from engine.task.base import Run


class Watcher:
    """Copies the program's output to the log, and turns what it reports into curves."""

    def __init__(self, command: Command, copy: WorkingCopy, run: Run) -> None:
        self.command, self.copy, self.run, self.script = command, copy, run, command.config.script
        self.curves: dict[str, list[float]] = {name: [] for name in self.script.metrics}
        self.last_lines: deque[str] = deque(maxlen=15)
        self.stdout = Output(self.script.metrics, self.last_lines)
        self.stderr = Output(self.script.metrics, self.last_lines)
        self.stderr.first_seen = self.stdout.first_seen
        self.json_files, self.event_files, self.next_look = [], [], 0.0
        for name, source in self.script.metrics.items():
            given = os.path.expanduser(command.filled(source.path or "{trial_dir}"))
            path = Path(os.path.normpath(copy.path(self.script.cwd) / given))
            if source.tensorboard:
                is_shared = not path.resolve().is_relative_to(run.dir.resolve())
                self.event_files.append(EventFiles(path, name, source.tensorboard, is_shared))
            elif source.json_key and source.path:
                self.json_files.append(JsonFile(path, name, source.json_key))

    def run_program(self) -> int:
        """Return its exit status. A signal to stop is passed on, and it gets its time to save."""
        own = {"TRIAL_DIR": str(self.command.trial_dir), **self.copy.variables()}
        argv, cwd = list(map(self.copy.word, self.command.argv())), self.copy.path(self.script.cwd)
        process = Process(argv, cwd, self.run.threads, own)
        for each in self.event_files:
            each.pids.add(process.pid)
        streams = {process.stdout: self.stdout, process.stderr: self.stderr}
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
            process.close()
        deadline = time.monotonic() + 2  # a daemon of its own may still hold the pipes
        while streams and time.monotonic() < deadline:
            self.read_output(streams, seconds=0.05)
        for stream in streams.values():
            self.add(stream.feed(b"\n"))
        self.read_files(has_ended=True)
        if -status in stop.SIGNALS and not is_told:
            time.sleep(0.5)  # Slurm signals every process of a job, so ours may be on its way
        return status

    def read_output(self, streams: dict[int, Output], seconds: float) -> None:
        for pipe in select.select(list(streams), [], [], seconds)[0]:
            if data := os.read(pipe, 2**16):
                self.copy_to_log(data)
            self.add(streams[pipe].feed(data or b"\n"))
            if not data:
                os.close(pipe)
                del streams[pipe]

    def copy_to_log(self, data: bytes) -> None:
        data = secrets.masked_bytes(data)
        with contextlib.suppress(OSError), RunFolder(self.run.dir).log_file.open("ab") as file:
            file.write(data)
            if not os.path.sameopenfile(file.fileno(), 2):  # as they are in a trial
                sys.stderr.buffer.write(data)
                sys.stderr.flush()

    def read_files(self, has_ended: bool = False) -> None:
        """Look for new points, for at most a tenth of the time, since a folder may be large."""
        if (started := time.monotonic()) >= self.next_look or has_ended:
            for lines in self.json_files:
                self.add(lines.read(has_ended))
            for events in self.event_files:
                self.add(events.read())
            self.next_look = started + max(0.1, (time.monotonic() - started) * 10)

    def add(self, found: Found) -> None:
        for name, value in found:
            self.curves[name].append(value)
            self.run.log({name: value}, step=len(self.curves[name]))
