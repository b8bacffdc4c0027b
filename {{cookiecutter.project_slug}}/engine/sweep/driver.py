"""Running a sweep's trials to the planned total, each in a process of its own."""

import logging
import statistics
import time
from collections import deque
from dataclasses import dataclass, replace
from itertools import islice

from engine.config.layers import Layer
from engine.config.syntax import parse_value
from engine.process import stop
from engine.process.request import RunRequest, SweepCheck
from engine.storage import locks, status
from engine.storage.status import FAILURES, has_other_data
from engine.sweep.backends import base
from engine.sweep.backends.base import Backend, RunningTrial, TrialRequest
from engine.sweep.backends.capacity import Capacity
from engine.sweep.display import Display
from engine.sweep.records.trials import SweepFolder, Trial
from engine.sweep.records.writing import Results
from engine.sweep.search.order import next_trial
from engine.sweep.search.plan import MAX_GRID, Plan
from engine.sweep.search.samplers import samplers_for
from engine.sweep.search.schedulers import scheduler_for

log = logging.getLogger(__name__)

SCORED = ("completed", "paused", "pruned")  # the endings that are no failure


@dataclass
class Driver:
    """Starts the waiting trials as room frees up, and records each one's end."""

    folder: SweepFolder
    plan: Plan
    checked: SweepCheck
    capacity: Capacity
    request: RunRequest  # each trial gets it with its point on top
    retry_failed: bool
    deadline: float  # by time.monotonic, after which it only finishes with what it has

    def __post_init__(self) -> None:
        plan, self.settings, self.select = self.plan, self.plan.settings, self.checked.select
        self.repeats, left_out = len(plan.repeats), self.checked.skipped
        self.total = plan.trials // len(plan.groups) * len(plan.groups - left_out.keys())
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
        self.has_started_any = False
        self.is_searching = True  # false while the winners' final models are made
        keys = list(plan.whole(0, dict.fromkeys(plan.dimensions, "")))
        self.results = Results(self.folder, self.trials, keys, dict(left_out))
        self.samplers = samplers_for(plan, self.trials.values(), self.select)
        self.schedulers = {
            group: scheduler_for(self.settings, sampler, self.select, self.checked.validates_every)
            for group, sampler in self.samplers.items()
        }
        self.unwon = plan.groups - left_out.keys()  # the groups in which no trial has completed
        for trial in self.trials.values():
            self.observe(trial)

    def run(self, backend: Backend) -> None:
        display = Display(self.total, self.settled(), self.select, self.plan.group_key)
        with stop.deferred(), stop.on_second(lambda _: backend.abort()), display:
            self.work_off(backend, display)
            if self.is_halted():
                return
            self.is_searching = False
            if not self.is_late():  # or a resume may yet promote them
                self.prune_paused()
            best = [trial for entry in self.results.winners.values() for trial in entry.trials]
            self.waiting = deque(trial.number for trial in best if not trial.folder.is_finished())
            if self.waiting:
                log.info(f"Making the final model of {len(self.waiting)} winning trial(s).")
                self.capacity.share_between(len(self.waiting))
            self.work_off(backend, display)

    def prune_paused(self) -> None:
        for trial in [trial for trial in self.trials.values() if trial.status == "paused"]:
            status.ended(trial.folder, "pruned", f"not promoted from rung {trial.pause_after}")
            trial.refresh()

    def work_off(self, backend: Backend, display: Display) -> None:
        begun = self.trials.keys() & self.waiting
        found = {n for n in begun if backend.has_job(self.request_of(n))}
        self.waiting = deque(number for number in self.waiting if number not in found)
        self.running += [self.start(backend, number) for number in sorted(found)]
        unwritten = True
        while True:
            while self.capacity.has_room(len(self.running)) and (due := self.take()) is not None:
                self.running.append(self.start(backend, due))
            if not self.running or (stop.requested() and backend.leave(self.running)):
                break
            if unwritten and self.results.is_due():
                unwritten = False
                self.results.write(self.settings.keep_checkpoints)
            display.show(self.running, self.results.ranking)
            backend.supervise(self.running)
            locks.verify()
            for each in [each for each in self.running if each.has_ended()]:
                self.running.remove(each)
                self.conclude(each, display)
                unwritten = True
            self.stop_early()
        self.results.write(self.settings.keep_checkpoints)

    def take(self) -> int | None:
        """Choose the next trial: a promoted one, a waiting one, or one so that a group is won."""
        if self.is_halted():
            return None
        is_late = self.is_searching and self.is_late()
        busy = {self.group_of(each.request.trial) for each in self.running}
        for group, scheduler in self.schedulers.items() if self.is_searching else ():
            is_idle = group not in busy and (is_late or not self.waiting)
            number = None if is_late else scheduler.promotion(is_last_call=is_idle)
            if number is None and is_idle and group in self.unwon:
                number = scheduler.leader()
            if number is not None:
                if number in self.waiting:
                    self.waiting.remove(number)
                return number
        if is_late or not self.waiting:
            return None
        number = next_trial(self.plan, self.waiting, self.trials, self.capacity.parallel)
        self.waiting.remove(number)
        self.waiting.extend(islice(self.later, int(self.is_searching)))
        return number

    def is_late(self) -> bool:
        return time.monotonic() >= self.deadline

    def is_halted(self) -> bool:
        return bool(stop.requested() or self.other_data) or self.has_given_up()

    def has_given_up(self) -> bool:
        """Tell whether too many trials have failed and none has a score. Each group gets a try."""
        one_round = len(self.plan.groups) * self.repeats if self.plan.group_key else 0
        enough = max(self.settings.give_up_after, one_round)
        return len(self.failed_now) >= enough and not any(
            trial.status in SCORED for trial in self.trials.values()
        )

    def settled(self) -> set[int]:
        return set(filter(self.is_settled, self.trials))

    def is_settled(self, number: int) -> bool:
        trial = self.trials.get(number)
        if trial and trial.status in FAILURES:
            return trial.failures > self.settings.retries
        return trial is not None and trial.status in SCORED

    def group_of(self, trial: Trial) -> str:
        return trial.group(self.plan.group_key)

    def start(self, backend: Backend, number: int) -> RunningTrial:
        index, group, seed = self.plan.locate(number)
        if number not in self.trials:
            siblings = self.same_point(number)
            point = siblings[0].point if siblings else self.samplers[group].point(index)
            point = self.plan.whole(number, point)
            if seed is None:
                seed = parse_value(point.get("seed", str(self.plan.config.seed))).data()
            self.trials[number] = Trial(number, self.folder.trial_folder(number), point, seed)
        self.schedulers[group].starting(self.trials[number])
        self.has_started_any = True
        return backend.start(self.request_of(number))

    def request_of(self, number: int) -> TrialRequest:
        trial = self.trials[number]
        overrides = self.plan.overrides(trial.point, self.plan.locate(number)[2])
        if size := self.checked.eval_batch_size:
            overrides.insert(0, Layer(f"loader.eval_batch_size={size}"))
        run = replace(self.request, layers=[*self.plan.base, *overrides], cores=self.capacity.cores)
        run = replace(run, run_dir=trial.folder.path, pause_after=trial.pause_after)
        return base.request_for(trial, run)

    def stop_early(self) -> None:
        """End the trials that their scheduler prunes, and those that the deadline cuts off."""
        for each in self.running:
            trial, group = each.request.trial, self.group_of(each.request.trial)
            if trial.status != "running":
                continue
            if why := self.schedulers[group].why_stop(trial):
                each.end("pruned", why)
            elif self.is_late() and group not in self.unwon:
                each.end("interrupted", "the sweep has ended with what it had")

    def conclude(self, ended: RunningTrial, display: Display) -> None:
        trial, problem = ended.request.trial, ended.conclude()
        if problem and has_other_data(problem):
            self.other_data = problem
        if isinstance(ended.request, base.FinishRequest):
            if not trial.folder.is_finished():
                problem = f"trial {trial.number} has no final model: {problem}"
                self.results.problems[self.group_of(trial)] = problem
            return
        if trial.status in SCORED:
            self.capacity.trial_mb = max(self.capacity.trial_mb, trial.peak_memory_mb or 0)
        elif trial.status in FAILURES:
            if self.is_settled(trial.number):
                self.failed_now.append(trial)
            else:
                self.waiting.appendleft(trial.number)
        self.observe(trial)
        display.ended(trial, retrying=trial.number in self.waiting)

    def same_point(self, number: int) -> list[Trial]:
        first = number - number % self.repeats
        return [self.trials[n] for n in range(first, first + self.repeats) if n in self.trials]

    def observe(self, trial: Trial) -> None:
        """Tell the scheduler of a trial, and Optuna of its point once all repeats have ended."""
        group, metric = self.group_of(trial), self.select.metric
        self.schedulers[group].observe(trial)
        if trial.status == "completed":
            self.unwon.discard(group)
        trials, study = self.same_point(trial.number), self.samplers[group].study
        if study and sum(self.is_settled(each.number) for each in trials) == self.repeats:
            scores = [score for each in trials if (score := each.score(metric)) is not None]
            mean = statistics.fmean(scores) if len(scores) == self.repeats else None
            study.tell(trials[0].point, mean, trials[0].curve(metric))
