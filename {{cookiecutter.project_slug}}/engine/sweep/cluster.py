"""Trials as Slurm jobs. Each job watches its trial as the driver would on its own machine."""

import logging
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine.config.sections import Config
from engine.errors import RunError
from engine.process import slurm, stop
from engine.process.launcher import Launcher
from engine.run import files
from engine.run.job import Job
from engine.sweep.folder import FAILURES, Trial, read_trial
from engine.sweep.local import LocalBackend

log = logging.getLogger(__name__)

STALE_SECONDS = 60  # how long NFS may go on showing a file that another host has replaced


class SlurmBackend:
    def __init__(self, config: Config) -> None:
        """Make it before reading the trials: then one without a job has its final record."""
        self.config = config
        self.earlier = slurm.live_jobs()
        self.next_poll, self.is_deaf = 0.0, False

    def name(self, trial: Trial) -> str:
        suffix = "-finish" if trial.status == "completed" else ""
        return slurm.job_name(self.config, trial.folder.path) + suffix

    def has_job(self, trial: Trial) -> bool:
        return self.name(trial) in self.earlier

    def start(self, trial: Trial, job: Job) -> "SlurmWatch":
        watch = SlurmWatch(self, trial, job)
        if id := self.earlier.pop(watch.name, None):
            log.info(f"trial {trial.number} is still Slurm job {id}.")
            watch.id = id
        else:
            watch.submit()
        if not watch.is_finishing:
            trial.status, trial.error = "running", ""
        return watch

    def supervise(self, watches: Sequence[Any]) -> None:
        time.sleep(0.1)
        if time.monotonic() < self.next_poll or stop.requested():
            return
        try:
            jobs = slurm.queue()
            for watch in watches:
                watch.observe(jobs.get(watch.id))
            self.is_deaf = False
        except RunError as error:  # a busy controller says nothing about the jobs
            if not self.is_deaf:
                log.warning(f"{error}. Still trying.")
            self.is_deaf = True
        self.next_poll = time.monotonic() + self.config.slurm.poll_seconds

    def leave(self, watches: Sequence[Any]) -> bool:
        if ids := [watch.id for watch in watches]:
            log.info(
                f"{len(ids)} Slurm job(s) go on without this driver; a resume finds them again. "
                f"To stop them too: {shlex.join(['scancel', *ids])}"
            )
        return True

    def abort(self) -> None:
        """There is nothing to wait for."""


class SlurmWatch:
    def __init__(self, backend: SlurmBackend, trial: Trial, job: Job) -> None:
        self.config, self.trial, self.job = backend.config, trial, job
        self.name, self.id = backend.name(trial), ""
        self.is_finishing, self.failures_before = trial.status == "completed", trial.failures
        self.seen, self.reason = "PENDING", ""
        self.verdict: tuple[str, str] | None = None
        self.submissions = 0
        self.ends_at: float | None = None

    def submit(self) -> None:
        trial = self.trial
        if not self.is_finishing:
            trial.save()
            trial.folder.update(status="interrupted", error="waiting for its Slurm job")
        arguments = (trial.number, self.job, self.config)
        target = f"{__name__}:{run_trial.__name__}"
        self.id = slurm.submit(self.config, self.name, trial.folder.path, target, *arguments)
        self.seen, self.submissions = "PENDING", self.submissions + 1

    def observe(self, job: slurm.Queued | None) -> None:
        self.seen, self.reason = (job.state, job.reason) if job else ("", "")
        if job and job.state not in slurm.ENDED:
            if self.verdict and job.state != "COMPLETING":
                slurm.cancel(self.id)
        elif self.was_evicted():
            self.submit()
        elif self.ends_at is None or self.has_result():
            is_stale = self.seen == "COMPLETED" and not self.has_result()
            self.ends_at = time.monotonic() + STALE_SECONDS * is_stale

    def has_result(self) -> bool:
        folder = self.trial.folder
        if self.is_finishing:
            return folder.is_finished() or self.seen == "FAILED"
        return folder.record().get("status") in ("completed", *FAILURES)

    def was_evicted(self) -> bool:
        """Not every cluster requeues what it preempts, and a warning can come too late."""
        may_go_on = not self.verdict and self.submissions <= self.config.slurm.max_requeues
        return self.seen in ("PREEMPTED", "TIMEOUT") and may_go_on and not self.has_result()

    def state(self) -> str:
        why = (
            f" ({self.reason})"
            if self.seen == "PENDING" and self.reason not in ("", "None")
            else ""
        )
        return f"job {self.id} {self.seen.lower()}{why}"

    def end(self, status: str, cause: str) -> None:
        self.verdict = self.verdict or (status, cause)  # the next look at the queue cancels it

    def has_ended(self) -> bool:
        return self.ends_at is not None and time.monotonic() >= self.ends_at

    def conclude(self) -> str:
        trial = self.trial
        status, error = self.verdict or self.cause()
        if not self.is_finishing:
            if not self.has_result():
                trial.folder.update(status=status, error=error)
            if trial.folder.status() in FAILURES:  # the job has counted it too, if it lived to
                trial.failures = self.failures_before + 1
                trial.save()
        trial.refresh()
        return trial.error or error

    def cause(self) -> tuple[str, str]:
        """For a job that left no result."""
        job = f"Slurm job {self.id}"
        if self.seen == "CANCELLED":
            return "interrupted", f"{job} was cancelled"
        if not self.seen:
            return "failed", f"{job} vanished from the queue without a result"
        status = {"OUT_OF_MEMORY": "oom", "TIMEOUT": "timeout"}.get(self.seen, "failed")
        output = self.trial.folder.path / "slurm" / f"{self.id}_0_log.out"
        return status, f"{job} ended as {self.seen}. {files.tail(output, 1)}".strip()


def run_trial(number: int, job: Job, config: Config) -> None:
    """In the job."""
    trial = read_trial(number, Path(job.run_dir or ""))
    assert trial
    grace = max(config.sweep.grace_seconds, config.slurm.seconds_to_save())
    with stop.deferred(), Launcher() as launcher:
        backend = LocalBackend(launcher, config.sweep.model_copy(update={"grace_seconds": grace}))
        watch = backend.start(trial, job)
        while not watch.has_ended():
            backend.supervise([watch])
        problem = watch.conclude()
    if trial.status == "interrupted" or (watch.is_finishing and not trial.folder.is_finished()):
        stop.check()
        raise RunError(problem)
