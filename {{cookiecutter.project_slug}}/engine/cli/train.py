"""Train one model from a YAML config, or continue a run."""

import contextlib
import re
import sys
import textwrap
from pathlib import Path

from engine.cli import command
from engine.config import project
from engine.config.layers import Layer, read_layers
from engine.config.load import check_engine_keys, to_yaml, warn_of_surprises
from engine.errors import InputError, RunError
from engine.process.request import RunRequest
from engine.runner.decide import decide
from engine.script import sweeping
from engine.slurm import queue
from engine.storage.files import to_json
from engine.storage.folders import RunFolder
from engine.storage.provenance import provenance, requirements
from engine.storage.sources import todays
from engine.task.discovery import load_config, new_task
from engine.tracking.sending import require_clients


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
    else:
        layers, originals = read_layers(args.config, args.overrides)
    name = check_engine_keys(layers).task
    if run_dir and not args.dry_run:
        RunFolder(run_dir).refuse_foreign()
        if not args.submit:
            RunFolder(run_dir).refuse_live()
            _refuse_queued(name, run_dir)

    # Read before the task is imported, so that a later edit is not taken for what has run.
    sources, origin = ({}, {}) if args.dry_run else (todays(), provenance())
    with project.importing_from(sources):
        config = load_config(layers)  # imports the task and torch, so the quick checks are above
    scripts = sweeping.configs_of(name, [layers])
    if args.dry_run:
        config = decide(RunFolder(run_dir) if run_dir else None, config).config
        require_clients(config.tracking.send_to)
        if config.optim.args:
            from engine.runner.checks import check_optim

            check_optim(new_task(config))
        warn_of_surprises(config)
        sys.stdout.buffer.write(to_yaml(config).encode())
        for script in scripts:
            new_task(script).prepare()
            line = sweeping.command_line(script, (run_dir or script.output_dir / "RUN").absolute())
            print(textwrap.indent(line, "# "))
        return

    from engine.runner import submit, train
    from engine.training.devices import ranks

    sources |= sweeping.sources(scripts)
    request = RunRequest(layers, originals, origin, requirements(), sources, run_dir)
    if args.submit:
        return print(to_json(submit.submit_run(request)))
    folder = train.train(request)
    if not ranks.is_other_rank():
        print(to_json({"run": str(folder.path), "metrics": folder.record()["metrics"]}))


def _refuse_queued(task: str, run_dir: Path) -> None:
    job = None
    if (run_dir / "slurm").is_dir():
        with contextlib.suppress(RunError):  # the folder has been copied off the cluster
            job = queue.jobs().get(queue.job_name(task, run_dir))
    if job and job.is_live():
        raise InputError(
            f"{run_dir} is Slurm job {job.id}. To run it here, first: scancel {job.id}"
        )
