"""`sweep.keep_checkpoints`: removing those of trials that can neither win nor go on."""

import os
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path

from engine.config.sections import Select
from engine.storage import files
from engine.sweep.records.results import rank
from engine.sweep.records.trials import Trial

SUFFIXES = (".pt", ".pth", ".ckpt", ".safetensors")


def keep_best(
    trials: Collection[Trial], select: Select, repeats: Mapping[bool, int], keep: int
) -> None:
    """Leave checkpoints to one group's winner and to its `keep` best ended trials.

    `repeats` says how many trials a point has in the search, and how many if it is confirmed.
    """
    ranking = rank(trials, select, None)
    if not ranking or len(ranking[0].trials) < repeats[ranking[0].confirmed]:
        return
    completed: dict[tuple[str, int, bool], list[Trial]] = defaultdict(list)
    for trial in trials:
        completed[trial.setting(None)] += [trial] if trial.status == "completed" else []
    # A point may yet win as long as one of its repeats can still run, or be retried.
    whole = [each for (*_, is_fresh), each in completed.items() if len(each) >= repeats[is_fresh]]
    ended = [trial for point in whole for trial in point]
    ended += [trial for trial in trials if trial.status == "pruned"]
    places = {trial.number: place for place, entry in enumerate(ranking) for trial in entry.trials}
    ended.sort(
        key=lambda trial: (places.get(trial.number, len(ranking)), -(trial.pause_after or 0))
    )
    for trial in ended[max(keep, len(ranking[0].trials)) :]:
        if trial.has_checkpoints and not trial.folder.is_live(wait_seconds=0):
            _remove(trial)


def _remove(trial: Trial) -> None:
    with files.writing(trial.folder.path):
        for folder, _, names in os.walk(trial.folder.path):  # which follows no link
            for name in [name for name in names if name.endswith(SUFFIXES)]:
                Path(folder, name).unlink()
    trial.folder.update(checkpoints_removed=True)
    trial.has_checkpoints = False
