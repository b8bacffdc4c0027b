"""Trials as Slurm jobs. Each job holds its trial to the limits, as a local driver would."""

import logging
import shlex
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine.config.sections import Config
from engine.errors import InputError, RunError
from engine.process import entry_points, stop
from engine.process.launcher import Launcher
from engine.process.request import RunRequest
from engine.slurm import queue, submit
from engine.slurm.job import on_this_node
from engine.slurm.queue import Queued
from engine.storage import files, status
from engine.sweep.backends.base import TrialRequest, request_for
from engine.sweep.backends.local import LocalBackend
from engine.sweep.records.trials import read_trial

log = logging.getLogger(__name__)

STALE_SECONDS = 60  # how long NFS may go on showing a file that another host has replaced
MAX_REFUSALS = 10  # in a row, while none of our jobs is in the queue
_DEATHS = ("FAILED", "NODE_FAIL", "BOOT_FAIL", "OUT_OF_MEMORY")


class SlurmBackend:
    def __init__(self, config: Config, code: Path) -> None:
        """Read the queue. Read the trials later, so that one with no job has its final record."""
        self.config, self.code = config, code
        self.earlier = queue.jobs()
        self.next_poll, self.complaint = 0.0, ""
        self.refusals = MAX_REFUSALS  # until a job has been accepted, a refusal is a mistake
        self.is_refused = False

    def has_job(self, request: TrialRequest) -> bool:
        """Tell whether it has a live job, or one that died and has yet to be recorded."""
        if not (job := self.earlier.get(_name(self.config, request))):
            return False
        return job.is_live() or (job.state in _DEATHS and request.trial.status == "interrupted")

    def start(self, request: TrialRequest) -> "SlurmTrial":
        started = SlurmTrial(self.config, request)
        if self.has_job(request):
            started.adopt(self.earlier[started.name])
            self.refusals = 0
        request.begin()
        if not started.id and not self.is_refused:
            self.submit(started, alone=self.refusals >= MAX_REFUSALS)
        self.earlier.pop(started.name, None)
        return started

    def submit(self, trial: "SlurmTrial", alone: bool) -> None:
        """Submit a trial. If a queue limit or a busy controller refuses it, it is tried later."""
        try:
            trial.submit(self.code)
            self.refusals, self.is_refused = 0, False
        except InputError as error:
            self.refusals, self.is_refused = self.refusals + 1 if alone else 0, True
            if self.refusals > MAX_REFUSALS:
                resume = ["python", "sweep.py", "--resume", str(trial.request.run.sweep_dir)]
                raise InputError(f"{error}\nAdd any new keys to: {shlex.join(resume)}") from None
            self.complain(str(error))

    def supervise(self, running: Sequence[Any]) -> None:
        time.sleep(0.1)
        if time.monotonic() < self.next_poll or stop.requested():
            return
        try:
            jobs = queue.jobs()
            for each in running:
                each.observe(jobs.get(each.name))
            self.is_refused = False
            for each in running:
                if not each.id and not each.has_ended() and not self.is_refused:
                    self.submit(each, alone=not any(other.id for other in running))
        except RunError as error:  # a busy controller says nothing about the jobs
            self.complain(str(error))
        self.next_poll = time.monotonic() + self.config.slurm.poll_seconds

    def complain(self, message: str) -> None:
        if message != self.complaint:
            log.warning(f"{message}\nStill trying.")
        self.complaint = message

    def leave(self, running: Sequence[Any]) -> bool:
        if ids := [each.id for each in running if each.id]:
            log.info(
                f"{len(ids)} Slurm job(s) go on without this driver; a resume finds them again. "
                f"To stop them too: {shlex.join(['scancel', *ids])}"
            )
        return True

    def abort(self) -> None:
        """Do nothing, since the jobs go on without the driver."""


def _name(config: Config, request: TrialRequest) -> str:
    return queue.job_name(config.task, request.trial.folder.path) + request.job_suffix


class SlurmTrial:
    def __init__(self, config: Config, request: TrialRequest) -> None:
        self.config, self.request, self.trial = config, request, request.trial
        self.name, self.id = _name(config, request), ""  # no id while it waits to be submitted
        self.seen: Queued | None = None
        self.verdict: tuple[str, str] | None = None
        self.evictions = {"PREEMPTED", "TIMEOUT"}  # not every cluster requeues those
        self.submissions = 0
        self.ends_at: float | None = None

    def adopt(self, job: Queued) -> None:
        log.info(f"trial {self.trial.number} is still Slurm job {job.id}.")
        self.id, self.seen = job.id, job
        if self.trial.status in status.FAILURES:  # it has counted itself
            self.request.failures_if_it_fails -= 1
        if job.state == "COMPLETING":  # cancelled just before this resume, which asks for it again
            self.evictions.add("CANCELLED")

    def submit(self, code: Path) -> None:
        status.queued(folder := self.trial.folder)
        call = (entry_points.SUBMITTED_TRIAL, self.trial.number, self.request.run, self.config)
        self.id = submit.submit(self.config, self.name, folder.path, code, *call)
        self.seen, self.submissions = Queued(self.id, "PENDING", ""), self.submissions + 1

    def observe(self, job: Queued | None) -> None:
        if not self.id:
            if not (job and job.is_live()):
                return
            self.id = job.id  # an sbatch that timed out has submitted it after all
        self.seen = job
        if job and job.is_live():
            if self.verdict and job.state != "COMPLETING":
                queue.ask("scancel", self.id)
        elif job and job.state in self.evictions and self.may_go_on():
            self.id, self.evictions = "", self.evictions - {"CANCELLED"}
        elif self.ends_at is None or self.request.has_result():
            is_stale = (not job or job.state == "COMPLETED") and not self.request.has_result()
            self.ends_at = time.monotonic() + (STALE_SECONDS if is_stale else 0)

    def may_go_on(self) -> bool:
        has_tries = self.submissions <= self.config.slurm.max_requeues
        return has_tries and not self.verdict and not self.request.has_result()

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

    def conclude(self) -> str | None:
        outcome: tuple[str, str | None] = self.verdict or self.cause()
        if self.request.has_result():
            outcome = self.trial.folder.record()["status"], self.trial.folder.record()["error"]
        self.request.end(*outcome)
        return outcome[1]

    def cause(self) -> tuple[str, str]:
        """Return the status and the error for a job that left no result."""
        job = f"Slurm job {self.id}"
        if not self.seen:
            return "failed", f"{job} vanished from the queue without a result"
        if self.seen.state == "CANCELLED":
            return "interrupted", f"{job} was cancelled"
        ending = {"OUT_OF_MEMORY": "oom", "TIMEOUT": "timeout"}.get(self.seen.state, "failed")
        last_words = files.tail(submit.output_of(self.trial.folder.path, self.id), 1)
        return ending, f"{job} ended as {self.seen.state}. {last_words}".strip()


def run_trial(number: int, run: RunRequest, config: Config) -> None:
    """Run one request inside its job, held to its limits as by a local back end."""
    trial = read_trial(number, Path(run.run_dir or ""))
    assert trial
    request = request_for(trial, on_this_node(run, config.slurm.gpus, config.hardware.device))
    grace = max(config.sweep.grace_seconds, config.slurm.seconds_to_save())
    with stop.deferred(), Launcher() as launcher:
        backend = LocalBackend(launcher, config.sweep.model_copy(update={"grace_seconds": grace}))
        running = backend.start(request)
        while not running.has_ended():
            backend.supervise([running])
        problem = running.conclude()
    if not request.has_result():
        stop.check()
        raise RunError(problem)
