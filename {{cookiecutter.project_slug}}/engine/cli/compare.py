"""List runs and sweeps side by side, with their metrics and the keys that differ."""

import argparse
import contextlib
import io
import logging
import sys
import time
from dataclasses import replace
from pathlib import Path

from engine.cli import command
from engine.errors import InputError, Interrupted
from engine.report import differences, formats, page, reading, table, views
from engine.report.entries import Entry, averaged, differing_keys
from engine.storage import files
from engine.storage.folders import is_sweep

log = logging.getLogger(__name__)

WATCH_SECONDS = 2.0
_CLEAR = "\x1b[H\x1b[2J"
WRITERS = {".csv": formats.csv, ".md": formats.markdown, ".tex": formats.latex}


def main(argv: list[str]) -> None:
    args = _parse(argv)
    suffix = args.output.suffix.lower() if args.output else ""
    if args.output:
        _check_output(args.output, suffix)
    (_watch if args.watch else _show)(args, suffix)


def _watch(args: argparse.Namespace, suffix: str) -> None:
    """Show the table anew whenever it changes, until Ctrl-C."""
    shown = None
    with contextlib.suppress(Interrupted):
        while True:
            started = time.monotonic()
            with contextlib.redirect_stdout(text := io.StringIO()):
                try:
                    _show(args, suffix)
                except InputError as error:  # The runs may be yet to start.
                    print(error)
            if text.getvalue() != shown:
                start = _CLEAR if sys.stdout.isatty() else "" if shown is None else "\n"
                print(start, shown := text.getvalue(), sep="", end="", flush=True)
            # Many runs take long to read, and the machine is shared.
            time.sleep(max(WATCH_SECONDS, 10 * (time.monotonic() - started)))


def _show(args: argparse.Namespace, suffix: str) -> None:
    entries, sweep = _read(args.dirs or [Path("runs")], lists_trials=bool(args.dirs))
    if not (entries := table.filtered(entries, args.where)):
        raise InputError(f"No run has {' and '.join(args.where)}.")
    if args.average or args.average_over:
        entries, sweep = _averaged(entries, args.average_over), None
    sort, is_descending = None, args.reverse
    if args.sort:
        sort = table.one_column(entries, args.sort, "--sort")
        is_descending = args.reverse != table.is_maximised(entries, sort)
    columns = _columns(entries, args.columns, is_for_a_paper=suffix == ".tex")
    if suffix == ".html":  # The page sorts for itself, and its plots need the trials in order.
        if sweep and args.where:
            sweep = replace(sweep, groups=dict.fromkeys((entry.group for entry in entries), ""))
        chosen = columns if args.columns else []
        options = views.Options(args.where, sort, is_descending, chosen, is_live=args.watch)
        return files.write_text(args.output, page.render(entries, sweep, options))
    if sort:
        entries = table.in_order(entries, sort, is_descending)
    elif args.reverse:
        entries = entries[::-1]
    if suffix:
        files.write_text(args.output, WRITERS[suffix](entries, columns))
    else:
        is_one_table = args.sort or args.columns or len(entries) == 2
        sys.stdout.write(formats.plain(entries, columns) if is_one_table else _by_task(entries))
        if len(entries) == 2 and (args.dirs or args.where) and all(x.config for x in entries):
            lines = differences.between(*entries).expandtabs().split("\n")
            print("", *map(formats.printable, lines), sep="\n")


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = command.parser_for("compare.py", __doc__)
    add = parser.add_argument
    dirs = "runs, sweeps or folders of them; runs/ by default. One sweep alone lists its trials"
    add("dirs", nargs="*", default=[], type=command.path, metavar="DIR", help=dirs)
    add("-o", "--output", type=command.path, metavar="FILE", help=".csv, .md, .tex or .html")
    where = "such as tags=paper, 'optim.lr<0.01' or 'age<2d'; all must hold"
    add("--where", action="append", default=[], metavar="CONDITION", help=where)
    add("--sort", metavar="COLUMN", help="a metric with the best first, anything else upwards")
    add("--reverse", action="store_true", help="reverse the order")
    add("--average", action="store_true", help="merge runs that differ only in seed or fold")
    add("--average-over", action="append", default=[], metavar="KEY", help="and in this key")
    add("--watch", action="store_true", help="keep it current, with the progress of live runs")
    add("--columns", metavar="A,B", help="the columns to show, such as 'name,optim.lr,test/*'")
    return parser.parse_intermixed_args(argv)


def _check_output(output: Path, suffix: str) -> None:
    if suffix not in [*WRITERS, ".html"]:
        raise InputError(f"-o {output}: the name must end in .csv, .md, .tex or .html.")
    command.require_folder_of(output)


def _read(places: list[Path], lists_trials: bool) -> tuple[list[Entry], reading.Sweep | None]:
    """Return the entries: in the order given, or the oldest first within one folder."""
    if lists_trials and len(places) == 1 and is_sweep(places[0]):
        sweep = reading.read_sweep(places[0], places[0].resolve().name)
        return sweep.trials or [sweep.about], sweep
    if not (found := reading.find(places)):
        raise InputError(f"There is no run or sweep in {', '.join(map(str, places))}.")
    entries = [entry for path, name in found.items() for entry in reading.read(path, name)]
    return entries if places[1:] else sorted(entries, key=lambda x: x.started or 0), None


def _averaged(entries: list[Entry], patterns: list[str]) -> list[Entry]:
    over = [key for each in patterns for key in table.matching(entries, each, "--average-over")]
    entries = averaged(entries, over)
    keys = dict.fromkeys(key for entry in entries for key in differing_keys(entry.members))
    log.info(
        f"Averaged over {', '.join(keys)}." if keys else "No runs differ only in seed or fold."
    )
    for doubt in differences.doubts(entries):
        log.warning(formats.printable(doubt))
    return entries


def _by_task(entries: list[Entry]) -> str:
    """Return a table for each task, since tasks share few metrics and keys."""
    tasks: dict[str, list[Entry]] = {}
    for entry in entries:
        tasks.setdefault(entry.config.get("task", "unknown"), []).append(entry)
    if len(tasks.keys() - {"unknown"}) < 2:
        return formats.plain(entries, table.default_columns(entries))
    return "\n".join(
        f"task: {formats.printable(task)}\n{formats.plain(own, table.default_columns(own))}"
        for task, own in tasks.items()
    )


def _columns(entries: list[Entry], wanted: str | None, is_for_a_paper: bool) -> list[str]:
    if wanted:
        patterns = filter(None, map(str.strip, wanted.split(",")))
        names = (name for each in patterns for name in table.matching(entries, each, "--columns"))
        return list(dict.fromkeys(names)) or ["name"]
    is_complete = all(entry.status == "completed" for entry in entries)
    unwanted = ["folder", "tags", "age", "error", "progress", "time_left"]
    unwanted += ["status"] if is_complete else []
    return [x for x in table.default_columns(entries) if not (is_for_a_paper and x in unwanted)]
