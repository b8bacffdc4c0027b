"""What runs and sweeps ask about a program: its code to save, and mistakes across trials."""

import json
import os
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from engine.config import load, project
from engine.config.changes import flatten
from engine.config.layers import Layer
from engine.errors import InputError, listed
from engine.script import snapshot, switches
from engine.script.command import Command
from engine.script.config import ScriptConfig
from engine.script.snapshot import Snapshot
from engine.script.survey import named_files
from engine.script.task import ScriptTask
from engine.storage import status
from engine.storage.sources import Sources


def configs_of(task: str, stacks: Iterable[Sequence[Layer]]) -> list[ScriptConfig]:
    """Resolve each stack of layers if the task is the script task, and else none."""
    return [load.resolve(each, ScriptConfig) for each in stacks] if project.is_script(task) else []


def sources(configs: Sequence[ScriptConfig]) -> Sources:
    """Return the programs' files, to be saved with the project's code."""
    if not configs:
        return {}
    return _snapshot(configs).to_sources(len({each.script.cwd for each in configs}) == 1)


def _snapshot(configs: Sequence[ScriptConfig]) -> Snapshot:
    distinct = {repr((each.script, named_files(each))): each for each in configs}
    taken = Snapshot.take(list(distinct.values()))
    values = (pair for each in configs for pair in flatten(each.args).items())
    keys = {key for key, value in values if isinstance(value, bool)}
    for config in {each.script.identity(): each for each in configs}.values():
        if keys and config.script.style in ("flags", "equals"):
            ScriptTask(config).prepare()
            taken.switches[config.script.identity()] = switches.spellings(config, keys, taken)
    return taken


def command_line(config: ScriptConfig, run_dir: Path, saved: Sources | None = None) -> str:
    """Return the command for --dry-run, and with style file the values that its copy gets."""
    record = json.loads((saved or sources([config])).get(snapshot.RECORD, "{}"))
    command = Command(config, run_dir, record.get("switches", {}).get(config.script.identity(), {}))
    values = f"  # with {command.values()}" if config.script.style == "file" else ""
    return shlex.join(command.words()) + values


def require_enough(saved: Sources, today: Sources) -> None:
    """Refuse a wider space for which the sweep lacks a program's folder, or a switch's words."""
    if snapshot.RECORD not in saved or snapshot.RECORD not in today:
        return
    then, now = (json.loads(each[snapshot.RECORD]) for each in (saved, today))
    has_new_switches = flatten(now["switches"]).keys() - flatten(then["switches"]).keys()
    if has_new_switches or (now["base"] and not then["base"]):
        raise InputError(
            "The wider space needs more of the program than the sweep has saved. To take the "
            "program as it is today, add --new-code."
        )


def require_unchanged(config: ScriptConfig) -> None:
    """Raise if a file has changed of which the sweep could save only a checksum."""
    saved = Snapshot.read(project.current_code(), config.script.cwd)
    if names := listed(saved.edited()):
        raise InputError(f"{status.PROGRAM_CHANGED} in {names}. To take it, add --new-code.")


def check(configs: Sequence[ScriptConfig]) -> None:
    """Refuse a sweep whose trials could not start, or would get in each other's way."""
    for config in {repr((each.script, list(each.args))): each for each in configs}.values():
        ScriptTask(config).prepare()
    script, settings = configs[0].script, configs[0].sweep
    given = repr((script.command, configs[0].args))
    has_seeds = settings.seeds or settings.confirm_seeds or len({c.seed for c in configs}) > 1
    if has_seeds and "{seed}" not in given:
        raise InputError(
            "The seeds would not reach the program. Give it the placeholder, as in "
            'args: {seed: "{seed}"}.'
        )
    for name, source in script.metrics.items() if settings.parallel != 1 else ():
        if source.json_key and os.path.isabs(os.path.expanduser(source.path or "")):
            raise InputError(
                f"Parallel trials would all write {name} to {source.path}. Have the program write "
                "it to a relative path or under {trial_dir}, or set sweep.parallel=1."
            )
