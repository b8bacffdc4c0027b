"""Finding run and sweep folders, and reading them as entries."""

import datetime
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from engine.config.changes import flatten
from engine.config.sections import FORMAT_VERSION, Select
from engine.config.syntax import parse_value
from engine.errors import InputError, describe, refuse_newer
from engine.report.entries import Entry, mean_of
from engine.storage import status
from engine.storage.curves import scalars
from engine.storage.folders import RunFolder, is_sweep
from engine.sweep.records import results
from engine.sweep.records.trials import SweepFolder, Trial, shown
from engine.sweep.search.space import Dimension, parse_space

_MARKS = {"run.json", "sweep.json", "trial.json", ".run.lock", ".sweep.lock"}
_REMAINS = {"train.log", "last.pt", "best.pt", "metrics.jsonl"}  # of a run that has lost its record


@dataclass(frozen=True)
class Sweep:
    """A sweep as a report sees it."""

    about: Entry  # the sweep itself, without any result
    trials: list[Entry]
    space: dict[str, Dimension]  # the keys that are searched, and so not the groups' key
    sampler: str
    group_key: str | None
    groups: dict[str, str]  # each with the reason that it was left out, or else ""


def find(places: Iterable[Path]) -> dict[Path, str]:
    """Return the run and sweep folders in or under these places, each once and with a name."""
    found: dict[Path, tuple[Path, str]] = {}
    places = list(places)
    for place in places:
        if not place.is_dir():
            problem = "is a file; give a folder" if place.exists() else "does not exist"
            raise InputError(f"{place} {problem}.")
        for path in sorted(_below(place, frozenset()), key=Path.is_symlink):
            is_inside = path != place and len(places) == 1
            name = path.relative_to(place) if is_inside else os.path.relpath(path)
            found.setdefault(path.resolve(), (path, str(name)))
    return dict(found.values())


def _below(folder: Path, around: frozenset[Path]) -> Iterator[Path]:
    try:
        names = set(os.listdir(folder))
    except OSError:  # reading it will say why
        names = _MARKS
    if names & _MARKS or ("config.yaml" in names and names & _REMAINS):
        yield folder
    elif (real := folder.resolve()) not in around:
        for name in sorted(names):
            if not name.startswith(".") and (folder / name).is_dir():
                yield from _below(folder / name, around | {real})


def read(path: Path, name: str) -> list[Entry]:
    """Return a run, or a sweep's winner for each group. A damaged folder is an entry too."""
    try:
        return _winners(read_sweep(path, name)) if is_sweep(path) else [read_run(path, name)]
    except Exception as error:  # any of its files may hold anything
        return [Entry(name, path, "damaged", error=describe(error))]


def read_run(path: Path, name: str) -> Entry:
    folder = RunFolder(path)
    if not (record := folder.record()) and not folder.lock_file.exists():
        raise InputError(f"{path} is not a run folder: it has no run.json.")
    state, error = record.get("status", "running"), record.get("error") or ""
    if not isinstance(state, str) or not isinstance(error, str):
        raise InputError(f"{folder.record_file} is damaged. Restore it from a copy.")
    if error == status.QUEUED:
        state = "queued"
    elif state == "running" and not folder.is_live():
        state = "interrupted"
    if not record.get("started") and not folder.config_file.exists():  # it never came to train
        return Entry(name, path, state, folder, error=error)
    config = _saved_config(folder)
    metrics = scalars(record.get("metrics", {})) if state == "completed" else {}
    return Entry(
        config.get("tracking.name") or name,
        path,
        state,
        folder,
        tuple(config.get("tracking.tags") or ()),
        _started(record),
        config,
        Select(metric=config["select.metric"], mode=config["select.mode"]),
        {metric: float(value) for metric, value in metrics.items()},
        record.get("seconds"),
        record.get("peak_memory_mb"),
        error,
    )


def _saved_config(folder: RunFolder) -> dict[str, Any]:
    """Read the config that ran, which is the hidden twin if config.yaml has been edited."""
    twin = folder.path / ".config.yaml"
    return _parsed((twin if twin.exists() else folder.config_file).read_bytes(), folder.config_file)


def _parsed(text: str | bytes, place: Path) -> dict[str, Any]:
    """Read a saved config. It is written so that a stock reader, which is faster, gets it right."""
    try:
        config = flatten(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
        refuse_newer(config["format_version"], FORMAT_VERSION, place)
        config["select.mode"]  # near the end, so a file that is cut short lacks it
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise InputError(f"{place} is damaged. Restore it from a copy.") from None
    return config


def _started(record: dict[str, Any]) -> float | None:
    text = record.get("started")
    return datetime.datetime.fromisoformat(text).timestamp() if text else None


def read_sweep(path: Path, name: str) -> Sweep:
    folder = SweepFolder(path)
    record, trials = folder.record(), list(folder.trials().values())
    select, group_key = Select(**record["select"]), record.get("group_key")
    first, tracking = (
        _parsed(record["first_config"], folder.record_file),
        record.get("tracking", {}),
    )
    texts = dict(layer["text"].split("=", 1) for layer in record["space"])
    spaces = {key: parse_space(text) for key, text in texts.items() if key != group_key}
    space = {key: each for key, each in spaces.items() if each}
    about = Entry(
        tracking.get("name") or name,
        path,
        _sweep_status(folder, trials),
        tags=tuple(tracking.get("tags", ())),
        started=_started(trials[0].folder.record()) if trials else None,
        config={k: v for k, v in first.items() if k not in texts} | flatten(tracking, "tracking."),
        select=select,
    )
    ranks = results.places(results.rank(trials, select, record["seeds"]), group_key)
    shows_code = results.ran_different_code(trials)

    def entry(trial: Trial) -> Entry:
        config = {"task": first["task"], "seed": trial.seed}
        for key, text in trial.point.items():
            is_name = key == group_key or isinstance(first.get(key), str)  # 007 is then not 7
            config[key] = shown(text) if is_name else parse_value(text).data()
        return Entry(
            f"trial {trial.number}",
            trial.folder.path,
            trial.status,
            trial.folder,
            config=config,
            select=select,
            metrics=trial.metrics,
            seconds=trial.seconds,
            peak_memory_mb=trial.peak_memory_mb,
            error=trial.error,
            code=trial.code if shows_code else "",
            group=shown(trial.group(group_key)),
            point=trial.number // record["seeds"] if record["seeds"] > 1 else None,
            rank=ranks.get(trial.number),
        )

    skipped = record.get("skipped", {})
    groups = {shown(group): skipped.get(group, "") for group in record.get("groups", [""])}
    return Sweep(about, list(map(entry, trials)), space, first["sweep.sampler"], group_key, groups)


def _sweep_status(folder: SweepFolder, trials: list[Trial]) -> str:
    """A sweep counts as completed once no trial is left to run, whatever some of them met."""
    statuses = {trial.status for trial in trials}
    if folder.is_live():
        return "running"
    if not folder.record().get("ended", "interrupted" not in statuses):  # older ones do not say
        return "interrupted"
    return "completed" if "completed" in statuses else "failed"


def best_of(trials: Iterable[Entry]) -> list[Entry]:
    """Return the trials of the point that a sweep ranks first among these."""
    ranked = [trial for trial in trials if trial.rank]
    best = min(ranked, key=lambda trial: trial.rank or 0, default=None)
    return [t for t in ranked if best and (t is best or t.point == best.point is not None)]


def _winners(sweep: Sweep) -> list[Entry]:
    by_group: dict[str, list[Entry]] = {}
    for trial in sweep.trials:
        by_group.setdefault(trial.group, []).append(trial)
    winners, about = [], sweep.about
    labels = {key: value for key, value in about.config.items() if key.startswith("tracking.")}
    for trials in filter(None, map(best_of, by_group.values())):
        mean = mean_of([replace(t, config=_saved_config(RunFolder(t.path))) for t in trials])
        winner = replace(about, run=mean.run, config=mean.config | labels, metrics=mean.metrics)
        winners.append(replace(winner, spreads=mean.spreads, members=mean.members))
    error = next((trial.error for trial in sweep.trials if trial.status in status.FAILURES), "")
    return winners or [replace(about, error=error)]
