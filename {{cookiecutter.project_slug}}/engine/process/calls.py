"""A function call in a child process, whose result or exception comes back through a file.

A file has no size at which the child blocks, and a child that dies simply leaves none.
"""

import contextlib
import pickle
import pkgutil
import signal
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import cloudpickle

from engine.process.entry_points import ANSWER_CALL
from engine.process.launcher import Launcher
from engine.storage.scratch import temporary_folder


class ChildTraceback(Exception):
    """Stands as the cause of a child's exception, so that Python prints both tracebacks."""


class Call:
    def __init__(
        self,
        launcher: Launcher,
        folder: Path,
        function: Callable[[], Any],
        output: tuple[Path, Path] | None = None,
        environment: Mapping[str, str] | None = None,
    ) -> None:
        """Start the child. `folder` is its alone, and takes the call's files."""
        self.launcher, self.folder = launcher, folder
        with (folder / "call").open("wb") as file:
            cloudpickle.dump(function, file)
        self.child = launcher.start(ANSWER_CALL, folder, output=output, environment=environment)

    def wait(
        self,
        timeout: float | None,
        meanwhile: Callable[[], None] = lambda: None,
        passes_interrupt: bool = False,
    ) -> Any:
        """Return the result. Ctrl-C kills the child, unless the first is to be passed on to it."""
        started = 0.0 if timeout is None else self.launcher.clock()
        try:
            while self.child.exit_status is None:
                if timeout is not None and self.launcher.clock() - started > timeout:
                    if self.ended_at():  # only a thread of its own keeps it alive
                        break
                    raise TimeoutError(f"The child process was ended after {timeout:g} s.")
                self.launcher.wait(0.05)
                meanwhile()
        except KeyboardInterrupt:
            if not passes_interrupt:
                raise
            self.launcher.signal(self.child, signal.SIGINT)
            return self.wait(timeout, meanwhile)
        finally:  # also on Ctrl-C
            while self.child.exit_status is None:
                self.launcher.kill(self.child)
                self.launcher.wait(1)
        return self.result()

    def ended_at(self) -> int:
        """Return the time at which the function ended, or 0 if the child died before it could."""
        with contextlib.suppress(FileNotFoundError):
            return int((self.folder / "ended").read_text() or 0)
        return 0

    def result(self) -> Any:
        if not self.ended_at():
            raise ChildProcessError(f"The child process {self.child.ending()} without a result.")
        with (self.folder / "answer").open("rb") as file:
            value, trace = pickle.load(file)
        if trace:
            raise value from ChildTraceback(f"\n{trace}")
        return value


def call(launcher: Launcher, target: str, *arguments: Any, timeout: float | None = None) -> Any:
    """Call "module:function" in a child and return its result, without importing it here."""
    launcher.warm_up()  # first, since the supervisor is who tidies up after a kill
    with temporary_folder() as folder:
        started = Call(launcher, folder, lambda: pkgutil.resolve_name(target)(*arguments))
        return started.wait(timeout)


def answer(folder: Path) -> None:
    try:
        with (folder / "call").open("rb") as file:
            value = pickle.load(file)()
        with (folder / "answer").open("wb") as out:
            cloudpickle.dump((value, ""), out)
    except BaseException as error:
        trace = traceback.format_exc().rstrip()
        if isinstance(error, SystemExit):  # raised again, it would quietly end the caller
            error = ChildProcessError(f"The child process called sys.exit({error.code!r}).")
        (folder / "answer").write_bytes(cloudpickle.dumps((_fit_to_travel(error), trace)))
        raise SystemExit(1) from None
    finally:
        (folder / "ended").write_text(str(time.time_ns()))


def _fit_to_travel(error: BaseException) -> Any:
    """Return the error in a form that unpickles. Many exceptions' `__init__` refuses `args`."""
    for candidate in (error, _WithoutInit(error)):
        with contextlib.suppress(Exception):
            if str(pickle.loads(cloudpickle.dumps(candidate))) == str(error):
                return candidate
    return RuntimeError(f"{type(error).__name__}: {error}")


class _WithoutInit:
    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return BaseException.__new__, (type(self.error), *self.error.args), vars(self.error)
