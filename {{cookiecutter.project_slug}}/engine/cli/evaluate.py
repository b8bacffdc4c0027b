"""Score the best model of a run or a sweep, and print the metrics as one JSON object."""

import contextlib
import sys

from engine.cli import command
from engine.config import layers, load
from engine.process.request import is_other_rank
from engine.runner.run_code import RunCode
from engine.storage.files import to_json
from engine.sweep.records.results import winning_run


def main(argv: list[str]) -> None:
    parser = command.parser_for("evaluate.py", __doc__)
    parser.add_argument("dir", type=command.path, metavar="DIR", help=command.TRAINED)
    parser.add_argument("--split", choices=["val", "test"], default="test")
    command.add_overrides(parser, "of loader, hardware or data, such as data.path for other data")
    command.add_code_choice(parser)
    args = parser.parse_intermixed_args(argv)
    folder = winning_run(args.dir)
    code = RunCode([folder], args.code)
    with code.active(), contextlib.redirect_stdout(sys.stderr):  # The task's output is no JSON.
        saved = code.layers(folder)
        load.parse(saved + list(map(layers.Layer, args.overrides)))

        from engine.runner import saved_run

        metrics = saved_run.evaluate_run(folder, saved, args.split, args.overrides)
    if not is_other_rank():
        print(to_json(dict(metrics)))
