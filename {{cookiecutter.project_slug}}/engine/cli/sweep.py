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


def main(argv: list[str]) -> None:
    parser = command.parser_for("sweep.py", __doc__)
    command.add_source(parser, "sweep")
    parser.add_argument("--retry-failed", action="store_true", help="run failed trials again")
    parser.add_argument(
        "arguments",
        nargs="*",
        default=[],
        metavar="KEY=SPACE",
        help="a,b,c  choice(a,b)  range(1,4)  interval(0,1)  tag(log,interval(1e-4,1))  "
        "int(interval(1,9))  or one fixed value",
    )
    args = parser.parse_intermixed_args(argv)
    if args.resume and args.dir:
        parser.error("--resume names the folder already; leave out --sweep-dir")

    folder: SweepFolder | None
    originals: dict[Path, bytes] = {}
    if args.resume:
        folder = start.existing(args.resume)
        plan = Plan.from_record(folder.record(), args.arguments)
    else:
        folder = SweepFolder(args.dir.absolute()) if args.dir else None
        layers, originals = read_layers(args.config)
        plan = Plan.from_arguments(layers, args.arguments)
    if args.dry_run:
        for line in start.planned_trials(plan, folder):
            print(line)
    else:
        request = RunRequest(plan.layers, originals, provenance(), requirements())
        print(to_json(start.sweep(plan, request, folder, args.retry_failed)))
