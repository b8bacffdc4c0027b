import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import Subset, TensorDataset

from engine import Config, SupervisedTask
from engine.hardware import budget
from engine.storage.curves import read_rows
from engine.training.data import workers
from engine.training.data.batch import training_order
from engine.training.data.datasets import Datasets
from harness import (
    TEMPLATE,
    assert_same_run,
    like,
    record,
)

ODD = "task=odd"  # tests/fixture_tasks/odd.py
RUN = Path("run")
WAITING = ["loader.num_workers=auto", "data={wait: 0.002, train: 640}", "train.epochs=5"]


@pytest.mark.parametrize("workers", [1, 2, "auto"])
def test_the_worker_count_never_changes_a_result(cli, reference, workers):
    cli.train("toy", RUN, f"loader.num_workers={workers}")
    assert_same_run(RUN, reference)


class Given(SupervisedTask):
    build_model = loss = None

    def __init__(self, dataset):
        super().__init__(Config(task="t"))
        self.dataset = dataset

    def load_data(self):
        return {"train": self.dataset, "val": self.dataset}


def epoch(reader, number):
    tickets = training_order(reader.task.config, reader.size("train"), number)
    return [torch.cat(parts) for parts in zip(*(reader[t][:2] for t in tickets), strict=True)]


def test_order_and_augmentation_differ_by_epoch_and_sample_but_repeat():
    import random

    class Draws(list):
        def __getitem__(self, index):
            return torch.tensor([random.random(), np.random.rand(), torch.rand(1).item()]), index

    reader = Datasets(Given(Draws(range(150))))
    (draws, order), (later_draws, later_order) = epoch(reader, 0), epoch(reader, 1)
    assert sorted(order.tolist()) == list(range(150)) and not torch.equal(order, later_order)
    assert len(torch.cat([draws, later_draws]).unique()) == 2 * 150 * 3
    assert torch.equal(epoch(reader, 0)[0], draws)


@pytest.mark.parametrize("rows", [range(50, 300), range(-250, 0)])
def test_whole_batches_from_memory_equal_sample_by_sample(rows):
    whole = TensorDataset(torch.rand(300, 2), torch.arange(300))
    nested = Subset(Subset(whole, rows), range(0, 250, 2))
    fast, slow = Datasets(Given(nested)), Datasets(Given(list(nested)))
    assert (list(fast.in_memory), list(slow.in_memory)) == (["train", "val"], [])
    torch.testing.assert_close(epoch(fast, 0), epoch(slow, 0), rtol=0, atol=0)


def test_an_augment_that_is_set_on_the_instance_is_applied():
    task = Given(TensorDataset(torch.zeros(20, 2), torch.arange(20)))
    task.augment = lambda inputs, targets: (inputs + 1, targets)
    assert epoch(Datasets(task), 0)[0].eq(1).all()


def test_auto_measures_nothing_for_data_in_memory(cli):
    assert (
        "0 workers, since the data is in memory" in cli.train("starter", RUN, "train.epochs=1").err
    )


def test_auto_gives_waiting_data_more_workers_than_cores_and_remembers(cli):
    first = cli.train("toy", RUN, *WAITING, SLURM_CPUS_PER_TASK=2)
    workers = record(RUN)["resolved"]["num_workers"]
    assert workers > 2 and f"{workers} workers, measured now: a batch loads in" in first.err
    second = cli.train("toy", "second", *WAITING, "train.epochs=1", SLURM_CPUS_PER_TASK=2)
    assert f"{workers} workers, as measured earlier" in second.err


def test_a_sweeps_later_trials_take_the_first_ones_measurement(cli):
    cli.sweep(
        "toy",
        "sweep",
        "loader.num_workers=auto",
        "train.epochs=40",
        "model.hidden=4,8,16",
        "sweep.parallel=1",
    )
    logs = "".join(log.read_text() for log in Path("sweep").glob("trials/*/train.log"))
    assert logs.count("measured now") + logs.count("as measured earlier") == 3
    assert logs.count("measured now") == 1


def test_ranks_change_their_worker_count_together(cli):
    cli.train("toy", "fixed", "hardware.devices=2", "data.train=160")
    waiting = ["loader.num_workers=auto", "data={wait: 0.02, train: 160}"]
    cli.train("toy", RUN, "hardware.devices=2", *waiting)
    assert record(RUN)["resolved"]["num_workers"] > 1
    assert_same_run(RUN, Path("fixed"))


def test_each_epoch_logs_its_wait_for_data(cli):
    assert "data wait" in cli.train("toy", RUN, "data.wait=0.001").err
    assert 0 < read_rows(RUN)[-1]["time/data_wait_share"] <= 1


def test_workers_stay_inside_the_budgets():
    assert workers.worker_limit(cores=1, busy=1.0, batch_mb=1, batches=99) == (0, "the cores")
    assert workers.worker_limit(cores=2, busy=1.0, batch_mb=1, batches=99) == (2, "the cores")
    assert workers.worker_limit(cores=2, busy=0.25, batch_mb=1, batches=99) == (8, "the cores")
    too_large = max(budget.free_shm_mb(), budget.free_memory_mb())
    assert workers.worker_limit(cores=8, busy=0.1, batch_mb=too_large, batches=99)[0] == 0


PINNED = """
import contextlib
from pathlib import Path
import torch
from engine import Config, SupervisedTask
from engine.training.devices.choosing import Placement
from engine.training.run import silent_run
from engine.training.data.batch import Batch
from engine.training.data.loader import Loader

# Stands in for a GPU, so that torch's real pinning thread runs.
torch.accelerator.is_available = lambda: True
torch.accelerator.current_device_index = lambda: 0
torch.accelerator.set_device_index = lambda index: None
torch.Tensor.pin_memory = torch.Tensor.clone

class Texts(SupervisedTask):
    load_data = build_model = None
    run, task = silent_run(Path(), Placement("cpu")), property(lambda self: self)

    def __getitem__(self, indices):
        return Batch([str(row) * 2000 for row in range(64)], torch.zeros(64), 64)

for attempt in range(20):
    loader = Loader(Texts(Config(task="t")), 2, torch.device("cuda"))
    with contextlib.suppress(ZeroDivisionError), loader:
        next(loader.load(range(1000)))
        1 / (attempt % 2)  # every other one ends in an error
"""


def test_a_pinning_loader_closes_quietly_with_batches_in_flight():
    done = subprocess.run(
        [sys.executable, "-c", PINNED], cwd=TEMPLATE, capture_output=True, timeout=120
    )
    assert (done.returncode, done.stderr) == (0, b"")


def test_a_dead_worker_ends_the_run_with_advice(cli):
    done = cli.train("toy", RUN, "loader.num_workers=1", TOY_WORKER_DIES=True, status=1)
    assert "A loader worker died" in done.err and "Traceback" not in done.err
    assert record(RUN)["status"] == "failed"


def test_exhausted_shared_memory_ends_the_run_with_advice(project):
    private = ["unshare", "--map-root-user", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*private, "true"]).returncode:
        pytest.skip("a small /dev/shm needs a private mount namespace")
    command = [sys.executable, project / "train.py", "-c", project / "configs/image.yaml"]
    command += ["loader={num_workers: 1, batch_size: 1024}", "data.augment.shift=0.1"]
    script = 'mount -t tmpfs -o size=64k tmpfs /dev/shm && exec "$@"'
    done = subprocess.run(
        [*private, "sh", "-c", script, "sh", *command], capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 1 and "Shared memory ran out" in done.stderr, done.stderr


def test_data_that_cannot_be_read_in_a_fork_trains_without_workers(own):
    unforkable = """
        def samples(self, split):
            pid = os.getpid()
            return zoo.Records(split, lambda r, n: r.points[n][0] * (1 / (pid == os.getpid())))
    """
    done = own(like("Plain", unforkable))("loader.num_workers=auto")
    assert "0 workers, since the data set cannot be read in a forked process" in done.err
    assert "Total params: 51" in (RUN / "summary.txt").read_text()


def test_a_slow_first_step_does_not_mislead_the_loader(cli):
    waiting = ["loader.num_workers=auto", "data.wait=0.004", "train.epochs=1"]
    cli.train("toy", RUN, ODD, *waiting, ODD_BEHAVIOUR="cold_start")
    assert record(RUN)["resolved"]["num_workers"] > 1


UNPICKLABLE = """
    def collate(self, samples):
        x, y = torch.utils.data.default_collate(samples)
        return (x, lambda: None), y

    def forward(self, model, inputs):
        return model(inputs[0])
"""


def test_auto_takes_no_workers_for_a_batch_that_does_not_pickle(own):
    done = own(like("Plain", UNPICKLABLE))("loader.num_workers=auto")
    assert "0 workers, since a worker cannot hand over" in done.err


def test_workers_are_refused_for_a_batch_that_does_not_pickle(own):
    done = own(like("Plain", UNPICKLABLE))("loader.num_workers=1", status=2)
    assert "Set loader.num_workers to 0" in done.err


def test_workers_for_a_data_set_with_its_own_generator_get_a_warning(own):
    done = own(like("DataSetWithItsOwnGenerator"))(
        "loader={num_workers: 1, seed_generators: false}"
    )
    assert "The result may depend on loader.num_workers" in done.err


NOTING_THE_READER = """
    def augment(self, inputs, targets):
        with open("readers.txt", "a") as file:
            print(self.run.step, bool(torch.utils.data.get_worker_info()), self.heat, file=file)
        return inputs, targets
"""


def readers():
    """For each step, whether a worker made its batch, and the state that this saw."""
    rows = [line.split() for line in Path("readers.txt").read_text().splitlines()]
    return {int(step): (worker == "True", float(heat)) for step, worker, heat in rows}


def test_workers_know_each_batchs_step_and_what_a_validation_has_changed(own):
    cooling = """
    heat = 1.0

    def after_validation(self, model, metrics):
        self.heat /= 2
    """
    own(like("Plain", cooling + NOTING_THE_READER))("loader.num_workers=2")
    assert readers() == {step: (True, 1 if step < 5 else 0.5) for step in range(10)}


def test_a_task_that_changes_in_every_step_goes_on_without_workers(own):
    warming = """
    heat = 0.0

    def after_step(self, model):
        self.heat += 1
    """
    done = own(like("Plain", warming + NOTING_THE_READER))("loader.num_workers=1")
    assert done.err.count("task.heat changes in every step") == 1
    seen = readers()  # A worker may also have read ahead, with a state that was then dropped.
    assert seen == {step: (step < 3, step) for step in range(10)}
