"""Train one model from a YAML config, or continue or branch a run."""

import contextlib
import logging
import re
import sys
import textwrap
from pathlib import Path

from engine.cli import command
from engine.config import project
from engine.config.layers import Layer, read_layers
from engine.config.load import Parsed, parse, to_yaml, warn_of_surprises
from engine.errors import InputError, RunError
from engine.hardware import load
from engine.process.request import RunRequest, is_other_rank, under_torchrun
from engine.runner.decide import decide
from engine.script import sweeping
from engine.slurm import queue
from engine.storage.files import to_json
from engine.storage.folders import RunFolder
from engine.storage.parents import branch_layers
from engine.storage.provenance import provenance, requirements
from engine.storage.sources import current_sources
from engine.task.discovery import importing_quickly, load_config, new_task
from engine.tracking.sending import require_clients

log = logging.getLogger(__name__)


def main(argv: list[str]) -> None:
    if multirun := [word for word in argv if word in ("-m", "--multirun")]:
        from engine.cli import sweep

        rest = [word for word in argv if word not in multirun]
        return sweep.main([re.sub("^--run-dir", "--sweep-dir", word) for word in rest])
    parser = command.parser_for("train.py", __doc__)
    parser.add_argument("-m", "--multirun", action="store_true", help="sweep, as sweep.py does")
    parser.add_argument("--submit", action="store_true", help="run it as a Slurm job")
    command.add_overrides(parser, "keys that replace the config's")
    args = command.parse_with_source(parser, "run", argv)

    run_dir = args.resume or args.dir
    originals: dict[Path, bytes] = {}
    if args.resume:
        layers = RunFolder(run_dir).saved_layers() + list(map(Layer, args.overrides))
    elif args.branch:
        layers = branch_layers(args.branch) + list(map(Layer, args.overrides))
    else:
        layers, originals = read_layers(args.config, args.overrides)
    parsed = parse(layers)
    name = parsed.engine.task
    if args.dry_run:
        parsed.warn_of_dropped_keys()
        return _dry_run(parsed, run_dir)
    if run_dir:
        RunFolder(run_dir).refuse_foreign()
        if not args.submit:
            RunFolder(run_dir).refuse_live()
            _refuse_queued(name, run_dir)

    # Read before the task is imported, so that a later edit is not taken for what has run.
    sources, origin = current_sources(), provenance()
    sources |= sweeping.sources(sweeping.configs_of(name, [layers]))
    if not under_torchrun():  # whose ranks would count each other
        load.watcher.start()
    if not is_other_rank():
        log.info(f"Loading torch and the {name} task.")
    with importing_quickly(freeze=True):  # the quick checks are above
        from engine.runner import submit, train

    request = RunRequest(layers, originals, origin, requirements(), sources, run_dir)
    if args.submit:
        with project.importing_from(sources):
            return print(to_json(submit.submit_run(request, parsed)))
    folder = train.train(request, parsed)
    if not is_other_rank():
        print(to_json({"run": str(folder.path), "metrics": folder.record()["metrics"]}))


def _dry_run(parsed: Parsed, run_dir: Path | None) -> None:
    name = parsed.engine.task
    if project.is_script(name):  # which needs no torch
        config = load_config(parsed)
    else:
        with importing_quickly():
            from engine.runner.loading import load_at_once
        config = load_at_once(parsed)
    config = decide(RunFolder(run_dir) if run_dir else None, config).config
    require_clients(config.tracking.send_to)
    if config.optim.args:
        from engine.runner.checks import check_optim

        check_optim(new_task(config))
    warn_of_surprises(config)
    sys.stdout.buffer.write(to_yaml(config).encode())
    for script in sweeping.configs_of(name, [parsed.layers]):
        new_task(script).prepare()
        line = sweeping.command_line(script, (run_dir or script.output_dir / "RUN").absolute())
        print(textwrap.indent(line, "# "))


def _refuse_queued(task: str, run_dir: Path) -> None:
    job = None
    if (run_dir / "slurm").is_dir():
        with contextlib.suppress(RunError):  # the folder has been copied off the cluster
            job = queue.jobs().get(queue.job_name(task, run_dir))
    if job and job.is_live():
        raise InputError(
            f"{run_dir} is Slurm job {job.id}. To run it here, first: scancel {job.id}"
        )
