"""The ways a command can end early, and the exit status of each."""

import difflib
import signal
import sys
import traceback
from collections.abc import Callable, Iterable


class InputError(Exception):
    """A mistake in a config, an argument or the data. Shown without a traceback; exit status 2."""


class RunError(Exception):
    """A failure whose message says all there is to say. Exit status 1."""


class OutOfMemory(RunError):
    """Memory has run out, and the engine cannot or may not do with less."""


class RetryWithLessMemory(OutOfMemory):
    """Memory has run out, and the run folder tells the next attempt how to do with less."""


class Interrupted(BaseException):
    """A signal asked us to stop. Like KeyboardInterrupt, it passes `except Exception`."""

    def __init__(self, signum: int) -> None:
        super().__init__(signum)
        self.signum = signum

    def __str__(self) -> str:
        return f"interrupted by {signal.Signals(self.signum).name}"


class Paused(Interrupted):
    """A trial has reached its rung in successive halving, and has saved."""

    def __str__(self) -> str:
        return "paused at its rung"


def exit_status(main: Callable[[], object]) -> int:
    """Call `main`, show what went wrong on stderr, and return the exit status."""
    try:
        main()
    except (InputError, RunError) as error:
        print(error, file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except Interrupted as stop:
        return 128 + stop.signum
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def describe(error: BaseException) -> str:
    """Return an error's text as a run's record shows it."""
    if isinstance(error, InputError | RunError | Interrupted):
        return str(error)
    return f"{type(error).__name__}: {error}"


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Return a sentence to append to a message, or nothing when no known word is close."""
    close = difflib.get_close_matches(word.lower(), list(known), n=1)
    return f" Did you mean {close[0]}?" if close else ""


def listed(names: list[str]) -> str:
    return ", ".join(names[:8]) + (f" and {len(names) - 8:,} more" if names[8:] else "")


def refuse_all(mistakes: Iterable[str]) -> None:
    """Raise one error that lists each of the mistakes once, if there are any."""
    if message := "\n".join(dict.fromkeys(mistakes)):
        raise InputError(message)


def refuse_newer(version: object, supported: int, place: object) -> None:
    if not isinstance(version, int) or version > supported:
        raise InputError(
            f"{place}: format_version is {version}, and this engine reads up to {supported}. "
            "Open it with the newer engine that wrote it."
        )
