"""Running a sweep's trials to the planned total, each in a process of its own."""

import logging
import statistics
import time
from collections import deque
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from engine.config.sections import Select
from engine.config.syntax import parse_value
from engine.process import stop
from engine.process.request import RunRequest
from engine.storage import locks
from engine.storage.status import FAILURES, has_other_data
from engine.sweep.backends import base
from engine.sweep.backends.base import Backend, RunningTrial, TrialRequest
from engine.sweep.backends.capacity import Capacity
from engine.sweep.display import Display
from engine.sweep.records import results
from engine.sweep.records.trials import SweepFolder, Trial
from engine.sweep.search.order import next_trial
from engine.sweep.search.plan import MAX_GRID, Plan
from engine.sweep.search.samplers import samplers_for

log = logging.getLogger(__name__)


@dataclass
class Driver:
    """Starts the waiting trials as room frees up, and records each one's end."""

    folder: SweepFolder
    plan: Plan
    select: Select
    capacity: Capacity
    request: RunRequest  # each trial gets it with its point on top
    problems: dict[str, str]  # why a group has no winner; those given here are left out
    retry_failed: bool

    def __post_init__(self) -> None:
        plan, self.settings = self.plan, self.plan.settings
        self.seeds = len(plan.seeds)
        left_out = set(self.problems)
        self.total = plan.trials // len(plan.groups) * len(set(plan.groups) - left_out)
        self.trials = self.folder.trials()
        for trial in self.trials.values():
            if self.retry_failed and trial.status in FAILURES:
                trial.failures = 0
                if not trial.has_progress():  # it starts over, with the task's defaults of today
                    locks.verify()
                    trial.folder.config_file.unlink(missing_ok=True)
        numbers = (n for n in range(plan.trials) if plan.locate(n)[1] not in left_out)
        self.later = (n for n in numbers if not self.is_settled(n))  # there may be billions
        self.waiting = deque(islice(self.later, max(self.trials, default=0) + MAX_GRID))
        self.other_data = ""  # what a trial has said, once the data has changed
        self.running: list[RunningTrial] = []
        self.failed_now: list[Trial] = []
        self.next_write = 0.0
        self.winners: dict[str, results.PointScore] = {}
        self.samplers = samplers_for(plan, self.trials.values(), self.select)
        for number in self.trials:
            if number % self.seeds == 0:
                self.tell_study(number)

    def run(self, backend: Backend) -> None:
        display = Display(self.total, self.settled(), self.select)
        with stop.deferred(), stop.on_second(lambda _: backend.abort()), display:
            self.work_off(backend, display)
            if not (self.waiting or stop.requested() or self.other_data):
                best = [entry.trials[0] for entry in self.winners.values()]
                self.waiting += [trial.number for trial in best if not trial.folder.is_finished()]
                if self.waiting:
                    log.info(f"Making the final model of {len(self.waiting)} winner(s).")
                    self.capacity.share_between(len(self.waiting))
                    self.work_off(backend, display)

    def work_off(self, backend: Backend, display: Display) -> None:
        begun = self.trials.keys() & self.waiting
        found = {n for n in begun if backend.has_job(self.request_of(n))}
        self.waiting = deque(number for number in self.waiting if number not in found)
        self.running += [self.start(backend, number) for number in sorted(found)]
        unwritten = True
        while True:
            while self.may_start() and self.capacity.has_room(len(self.running)):
                number = next_trial(self.plan, self.waiting, self.trials, self.capacity.parallel)
                self.waiting.remove(number)
                self.waiting.extend(islice(self.later, 1))
                self.running.append(self.start(backend, number))
            if not self.running or (stop.requested() and backend.leave(self.running)):
                break
            if unwritten and time.monotonic() >= self.next_write:
                unwritten = False
                self.write_results()
            display.show(self.running, lambda: [] if self.plan.group_key else self.ranking())
            backend.supervise(self.running)
            locks.verify()
            if self.settings.pruner:
                self.prune()
            for each in [each for each in self.running if each.has_ended()]:
                self.running.remove(each)
                self.conclude(each, display)
                unwritten = True
        self.write_results()

    def may_start(self) -> bool:
        is_halted = stop.requested() or self.other_data or self.has_given_up()
        return bool(self.waiting) and not is_halted

    def has_given_up(self) -> bool:
        """Tell whether too many trials have failed and none completed. Each group gets a try."""
        one_round = len(self.plan.groups) * self.seeds if self.plan.group_key else 0
        enough = max(self.settings.give_up_after, one_round)
        return len(self.failed_now) >= enough and not any(
            trial.status == "completed" for trial in self.trials.values()
        )

    def settled(self) -> int:
        return sum(map(self.is_settled, self.trials))

    def is_settled(self, number: int) -> bool:
        trial = self.trials.get(number)
        if trial and trial.status in FAILURES:
            return trial.failures > self.settings.retries
        return trial is not None and trial.status in ("completed", "pruned")

    def start(self, backend: Backend, number: int) -> RunningTrial:
        index, group, seed = self.plan.locate(number)
        if number not in self.trials:
            if siblings := self.same_point(number):
                point = siblings[0].point
            else:
                point = self.plan.in_group(group, self.samplers[group].point(index))
            if seed is None:
                seed = parse_value(point.get("seed", str(self.plan.config.seed))).data()
            self.trials[number] = Trial(number, self.folder.trial_folder(number), point, seed)
        return backend.start(self.request_of(number))

    def request_of(self, number: int) -> TrialRequest:
        trial = self.trials[number]
        overrides = self.plan.overrides(trial.point, self.plan.locate(number)[2])
        run = replace(self.request, layers=[*self.request.layers, *overrides])
        run = replace(run, run_dir=trial.folder.path, cores=self.capacity.cores)
        return base.request_for(trial, run)

    def prune(self) -> None:
        for each in self.running:
            trial = each.request.trial
            study = self.samplers[trial.group(self.plan.group_key)].study
            if study and trial.status == "running" and not each.has_ended():
                curve = trial.outline(self.select.metric)
                is_news, trial.judged = curve != trial.judged, curve
                if curve and is_news and study.should_prune(curve):
                    each.end("pruned", f"behind the median {self.select.metric} at {max(curve)}")

    def conclude(self, ended: RunningTrial, display: Display) -> None:
        trial, problem = ended.request.trial, ended.conclude()
        if problem and has_other_data(problem):
            self.other_data = problem
        if isinstance(ended.request, base.FinishRequest):
            if not trial.folder.is_finished():
                group = trial.group(self.plan.group_key)
                self.problems[group] = f"trial {trial.number} has no final model: {problem}"
            return
        if trial.status == "completed":
            self.capacity.trial_mb = max(self.capacity.trial_mb, trial.peak_memory_mb or 0)
        elif trial.status in FAILURES:
            if self.is_settled(trial.number):
                self.failed_now.append(trial)
            else:
                self.waiting.appendleft(trial.number)
        self.tell_study(trial.number)
        display.ended(trial, retrying=trial.number in self.waiting)

    def same_point(self, number: int) -> list[Trial]:
        first = number - number % self.seeds
        return [self.trials[n] for n in range(first, first + self.seeds) if n in self.trials]

    def tell_study(self, number: int) -> None:
        """Give a point's mean score to Optuna, once all of its seeds have ended."""
        trials, study = self.same_point(number), self.samplers[self.plan.locate(number)[1]].study
        if study and sum(self.is_settled(trial.number) for trial in trials) == self.seeds:
            scores = [s for trial in trials if (s := trial.score(self.select.metric)) is not None]
            mean = statistics.fmean(scores) if len(scores) == self.seeds else None
            study.tell(trials[0].point, mean, trials[0].curve(self.select.metric))

    def ranking(self) -> list[results.PointScore]:
        return results.rank(self.trials.values(), self.select, self.seeds)

    def write_results(self) -> None:
        """Rewrite the result files. With thousands of trials that is slow, so it is rationed."""
        started, plan = time.monotonic(), self.plan
        keys = list(plan.in_group("", dict.fromkeys(plan.dimensions, "")))
        table = results.table(self.trials.values(), keys)
        results.write_table(self.folder.path / "results.csv", *table)
        before, self.winners = self.winners, results.winners(self.ranking(), plan.group_key)
        for group, best in self.winners.items():
            if best != before.get(group):
                results.write_best(self.folder, best, self.select, plan.group_key)
        if plan.group_key:
            rows = self.group_rows()
            results.write_table(self.folder.path / "best.csv", results.columns_of(rows), rows)
        self.next_write = time.monotonic() + (time.monotonic() - started) * 10

    def group_rows(self) -> list[dict[str, Any]]:
        plan, trials = self.plan, self.trials.values()
        return results.group_rows(plan.group_key, plan.groups, self.winners, trials, self.problems)
