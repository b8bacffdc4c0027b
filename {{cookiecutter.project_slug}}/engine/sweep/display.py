"""A sweep's progress: a live table on a terminal, and a plain line for each trial that ends."""

import datetime
import logging
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Column, Table
from rich.text import Text

from engine.config.sections import Select
from engine.sweep.backends.base import RunningTrial
from engine.sweep.records.results import PointScore, columns_of, places, ran_different_code, winners
from engine.sweep.records.trials import Trial, brief, described

log = logging.getLogger(__name__)
ROWS = 8
_BOOKKEEPING = ("group", "trial", "run", "config", "error")


class Display:
    def __init__(self, total: int, done: set[int], select: Select, group_key: str | None) -> None:
        self.replan(total, done)
        self.select, self.group_key = select, group_key
        self.shown = 0.0
        self.live: Any = None
        if sys.stderr.isatty():
            console = Console(stderr=True, soft_wrap=True)
            self.live = Live(console=console, auto_refresh=False, transient=True)

    def replan(self, total: int, done: set[int]) -> None:
        """`done` are the numbers of the trials that have ended. A promoted one counts once."""
        self.total, self.numbers, self.done, self.done_before = total, done, len(done), len(done)
        self.started = self.last_end = time.monotonic()

    def __enter__(self) -> Self:
        if self.live:
            self.live.start()
            self.live.console.show_cursor(True)  # a kill would leave it hidden
        return self

    def __exit__(self, *exception: object) -> None:
        if self.live:
            self.live.stop()

    def progress(self) -> str:
        text = f"{self.done}/{self.total} done"
        if self.done_before < self.done < self.total:
            pace = (self.last_end - self.started) / (self.done - self.done_before)
            left = max(0, pace * (self.total - self.done) - (time.monotonic() - self.last_end))
            text += f", ETA {datetime.timedelta(seconds=round(min(left, 1e13)))}"
        return text

    def ended(self, trial: Trial, retrying: bool) -> None:
        if not retrying and trial.status != "interrupted":
            self.numbers.add(trial.number)
            self.done, self.last_end = len(self.numbers), time.monotonic()
        metric = self.select.metric
        outcome = trial.error.partition("\n")[0] if trial.status != "paused" else ""
        outcome = outcome or f"{metric} {brief(trial.metrics.get(metric))}"
        status = f"{trial.status}, to be retried" if retrying else trial.status
        status += f" at rung {trial.pause_after}" if status == "paused" else ""
        ending = outcome if outcome.startswith(f"{status} by") else f"{status}: {outcome}"
        log.info(f"trial {trial.number} {ending}  {described(trial.point)}  [{self.progress()}]")

    def show(
        self, running: Sequence[RunningTrial], ranking: Callable[[], list[PointScore]]
    ) -> None:
        if not self.live or time.monotonic() - self.shown < 0.25:
            return
        self.shown = time.monotonic()
        names = ["trial", "state", self.select.metric]
        columns = [Column(Text(name), no_wrap=True) for name in names]
        table = Table(*columns, Column("point", no_wrap=True, ratio=1), box=None, expand=True)
        ranked = ranking()
        best = list(winners(ranked, self.group_key).values()) if self.group_key else ranked[:3]
        ranks = places(best, self.group_key)
        room = max(3, self.live.console.height - len(running[:ROWS]) - 4)
        for entry in best[:room]:
            number = entry.trials[0].number
            cells = [str(number), f"rank {ranks[number]}", str(entry), described(entry.point)]
            table.add_row(*map(Text, cells), style="green")
        if best[room:]:
            table.add_row("", "", "", f"and {len(best) - room} more groups", style="green")
        for each in running[:ROWS]:
            trial = each.request.trial
            epoch, score = max(trial.outline(self.select.metric).items(), default=(None, None))
            state = each.state() + (f", epoch {epoch}" if epoch else "")
            cells = [str(trial.number), state, brief(score), described(trial.point)]
            table.add_row(*map(Text, cells))
        footer = Table.grid(padding=(0, 1))
        footer.add_row(ProgressBar(self.total, self.done, width=30), self.progress())
        self.live.update(Group(table, footer), refresh=True)


def log_leaderboard(ranking: Sequence[PointScore], select: Select) -> None:
    if ranking and ranking[0].confirmed:
        log.info("\nThe search's own scores flatter its best points, so fresh seeds decide.")
        ranking = [entry for entry in ranking if entry.confirmed]
    if ranking:
        log.info(f"\nBest by {select.metric} ({select.mode}):")
    is_mixed = ran_different_code(trial for entry in ranking for trial in entry.trials)
    ranks = places(ranking, None)
    for entry in ranking[:ROWS]:
        trial, copies = entry.trials[0], sorted({each.code or "unsaved" for each in entry.trials})
        ran = f"  [{', '.join(copies)}]" if is_mixed else ""
        score = f"{entry!s:<8} {described(entry.point)}"
        log.info(f"  {ranks[trial.number]}. trial {trial.number:<4} {score}{ran}")
    for means, spreads in [entry.metrics() for entry in ranking[:1] if entry.trials[1:]]:
        log.info("The winner's metrics, as mean ± standard deviation:")
        for name, mean in means.items():
            log.info(f"  {name} {brief(mean)} ± {brief(spreads.get(name, 'unknown'))}")


def log_groups(rows: Sequence[dict[str, Any]], key: str, select: Select) -> None:
    """Log a line for each group, with its winner's scores, folder and point."""
    log.info(f"\nBest by {select.metric} ({select.mode}) for each {key}:")
    names = columns_of(rows)
    scores = [name for name in names if name.startswith((select.metric, "test/"))]
    swept = [name for name in names if "/" not in name and name not in _BOOKKEEPING]
    columns = ["group", *scores, "run", *swept]
    table = Table(*(Column(Text(name)) for name in [*columns, ""]), box=None, padding=(0, 0, 0, 2))
    for row in rows:
        table.add_row(*(Text(brief(row.get(name))) for name in [*columns, "error"]))
    for line in Console(width=10_000).render_lines(table, pad=False):
        log.info("".join(segment.text for segment in line).rstrip())
