"""Train many configs, each in a process of its own, and rank them."""

from pathlib import Path

from engine.cli import command
from engine.config import project
from engine.config.layers import read_layers
from engine.hardware import load
from engine.process.request import RunRequest
from engine.script import sweeping
from engine.storage.files import to_json
from engine.storage.folders import is_sweep
from engine.storage.parents import branch_layers
from engine.storage.provenance import provenance, requirements
from engine.storage.sources import current_sources
from engine.sweep import start
from engine.sweep.records.trials import SweepFolder
from engine.sweep.saved_code import copy_to_run, with_saved_code
from engine.sweep.search.plan import Plan
from engine.tracking.sending import require_clients

SPACES = """a,b,c  choice(a,b)  range(1,4)  interval(0,1)  tag(log,interval(1e-4,1))
int(interval(1,9))  or one fixed value"""


def main(argv: list[str]) -> None:
    parser = command.parser_for("sweep.py", __doc__)
    add = parser.add_argument
    command.add_code_choice(parser)
    add("--retry-failed", action="store_true", help="run failed trials again, with today's code")
    add("--finish", action="store_true", help="end it with what it has: winners, models, report")
    command.add_overrides(parser, SPACES, "KEY=SPACE")
    args = command.parse_with_source(parser, "sweep", argv)
    if args.finish and not (args.resume or (args.dir and is_sweep(args.dir))):
        parser.error("--finish ends a sweep that has begun. Name it with --resume DIR")

    folder = SweepFolder(args.dir.resolve()) if args.dir else None
    folder = start.existing(args.resume) if args.resume else folder
    is_new = args.code == "new" or (args.retry_failed and not args.code)
    saved = copy_to_run(folder, args.code == "saved") if folder and not is_new else None
    with project.importing_from(saved):
        originals: dict[Path, bytes] = {}
        if folder and args.resume:
            plan = Plan.from_record(folder.record(), args.overrides)
        elif args.branch:
            plan = Plan.from_arguments(branch_layers(args.branch), args.overrides)
        else:
            layers, originals = read_layers(args.config)
            plan = Plan.from_arguments(layers, args.overrides)
        require_clients(plan.config.tracking.send_to)
        sources = current_sources() | sweeping.sources(start.scripts_of(plan))
        request = RunRequest(plan.layers, originals, provenance(), requirements(), sources)
        if folder and saved:
            request = with_saved_code(request, folder, saved, plan.config.task)
        if args.dry_run:
            print(*start.planned_trials(plan, request, folder), sep="\n")
        else:
            load.watcher.start()
            print(to_json(start.sweep(plan, request, folder, args.retry_failed, args.finish)))
