"""Predict with the best model of a run or a sweep, and write CSV."""

import contextlib
import os
import pickle
import sys
import tempfile
from pathlib import Path

from engine.cli import command
from engine.config import layers, load, secrets
from engine.errors import InputError
from engine.process.streams import UTF8
from engine.runner.run_code import RunCode
from engine.storage import files, tables
from engine.sweep.records.results import winning_runs


def main(argv: list[str]) -> None:
    parser = command.parser_for("predict.py", __doc__)
    add = parser.add_argument
    add("dir", type=command.path, metavar="DIR", help=command.TRAINED)
    add("inputs", nargs="+", metavar="INPUT", help="whatever the task reads")
    add("-o", "--output", type=command.path, metavar="FILE", help="instead of stdout")
    settable = "a key of data, loader or hardware, such as the inputs' data.encoding"
    add("--set", action="append", default=[], metavar="KEY=VALUE", help=settable)
    command.add_code_choice(parser)
    args = parser.parse_intermixed_args(argv)
    key, runs = winning_runs(args.dir.absolute())
    code = RunCode(runs.values(), args.code)
    if args.output:
        _check_output(args.output, args.inputs)

    with code.active(), contextlib.ExitStack() as stack:
        saved = {run: code.layers(run) for run in runs.values()}
        load.parse([*saved.values()][0] + list(map(layers.Layer, args.set)))

        from engine.runner.saved_run import predict_rows

        out = sys.stdout
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))  # for what the task prints
        # The header needs the columns of every row, so the rows wait in a file.
        spool = stack.enter_context(tempfile.TemporaryFile())
        columns, count = dict[str, None](), 0
        for row in predict_rows(runs, saved, key, args.inputs, args.set):
            with files.writing(Path(tempfile.gettempdir())):
                pickle.dump({name: _plain(value) for name, value in row.items()}, spool)
            columns, count = columns | dict.fromkeys(row), count + 1
        spool.seek(0)
        if not count:
            raise InputError(f"There is nothing to predict in {', '.join(args.inputs)}.")
        if args.output:
            partial = stack.enter_context(files.atomic_write(args.output))
            out = stack.enter_context(partial.open("w", newline="", **UTF8))
        secrets.forget()
        tables.write_csv(out, list(columns), (pickle.load(spool) for _ in range(count)))


def _plain(value: object) -> object:
    """Turn all but numbers into text, since a tensor's pickle would hold its whole batch."""
    return value if isinstance(value, int | float | None) else str(value)


def _check_output(output: Path, inputs: list[str]) -> None:
    command.require_folder_of(output)
    if output.exists() and not output.is_file():
        raise InputError(f"-o {output} is not a regular file. Leave out -o to write to stdout.")
    if os.path.realpath(output) in map(os.path.realpath, inputs):
        raise InputError(f"-o {output} would overwrite an input.")
