"""Keeping a sweep's result files current while it runs."""

import time
from typing import Any

from engine.config.sections import Select
from engine.sweep.records import checkpoints, results
from engine.sweep.records.idle_keys import IdleKeys
from engine.sweep.records.trials import SweepFolder, Trial


class Results:
    """Ranks the trials, and writes results.csv and the winners' files."""

    def __init__(
        self,
        folder: SweepFolder,
        trials: dict[int, Trial],
        keys: list[str],
        problems: dict[str, str],
        repeats: dict[bool, int],
    ) -> None:
        """`keys` are the swept ones. `problems` says why a group has no winner.

        `repeats` is as in `keep_best`.
        """
        self.folder, self.trials, self.keys, self.problems = folder, trials, keys, problems
        record = folder.record()
        self.select, self.repeats = Select(**record["select"]), repeats
        self.group_key, self.groups = record["group_key"], record["groups"]
        self.winners: dict[str, results.PointScore] = {}
        self.idle_keys = IdleKeys(self.select.metric)
        self.next_write = 0.0

    def ranking(self) -> list[results.PointScore]:
        return results.rank(self.trials.values(), self.select, self.group_key)

    def group_rows(self) -> list[dict[str, Any]]:
        trials = self.trials.values()
        return results.group_rows(self.group_key, self.groups, self.winners, trials, self.problems)

    def is_due(self) -> bool:
        """With thousands of trials writing is slow, so it gets a tenth of the time at most."""
        return time.monotonic() >= self.next_write

    def write(self, keep_checkpoints: int | None) -> None:
        started, path = time.monotonic(), self.folder.path
        results.write_table(path / "results.csv", *results.table(self.trials.values(), self.keys))
        before, self.winners = self.winners, results.winners(self.ranking(), self.group_key)
        for group, best in self.winners.items():
            if best != before.get(group):
                results.write_best(self.folder, best, self.select, self.group_key)
            if keep_checkpoints is not None:
                own = [t for t in self.trials.values() if t.group(self.group_key) == group]
                checkpoints.keep_best(own, self.select, self.repeats, keep_checkpoints)
        if (idle := list(self.idle_keys.found())) != self.folder.record().get("idle_keys", []):
            self.folder.update(idle_keys=idle)
        if self.group_key:
            rows = self.group_rows()
            results.write_table(path / "best.csv", results.columns_of(rows), rows)
        self.next_write = time.monotonic() + (time.monotonic() - started) * 10
