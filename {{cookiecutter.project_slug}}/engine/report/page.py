"""report.html, for a run, a sweep or a comparison: one file that needs no network.

views.py gathers its data, and the scripts beside it draw it in the browser.
"""

import json
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, replace
from html import escape
from pathlib import Path
from string import Template

from engine.errors import InputError
from engine.report import differences, formats, reading, views
from engine.report.entries import Entry
from engine.report.reading import Sweep
from engine.storage import files
from engine.storage.folders import is_sweep

_SCRIPTS = ("plots.js", "figures.js", "filter.js", "table.js", "page.js")


def write_report(path: Path, is_stopping: bool = False) -> Path:
    """Write report.html into a run's or a sweep's folder. A sweep may say that it is stopping."""
    name = path.resolve().name
    if is_sweep(path):
        sweep = reading.read_sweep(path, name)
        if is_stopping:
            sweep = replace(sweep, about=replace(sweep.about, status="interrupted"))
        html = render(sweep.trials, sweep, views.Options(is_live=sweep.about.status == "running"))
    else:
        html = render([reading.read_run(path, name)], None, views.Options())
    files.write_text(path / "report.html", html)
    return path / "report.html"


def render(entries: Sequence[Entry], sweep: Sweep | None, options: views.Options) -> str:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise InputError("The report needs plotly. Run: pip install plotly") from None

    is_run = len(entries) == 1 and not sweep
    title = sweep.about.name if sweep else entries[0].name if is_run else f"{len(entries)} runs"
    data = {"isRun": is_run, "isSweep": bool(sweep), "summary": _summary(entries, sweep)}
    data |= {"groupKey": sweep.group_key if sweep else "task", "texts": _texts(entries, sweep)}
    data |= {"groups": views.groups(entries, sweep, options), "options": asdict(options)}
    data |= {"title": title, "written": time.time(), "tex": formats.TEX}
    # With no "<" in it, nothing in the data can end its <script> element.
    text = json.dumps(data, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    parts = {"title": escape(title), "data": text.replace("<", "\\u003c"), "plotly": get_plotlyjs()}
    html, style, *scripts = (
        Path(__file__).with_name(name).read_text(encoding="utf-8")
        for name in ("page.html", "page.css", *_SCRIPTS)
    )
    return Template(html).substitute(parts, style=style, script="\n".join(scripts))


def _summary(entries: Sequence[Entry], sweep: Sweep | None) -> str:
    counts = Counter(entry.status for entry in entries)
    text = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
    if sweep:
        kind = "TPE" if sweep.sampler == "tpe" else sweep.sampler
        fresh = sum(bool(entry.confirms) for entry in entries)
        trials = f"{len(entries) - fresh:,} trials"
        trials += f", and {fresh:,} more on fresh seeds" if fresh else ""
        text = f"A {kind} search of {trials}: {text or 'none has started'}"
        text += ". It was interrupted" if sweep.about.status == "interrupted" else ""
    elif len(entries) == 1:
        text = f"A run of the task {entries[0].config.get('task', '?')}, {entries[0].status}"
    tags = sweep.about.tags if sweep else () if entries[1:] else entries[0].tags
    return f"{text}." + (f" Tags: {', '.join(tags)}." if tags else "")


def _texts(entries: Sequence[Entry], sweep: Sweep | None) -> list[tuple[str, str]]:
    """Return the sections of plain text, each with its heading."""
    if sweep or len(entries) > 2:
        return []
    if len(entries) == 2:
        return [("Differences", differences.between(*entries)[:200_000])]
    run = entries[0].run
    has_config = run and entries[0].config and run.config_file.exists()
    return [("Config", reading.config_text(run))] if run and has_config else []
