"""Running a sweep's trials to the planned total, each in a process of its own."""

import logging
import statistics
import time
from collections import deque
from dataclasses import replace

from engine.config.sections import Select
from engine.config.syntax import parse_value
from engine.errors import Interrupted
from engine.process import stop, trees
from engine.process.launcher import Launcher
from engine.run.job import Job
from engine.sweep import results
from engine.sweep.capacity import Capacity
from engine.sweep.display import Display
from engine.sweep.folder import FAILURES, SweepFolder, Trial
from engine.sweep.plan import Plan
from engine.sweep.samplers import Sampler
from engine.sweep.watch import Watch

log = logging.getLogger(__name__)


class Driver:
    def __init__(
        self,
        folder: SweepFolder,
        plan: Plan,
        select: Select,
        capacity: Capacity,
        job: Job,
        retry_failed: bool,
    ) -> None:
        """Each trial's job is `job` with a point's overrides on top."""
        self.folder, self.plan, self.select = folder, plan, select
        self.capacity, self.job, self.settings = capacity, job, plan.settings
        self.seeds = len(plan.seeds)
        self.total = plan.trials
        self.trials = folder.trials()
        for trial in self.trials.values():
            if retry_failed and trial.status in FAILURES:
                trial.failures = 0
                if not trial.has_progress():  # it starts over, with the task's defaults of today
                    trial.folder.config_file.unlink(missing_ok=True)
        self.waiting = deque(n for n in range(self.total) if not self.is_settled(n))
        self.running: list[Watch] = []
        self.failed_now: list[Trial] = []
        self.next_scan = 0.0
        self.best: results.Standing | None = None
        self.study = None
        if self.settings.sampler == "tpe" or self.settings.pruner:
            from engine.sweep.study import Study  # Optuna takes a second to import

            self.study = Study(plan, select)
            for index in range(plan.points):
                self.tell_study(index)
        self.sampler = Sampler(plan, (trial.point for trial in self.trials.values()), self.study)

    def run(self, launcher: Launcher) -> None:
        display = Display(self.total, self.total - len(self.waiting), self.select)
        with stop.deferred(), stop.on_second(lambda _: launcher.kill_all()), display:
            self.write_results()
            while True:
                while self.may_start() and self.capacity.has_room(len(self.running)):
                    self.running.append(self.start(launcher, self.waiting.popleft()))
                if not self.running:
                    break
                display.show(self.running, self.standings)
                launcher.wait(0.05)
                self.supervise()
                for watch in [each for each in self.running if each.child.exit_status is not None]:
                    self.running.remove(watch)
                    self.conclude(watch)
                    display.ended(watch.trial, retrying=watch.trial.number in self.waiting)
                    self.write_results()

    def may_start(self) -> bool:
        return bool(self.waiting) and not stop.requested() and not self.has_given_up()

    def has_given_up(self) -> bool:
        return len(self.failed_now) >= self.settings.give_up_after and not any(
            trial.status == "completed" for trial in self.trials.values()
        )

    def is_settled(self, number: int) -> bool:
        trial = self.trials.get(number)
        if trial and trial.status in FAILURES:
            return trial.failures > self.settings.retries
        return trial is not None and trial.status in ("completed", "pruned")

    def start(self, launcher: Launcher, number: int) -> Watch:
        index, repeat = divmod(number, self.seeds)
        seed = self.plan.seeds[repeat]
        if number not in self.trials:
            siblings = self.trials_of(index)
            point = siblings[0].point if siblings else self.sampler.point(index)
            own_seed = (
                parse_value(point["seed"]).data() if "seed" in point else self.plan.config.seed
            )
            folder = self.folder.trial_folder(number)
            self.trials[number] = Trial(number, folder, point, own_seed if seed is None else seed)
        trial = self.trials[number]
        layers = [*self.job.layers, *self.plan.overrides(trial.point, seed)]
        job = replace(self.job, layers=layers, run_dir=trial.folder.path, cores=self.capacity.cores)
        return Watch(launcher, trial, job, self.settings)

    def supervise(self) -> None:
        live = [watch for watch in self.running if watch.child.exit_status is None]
        if signum := stop.requested():
            if any(watch.verdict is None for watch in live):
                log.info("Stopping: the trials are saving. A second signal ends them at once.")
            for watch in live:
                watch.end("interrupted", str(Interrupted(signum)), signum)
        if (started := time.monotonic()) >= self.next_scan:
            memory = trees.descendants_mb(watch.child.pid for watch in live)
            for watch in live:
                watch.descendants_mb = memory[watch.child.pid]
            # Scanning is slow on a machine with thousands of processes, so it gets a share of time.
            pause = (time.monotonic() - started) * (10 if self.settings.memory_limit_mb else 100)
            self.next_scan = started + max(0.1, pause)
        for watch in live:
            watch.measure()
            watch.enforce()
            if self.study and self.settings.pruner and watch.has_logged_more():
                curve = watch.trial.curve(self.select.metric)
                if curve and self.study.should_prune(curve):
                    watch.end("pruned", f"behind the median {self.select.metric} at {max(curve)}")

    def conclude(self, watch: Watch) -> None:
        trial = watch.trial
        watch.conclude()
        if trial.status == "completed":
            self.capacity.trial_mb = max(self.capacity.trial_mb, trial.peak_memory_mb or 0)
        elif trial.status in FAILURES:
            if self.is_settled(trial.number):
                self.failed_now.append(trial)
            else:
                self.waiting.appendleft(trial.number)
        self.tell_study(trial.number // self.seeds)

    def trials_of(self, index: int) -> list[Trial]:
        numbers = range(index * self.seeds, (index + 1) * self.seeds)
        return [self.trials[number] for number in numbers if number in self.trials]

    def tell_study(self, index: int) -> None:
        """Once all of a point's seeds have ended."""
        trials = self.trials_of(index)
        if self.study and sum(self.is_settled(trial.number) for trial in trials) == self.seeds:
            scores = [s for trial in trials if (s := trial.score(self.select.metric)) is not None]
            mean = statistics.fmean(scores) if len(scores) == self.seeds else None
            self.study.tell(trials[0].point, mean, trials[0].curve(self.select.metric))

    def standings(self) -> list[results.Standing]:
        return results.rank(self.trials.values(), self.select, self.seeds)

    def write_results(self) -> None:
        results.write_results(self.folder, self.trials.values(), list(self.plan.dimensions))
        best = next(iter(self.standings()), None)
        if best and best != self.best:
            results.write_best(self.folder, best, self.select)
        self.best = best
