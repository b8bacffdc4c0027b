"""The feed for an `IterableDataset`, in which each sample goes to one worker of one rank."""

import contextlib
import logging
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from engine.task.base import defines
from engine.training.checkpoints import checkpoint
from engine.training.data import stream_probes as probes
from engine.training.data import streams, workers
from engine.training.data.batch import Batch, batch_starts
from engine.training.data.datasets import Datasets
from engine.training.data.feeds import Feed
from engine.training.data.worker_probes import follows_the_step, why_no_workers
from engine.training.devices import ranks
from engine.training.run import TrainingRun

log = logging.getLogger(__name__)


class StreamFeed(Feed):
    """Reads a stream, and remembers each reader's place as of the last batch that was used."""

    def __init__(self, datasets: Datasets, run: TrainingRun, saved: dict[str, Any]) -> None:
        self.stream, batches = datasets.splits["train"], None
        self.is_divided = probes.divides_among_ranks(datasets, "train")
        with contextlib.suppress(TypeError):  # most streams have no length
            loader = datasets.task.config.loader
            batches = None if self.is_divided else len(batch_starts(len(self.stream), loader))
        super().__init__(datasets, run, saved, batches)
        self.length = None  # what it declares is only an estimate, for the schedule
        self.saved = saved["feed"] if "ranks" in saved.get("feed", {}) else {}
        self.workers, self.turn, self.places = 0, 0, dict[int, streams.Place]()
        self.reader: streams.Reader | None = None
        self.batches: Iterator[tuple[Batch | None, Any]] | None = None  # the rest of the pass

    def start(self, model: nn.Module) -> None:
        """Decide on the workers. With several, the batches depend on their number."""
        asked, why = self.config.loader.num_workers, ""
        self.workers = 1 if asked == "auto" else asked
        if self.workers and (problem := self._why_no_workers()):
            self.workers, why = 0, f", since {problem}"
        elif self.saved and self.workers != self.saved["workers"]:
            if max(self.workers, self.saved["workers"]) > 1:
                self.workers, why = self.saved["workers"], ", as before: its batches depend on that"
        elif self.workers > 1 and not probes.divides_among_workers(self.datasets, self.workers):
            self.workers, why = 1, ", since it does not divide itself by get_worker_info()"
        # A worker holds the stream's place, so it cannot be replaced when the task changes.
        hooks = ("train_step", "after_step", "after_validation")
        if self.workers and any(defines(self.datasets.task, hook) for hook in hooks):
            if self.workers == 1:
                self.workers, why = 0, ", since one would not see what the task's hooks change"
            else:
                why += ". They do not see what the task's hooks change"
        log.info(f"Loader: {self.workers} worker(s) for the stream{why}.")
        self.loader.workers = workers.for_evaluation(self.datasets, "val")
        if not self.config.train.steps_per_epoch:
            log.info(
                "An epoch lasts until the stream ends, since train.steps_per_epoch is not set."
            )

    def _why_no_workers(self) -> str:
        if problem := why_no_workers(self.datasets, "train"):
            return problem
        if follows_the_step(self.datasets, self.run):
            return "the batches depend on the step, which its worker cannot see"
        return ""

    def _rest_of_pass(self) -> Iterator[Batch]:
        self.reader = self.reader or self._new_reader()
        if self.batches is None:
            self.batches = self.loader.stream(self.reader, self.workers)
        while True:
            batch = self._take(self.batches)
            if self.is_divided and (total := int(ranks.all_reduce_sum(batch.size if batch else 0))):
                if ranks.all_reduce_max(batch is None)[0]:
                    if self.config.loader.drop_last:
                        return
                    # A rank whose part has ended must go on with the others. It borrows a batch
                    # that does not count, since rank 0's BatchNorm statistics are those that stay.
                    borrowed = next(filter(None, ranks.gather(batch)))
                    batch = batch or borrowed._replace(filler=True)
                batch = batch and batch._replace(global_size=total)
            if batch is None:
                return
            yield batch

    def _new_reader(self) -> streams.Reader:
        reader, places = self.datasets.reader("train", self.is_divided), dict(self.places)
        return replace(
            reader, number=self.passes, places=places, turn=self.turn, sum_up=probes.sum_up
        )

    def _take(self, batches: Iterator[tuple[Batch | None, Any]]) -> Batch | None:
        for batch, origin in batches:
            if batch is not None:
                worker, place = origin
                if not self.places:
                    checkpoint.portable(place.state, "The stream's state_dict()")
                self.places[worker], self.turn = place, (worker + 1) % max(1, self.workers)
                return batch
        return None

    def _next_pass(self) -> None:
        super()._next_pass()
        self.batches, self.turn = None, 0

    def choices(self) -> dict[str, Any]:
        """Return the conditions of an exact resume, for run.json."""
        resumes = "state_dict" if streams.has_state(self.stream) else "replay"
        facts = {"resumes_by": resumes, "divides_itself_among_ranks": self.is_divided}
        return {"num_workers": self.workers, "stream": facts}

    def _place(self) -> dict[str, Any]:
        """Return every reader's place. All ranks must call this together."""
        own = ({worker: tuple(place) for worker, place in self.places.items()}, self.turn)
        readers = ranks.gather(own) if self.is_divided else [own]
        return super()._place() | {"workers": self.workers, "ranks": readers}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Take the readers' places, and find out whether the stream will continue exactly."""
        if not self.saved:  # A branch begins a pass over other data.
            return
        readers = self.saved["ranks"]
        was_divided_alike = len(readers) == (ranks.world_size() if self.is_divided else 1)
        if was_divided_alike and max(1, self.workers) == max(1, self.saved["workers"]):
            places, self.turn = readers[ranks.rank() if self.is_divided else 0]
            self.places = {worker: streams.Place(*place) for worker, place in places.items()}
        else:
            self.run.note_inexact("The stream has other readers now, and begins its pass again")
        is_first = not self.passes and (self.config.train.steps_per_epoch or not self.run.epoch)
        verdicts = probes.try_states(self._new_reader(), self.workers)
        for worker in [worker for worker, verdict in enumerate(verdicts) if verdict == "fails"]:
            log.warning("The stream cannot load its own state, so it is replayed.")
            self.places[worker] = self.places[worker]._replace(state=None, state_at=0)
        is_lossy = any(ranks.gather("differs" in verdicts))
        if ranks.rank() == 0 and (
            why := probes.LOSSY if is_lossy else probes.why_not_exact(self.datasets, bool(is_first))
        ):
            self.run.note_inexact(why)
