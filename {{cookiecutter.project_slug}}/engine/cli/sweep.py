"""Train many configs, each in a process of its own, and rank them."""

from pathlib import Path

from engine.cli import command
from engine.config.layers import read_layers
from engine.process.request import RunRequest
from engine.storage.files import to_json
from engine.storage.provenance import provenance, requirements
from engine.sweep import start
from engine.sweep.records.trials import SweepFolder
from engine.sweep.search.plan import Plan

SPACES = """a,b,c  choice(a,b)  range(1,4)  interval(0,1)  tag(log,interval(1e-4,1))
int(interval(1,9))  or one fixed value"""


def main(argv: list[str]) -> None:
    parser = command.parser_for("sweep.py", __doc__)
    parser.add_argument("--retry-failed", action="store_true", help="run failed trials again")
    command.add_overrides(parser, SPACES, "KEY=SPACE")
    args = command.parse_with_source(parser, "sweep", argv)

    folder: SweepFolder | None
    originals: dict[Path, bytes] = {}
    if args.resume:
        folder = start.existing(args.resume)
        plan = Plan.from_record(folder.record(), args.overrides)
    else:
        folder = SweepFolder(args.dir.absolute()) if args.dir else None
        layers, originals = read_layers(args.config)
        plan = Plan.from_arguments(layers, args.overrides)
    if args.dry_run:
        print(*start.planned_trials(plan, folder), sep="\n")
    else:
        request = RunRequest(plan.layers, originals, provenance(), requirements())
        print(to_json(start.sweep(plan, request, folder, args.retry_failed)))
