"""`train.branch_from`: making another run's state into the one that this run resumes from."""

import contextlib
import logging
import math
import shutil
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from engine.config import changes, load, secrets
from engine.config.sections import Config
from engine.errors import InputError, listed
from engine.storage import parents
from engine.storage.curves import read_rows
from engine.storage.folders import RunFolder
from engine.training.checkpoints import checkpoint, migrations
from engine.training.data import fingerprint
from engine.training.data.datasets import Datasets
from engine.training.devices import ranks
from engine.training.run import TrainingRun

log = logging.getLogger(__name__)

PINNED = ".parent.partial"  # It holds a single run's copy, until that has a last.pt of its own.
_LABELS = ("tracking.", "sweep.", "slurm.", "output_dir", "format_version", "train.branch_from")
_OF_THE_SCORE = "select.*", "train.ema*", "hardware.eval_precision"
_OF_THE_BATCHES = "loader.batch_size", "loader.drop_last", "train.accumulate", "train.steps_per*"


class Branch:
    """Holds the parent's state, and knows what this run does differently."""

    def __init__(self, config: Config, run: TrainingRun) -> None:
        assert config.train.branch_from
        self.config, self.run, self.source = config, run, config.train.branch_from
        if sweep_dir := run.placement.sweep_dir:
            self.folder = parents.in_sweep(self.source, sweep_dir)
        else:
            self.folder = run.dir / PINNED
            if ranks.rank() == 0:
                parents.pin(parents.state_file(self.source), self.folder)
            ranks.barrier()
        parent = load.parse(parents.config_layers(self.folder))
        if parent.engine.task != config.task:
            raise InputError(
                f"{self.source} is of the {parent.engine.task} task, not {config.task}."
            )
        self.parent = parent.resolve(type(config))
        self.changes = {
            key: pair
            for key, pair in changes.diff(self.parent, config).items()
            if not key.startswith(_LABELS)
        }
        self.own_keys = [k for k in self.changes if k.partition(".")[0] not in Config.model_fields]
        self.best_file: Path | None = None  # the parent's, if that is this run's best so far
        # After these, the optimizers' settings are those that they have just been built with.
        self.has_new_rates = self._has_changed("optim.*", "schedule.*", "train.epochs")
        self.has_new_rates |= bool(self.own_keys) or self._has_changed(*_OF_THE_BATCHES)

    def _has_changed(self, *patterns: str) -> bool:
        return any(fnmatchcase(key, pattern) for key in self.changes for pattern in patterns)

    def state_for(self, datasets: Datasets, data: fingerprint.Fingerprint) -> dict[str, Any]:
        """Return the parent's state as this run's last.pt would have it."""
        saved = checkpoint.load(self.folder / "last.pt", mapped=True)
        if "optimizer" not in saved:
            raise InputError(f"{self.source} holds only a model. Use it as train.init_from.")
        loader, train = self.parent.loader, self.parent.train
        batches = datasets.batches_in_a_pass(loader)
        saved = migrations.of_last(saved, self.folder, batches, train.accumulate)
        self._check_length(saved)
        self.rows = read_rows(self.folder)[: saved["curve_rows"]]
        self.step, self.epoch = saved["step"], saved["epoch"]

        other = fingerprint.differing(data, saved["data"])
        self.has_other_data = any(not part.startswith("test") for part in other)
        if self.has_other_data:
            log.warning(
                f"This is other data than the parent's. It differs in {listed(other)}. Its classes "
                "or tokens must keep their numbers, and its val and test sets must hold nothing "
                "that the parent has trained on."
            )
            passes = saved["feed"]["passes"] + 1 if train.steps_per_epoch else saved["epoch"]
            saved |= {"feed": {"passes": passes, "taken": 0}, "info": datasets.task.info}
        elif "loader.batch_size" in self.changes and not datasets.source:
            taken, size = saved["feed"]["taken"], self.config.loader.batch_size
            # The batch in which the parent's next sample lies is taken whole.
            is_over = batches and taken >= batches
            taken = datasets.batches_in_a_pass() if is_over else taken * loader.batch_size // size
            saved["feed"]["taken"] = taken
        if other:
            saved["best_test"] = {}
        self._inherit_best(saved)
        if saved["optimizers_as_built"] is None and "optim.name" in self.changes:
            saved["optimizers_as_built"] = {}  # The file does not tell, so the config does.
        saved["has_new_rates"] = self.has_new_rates or self.has_other_data
        return saved | {"data": data, "first_epoch": self.epoch, "uses_total_steps": False}

    def _check_length(self, saved: dict[str, Any]) -> None:
        train, epoch = self.config.train, saved["epoch"]
        is_within = saved["losses"].get("epoch") is not None
        must_train = is_within or bool(self.changes or self.run.placement.sweep_dir)
        if train.epochs < epoch + must_train:
            raise InputError(
                f"{self.source} has finished {epoch} epoch(s), and train.epochs is {train.epochs}, "
                "which counts those too. Raise it, or branch from an earlier state-N.pt."
            )
        if bool(train.steps_per_epoch) != bool(self.parent.train.steps_per_epoch):
            raise InputError("A branch can change train.steps_per_epoch, but not from or to null.")

    def _inherit_best(self, saved: dict[str, Any]) -> None:
        """Keep the parent's best model so far, if its score means the same here."""
        select, best = self.config.select, saved["best"]
        patience = self.config.train.patience or math.inf
        if self.changes and saved["validations_since_best"] >= patience:
            saved["validations_since_best"] = 0  # Or it would stop at once, as the parent has.
        own_keys = set(self.own_keys) - {"data.path"}
        if self.has_other_data or own_keys or self._has_changed(*_OF_THE_SCORE):
            saved |= {"best": {}, "best_test": {}, "validations_since_best": 0}
            saved["parents_score"] = None
            return
        is_trial = self.run.placement.sweep_dir  # It must be ranked by what it has trained itself.
        with contextlib.suppress(InputError):  # It has none, or that is damaged.
            path = self.folder / "best.pt"
            if not is_trial and checkpoint.load(path, mapped=True)["step"] == best.get("step"):
                self.best_file = path
        if best and (is_trial or not self.best_file and best["step"] != saved["step"]):
            saved |= {"best": {}, "best_test": {}}
            score = best["metrics"].get(select.metric, math.nan)
            if select.improves(score, saved["parents_score"]):
                saved["parents_score"] = score

    def step_offset(self, saved: dict[str, Any], steps_per_epoch: int | None) -> int:
        """Return how many more steps the parent has taken than this run would have by now."""
        total = (steps_per_epoch or 0) * self.parent.train.epochs + saved["step_offset"]
        is_same = total == saved["total_steps"] and not self._has_changed(*_OF_THE_BATCHES)
        if not steps_per_epoch or (is_same and not self.has_other_data):
            return int(saved["step_offset"])
        if fixed := self.parent.train.steps_per_epoch:
            into_epoch = min(steps_per_epoch, self.step - saved["step_offset"] - self.epoch * fixed)
        else:
            taken = saved["feed"]["taken"] if saved["feed"]["passes"] == self.epoch else 0
            into_epoch = math.ceil(taken / self.config.train.accumulate)
        return int(self.step - self.epoch * steps_per_epoch - into_epoch)

    def announce(self) -> None:
        """Log and record where the branch leaves its parent, and with what changes."""
        source, masked = self.source, secrets.masked(self.changes)
        state = source if source.suffix == ".pt" else source / "last.pt"
        told = ", ".join(f"{key} {old} -> {new}" for key, (old, new) in masked.items())
        log.info(f"Branching from {state} after step {self.step}. Changed: {told or 'no key'}.")
        # For each curve, this is the last row that has it, from which a plot of the branch starts.
        last_rows = {name: number for number, row in enumerate(self.rows) for name in row}
        rows = [self.rows[number] for number in sorted(set(last_rows.values()))]
        parent = {"run": str(state.parent), "id": RunFolder(self.folder).record().get("id")}
        parent |= {"state": state.name, "step": self.step, "epoch": self.epoch}
        self.run.note_parent(parent | {"changes": masked, "last_rows": rows})

    def release(self) -> None:
        """Remove a single run's copy of the parent's files."""
        if self.folder.name == PINNED and ranks.rank() == 0:
            shutil.rmtree(self.folder, ignore_errors=True)  # NFS keeps a file that is still mapped.
