"""What every command does before and after its own work."""

import argparse
import atexit
import contextlib
import gc
import os
import re
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from engine.config.hints import hint_for
from engine.config.sections import Config
from engine.errors import InputError, RunError, exit_status
from engine.hardware import budget, gpus, threads
from engine.process import request, stop, streams
from engine.storage import scratch
from engine.storage.logs import log_to_stderr

TRAINED = "a run or sweep folder for its best model, or any checkpoint of a run"


def run(main: Callable[[list[str]], None]) -> NoReturn:
    os.environ.update(threads.without_spinning())  # before any library loads
    log_to_stderr()
    streams.protect()
    scratch.remove_abandoned()
    atexit.register(gc.freeze)  # spares the exit a slow last collection over all of torch
    with stop.listening(), _own_environment():
        status = exit_status(lambda: _delivering(main))
    budget.return_freed_memory()  # Unloading torch takes memory too, and would raise the peak.
    sys.exit(status)


@contextlib.contextmanager
def _own_environment() -> Iterator[None]:
    """Undo what a run sets, for a notebook that goes on after `%run train.py`."""
    before = {name: os.environ.get(name) for name in (request.RUN_VARIABLE, gpus.mask_variable())}
    try:
        yield
    finally:
        gc.unfreeze()
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def _delivering(main: Callable[[list[str]], None]) -> None:
    main(sys.argv[1:])
    sys.stdout.flush()
    if streams.lost:
        raise RunError(f"The work is done, but stdout failed: {streams.lost.pop().strerror}.")


def parser_for(program: str, description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(program, description=description, allow_abbrev=False)
    parser._negative_number_matcher = re.compile(r"-\.?\d")  # -0.5,1 is a value, as in Python 3.14
    return parser


def path(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("the path is empty")
    return Path(os.path.expanduser(text))


def require_folder_of(output: Path) -> None:
    if not output.parent.is_dir():
        raise InputError(f"-o {output}: the folder {output.parent} does not exist.")


def add_overrides(parser: argparse.ArgumentParser, help: str, name: str = "KEY=VALUE") -> None:
    parser.add_argument("overrides", nargs="*", default=[], metavar=name, help=help)


def add_config(parser: Any, help: str) -> None:
    names = "-c", "--config", "--train_cfg"
    parser.add_argument(*names, type=path, action="append", metavar="CFG", help=help)


def add_code_choice(parser: argparse.ArgumentParser) -> None:
    """Add --saved-code and --new-code, as `code`."""
    choice = parser.add_mutually_exclusive_group()
    helps = {
        "saved": "run the code in the folder, even if it is someone else's",
        "new": "run today's code, not the copy in the folder",
    }
    for name, help in helps.items():
        flag = f"--{name}-code"
        choice.add_argument(flag, dest="code", action="store_const", const=name, help=help)


def parse_with_source(parser: argparse.ArgumentParser, kind: str, argv: list[str]) -> Any:
    """Add the arguments that train.py and sweep.py share, and parse the command line."""
    source = parser.add_mutually_exclusive_group(required=True)
    add_config(source, "a YAML file; several are merged in order")
    source.add_argument("--resume", type=path, metavar="DIR", help=f"continue this {kind}")
    state = "go on from a run's config and full state: its state-N.pt, or its folder for last.pt"
    source.add_argument("--branch", type=path, metavar="STATE", help=state)
    again = f"use this folder; the same command again continues the {kind}"
    parser.add_argument(f"--{kind}-dir", dest="dir", type=path, metavar="DIR", help=again)
    parser.add_argument("--dry-run", action="store_true", help="validate, print, and write nothing")
    args, unknown = parser.parse_known_intermixed_args(argv)
    if unknown:
        hint = hint_for(unknown[0].lstrip("-").partition("=")[0], Config)
        parser.error(f"unrecognized arguments: {' '.join(unknown)}. Set keys as KEY=VALUE.{hint}")
    if args.resume and args.dir:
        parser.error(f"--resume names the folder already; leave out --{kind}-dir")
    return args
