"""Trying a config on one device, in a folder that is removed: one step, or a profile."""

import contextlib
import logging
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine.config import load
from engine.config.sections import Config
from engine.errors import RetryWithLessMemory
from engine.hardware import budget
from engine.runner.loading import load_when_free
from engine.runner.prepare import prepare
from engine.storage import files
from engine.storage.curves import Curves
from engine.storage.scratch import temporary_folder
from engine.task.discovery import new_task
from engine.task.supervised import SupervisedHooks
from engine.training.data.batch import Batch
from engine.training.devices import memory
from engine.training.devices.choosing import activate_device, choose_devices
from engine.training.devices.precision import tf32
from engine.training.loop import Trainer
from engine.training.run import silent_run
from engine.training.step import Stepper

log = logging.getLogger(__name__)

Report = dict[str, str]
WARM_UP_STEPS, TIMED_STEPS, TRACED_STEPS = 3, 200, 3
TIMED_SECONDS = 10.0  # after which no more steps are timed, once there are a few


class Timed(Stepper):
    """Adds up the seconds of a step's parts, and names them for torch.profiler."""

    seconds: defaultdict[str, float]

    @contextlib.contextmanager
    def timing(self, part: str) -> Iterator[None]:
        """Count the block towards a part, with the work that it has queued on the device."""
        started = time.perf_counter()
        with torch.profiler.record_function(part):
            yield
            torch.zeros((), device=self.device).item()
        self.seconds[part] += time.perf_counter() - started

    def compute_gradients(self, *arguments: Any) -> Any:
        """Time both passes. The backward pass's own time is taken off later."""
        with self.timing("passes"):
            return super().compute_gradients(*arguments)

    def _backward(self, loss: Tensor, weight: float) -> None:
        torch.zeros((), device=self.device).item()
        with self.timing("backward"):
            super()._backward(loss, weight)


@memory.explained(memory.TO_TRAIN_WITH_LESS)
def try_config(parsed: load.Parsed, profiling: bool) -> Report:
    """Load the data, and take one real step or make a profile. Returns the findings by name."""
    config = load_when_free(parsed)
    prepare(task := new_task(config))
    if not isinstance(task, SupervisedHooks):
        return {"data": "prepared", "step": "not tried: the task trains in its own way"}
    placement = choose_devices(config.hardware)
    alone = replace(placement, strategy="single")
    device = activate_device(alone, config)
    size = max(min(2, config.loader.batch_size), config.loader.batch_size // placement.devices)
    workers = config.loader.num_workers if profiling else 0
    loader = config.loader.model_copy(update={"batch_size": size, "num_workers": workers})
    task_type, config = type(task), config.model_copy(update={"loader": loader})

    def attempt(folder: Path) -> Report:
        run = replace(
            silent_run(folder, alone), device=str(device), curves=Curves(folder, profiling)
        )
        trainer = Trainer(task_type(config), run, Timed if profiling else Stepper)
        trainer.start()
        with trainer.feed.loader, tf32(config.hardware.tf32):
            found = _profile(trainer) if profiling else _first_step(trainer)
        return {"data": str(trainer.datasets), "placement": str(placement)} | found

    with _scratch(config, profiling) as folder:
        while True:
            try:
                report = attempt(folder)
                break
            except RetryWithLessMemory as retry:
                log.warning(retry)
            memory.free_unused()
    report["peak RAM"] = f"{budget.peak_memory_mb():,.0f} MiB"
    if device.type == "cuda":
        report["peak GPU memory"] = f"{torch.cuda.max_memory_reserved() // budget.MB:,} MiB"
    return report


@contextlib.contextmanager
def _scratch(config: Config, on_the_runs_disk: bool) -> Iterator[Path]:
    if not on_the_runs_disk:
        with temporary_folder() as folder:
            yield folder
        return
    with files.writing(config.output_dir):
        config.output_dir.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", ".profile.", config.output_dir) as name:
        yield Path(name)


def _first_step(trainer: Trainer) -> Report:
    batches, _ = next(trainer.feed.steps(trainer.progress.epoch, trainer.progress.step))
    started = time.perf_counter()
    trainer.stepper.step(batches)
    loss = trainer.stepper.losses.take_mean("recent")
    return {"first step": f"loss {loss:.4g} in {time.perf_counter() - started:.2f} s"}


def _profile(trainer: Trainer) -> Report:
    """Time some steps, a validation and a checkpoint, and work out their shares of an epoch."""
    stepper, feed, train = trainer.stepper, trainer.feed, trainer.config.train
    assert isinstance(stepper, Timed)
    stepper.seconds, steps = defaultdict(float), _steps(trainer)

    def take(most: int, goes_on: Callable[[], Any] = lambda: True) -> tuple[int, int]:
        """Take a few steps, and more while `goes_on`. Returns their number and their samples."""
        done = samples = 0
        while done < most and (done < WARM_UP_STEPS or goes_on()):
            with stepper.timing("loading"):
                batches = next(steps)
            with stepper.timing("step"):
                trainer.take_step(batches)
            done, samples = done + 1, samples + sum(batch.size for batch in batches)
        return done, samples

    take(1000, lambda: feed.tuner and feed.tuner.is_measuring)
    stepper.seconds, deadline = defaultdict(float), time.monotonic() + TIMED_SECONDS
    count, samples = take(TIMED_STEPS, lambda: time.monotonic() < deadline)
    with stepper.timing("validation"), trainer.ema.applied():
        trainer.evaluator.score("val")
    with stepper.timing("checkpoints"):
        trainer.saver.save(["best.pt"])
    trainer.saver.wait()
    took = dict(stepper.seconds)

    per_epoch = (feed.steps_per_epoch or count) / count
    seconds = {
        "loading": took["loading"] * per_epoch,
        "forward": (took["passes"] - took["backward"]) * per_epoch,
        "backward": took["backward"] * per_epoch,
        "optimizer": (took["step"] - took["passes"]) * per_epoch,
        "validation": took["validation"] / train.eval_every_epochs,
        "checkpoints": took["checkpoints"],
    }
    shares = {part: each / sum(seconds.values()) for part, each in seconds.items()}
    report = {"an epoch": f"{sum(seconds.values()):.3g} s, from {count} timed steps"}
    report |= {part: f"{shares[part]:.0%}, {seconds[part]:.3g} s" for part in seconds}
    report["samples a second"] = f"{samples / (took['loading'] + took['step']):,.1f}"

    with torch.profiler.profile(record_shapes=True, acc_events=True) as profiler:
        take(TRACED_STEPS)
    trace = trainer.config.output_dir / f"{time.strftime('%Y%m%d-%H%M%S')}-profile.json"
    with files.atomic_write(trace) as partial:
        profiler.export_chrome_trace(str(partial))
    report["trace"] = f"{trace}, which chrome://tracing or Perfetto opens"
    return report | {"try": " ".join(_advice(shares, trainer.config, stepper.device.type))}


def _steps(trainer: Trainer) -> Iterator[list[Batch]]:
    progress = trainer.progress
    while True:
        yield from (batches for batches, _ in trainer.feed.steps(progress.epoch, progress.step))
        progress.epoch += 1


def _advice(shares: dict[str, float], config: Config, device: str) -> Iterator[str]:
    """Yield what to try, for the largest share first."""
    hardware = config.hardware
    passes = ["a larger loader.batch_size"]
    passes += ["hardware.precision=bf16"] * (device == "cuda" and hardware.precision == "fp32")
    passes += ["hardware.compile=true"] * (not hardware.compile)
    passes += ["freezing the first layers with optim.groups"] + ["a GPU"] * (device == "cpu")
    advice = {
        "loading": "more loader.num_workers or cores, or decoding the samples once in prepare()",
        "forward and backward": ", ".join(passes),
        "optimizer": "a larger loader.batch_size or train.accumulate, or fewer trainable weights",
        "validation": "train.eval_every_epochs, or a larger loader.eval_batch_size",
        "checkpoints": "longer epochs, train.save_frozen=false, or a faster disk as output_dir",
    }
    shares = shares | {"forward and backward": shares["forward"] + shares["backward"]}
    for part in sorted(advice, key=lambda part: -shares[part]):
        if shares[part] >= 0.15:
            yield f"For {part}: {advice[part]}."
