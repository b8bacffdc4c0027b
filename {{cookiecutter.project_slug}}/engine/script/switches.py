"""How a program wants `true` and `false` spelt, as its --help says."""

import logging
import re
import shlex

from engine.errors import InputError
from engine.process.entry_points import EXECUTE
from engine.process.launcher import Launcher
from engine.script import starting
from engine.script.command import Command, flag_of
from engine.script.config import ScriptConfig
from engine.script.snapshot import Snapshot
from engine.script.survey import CODE
from engine.script.working_copy import working_copy
from engine.storage.scratch import temporary_folder

log = logging.getLogger(__name__)

HELP_SECONDS = 120


def spellings(
    config: ScriptConfig, keys: set[str], snapshot: Snapshot
) -> dict[str, list[list[str]]]:
    """Return for each key the words that mean false, and those that mean true."""
    shown = _help(config, snapshot)
    texts = (text for path, text in snapshot.contents.items() if path.name.endswith(CODE))
    code = b"\n".join(texts).decode(errors="replace")
    found = {}
    for key in sorted(keys):
        flag = flag_of(key)
        found[key] = spelling(flag, shown, code) or spelling(flag, code, code) or [[], [flag]]
        if not spelling(flag, shown, code) and not found[key][0]:
            log.warning(f"The program's --help does not show {flag}, so false passes nothing.")
    return found


def spelling(flag: str, text: str, code: str) -> list[list[str]] | None:
    """Return a flag's words for false and for true, or None if the text does not have it."""
    name = "[-_]".join(map(re.escape, re.split("[-_]", flag.lstrip("-"))))
    on = re.search(rf"(?<![\w-])--?(\[no-?\])?{name}(?![\w.-])", text)
    off = re.search(rf"(?<![\w-])--(no|disable|without)[-_]?{name}(?![\w.-])", text)
    if on and on[1]:  # Abseil writes --[no]flag.
        return [[re.sub(r"[][]", "", on[0])], [flag]]
    if off:
        return [[off[0]], [flag] if on else []]
    if value := re.search(rf"(?m)^\W*(-\S+( \S+)?, )*--?{name}(, -\w)?[ =]([\[{{<A-Z]\S*)", text):
        words = ["false", "true"] if "true" in value[4] else ["False", "True"]
        if re.search(rf"{name}['\"][^)]*type *= *bool\b", code):  # bool("False") is true.
            words[0] = ""
        return [[f"{flag}={word}"] if flag[1] == "-" else [flag, word] for word in words]
    return [[], [flag]] if on else None


def _help(config: ScriptConfig, snapshot: Snapshot) -> str:
    """Ask in a working copy that is thrown away, since a program may ignore --help and train."""
    with temporary_folder() as folder, working_copy(config, snapshot, folder) as copy:
        command, output = Command(config.model_copy(update={"args": {}}), folder), folder / "help"
        argv, cwd = [*map(copy.word, command.argv()), "--help"], copy.path(config.script.cwd)
        own = {"TRIAL_DIR": str(folder), "COLUMNS": "1000", "NO_COLOR": "1", **copy.variables()}
        with Launcher() as launcher:
            variables = starting.environment(1, cwd, own)
            child = launcher.start(EXECUTE, argv, cwd, variables, output=(output, output))
            launcher.wait(HELP_SECONDS)
            if child.exit_status is None:
                raise InputError(
                    f"{shlex.join(command.words())} --help has not ended in {HELP_SECONDS} s, so "
                    "it is unknown how to pass true and false. In args, write a value in quotes, "
                    "as 'False', or null for no flag. With style flags, [] is a bare flag."
                )
        return output.read_text(errors="replace")
