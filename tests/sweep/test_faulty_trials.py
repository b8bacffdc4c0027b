"""One sweep whose trials misbehave in every way that the probe task knows."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from harness import alive, record, results, until

CAUSES = {
    "ok": ("completed", ""),
    "raise": ("failed", "ValueError: boom"),
    "segfault": ("failed", "SIGSEGV"),
    "exit": ("failed", "exited with status 0"),
    "sys_exit": ("failed", "sys.exit(3)"),
    "daemon": ("failed", "exited with status 0"),
    "flood": ("failed", "sweep.output_limit_mb"),
    "hang": ("timeout", "sweep.timeout"),
    "deaf": ("timeout", "sweep.timeout"),
    "hog": ("oom", "sweep.memory_limit_mb"),
    "nan": ("completed", ""),
    "thread": ("completed", ""),
}


def trial(folder, fault):
    return folder / "trials" / str(list(CAUSES).index(fault))


def helpers_alive(folder, fault):
    return any(alive(int(pid)) for pid in (trial(folder, fault) / "helpers").read_text().split())


@pytest.fixture(scope="module")
def sweep(once):
    """Its outcome, and what was seen while it was still running."""
    limits = "sweep={timeout: 4, grace_seconds: 0.5, memory_limit_mb: 1000, output_limit_mb: 5}"
    with once() as cli:
        seen = SimpleNamespace(folder=Path("sweep").absolute())
        faults = f"probe.do={','.join(CAUSES)}"
        driver = cli.start_sweep("probe", seen.folder, faults, limits, fresh=True)
        until(lambda: "trial 5 failed" in driver.err)
        seen.daemon_survived = helpers_alive(seen.folder, "daemon")
        seen.libraries = Path(f"/proc/{driver.pid}/maps").read_text()
        seen.early_rows = results(seen.folder)
        seen.result = driver.wait().result
        return seen


def test_each_fault_is_recorded_with_its_cause_and_its_memory(sweep):
    for row, (fault, (status, cause)) in zip(results(sweep.folder), CAUSES.items(), strict=True):
        assert (row["status"], record(trial(sweep.folder, fault))["status"]) == (status, status)
        assert cause in row["error"] and float(row["peak_memory_mb"]) > 100


def test_the_sound_trial_wins_with_all_its_metrics(sweep):
    assert sweep.result["best"]["point"] == {"probe.do": "ok"}
    assert results(sweep.folder)[0]["trees"] == "17.0"


def test_each_trial_ran_once_as_the_leader_of_a_new_process_group_that_sees_no_gpu(sweep):
    for folder in (trial(sweep.folder, fault) for fault in CAUSES):
        facts = json.loads((folder / "attempts").read_text())
        assert (facts["served"], facts["group"], facts["mask"]) == (1, record(folder)["pid"], "")


def test_a_trials_helpers_end_with_it(sweep):
    assert not sweep.daemon_survived and not helpers_alive(sweep.folder, "deaf")


def test_a_trials_thread_may_finish_saving(sweep):
    assert (trial(sweep.folder, "thread") / "saved").exists()


def test_the_driver_does_without_torch(sweep):
    assert "libtorch" not in sweep.libraries


def test_results_are_written_while_the_sweep_runs(sweep):
    assert sweep.early_rows[0]["status"] == "completed"


def test_a_log_shows_a_segfaults_stack_and_is_trimmed_after_a_flood(sweep):
    assert "probe.py" in (trial(sweep.folder, "segfault") / "train.log").read_text()
    assert (trial(sweep.folder, "flood") / "train.log").stat().st_size < 2**20
