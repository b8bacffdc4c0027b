"""Trials as Slurm jobs. Each job watches its trial as the driver would on its own machine."""

import logging
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine.config.sections import Config
from engine.errors import InputError, RunError
from engine.process import slurm, slurm_job, slurm_queue, stop
from engine.process.launcher import Launcher
from engine.process.slurm_queue import Queued
from engine.run import files
from engine.run.job import Job
from engine.sweep.folder import FAILURES, Trial, read_trial
from engine.sweep.local import LocalBackend

log = logging.getLogger(__name__)

STALE_SECONDS = 60  # how long NFS may go on showing a file that another host has replaced
MAX_REFUSALS = 10  # in a row, while none of our jobs is in the queue
_DEATHS = ("FAILED", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY")


class SlurmBackend:
    def __init__(self, config: Config) -> None:
        """Make it before reading the trials: then one without a live job has its final record."""
        self.config = config
        self.earlier = slurm_queue.jobs()
        self.next_poll, self.complaint = 0.0, ""
        self.refusals = MAX_REFUSALS  # until a job has been accepted, a refusal is a mistake
        self.is_refused = False

    def has_job(self, trial: Trial) -> bool:
        """Also one that died unseen: that has yet to be recorded."""
        if not (job := self.earlier.get(_name(self.config, trial))):
            return False
        return job.is_live() or (job.state in _DEATHS and trial.status == "interrupted")

    def start(self, trial: Trial, job: Job) -> "SlurmWatch":
        watch = SlurmWatch(self.config, trial, job)
        if self.has_job(trial):
            watch.adopt(self.earlier[watch.name])
            self.refusals = 0
        elif not self.is_refused:
            self.submit(watch, alone=self.refusals >= MAX_REFUSALS)
        self.earlier.pop(watch.name, None)
        if not watch.is_finishing:
            trial.status, trial.error = "running", ""
        return watch

    def submit(self, watch: "SlurmWatch", alone: bool) -> None:
        """A limit on queued jobs, or a busy controller, is waited out."""
        try:
            watch.submit()
            self.refusals, self.is_refused = 0, False
        except InputError as error:
            self.refusals, self.is_refused = self.refusals + 1 if alone else 0, True
            if self.refusals > MAX_REFUSALS:
                resume = ["python", "sweep.py", "--resume", str(watch.job.sweep_dir)]
                raise InputError(f"{error}\nAdd any new keys to: {shlex.join(resume)}") from None
            self.complain(str(error))

    def supervise(self, watches: Sequence[Any]) -> None:
        time.sleep(0.1)
        if time.monotonic() < self.next_poll or stop.requested():
            return
        try:
            jobs = slurm_queue.jobs()
            for watch in watches:
                watch.observe(jobs.get(watch.name))
            self.is_refused = False
            for watch in watches:
                if not watch.id and not watch.has_ended() and not self.is_refused:
                    self.submit(watch, alone=not any(each.id for each in watches))
        except RunError as error:  # a busy controller says nothing about the jobs
            self.complain(str(error))
        self.next_poll = time.monotonic() + self.config.slurm.poll_seconds

    def complain(self, message: str) -> None:
        if message != self.complaint:
            log.warning(f"{message}\nStill trying.")
        self.complaint = message

    def leave(self, watches: Sequence[Any]) -> bool:
        if ids := [watch.id for watch in watches if watch.id]:
            log.info(
                f"{len(ids)} Slurm job(s) go on without this driver; a resume finds them again. "
                f"To stop them too: {shlex.join(['scancel', *ids])}"
            )
        return True

    def abort(self) -> None:
        """There is nothing to wait for."""


def _name(config: Config, trial: Trial) -> str:
    suffix = "-finish" if trial.status == "completed" else ""
    return slurm_queue.job_name(config.task, trial.folder.path) + suffix


class SlurmWatch:
    def __init__(self, config: Config, trial: Trial, job: Job) -> None:
        self.config, self.trial, self.job = config, trial, job
        self.name, self.id = _name(config, trial), ""  # no id while it waits to be submitted
        self.is_finishing = trial.status == "completed"
        self.failures_if_it_fails = trial.failures + 1
        self.seen: Queued | None = None
        self.verdict: tuple[str, str] | None = None
        self.evictions = {"PREEMPTED", "TIMEOUT"}  # not every cluster requeues those
        self.submissions = 0
        self.ends_at: float | None = None

    def adopt(self, job: Queued) -> None:
        log.info(f"trial {self.trial.number} is still Slurm job {job.id}.")
        self.id, self.seen = job.id, job
        if self.trial.status in FAILURES:  # it has counted itself
            self.failures_if_it_fails -= 1
        if job.state == "COMPLETING":  # cancelled just before this resume, which asks for it again
            self.evictions.add("CANCELLED")

    def submit(self) -> None:
        trial = self.trial
        if not self.is_finishing:
            trial.save()
            trial.folder.update(status="interrupted", error=slurm.WAITING)
        arguments = (trial.number, self.job, self.config)
        target = f"{__name__}:{run_trial.__name__}"
        self.id = slurm.submit(self.config, self.name, trial.folder.path, target, *arguments)
        self.seen, self.submissions = Queued(self.id, "PENDING", ""), self.submissions + 1

    def observe(self, job: Queued | None) -> None:
        if not self.id:
            if not (job and job.is_live()):
                return
            self.id = job.id  # an sbatch that timed out has submitted it after all
        self.seen = job
        if job and job.is_live():
            if self.verdict and job.state != "COMPLETING":
                slurm_queue.ask("scancel", self.id)
        elif job and job.state in self.evictions and self.may_go_on():
            self.id, self.evictions = "", self.evictions - {"CANCELLED"}
        elif self.ends_at is None or self.has_result():
            is_stale = (not job or job.state == "COMPLETED") and not self.has_result()
            self.ends_at = time.monotonic() + (STALE_SECONDS if is_stale else 0)

    def has_result(self) -> bool:
        folder = self.trial.folder
        if self.is_finishing:
            return folder.is_finished()
        return folder.record().get("status") in ("completed", *FAILURES)

    def may_go_on(self) -> bool:
        has_tries = self.submissions <= self.config.slurm.max_requeues
        return has_tries and not self.verdict and not self.has_result()

    def state(self) -> str:
        if not (self.id and self.seen):
            return "waiting for Slurm"
        has_reason = self.seen.state == "PENDING" and self.seen.reason not in ("", "None")
        reason = f" ({self.seen.reason})" if has_reason else ""
        return f"job {self.id} {self.seen.state.lower()}{reason}"

    def end(self, status: str, cause: str) -> None:
        self.verdict = self.verdict or (status, cause)  # the next look at the queue cancels it
        if not self.id:
            self.ends_at = 0.0

    def has_ended(self) -> bool:
        return self.ends_at is not None and time.monotonic() >= self.ends_at

    def conclude(self) -> str:
        trial = self.trial
        status, error = self.verdict or self.cause()
        if not self.is_finishing:
            if not self.has_result():
                trial.folder.update(status=status, error=error)
            if trial.folder.status() in FAILURES:  # the job has counted it too, if it lived to
                trial.failures = self.failures_if_it_fails
                trial.save()
        trial.refresh()
        return trial.error or error

    def cause(self) -> tuple[str, str]:
        """For a job that left no result."""
        job = f"Slurm job {self.id}"
        if not self.seen:
            return "failed", f"{job} vanished from the queue without a result"
        if self.seen.state == "CANCELLED":
            return "interrupted", f"{job} was cancelled"
        status = {"OUT_OF_MEMORY": "oom", "TIMEOUT": "timeout"}.get(self.seen.state, "failed")
        last_words = files.tail(slurm.output_of(self.trial.folder.path, self.id), 1)
        return status, f"{job} ended as {self.seen.state}. {last_words}".strip()


def run_trial(number: int, job: Job, config: Config) -> None:
    """In the job."""
    trial = read_trial(number, Path(job.run_dir or ""))
    assert trial
    grace = max(config.sweep.grace_seconds, config.slurm.seconds_to_save())
    with stop.deferred(), Launcher() as launcher:
        backend = LocalBackend(launcher, config.sweep.model_copy(update={"grace_seconds": grace}))
        watch = backend.start(trial, slurm_job.on_this_node(job, config))
        while not watch.has_ended():
            backend.supervise([watch])
        problem = watch.conclude()
    if trial.status == "interrupted" or (watch.is_finishing and not trial.folder.is_finished()):
        stop.check()
        raise RunError(problem)
