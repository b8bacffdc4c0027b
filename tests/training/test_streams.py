import functools
from pathlib import Path

import pytest

from harness import (
    assert_refused_before_training,
    assert_same_run,
    history,
    on_two_ranks,
    record,
    weights,
)

RUN = Path("run")
CONFIG = """\
task: stream
loader: {batch_size: 8, num_workers: 0}
train: {epochs: 2, checkpoint_every_steps: 1}
hardware: {device: cpu, threads: 1}
"""


@pytest.fixture
def start(cli):
    Path("stream.yaml").write_text(CONFIG)
    return functools.partial(cli.start, "train.py", "-c", "stream.yaml", "--run-dir", RUN)


def run(start, ranks, *keys, status=0, **environment):
    start = functools.partial(start, *keys)
    if ranks == 2:
        return on_two_ranks(start, status, **environment)
    return start(**environment).wait(status)


def numbers(pattern):
    return [int(word) for path in Path().glob(pattern) for word in path.read_text().split()]


@pytest.mark.parametrize(
    ("ranks", "workers", "data"),
    [
        (1, 2, ""),
        (1, 3, "by_worker: true"),
        (2, 2, ""),
        (2, 2, "by_worker: true"),
        (2, 0, "by_rank: true"),
        (2, 2, "by_rank: true, by_worker: true, noise: unseeded"),
    ],
)
def test_each_sample_goes_to_one_worker_of_one_rank(start, ranks, workers, data):
    metrics = run(start, ranks, f"loader.num_workers={workers}", f"data={{{data}}}").result[
        "metrics"
    ]
    assert sorted(numbers("seen-*.txt")) == sorted(2 * list(range(45)))
    assert metrics["val/count"] == metrics["val/different"] == 45
    # A single worker would read ahead of the task's after_step.
    assert record(RUN)["resolved"]["num_workers"] == (workers if "worker" in data else 0)


@pytest.mark.parametrize(
    ("ranks", "workers", "data"),
    [
        (1, 3, "by_worker: true"),
        (1, 3, "by_worker: true, state: whole, noise: own"),
        (2, 2, "by_rank: true, by_worker: true, state: whole"),
    ],
)
def test_a_resume_is_exact(start, ranks, workers, data):
    keys = [f"loader.num_workers={workers}", f"data={{{data}}}"]
    run(start, ranks, *keys)
    RUN.rename("unbroken")
    for step in (3, 7, 9):
        run(start, ranks, *keys, status=-9, STREAM_KILL_AFTER_STEP=step)
        assert "as before" in run(start, ranks, *keys, "loader.num_workers=auto").err
        assert_same_run(RUN, Path("unbroken"))
        assert record(RUN)["exact"] is True
        RUN.rename(f"killed-after-{step}")


@pytest.mark.parametrize(("state", "replays"), [("none", True), ("whole", False)])
def test_only_a_stream_without_a_state_is_replayed(start, state, replays):
    keys = [f"data={{size: 400, state: {state}}}", "train={epochs: 1, checkpoint_every_steps: 40}"]
    run(start, 1, *keys, status=-9, STREAM_KILL_AFTER_STEP=45)
    Path("reads.txt").unlink()
    run(start, 1, *keys)
    assert (200 in numbers("reads.txt")) == replays and 320 in numbers("reads.txt")
    assert record(RUN)["resolved"]["stream"]["resumes_by"] == (
        "replay" if replays else "state_dict"
    )


@pytest.mark.parametrize(
    ("data", "why"),
    [
        ("noise: unseeded", "gives other samples when it is replayed"),
        ("noise: own", "gives other samples when it is replayed"),
        ("noise: own, state: lossy", "state_dict() lacks some of its state"),
        ("state: late", "state_dict() lacks some of its state"),
    ],
)
def test_a_resume_that_cannot_be_exact_says_so(start, data, why):
    run(start, 1, f"data={{{data}}}", status=-9, STREAM_KILL_AFTER_STEP=9)
    assert why in run(start, 1, f"data={{{data}}}").err
    assert record(RUN)["exact"] is False


def test_a_stream_that_the_engine_divides_resumes_on_other_ranks_without_a_loss(start):
    run(start, 1, "train.epochs=1", status=-9, STREAM_KILL_AFTER_STEP=3)
    Path("seen-0.txt").unlink()
    run(start, 2, "train.epochs=1", "hardware.devices=2")
    assert sorted(numbers("seen-*.txt")) == list(range(16, 45))


def test_a_last_sample_joins_the_batch_before_it(start):
    run(start, 1, "data.size=17", "train.epochs=1")
    assert [len(line.split()) for line in Path("seen-0.txt").read_text().splitlines()] == [8, 9]


def test_metrics_do_not_depend_on_the_batch_size_or_the_ranks(cli, start):
    run(start, 1, "train.epochs=1")
    arguments = [
        "evaluate.py",
        RUN,
        "--split=val",
        "loader.eval_batch_size=5",
        "hardware.devices=2",
    ]
    again = on_two_ranks(functools.partial(cli.start, *arguments)).result
    assert again == pytest.approx({k: v for k, v in history(RUN)[-1].items() if "val/" in k})


def test_a_schedule_that_needs_a_length_asks_for_steps_per_epoch(start):
    done = run(start, 1, "schedule.name=cosine", status=2)
    assert_refused_before_training(done, "Set train.steps_per_epoch")


def test_a_stream_that_does_not_start_over_is_named(start):
    assert "gave no samples in pass 2" in run(start, 1, "data.one_shot=true", status=2).err


def test_an_empty_stream_is_refused(start):
    assert_refused_before_training(run(start, 1, "data.size=0", status=2), "set is empty")


def test_ranks_refuse_a_stream_whose_division_unseeded_noise_hides(start):
    done = run(start, 2, "data.noise=unseeded", status=2)
    assert "cannot tell whether it divides itself" in done.err


def test_a_stream_that_cannot_load_its_state_is_replayed(start):
    keys = ["data={by_worker: true, state: unloadable}", "loader.num_workers=2"]
    run(start, 1, *keys)
    RUN.rename("unbroken")
    run(start, 1, *keys, status=-9, STREAM_KILL_AFTER_STEP=4)
    assert "so it is replayed" in run(start, 1, *keys).err
    assert_same_run(RUN, Path("unbroken"))


def test_norm_statistics_follow_the_data_after_the_first_ranks_part_has_ended(start):
    run(start, 2, "data={by_rank: true, norm: true}")
    assert weights(RUN)["0.running_mean"][0] == pytest.approx(42 / 45)  # the last are 40 to 44
