"""Running a sweep's trials to the planned total, each in a process of its own."""

import logging
import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping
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
from engine.sweep.records.trials import Point, SweepFolder, Trial
from engine.sweep.records.writing import Results
from engine.sweep.search.confirming import fresh_places
from engine.sweep.search.order import next_trial
from engine.sweep.search.plan import MAX_GRID, Place, Plan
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
    meanwhile: Callable[[], None]  # is called again and again while trials run

    def __post_init__(self) -> None:
        plan, self.settings, self.select = self.plan, self.plan.settings, self.checked.select
        self.repeats, left_out = len(plan.repeats), self.checked.skipped
        self.total = plan.trials // len(plan.groups) * len(plan.groups - left_out.keys())
        self.trials = self.folder.trials()
        for trial in self.trials.values():
            if (point := plan.updated(trial.point)) != trial.point:  # The space has been widened.
                trial.point = point
                trial.save()
            if self.retry_failed and trial.status in FAILURES:
                trial.failures = 0
                if not trial.has_progress():  # it starts over, with the task's defaults of today
                    locks.verify()
                    trial.folder.config_file.unlink(missing_ok=True)
        self.placed = {plan.place_of(trial): trial for trial in self.trials.values()}
        places = (at for at in map(plan.locate, range(plan.trials)) if at.group not in left_out)
        self.later = (at for at in places if not self.is_settled(at))  # there may be billions
        self.waiting = deque(islice(self.later, len(self.trials) + MAX_GRID))
        self.confirming: list[Place] = []
        self.other_data = ""  # what a trial has said, once the data has changed
        self.running: list[RunningTrial] = []
        self.failed_now: list[Trial] = []
        self.has_started_any = False
        self.is_searching = True  # false while winners are confirmed, and their models made
        keys = list(plan.whole(plan.locate(0), dict.fromkeys(plan.dimensions, "")))
        repeats = {False: self.repeats, True: len(plan.fresh_repeats())}
        self.results = Results(self.folder, self.trials, keys, dict(left_out), repeats)
        self.samplers = samplers_for(plan, self.trials.values(), self.select)
        self.schedulers = {
            group: scheduler_for(self.settings, sampler, self.select, self.checked.validates_every)
            for group, sampler in self.samplers.items()
        }
        self.unwon = plan.groups - left_out.keys()  # the groups in which no trial has completed
        for trial in self.trials.values():
            self.observe(trial)
        self.results.idle_keys.report()

    def run(self, backend: Backend) -> None:
        display = Display(self.total, self.settled(), self.select, self.plan.group_key)
        with stop.deferred(), stop.on_second(lambda _: backend.abort()), display:
            self.work_off(backend, display)
            if self.is_halted():
                return
            self.is_searching = False
            if not self.is_late():  # or a resume may yet promote them
                self.prune_paused()
            self.confirm(backend, display)
            if self.is_halted():
                return
            best = [trial for entry in self.results.winners.values() for trial in entry.trials]
            unfinished = (trial for trial in best if not trial.folder.is_finished())
            self.waiting = deque(map(self.plan.place_of, unfinished))
            if self.waiting:
                log.info(f"Making the final model of {len(self.waiting)} winning trial(s).")
                self.capacity.share_between(len(self.waiting))
            self.work_off(backend, display)

    def confirm(self, backend: Backend, display: Display) -> None:
        """Run the best points on fresh seeds."""
        self.confirming = list(fresh_places(self.plan, self.trials.values(), self.select))
        self.total += len(self.confirming)
        display.replan(self.total, self.settled())
        self.waiting = deque(place for place in self.confirming if not self.is_settled(place))
        if self.waiting:
            log.info(f"Confirming the best points on fresh seeds, in {len(self.waiting)} trial(s).")
            self.work_off(backend, display)

    def prune_paused(self) -> None:
        for trial in [trial for trial in self.trials.values() if trial.status == "paused"]:
            status.ended(trial.folder, "pruned", f"not promoted from rung {trial.pause_after}")
            trial.refresh()

    def work_off(self, backend: Backend, display: Display) -> None:
        begun = [place for place in self.waiting if place in self.placed]
        found = dict.fromkeys(at for at in begun if backend.has_job(self.request_of(at)))
        self.waiting = deque(place for place in self.waiting if place not in found)
        self.running += [self.start(backend, place) for place in found]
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
            self.meanwhile()
            for each in [each for each in self.running if each.has_ended()]:
                self.running.remove(each)
                self.conclude(each, display)
                unwritten = True
            self.stop_early()
        self.results.write(self.settings.keep_checkpoints)

    def take(self) -> Place | None:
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
                if (place := self.plan.place_of(self.trials[number])) in self.waiting:
                    self.waiting.remove(place)
                return place
        if is_late or not self.waiting:
            return None
        parallel = self.capacity.parallel
        place = next_trial(self.plan, self.waiting, self.placed, self.point_at, parallel)
        self.waiting.remove(place)
        self.waiting.extend(islice(self.later, int(self.is_searching)))
        return place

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
        """Return the trials that count towards the total, and need not run again."""
        places = [*(place for place in self.placed if not place.is_fresh), *self.confirming]
        return {self.placed[place].number for place in places if self.is_settled(place)}

    def is_settled(self, place: Place) -> bool:
        trial = self.placed.get(place)
        if trial and trial.status in FAILURES:
            return trial.failures > self.settings.retries
        return trial is not None and trial.status in SCORED

    def is_base(self, place: Place) -> bool:
        return place.position == 0 and self.plan.own_point is not None

    def group_of(self, trial: Trial) -> str:
        return trial.group(self.plan.group_key)

    def point_at(self, place: Place) -> Point:
        return self.plan.whole(place, self.samplers[place.group].point(place.position))

    def start(self, backend: Backend, place: Place) -> RunningTrial:
        trial, scheduler = self.placed.get(place) or self.add(place), self.schedulers[place.group]
        if place.is_fresh or self.is_base(place):
            scheduler.spared.add(trial.number)
        self.has_started_any = True
        return backend.start(self.request_of(place, scheduler.starting(trial)))

    def add(self, place: Place) -> Trial:
        number = self.plan.new_number(place, self.trials)
        point, seed = self.point_at(place), place.seed
        if seed is None:
            seed = parse_value(point.get("seed", str(self.plan.config.seed))).data()
        trial = Trial(number, self.folder.trial_folder(number), point, seed, index=place.position)
        if place.is_fresh:
            trial.confirms = self.searched(place)[0].number
        self.trials[number] = self.placed[place] = trial
        return trial

    def request_of(self, place: Place, rungs: Mapping[int, float | None] = {}) -> TrialRequest:
        trial = self.placed[place]
        overrides = self.plan.overrides(trial.point, place.seed)
        if size := self.checked.eval_batch_size:
            overrides.insert(0, Layer(f"loader.eval_batch_size={size}"))
        run = replace(self.request, layers=[*self.plan.base, *overrides], cores=self.capacity.cores)
        return base.request_for(trial, replace(run, run_dir=trial.folder.path, rungs=dict(rungs)))

    def stop_early(self) -> None:
        """End the trials that their scheduler prunes, and those that the deadline cuts off."""
        for each in self.running if self.is_searching else ():
            trial, group = each.request.trial, self.group_of(each.request.trial)
            if trial.status != "running":
                continue
            scheduler = self.schedulers[group]
            if (why := scheduler.why_stop(trial)) and trial.number not in scheduler.spared:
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
        place = self.plan.place_of(trial)
        if trial.status in SCORED:
            self.capacity.trial_mb = max(self.capacity.trial_mb, trial.peak_memory_mb or 0)
        elif trial.status in FAILURES:
            if self.is_settled(place):
                self.failed_now.append(trial)
            else:
                self.waiting.appendleft(place)
        self.observe(trial)
        display.ended(trial, retrying=trial.status in FAILURES and not self.is_settled(place))
        self.results.idle_keys.report()

    def searched(self, place: Place) -> list[Trial]:
        """Return the search's trials of a place's point."""
        places = (Place(place.position, place.group, *each) for each in self.plan.repeats)
        return [self.placed[each] for each in places if each in self.placed]

    def observe(self, trial: Trial) -> None:
        """Tell the scheduler of a trial, and Optuna of its point once all repeats have ended."""
        place, metric = self.plan.place_of(trial), self.select.metric
        if trial.status == "completed":
            # The config's own values complete however poor they are, while better ones are paused.
            if not (self.is_base(place) and self.settings.pruner == "asha"):
                self.unwon.discard(place.group)
            self.results.idle_keys.observe(trial)
        if place.is_fresh:
            return
        self.schedulers[place.group].observe(trial)
        if study := self.samplers[place.group].study:
            ended = [t for t in self.searched(place) if self.is_settled(self.plan.place_of(t))]
            if len(ended) == self.repeats:
                scores = [score for each in ended if (score := each.score(metric)) is not None]
                mean = statistics.fmean(scores) if len(scores) == self.repeats else None
                study.tell(ended[0].point, mean, ended[0].curve(metric))
