import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

import holding
import slurm_cluster
from engine import InputError
from engine.slurm.queue import Queued
from engine.storage.folders import RunFolder
from engine.sweep.backends.base import TrialRequest
from engine.sweep.backends.slurm import SlurmTrial
from engine.sweep.records.trials import Trial
from harness import assert_same_run, config_of, open_gates, record, results, until
from slurm_cluster import slurm

TESTS = Path(holding.__file__).parent  # An `own` task imports the zoo from there.
ON_SLURM = ["sweep.backend=slurm", "slurm.poll_seconds=0.3"]
MID_EPOCH = "train.checkpoint_every_steps=7"  # which is then the third save


@pytest.fixture(scope="module")
def started():
    if missing := slurm_cluster.missing():
        assert "REQUIRE_SLURM" not in os.environ
        pytest.skip(f"Slurm is not installed: there is no {missing[0]}")
    with slurm_cluster.running():
        yield


@pytest.fixture
def cluster(started):
    yield
    slurm_cluster.cancel_all()


def job_of(run):
    return until(lambda: sorted(Path(run).glob("slurm/*_submitted.pkl")))[-1].name.split("_")[0]


def submissions(folder):
    return len(list(Path(folder).rglob("*_submitted.pkl")))


@pytest.fixture
def held(cli, gated):
    """Lets jobs of the toy task wait in their second epoch until they are signalled."""
    shutil.copy(holding.__file__, cli.project)
    with (cli.project / "tasks/toy.py").open("a") as file:
        file.write("\nimport holding\nholding.install()\n")


def set_time_limit(job, minutes):
    slurm("scontrol", "update", f"JobId={job}", f"TimeLimit={minutes}")


def preempt(node):
    slurm("sbatch", "-p", "urgent", "-w", node, "--exclusive", "-o", "/dev/null", "--wrap=true")


def test_a_sweep_survives_its_driver_and_records_cancelled_and_vanished_jobs(cli, cluster):
    keys = [*ON_SLURM, "probe.do=ok,hang,deaf,raise,leak", "sweep.parallel=3"]
    keys += [
        "slurm={partition: main, cpus: 2, memory_mb: 3000, minutes: 7, options: {comment: a $(b)}}"
    ]
    trials = [Path("my sweep/trials", str(number)) for number in range(5)]
    first = cli.start_sweep("probe", "my sweep", *keys, SBATCH_TIMELIMIT=30, SBATCH_JOB_NAME="x")
    ids = [job_of(trial) for trial in trials[:3]]
    os.kill(first.pid, signal.SIGINT)
    assert f"scancel {' '.join(ids)}" in first.wait(130).err and submissions("my sweep") == 3
    asked = slurm("squeue", "-h", "-j", ids[1], "-o", "%P %c %m %l %k")
    assert asked == "main 2 3000M 7:00 a $(b)"

    until(lambda: record(trials[0])["status"] == "completed")  # with no driver at all
    second = cli.start("sweep.py", "--resume", "my sweep", unattended=True)
    job_of(trials[3])
    os.kill(second.pid, signal.SIGKILL)
    assert f"trial 1 is still Slurm job {ids[1]}" in second.wait(-9).err
    third = cli.start_sweep("probe", "my sweep", *keys)
    until(lambda: "trial 2 is still" in third.err and (trials[2] / "deaf").exists())
    slurm("scancel", ids[1])
    psutil.Process(record(trials[2])["pid"]).parent().parent().kill()  # the job's own process

    third.wait()
    rows = results(Path("my sweep"))
    assert [row["status"] for row in rows] == [
        "completed",
        "interrupted",
        "failed",
        "failed",
        "completed",
    ]
    assert rows[1]["error"] == f"Slurm job {ids[1]} was cancelled" and "boom" in rows[3]["error"]
    assert f"Slurm job {ids[2]} ended as FAILED" in rows[2]["error"]
    assert record(trials[0])["command"][1].endswith("sweep.py")
    assert submissions("my sweep") == 5 and Path("my sweep/report.html").exists()
    assert third.result["best"]["run"] == str(trials[0].absolute())


def test_jobs_that_are_preempted_or_out_of_time_go_on_to_identical_weights(
    cli, cluster, held, reference
):
    """Three at once, since they mostly wait. Slurm looks at the time limits every 30 s."""
    keys = ["slurm={minutes: 20, save_seconds: 300}", "slurm.options.nodelist=one", MID_EPOCH]
    timed = cli.train("toy", "timed", "--submit", *keys, HOLD_AT_SAVE=3, HELD_FILE="held-timed")
    again = cli.run("train.py", "--resume", "timed", "--submit")
    assert again.result["job"] == timed.result["job"] and submissions("timed") == 1
    keys = [*ON_SLURM, "sweep.seeds=[0]", "slurm.options.nodelist=two", MID_EPOCH]
    sweeps = [
        cli.start_sweep(
            "toy", name, *keys, f"slurm.partition={name}", HOLD_AT_SAVE=3, HELD_FILE=f"held-{name}"
        )
        for name in ("main", "fragile")  # one requeues what it preempts, and one cancels it
    ]
    runs = [Path("timed"), Path("main/trials/0"), Path("fragile/trials/0")]
    until(Path("held-timed").exists)
    set_time_limit(timed.result["job"], 5)  # so that only its seconds to save are left
    for sweep, name in zip(sweeps, ("main", "fragile"), strict=True):
        sweep.until_held(f"held-{name}")
    preempt("two")
    until(lambda: "Stopped" in (runs[0] / "train.log").read_text())
    set_time_limit(timed.result["job"], 20)
    for sweep in sweeps:
        sweep.wait()
    until(lambda: record(runs[0])["status"] == "completed")
    for run in runs:
        assert_same_run(run, reference)
        assert record(run)["resumes"] and record(run)["exact"]
        assert "Stopped: interrupted by SIG" in (run / "train.log").read_text()
    assert "SIGUSR1" in (runs[0] / "train.log").read_text()
    assert list(map(submissions, runs)) == [1, 1, 2]


def test_a_run_on_two_nodes_is_requeued_and_gives_the_weights_of_two_local_ranks(
    cli, cluster, held
):
    keys = ["--submit", "slurm.nodes=2", MID_EPOCH]
    variables = {"GLOO_SOCKET_IFNAME": "lo", "SQUEUE_PARTITION": "urgent", "HOLD_AT_SAVE": 3}
    id = cli.train("toy", "nodes", *keys, **variables).result["job"]
    until(Path("held").exists)
    slurm("scancel", "--signal=USR1", id)
    cli.train("toy", "local", "hardware.devices=2")
    until(lambda: record(Path("nodes"))["status"] == "completed")
    assert_same_run(Path("nodes"), Path("local"))
    assert len(record(Path("nodes"))["resumes"]) == 1


def test_fsdp_on_two_nodes_gives_the_weights_of_two_local_ranks(cli, cluster):
    keys = ["hardware.strategy=fsdp", "train.epochs=1"]
    cli.train("toy", "nodes", "--submit", "slurm.nodes=2", *keys, GLOO_SOCKET_IFNAME="lo")
    cli.train("toy", "local", "hardware.devices=2", *keys)
    until(lambda: not slurm("squeue", "-h"))
    assert record(Path("nodes"))["resolved"]["strategy"] == "fsdp"
    assert_same_run(Path("nodes"), Path("local"))


def test_two_nodes_that_run_out_of_memory_are_requeued_with_smaller_batches(cli, cluster):
    keys = ["--submit", "slurm.nodes=2", "model.batch_norm=false", "train.epochs=1"]
    cli.train("toy", "nodes", *keys, GLOO_SOCKET_IFNAME="lo", TOY_SAMPLES_THAT_FIT=2)
    until(lambda: Path("nodes/run.json").exists() and record(Path("nodes")).get("metrics"), 240)
    assert record(Path("nodes"))["resolved"]["micro_batch"] == 2


FETCHES = """
class Own(zoo.Plain, SupervisedTask):
    config: Config
    def build_model(self):
        if "SLURM_JOB_ID" in os.environ:  # There is no network here.
            assert os.path.exists("downloaded")
            seen = [os.environ.get(name) for name in ("OF_THE_SHELL", "LISTED")]
            print(*seen, __import__("engine").__file__, file=open("seen", "w"))
        open("downloaded", "w").close()
        return super().build_model()
"""


def test_a_job_finds_its_weights_downloaded_and_a_listed_export_adds_to_the_environment(
    cli, cluster, own
):
    own(FETCHES)
    keys = ["--submit", "slurm.options.export=LISTED=2", "train.epochs=1"]
    variables = {"OF_THE_SHELL": 1, "SLURM_EXPORT_ENV": "NONE", "PYTHONPATH": TESTS}
    cli.train("own", "run", *keys, **variables)
    until(lambda: not slurm("squeue", "-h"))
    assert record(Path("run"))["status"] == "completed"
    of_the_shell, listed, code = Path("seen").read_text().split(maxsplit=2)
    assert (of_the_shell, listed) == ("1", "2") and Path(code).is_relative_to(Path("run").resolve())


def test_a_limit_on_queued_jobs_is_waited_out_and_a_winners_last_step_is_a_job(cli, cluster):
    """Such limits need accounting, so a script stands before the real sbatch."""
    Path("bin").mkdir()
    Path("bin/sbatch").write_text(
        '#!/bin/sh\n[ -z "$(squeue -h)" ] || { echo QOSMaxSubmitJobPerUserLimit >&2; exit 1; }\n'
        f'exec {shutil.which("sbatch")} "$@"\n'
    )
    Path("bin/sbatch").chmod(0o755)
    path = f"{Path('bin').absolute()}:{os.environ['PATH']}"
    sweep = cli.sweep("shops", "sweep", *ON_SLURM, "x=2,1", PATH=path)
    assert sweep.result["best"]["metrics"]["test/loss"] == 2 and submissions("sweep") == 3
    assert sweep.err.count("QOSMaxSubmitJobPerUserLimit") == 1


def test_what_slurm_refuses_is_shown_and_can_be_corrected(cli, cluster):
    refused = cli.train("toy", "run", "--submit", "slurm.partition=nowhere", status=2)
    assert "invalid partition" in refused.err.lower() and "Traceback" not in refused.err
    keys = ["--submit", "slurm.partition=main", "slurm.options.hold=true"]
    id = cli.run("train.py", "--resume", "run", *keys).result["job"]
    assert slurm("squeue", "-h", "-j", id, "-o", "%T") == "PENDING"
    assert f"scancel {id}" in cli.run("train.py", "--resume", "run", status=2).err
    assert record(Path("run"))["status"] == "interrupted"


def test_a_job_that_the_queue_has_forgotten_is_a_failure(monkeypatch):
    monkeypatch.setattr("engine.sweep.backends.slurm.STALE_SECONDS", 0)
    trial = Trial(0, RunFolder(Path("trial")), {}, seed=0)
    trial.save()
    running = SlurmTrial(config_of("starter"), TrialRequest(trial, run=None))
    running.adopt(Queued("7", "RUNNING", ""))
    running.observe(None)
    assert running.has_ended() and "job 7 vanished" in running.conclude()
    assert (trial.status, trial.failures) == ("failed", 1)


def test_without_slurm_nothing_runs_and_the_message_says_so(cli):
    for script, more in (("train.py", ["--submit"]), ("sweep.py", [*ON_SLURM, "seed=1,2"])):
        done = cli.run(script, "-c", cli.config("toy"), *more, status=2, PATH="/nowhere")
        assert "Slurm is not on this machine" in done.err and not os.listdir()


@pytest.mark.parametrize(
    "key", ['slurm.partition="a\\ntouch x"', "slurm.options={'a b': c}", "slurm.options.job=x"]
)
def test_text_cannot_leave_its_line_of_the_job_script(key):
    with pytest.raises(InputError, match="slurm"):
        config_of("starter", key)


def test_queued_and_requeued_jobs_run_the_saved_code(cli, cluster, gated, monkeypatch):
    monkeypatch.chdir(cli.project)  # where today's code would be the first that Python finds
    held = ["slurm.options.hold=true"]
    job = cli.train("gated", "run", "--submit", *held).result["job"]
    sweep = cli.start_sweep("gated", "sweep", "gate=1", "sweep.seeds=[0]", *ON_SLURM, *held)
    jobs = [job, job_of("sweep/trials/0")]
    gated("tasks/gated.py", "ONES = 1", "ONES = 2")
    gated("engine/slurm/job.py", "log = ", "raise SystemExit(3); log =")
    slurm("scontrol", "release", ",".join(jobs))
    until(Path("waiting-0").exists)
    gated("helper.py", "1", "2")
    slurm("scancel", "--signal=USR1", job)
    until(lambda: record(Path("run"))["status"] == "interrupted")
    open_gates(0, 1)
    until(lambda: record(Path("run"))["status"] == "completed")
    assert record(Path("run"))["metrics"] == {"val/loss": 111} and record(Path("run"))["exact"]
    assert sweep.wait().result["best"]["val/loss"] == 111


def test_a_job_that_finds_other_data_stops_the_sweep(cli, cluster, gated):
    Path("rows").mkdir()
    Path("rows/a.csv").write_text("1")
    sweep = cli.start_sweep(
        "gated", "s", "gate=0,1,2", "data.path=rows", *ON_SLURM, "sweep.parallel=1"
    )
    until(Path("waiting-0").exists)
    Path("rows/b.csv").write_text("2")
    open_gates(0, 1, 2)
    assert "The sweep's data has changed" in sweep.wait(2).err
    assert [row["status"] for row in results(Path("s"))] == ["completed", "interrupted"]


def test_halving_promotes_between_jobs_to_the_weights_of_a_straight_run(cli, cluster, reference):
    halving = "sweep={pruner: asha, first_rung: 2, reduction: 2}"
    cli.sweep("toy", "sweep", *ON_SLURM, "optim.lr=0.0001,0.02", halving)
    assert [row["status"] for row in results(Path("sweep"))] == ["pruned", "completed"]
    assert_same_run(Path("sweep/trials/1"), reference)
    assert submissions("sweep") == 3


def test_the_best_points_are_confirmed_by_jobs(cli, cluster):
    done = cli.sweep("toy", "sweep", *ON_SLURM, "optim.lr=0.0001,0.02", "sweep.confirm_seeds=1")
    fresh = [(row["confirms"], row["seed"], row["status"]) for row in results(Path("sweep"))[2:]]
    assert fresh == [("1", "1001", "completed"), ("0", "1001", "completed")]
    assert done.result["best"]["run"].endswith("trials/2") and submissions("sweep") == 4


def test_a_program_runs_as_a_job_in_the_working_folder(cli, cluster):
    Path("main.py").write_text("import sys\nprint('loss', open('data').read() + sys.argv[2])")
    Path("data").write_text("1")
    script = "script: {command: python main.py, metrics: {val/loss: 'loss (.*)'}}"
    Path("c.yaml").write_text(f"task: script\n{script}")
    done = cli.run("sweep.py", "-c", "c.yaml", *ON_SLURM, "args.x=choice(2)")
    assert done.result["best"]["val/loss"] == 12
