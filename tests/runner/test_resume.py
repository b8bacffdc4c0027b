import os
import random
import resource
import shutil
import signal
import time
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from harness import (
    FINGERPRINT_READS,
    TOY_STEPS,
    alive,
    assert_same_run,
    history,
    like,
    record,
    until,
    weights,
)

ODD = "task=odd"  # tests/fixture_tasks/odd.py
RUN = Path("run")


def start(cli, *overrides, **options):
    return cli.start("train.py", "-c", cli.config("toy"), "--run-dir", RUN, *overrides, **options)


def interrupted(cli, *overrides):
    return cli.train("toy", RUN, *overrides, TOY_SIGNAL="SIGTERM in training pass 12", status=143)


def test_kills_at_random_moments_change_nothing(cli, reference):
    rng, steps = random.Random(0), []
    for _ in range(6):
        process = start(cli, "train.checkpoint_every_steps=1", TOY_SECONDS_PER_PASS=0.02)
        until(lambda process=process: "Training in" in process.err)
        time.sleep(rng.uniform(0.1, 0.35))
        os.kill(process.pid, signal.SIGKILL)
        process.wait(-9)
        steps.append(torch.load(RUN / "last.pt")["step"] if (RUN / "last.pt").exists() else 0)
        if steps[-1] > 2 * TOY_STEPS:
            break
    cli.train("toy", RUN, "train.checkpoint_every_steps=1")
    assert_same_run(RUN, reference)
    assert record(RUN)["exact"] is True and not list(RUN.glob(".*.partial"))


@pytest.mark.parametrize(
    ("moment", "signum", "workers", "saved_step"),
    [
        ("training pass 3", signal.SIGINT, 0, 2),
        ("training pass 12", signal.SIGTERM, 2, 7),
        ("training pass 18", signal.SIGUSR1, 1, 10),  # the last step of an epoch
        ("evaluation pass 5", signal.SIGINT, 2, 10),
        ("evaluation pass 20", signal.SIGTERM, 0, 20),  # in the test pass
    ],
)
def test_a_signal_to_the_group_saves_and_says_how_to_continue(
    cli, reference, moment, signum, workers, saved_step
):
    done = cli.train(
        "toy",
        RUN,
        f"loader.num_workers={workers}",
        TOY_SIGNAL=f"{signum.name} in {moment}",
        status=128 + signum,
    )
    assert f"python train.py --resume {RUN.absolute()}" in done.err and "Traceback" not in done.err
    assert (record(RUN)["status"], torch.load(RUN / "last.pt")["step"]) == (
        "interrupted",
        saved_step,
    )
    cli.run("train.py", "--resume", RUN)
    assert_same_run(RUN, reference)


def test_a_second_signal_ends_a_stuck_run_at_once(cli, reference):
    process = start(cli, TOY_HANG_IN="training pass 12")
    until(lambda: "hanging" in process.out)
    assert "still running" in cli.run("train.py", "--resume", RUN, status=2).err
    os.kill(process.pid, signal.SIGINT)
    time.sleep(0.3)
    assert process.poll() is None
    os.kill(process.pid, signal.SIGINT)
    process.wait(130, seconds=30)
    assert record(RUN)["status"] == "interrupted"
    cli.run("train.py", "--resume", RUN)
    assert_same_run(RUN, reference)


def test_each_step_shows_once_after_a_kill_between_checkpoints(cli, reference):
    cli.train("toy", RUN, TOY_SIGNAL="SIGKILL in training pass 17", status=-9)
    assert history(RUN)[-1]["step"] > torch.load(RUN / "last.pt")["step"]
    with (RUN / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9, "tr')
    cli.run("train.py", "--resume", RUN)
    assert_same_run(RUN, reference)
    events = EventAccumulator(str(RUN / "tensorboard"), purge_orphaned_data=False).Reload()
    shown = {event.step: event.value for event in events.Scalars("train/recent_loss")}
    assert len(shown) == len(events.Scalars("train/recent_loss"))
    assert shown == pytest.approx({row["step"]: row["train/recent_loss"] for row in history(RUN)})


def test_a_kill_between_the_two_checkpoint_writes_loses_no_best(cli):
    worst_first = "select.mode=max"  # so that no later epoch writes best.pt
    cli.train("toy", "whole", worst_first)
    cli.train("toy", RUN, worst_first, TOY_SIGNAL="SIGKILL in training pass 10", status=-9)
    assert torch.load("whole/best.pt")["step"] == torch.load(RUN / "last.pt")["step"]
    (RUN / "best.pt").unlink()
    cli.run("train.py", "--resume", RUN)
    assert_same_run(RUN, Path("whole"))


def test_checkpoints_are_written_by_elapsed_time(cli, reference):
    cli.train(
        "toy",
        RUN,
        "train.checkpoint_every_seconds=1e-9",
        TOY_SIGNAL="SIGKILL in training pass 7",
        status=-9,
    )
    assert torch.load(RUN / "last.pt")["step"] == 3


def test_a_resume_reads_none_of_the_batches_that_it_skips(cli):
    interrupted(cli, "train.epochs=2")
    cli.run("train.py", "--resume", RUN, TOY_LOG_READS_TO="reads")
    probes = FINGERPRINT_READS + 4  # Two samples are read twice, to see that they repeat.
    assert len(Path("reads").read_text().split()) == probes + 70 - 2 * 16


def test_a_run_killed_before_its_first_checkpoint_starts_again(cli, reference):
    cli.train("toy", RUN, TOY_SIGNAL="SIGKILL in training pass 7", status=-9)
    assert history(RUN) and not (RUN / "last.pt").exists()
    cli.run("train.py", "--resume", RUN)
    assert_same_run(RUN, reference)


def test_a_failed_write_names_its_cause_and_spares_the_previous_checkpoint(cli):
    wide = "model.hidden=4096"
    interrupted(cli, wide)
    before = (RUN / "last.pt").read_bytes()
    process = cli.start("train.py", "--resume", RUN, TOY_SECONDS_PER_PASS=0.05)
    psutil.Process(process.pid).rlimit(resource.RLIMIT_FSIZE, (len(before) // 2,) * 2)
    process.wait(1)
    assert "last.pt: File too large" in process.err and "Traceback" not in process.err
    assert (RUN / "last.pt").read_bytes() == before and not list(RUN.glob(".*.partial"))
    cli.run("train.py", "--resume", RUN)


def test_a_full_disk_is_named():
    from engine.errors import RunError
    from engine.storage.files import writing

    with pytest.raises(RunError, match="No space left on device"), writing(Path("last.pt")):  # noqa: SIM117
        with open("/dev/full", "wb", buffering=0) as file:
            torch.save(torch.ones(10_000), file)


@pytest.mark.parametrize("damage", ["cut", "flipped", "empty", "lost"])
def test_a_damaged_checkpoint_is_named_and_the_run_is_left_as_it_was(cli, damage):
    interrupted(cli)
    path = RUN / "last.pt"
    raw = path.read_bytes()
    at = raw.index(weights(RUN, path.name)["0.weight"].numpy().tobytes())
    flipped = raw[:at] + bytes([raw[at] ^ 1]) + raw[at + 1 :]
    path.write_bytes({"cut": raw[:500], "empty": b""}.get(damage, flipped))
    if damage == "lost":
        path.unlink()
    before = history(RUN), record(RUN)
    done = cli.run("train.py", "--resume", RUN, status=2)
    assert path.name in done.err and "Traceback" not in done.err
    assert (history(RUN), record(RUN)) == before


def test_other_changes_are_refused_with_a_diff(cli):
    interrupted(cli)
    done = cli.run("train.py", "--resume", RUN, "optim.lr=0.5", "train.epochs=2", status=2)
    assert "optim.lr: 0.02 -> 0.5" in done.err and "train.epochs: 4 -> 2" in done.err
    assert "seed: 0 -> 1" in cli.train("toy", RUN, "seed=1", status=2).err
    assert "task: toy -> probe" in cli.train("probe", RUN, status=2).err


def test_the_same_command_reports_finished_work(cli, reference):
    shutil.copytree(reference, RUN)
    done = cli.train("toy", RUN)
    assert "already complete" in done.err and done.result["metrics"] == record(reference)["metrics"]
    assert record(RUN) == record(reference)


def test_changed_workers_stay_exact_and_changed_threads_do_not(cli):
    interrupted(cli)
    cli.run(
        "train.py",
        "--resume",
        RUN,
        "loader.num_workers=1",
        TOY_SIGNAL="SIGTERM in training pass 2",
        status=143,
    )
    assert record(RUN)["resumes"][0]["changes"] == {"loader.num_workers": [0, 1]}
    assert record(RUN)["exact"] is True
    assert "not exact" in cli.run("train.py", "--resume", RUN, "hardware.threads=2").err
    assert record(RUN)["exact"] is False
    assert yaml.safe_load((RUN / "config.yaml").read_text())["hardware"]["threads"] == 2


def test_a_resume_reuses_what_auto_became(cli):
    cli.train(
        "toy",
        RUN,
        "hardware.threads=auto",
        OMP_NUM_THREADS=1,
        TOY_SIGNAL="SIGTERM in training pass 3",
        status=143,
    )
    cli.run("train.py", "--resume", RUN, OMP_NUM_THREADS=2)
    assert (record(RUN)["resolved"]["threads"], record(RUN)["exact"]) == (1, True)


def test_moved_data_is_accepted_and_other_data_is_noticed(cli, reference):
    Path("data").write_text("0 1 2")
    Path("other").write_text("7 1 2")  # only the training set differs
    interrupted(cli, "data.path=data")
    Path("data").rename("moved")
    before = (RUN / "config.yaml").read_text()
    assert "other data" in cli.run("train.py", "--resume", RUN, "data.path=other", status=2).err
    assert (RUN / "config.yaml").read_text() == before
    cli.run("train.py", "--resume", RUN, "data.path=moved")
    assert_same_run(RUN, reference)
    Path("moved").write_text("7 1 2")  # Other data is scored only where it is named.
    assert "other data" in cli.run("evaluate.py", RUN, status=2).err
    Path("moved").write_text("0 1 7")
    assert "test set is other data" in cli.run("evaluate.py", RUN).err


def test_a_lost_metrics_file_leads_to_no_step_showing_twice(cli, reference):
    interrupted(cli)
    (RUN / "metrics.jsonl").unlink()
    cli.run("train.py", "--resume", RUN, TOY_SIGNAL="SIGKILL in training pass 13", status=-9)
    cli.run("train.py", "--resume", RUN)
    assert history(RUN) == [row for row in history(reference) if row["step"] > 7]


def test_more_epochs_after_an_extra_last_validation_are_not_called_exact(cli):
    cli.train("toy", RUN, "train.eval_every_epochs=3", "schedule.name=constant")
    assert "not exact" in cli.run("train.py", "--resume", RUN, "train.epochs=5").err


def test_more_epochs_at_a_rate_of_nearly_zero_are_refused(cli, reference):
    shutil.copytree(reference, RUN)
    assert "--branch" in cli.train("toy", RUN, "train.epochs=6", status=2).err
    assert record(RUN) == record(reference)


def test_more_epochs_hold_the_schedules_last_rate_and_update_the_folder(cli):
    cli.train("toy", RUN, floor := "schedule.final_factor=0.1")
    first, more = history(RUN), [floor, "train.epochs=6"]
    cli.train("toy", RUN, *more, TOY_SIGNAL="SIGTERM in training pass 3", status=143)
    assert record(RUN)["metrics"] == {}
    cli.train("toy", RUN, *more)
    later = history(RUN)[len(first) :]
    assert history(RUN)[: len(first)] == first and later[-1]["epoch"] == 6
    assert {row["train/lr"] for row in later} == {first[-1]["train/lr"]}
    assert record(RUN)["metrics"]["test/loss"] == cli.run("evaluate.py", RUN).result["test/loss"]
    cli.run("train.py", "-c", RUN / "config.yaml", "--run-dir", "again")
    assert_same_run(RUN, Path("again"))


@pytest.mark.parametrize(
    "overrides",
    [
        ["optim={name: sgd, momentum: 0.9}", "hardware.precision=bf16"],
        ["optim.name=radam", "hardware.precision=fp16"],
        ["schedule={name: plateau, patience: 1}", "select.mode=max", "train.patience=3"],
    ],
    ids=["momentum", "scaler", "plateau"],
)
def test_all_state_survives(cli, overrides):
    cli.train("toy", "whole", *overrides, "train.epochs=6")
    cli.train(
        "toy",
        RUN,
        *overrides,
        "train.epochs=6",
        TOY_SIGNAL="SIGTERM in training pass 21",
        status=143,
    )
    cli.run("train.py", "--resume", RUN)
    assert_same_run(RUN, Path("whole"))
    assert torch.load(RUN / "last.pt")["scaler"] == torch.load("whole/last.pt")["scaler"]


def test_a_killed_runs_blocked_worker_dies_and_its_lock_is_free(cli, reference):
    hangs = {"TOY_WORKER_HANGS_WITH_PID_IN": "blocked", "unattended": True}
    process = start(cli, "loader.num_workers=1", **hangs)
    worker = int(until(lambda: Path("blocked").exists() and Path("blocked").read_text()))
    os.kill(process.pid, signal.SIGKILL)
    until(lambda: not alive(worker), 10)
    cli.run("train.py", "--resume", RUN)
    assert_same_run(RUN, reference)


def test_a_resume_on_other_graphs_is_refused(own):
    shifted = """
        def samples(self, split):
            graphs = super().samples(split)
            for graph in graphs:
                graph.x += int(os.environ.get("SHIFT", 0))
            return graphs
    """
    train = own(like("GraphBatches", shifted))
    train()
    assert (
        "It differs in train inputs, val inputs" in train("train.epochs=3", SHIFT=3, status=2).err
    )
    train("train.epochs=3")


@pytest.mark.parametrize(("kind", "devices"), [("experts", 2), ("max_norm", 1)])
def test_unused_layers_and_self_changing_embeddings_resume_exactly(cli, kind, devices):
    same = [ODD, f"hardware.devices={devices}", "optim.l2=0"]
    cli.train("toy", "whole", *same, ODD_BEHAVIOUR=kind)
    cli.train(
        "toy", RUN, *same, ODD_BEHAVIOUR=kind, TOY_SIGNAL="SIGTERM in training pass 5", status=143
    )
    cli.run("train.py", "--resume", RUN, "loader.num_workers=auto", ODD_BEHAVIOUR=kind)
    assert_same_run(RUN, Path("whole"))
