"""`engine.train`: what train.py does, as a function for notebooks and scripts."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from engine.config import load, syntax
from engine.config.layers import read_layers
from engine.config.sections import Config
from engine.errors import Interrupted
from engine.process.isolation import call_isolated
from engine.process.request import RunRequest
from engine.runner import train as runner
from engine.runner.saved_run import LoadedRun, load_run
from engine.script import sweeping
from engine.storage.provenance import provenance, requirements
from engine.storage.sources import current_sources

Source = str | os.PathLike[str] | Mapping[str, Any] | Config


def train(
    config: Source, *overrides: str, run_dir: str | os.PathLike[str] | None = None
) -> LoadedRun:
    """Train from a YAML file, a dict or a config, with `KEY=VALUE` overrides, and load the run.

    Training has a process of its own, so it chooses its GPU afresh and gives all memory back. An
    interrupt makes it save and stop, and the same call with the same `run_dir` continues it.
    """
    if isinstance(config, Mapping | Config):
        given = config if isinstance(config, Config) else dict(config)
        text = syntax.dump(TypeAdapter(Any).dump_python(given, mode="json"))
        layers, originals = read_layers(Path("given.yaml"), overrides, text.encode())
    else:
        layers, originals = read_layers(Path(config), overrides)
    scripts = sweeping.configs_of(load.parse(layers).engine.task, [layers])
    sources = current_sources() | sweeping.sources(scripts)
    folder = None if run_dir is None else Path(run_dir).expanduser()
    request = RunRequest(layers, originals, provenance(), requirements(), sources, folder)
    try:
        trained = call_isolated(runner.train, (request,), None, saves_on_interrupt=True)
    except Interrupted:
        raise KeyboardInterrupt from None
    return load_run(trained.path)
