"""Finding run and sweep folders, and reading them as entries."""

import datetime
import os
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml

from engine.config import secrets
from engine.config.changes import flatten
from engine.config.sections import FORMAT_VERSION, Select
from engine.config.syntax import dump, parse_value, scalar
from engine.errors import InputError, describe, refuse_newer
from engine.report import table
from engine.report.entries import Entry, mean_of, peak
from engine.storage import status
from engine.storage.curves import read_rows, scalars
from engine.storage.folders import RunFolder, is_sweep
from engine.sweep.records.results import ran_different_code, rank
from engine.sweep.records.trials import SweepFolder, Trial, read_trial, shown
from engine.sweep.search.space import Dimension, parse_space

_MARKS = {"run.json", "sweep.json", "trial.json", ".run.lock", ".sweep.lock"}
_REMAINS = {"train.log", "last.pt", "best.pt", "metrics.jsonl"}  # of a run that has lost its record
_TO_RUN = ("running", "interrupted", "queued")
Record = dict[str, Any]


@dataclass(frozen=True)
class Sweep:
    """A sweep as a report sees it."""

    about: Entry  # the sweep itself, without any result
    trials: list[Entry]
    space: dict[str, Dimension]  # the keys that are searched, and so not the groups' key
    sampler: str
    group_key: str | None
    groups: dict[str, str]  # each with the reason that it was left out, or else ""
    repeats: int  # the trials of each point of the search
    idle_keys: list[str]

    @cached_property
    def _by_point(self) -> dict[Hashable, list[Entry]]:
        found = defaultdict(list)
        for entry in self.trials:
            found[entry.point].append(entry)
        return dict(found)

    @cached_property
    def _fresh_repeats(self) -> int:
        return max((len(each) for each in self._by_point.values() if each[0].confirms), default=0)

    def ranked(self, entries: Sequence[Entry]) -> list[Entry]:
        """Return the mean of each point among these trials, in the sweep's own order of merit.

        A mean is of all the point's trials, also of those that a filter has left out.
        """
        points = {entry.point for entry in entries}
        entries = [entry for point in points for entry in self._by_point.get(point, ())]
        by_number = {entry.trial.number: entry for entry in entries if entry.trial}
        trials = (entry.trial for entry in entries if entry.trial)
        means = []
        for point in rank(trials, self.about.select, self.group_key):
            mean = mean_of([by_number[trial.number] for trial in point.trials])
            means.append(replace(mean, fresh_score=str(point)) if point.confirmed else mean)
        return means

    def unfinished(self, entries: Sequence[Entry]) -> set[Path]:
        """Return the trials that have lost to none yet, since their point has more to run."""
        if self.about.status not in _TO_RUN:
            return set()
        return {entry.path for entry in entries if self._has_more_to_run(entry)}

    def _has_more_to_run(self, entry: Entry) -> bool:
        ended = sum(each.status not in _TO_RUN for each in self._by_point.get(entry.point, ()))
        return ended < (self._fresh_repeats if entry.confirms else self.repeats)


def find(places: Sequence[Path]) -> dict[Path, str]:
    """Return the run and sweep folders in or under these places, each once and with a name."""
    found: dict[Path, tuple[Path, str]] = {}
    top = os.path.commonpath([os.path.dirname(os.path.abspath(place)) for place in places])
    for place in places:
        if not place.is_dir():
            problem = "is a file; give a folder" if place.exists() else "does not exist"
            raise InputError(f"{place} {problem}.")
        for path in sorted(_below(place, frozenset()), key=Path.is_symlink):
            name = os.path.relpath(path, top if path == place or places[1:] else place)
            found.setdefault(path.resolve(), (path, name))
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
        _time(record.get("started")),
        config,
        Select(metric=config["select.metric"], mode=config["select.mode"]),
        _metrics(metrics),
        record.get("seconds"),
        record.get("peak_memory_mb"),
        error,
        parent=record.get("parent", {}),
        **(_progress(folder, record, config) if state == "running" else {}),
    )


def _progress(folder: RunFolder, record: Record, config: Record) -> Record:
    """Say how far a live run has come by its last logged step, with its latest score."""
    rows = [row for row in read_rows(folder.path) if "step" in row]
    first, metric = record.get("parent", {}).get("step", 0), config["select.metric"]
    step = max((row["step"] for row in rows), default=first)
    scores = [scalars(row)[metric] for row in rows if metric in row]
    latest = f", {metric} {table.measured(scores[-1])}" if scores else ""
    if not (total := record.get("resolved", {}).get("total_steps")):
        return {"progress": f"step {step}{latest}"}
    left = record["seconds"] / (step - first) * (total - step) if step > first else None
    return {"progress": f"step {step}/{total}{latest}", "seconds_left": left}


def config_text(folder: RunFolder) -> str:
    """Return the config that ran as YAML, without its secrets."""
    return dump(secrets.masked(yaml.safe_load(folder.config_that_ran.read_bytes())))


def _saved_config(folder: RunFolder) -> dict[str, Any]:
    return _parsed(folder.config_that_ran.read_bytes(), folder.config_file)


def _parsed(text: str | bytes, place: Path) -> dict[str, Any]:
    """Read a saved config. It is written so that a stock reader, which is faster, gets it right."""
    try:
        config = flatten(yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader)))
        refuse_newer(config["format_version"], FORMAT_VERSION, place)
        config["select.mode"]  # near the end, so a file that is cut short lacks it
    except (yaml.YAMLError, AttributeError, KeyError, TypeError):
        raise InputError(f"{place} is damaged. Restore it from a copy.") from None
    return _apart(secrets.masked(config), "config.")


def _metrics(found: Record) -> dict[str, float]:
    return _apart({name: float(value) for name, value in found.items()}, "metric/")


def _apart(values: Record, prefix: str) -> Record:
    """Rename what is called like a column of our own, such as a metric called `error`."""
    return {prefix + name if name in table.FACTS else name: each for name, each in values.items()}


def _time(text: str | None) -> float | None:
    return datetime.datetime.fromisoformat(text).timestamp() if text else None


def read_sweep(path: Path, name: str) -> Sweep:
    record = (folder := SweepFolder(path)).record()
    first = _parsed(record["first_config"], folder.record_file)
    group_key, tracking = record["group_key"], record["tracking"]
    texts = dict(layer["text"].split("=", 1) for layer in record["space"])
    public = {k: text for k, text in texts.items() if k != group_key and not secrets.is_secret(k)}
    spaces = {key: parse_space(text) for key, text in public.items()}
    # A swept name, such as optim.name, decides which other keys its section has.
    varying = tuple(key.removesuffix(".name") + "." for key in [*texts, "tracking"])
    fixed = {key: value for key, value in first.items() if not f"{key}.".startswith(varying)}
    common = Entry(name, path, "damaged", config=fixed, select=Select(**record["select"]))
    trials, readable = [], []
    for number in folder.numbers():
        blank = replace(common, name=f"trial {number}", path=folder.trial_folder(number).path)
        try:
            if trial := read_trial(number, blank.path, record):
                trials.append(_trial_entry(blank, trial, record, first))
                readable.append(trial)
        except Exception as error:  # the others can still be shown
            trials.append(replace(blank, config={}, error=describe(error)))
    if not ran_different_code(readable):
        trials = [replace(trial, code="") for trial in trials]
    about = Entry(
        tracking.get("name") or name,
        path,
        _sweep_status(folder, {trial.status for trial in trials}),
        tags=tuple(tracking.get("tags", ())),
        started=next((trial.started for trial in trials if trial.started), None),
        config=fixed | flatten(tracking, "tracking."),
        select=common.select,
        seconds=sum(trial.seconds or 0 for trial in trials),
        peak_memory_mb=peak(trials),
        error=next((trial.error for trial in trials if trial.status == "damaged"), ""),
    )
    if about.status == "running":
        ended = sum(trial.status not in _TO_RUN for trial in trials)
        about = replace(about, progress=f"{ended} trial(s) ended")
    skipped = record["skipped"]
    groups = {shown(group): skipped.get(group, "") for group in record["groups"]}
    space = {key: each for key, each in spaces.items() if each}
    sampler, idle_keys = first["sweep.sampler"], record.get("idle_keys", [])
    return Sweep(about, trials, space, sampler, group_key, groups, record["seeds"], idle_keys)


def _trial_entry(blank: Entry, trial: Trial, record: Record, first: Record) -> Entry:
    """Describe a trial by its point, which is there even if it has never written a config."""
    group_key = record["group_key"]
    point = {
        key: shown(text) if key == group_key else _typed(text, first.get(key))
        for key, text in trial.point.items()
    }
    is_live, own = trial.status == "running", {}
    if is_live or first.get("train.branch_from"):
        own = trial.folder.record()
    return replace(
        blank,
        parent=own.get("parent", {}),
        **(_progress(trial.folder, own, first) if is_live else {}),
        status=trial.status,
        run=trial.folder,
        started=_time(trial.started),
        config=blank.config
        | {"seed": trial.seed}
        | _apart(secrets.masked(flatten(point)), "config."),
        metrics=_metrics(trial.metrics),
        seconds=trial.seconds,
        peak_memory_mb=trial.peak_memory_mb,
        error=str(trial.error),
        code=trial.code,
        group=shown(trial.group(group_key)),
        trial=trial,
        confirms="" if trial.confirms is None else f"trial {trial.confirms}",
        point=trial.setting(group_key),
    )


def _typed(text: str, first: Any) -> Any:
    """Return a swept value. A name such as 007 stays text, as the first point's value shows."""
    value = parse_value(text).data()
    if isinstance(first, str) and (scalar(first) != first or table.setting(value) != text):
        return shown(text)
    return value


def _sweep_status(folder: SweepFolder, statuses: set[str]) -> str:
    """A sweep counts as completed once no trial is left to run, whatever some of them met."""
    if not folder.record()["ended"]:  # The lock is still held for the last report.
        return "running" if folder.is_live() else "interrupted"
    return "completed" if "completed" in statuses else "failed"


def _winners(sweep: Sweep) -> list[Entry]:
    best: dict[str, Entry] = {}
    for entry in sweep.ranked(sweep.trials):
        best.setdefault(entry.group, entry)
    winners, about = [], sweep.about
    labels = {key: value for key, value in about.config.items() if key.startswith("tracking.")}
    for entry in (best[group] for group in sweep.groups if group in best):
        mean = mean_of([replace(t, config=_saved_config(RunFolder(t.path))) for t in entry.members])
        winner = replace(about, run=mean.run, config=mean.config | labels, metrics=mean.metrics)
        winners.append(
            replace(winner, spreads=mean.spreads, members=mean.members, group=mean.group)
        )
    errors = [trial.error for trial in sweep.trials if trial.status in status.FAILURES]
    errors += [f"No trial has a finite {about.select.metric}."] * (about.status == "completed")
    return winners or [replace(about, error=about.error or "".join(errors[:1]))]
