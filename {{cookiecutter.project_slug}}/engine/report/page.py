"""report.html, for a sweep or a single run: one file that needs no network."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path
from string import Template
from typing import Any

import matplotlib

from engine.config.sections import Select
from engine.config.syntax import scalar
from engine.report import plots
from engine.storage import files
from engine.storage.curves import read_rows, scalars
from engine.storage.folders import RunFolder, is_sweep
from engine.storage.status import FAILURES
from engine.sweep.records import results
from engine.sweep.records.trials import SweepFolder, Trial, brief, described, shown

MAX_CURVES = 50
MAX_LOGS = 100


def write_report(path: Path) -> Path:
    with matplotlib.rc_context(plots.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser has the fonts that are missing
        parts = _sweep(SweepFolder(path)) if is_sweep(path) else _run(RunFolder(path))
    page = Template(Path(__file__).with_name("page.html").read_text(encoding="utf-8"))
    html = page.substitute(title=escape(path.absolute().name), body="\n".join(parts))
    files.write_text(path / "report.html", html)
    return path / "report.html"


def _sweep(folder: SweepFolder) -> list[str]:
    record, trials = folder.record(), list(folder.trials().values())
    select = Select(**record["select"])
    keys = list(dict.fromkeys(key for trial in trials for key in trial.point))
    group_key = record.get("group_key")
    ranking = results.rank(trials, select, record["seeds"])
    places = results.places(ranking, group_key)
    ranking.sort(key=lambda entry: places[entry.trials[0].number])
    ranked = [trial for entry in ranking for trial in entry.trials]
    ranked += [trial for trial in trials if trial.number not in places]
    counts = ", ".join(f"{n} {status}" for status, n in Counter(t.status for t in trials).items())
    order = f"Ranked by {select.metric} ({select.mode})"
    parts = [_text("p", f"{len(trials)} trials: {counts}. {order}.")]
    winners = results.winners(ranking, group_key)
    if group_key:
        rows = results.group_rows(group_key, record["groups"], winners, trials, record["skipped"])
        parts.append(_text("h2", f"The best for each {group_key}"))
        parts.append(_table(results.columns_of(rows), rows))
    elif ranking:
        parts += _best(ranking[0], select)
    for entry in winners.values():
        where = f"Trial {entry.trials[0].number} {shown(entry.trials[0].group(group_key))}".strip()
        parts += [_text("p", f"{where} warns: {x}", "error") for x in results.warnings_of(entry)]
    columns, rows = results.table(trials, keys)
    mean = f"mean {select.metric}"
    of_point = {
        trial.number: {"rank": places[trial.number], mean: entry.mean, "spread": entry.spread}
        for entry in ranking
        for trial in entry.trials
    }
    rows = [row | of_point.get(row["trial"], {}) for row in rows]
    rows.sort(key=lambda row: row.get("rank", math.inf))
    columns = ["rank", *([mean, "spread"] if record["seeds"] > 1 else []), *columns[:-1]]
    parts += [_text("h2", "Leaderboard"), _table(columns, rows)]
    parts += _curves(ranked, select, group_key)
    # Scores do not compare between groups, and ranks do.
    quality = "rank in its group" if group_key else select.metric
    figures = []
    for key in keys:
        if key != group_key and (having := [entry for entry in ranking if key in entry.point]):
            ranks = [places[entry.trials[0].number] for entry in having]
            means = ranks if group_key else [entry.mean for entry in having]
            values = [shown(entry.point[key]) for entry in having]
            figures.append(plots.against(key, values, quality, means, ranks.count(1)))
    parts += _figures(f"{quality} against each parameter", figures)
    if peaks := {trial.number: trial.peak_memory_mb for trial in trials if trial.peak_memory_mb}:
        parts += _figures("Peak memory", [plots.per_trial(peaks, "peak memory (MiB)")])
    return parts + _failures([trial for trial in trials if trial.status in FAILURES])


def _best(best: results.PointScore, select: Select) -> list[str]:
    text = f"Best: trial {best.trials[0].number}, {select.metric} {best}, {described(best.point)}"
    means, spreads = best.metrics()
    rows = [{"": "mean"} | means, {"": "standard deviation"} | spreads]
    return [_text("p", text, "best"), *([_table(["", *means], rows)] if spreads else [])]


def _curves(ranked: list[Trial], select: Select, group_key: str | None) -> list[str]:
    best, figures = ranked[:MAX_CURVES], []
    has_epochs = any("epoch" in row for trial in best[:1] for row in read_rows(trial.folder.path))
    names = [f"trial {t.number} {shown(t.group(group_key))[:24]}".rstrip() for t in best]
    for metric in (select.metric, "train/loss"):
        curves = zip(names, (trial.curve(metric) for trial in best), strict=True)
        if lines := {name: curve for name, curve in curves if curve}:
            figures.append(plots.curves(lines, "epoch" if has_epochs else "step", metric))
    title = "Learning curves" + (f" of the best {MAX_CURVES}" if ranked[MAX_CURVES:] else "")
    return _figures(title, figures)


def _failures(failed: list[Trial]) -> list[str]:
    title = f"The first {MAX_LOGS} failures" if failed[MAX_LOGS:] else "Failures"
    parts = [_text("h2", title)] if failed else []
    for trial in failed[:MAX_LOGS]:
        parts.append(_text("h3", f"Trial {trial.number}, {trial.status}: {described(trial.point)}"))
        parts += _failure(trial.error, trial.folder)
    return parts


def _run(folder: RunFolder) -> list[str]:
    config = folder.saved_layers()[-1].text
    record, rows = folder.record(), read_rows(folder.path)
    facts = {"status": folder.status(), **scalars(record.get("metrics", {}))}
    facts |= {name: record.get(name) for name in ("seconds", "peak_memory_mb")}
    figures = []
    for name in dict.fromkeys(name for row in rows for name in scalars(row)):
        line = {row["step"]: scalars(row)[name] for row in rows if name in row}
        figures.append(plots.curves({name: line}, "step", name))
    parts = [_table(list(facts), [facts]), *_figures("Learning curves", figures)]
    if record.get("status") in FAILURES:
        parts += [_text("h2", "Failure"), *_failure(record["error"], folder)]
    return [*parts, _text("h2", "Config"), _text("pre", config)]


def _failure(error: str, folder: RunFolder) -> list[str]:
    return [_text("p", error[:2000], "error"), _text("pre", files.tail(folder.log_file, 20))]


def _text(tag: str, text: str, style: str = "") -> str:
    """Return an element with escaped text. All text enters the page through here or `_table`."""
    return f'<{tag} class="{style}">{escape(text)}</{tag}>'


def _figures(title: str, figures: Sequence[str]) -> list[str]:
    return [_text("h2", title), f'<div class="figures">{"".join(figures)}</div>'] if figures else []


def _table(columns: Sequence[str], rows: Iterable[Mapping[str, Any]]) -> str:
    head = "".join(f"<th>{_text('button', column)}</th>" for column in columns)
    body = "\n".join(f"<tr>{''.join(_cell(row.get(c)) for c in columns)}</tr>" for row in rows)
    table = f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"
    return f'<div class="scroll">{table}</div>'


def _cell(value: Any) -> str:
    number = scalar(value) if isinstance(value, str) else value
    order = f' data-number="{number}"' if type(number) in (int, float) and number == number else ""
    return f"<td{order}>{escape(brief(value))}</td>"
