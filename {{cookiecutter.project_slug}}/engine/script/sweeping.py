"""What runs and sweeps ask about a program: its code to save, and mistakes across trials."""

import logging
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from engine.config import load, project
from engine.config.layers import Layer
from engine.errors import InputError, listed
from engine.script import program
from engine.script.command import Command
from engine.script.config import ScriptConfig
from engine.script.task import ScriptTask
from engine.storage import status
from engine.storage.sources import Sources

log = logging.getLogger(__name__)


def configs_of(task: str, stacks: Iterable[Sequence[Layer]]) -> list[ScriptConfig]:
    """Resolve each stack of layers if the task is the script task, and else none."""
    return [load.resolve(each, ScriptConfig) for each in stacks] if project.is_script(task) else []


def sources(configs: Sequence[ScriptConfig]) -> Sources:
    """Return the programs' files, to be saved with the project's code."""
    scripts = {repr(config.script): config.script for config in configs}.values()
    return {name: text for script in scripts for name, text in program.sources(script).items()}


def command_line(config: ScriptConfig, run_dir: Path) -> str:
    """Return the command for --dry-run, and with style file the values that its copy gets."""
    command = Command(config, run_dir)
    values = f"  # with {command.values()}" if config.script.style == "file" else ""
    return shlex.join(command.words()) + values


def require_unchanged(config: ScriptConfig) -> None:
    """Raise unless the program is the one that the sweep has saved, since it runs in its place."""
    today = program.sources(config.script)
    paths = {name: project.current_code() / name for name in today}
    saved = {name: path.read_bytes() for name, path in paths.items() if path.exists()}
    edited = [k for k, then in saved.items() if today[k] not in (then, program.checksum_for(then))]
    if edited:
        names = listed([name.removeprefix(program.SAVED) for name in edited])
        raise InputError(f"{status.PROGRAM_CHANGED} in {names}. To take it, add --new-code.")


def check(configs: Sequence[ScriptConfig]) -> None:
    """Refuse a sweep whose trials could not start, or would get in each other's way."""
    for config in {repr((each.script, list(each.args))): each for each in configs}.values():
        ScriptTask(config).prepare()
    script, settings = configs[0].script, configs[0].sweep
    given = repr((script.command, configs[0].args))
    if (settings.seeds or len({each.seed for each in configs}) > 1) and "{seed}" not in given:
        raise InputError(
            "The seeds would not reach the program. Give it the placeholder, as in "
            'args: {seed: "{seed}"}.'
        )
    if settings.parallel == 1:
        return
    for name, source in script.metrics.items():
        if source.json_key and source.path and "{trial_dir}" not in source.path:
            raise InputError(
                f"Parallel trials would all write {name} to {source.path}. Have the program write "
                "it under {trial_dir}, or set sweep.parallel=1."
            )
    if script.style == "hydra" and "{trial_dir}" not in given:
        log.warning(
            "Hydra gives trials that start in the same second the same folder. To give each its "
            "own, add: args.hydra.run.dir={trial_dir}"
        )
