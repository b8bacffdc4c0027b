"""The end of a sweep: its leaderboard, its warnings, and the result for stdout."""

import logging
from typing import Any

from engine.errors import InputError, RunError, listed
from engine.storage import files, status
from engine.sweep.display import log_groups, log_leaderboard
from engine.sweep.driver import Driver
from engine.sweep.records.results import PointScore, ran_different_code, warnings_in
from engine.sweep.records.trials import Trial, shown

log = logging.getLogger(__name__)


def log_best(driver: Driver) -> None:
    if driver.plan.group_key:
        log_groups(driver.results.group_rows(), str(driver.settings.for_each), driver.select)
    else:
        log_leaderboard(driver.results.ranking(), driver.select)


def result(driver: Driver, resume: str) -> dict[str, Any]:
    """Return the result, or raise if there is none. `resume` is the command that goes on."""
    trials = [driver.trials[number] for number in sorted(driver.trials)]
    failed = [trial for trial in trials if trial.status in status.FAILURES]
    _require_one_completed(driver, trials, failed, resume)
    key, path, winners = driver.plan.group_key, driver.folder.path, driver.results.winners
    if failed:
        log.warning(f"{len(failed)} trial(s) failed. To run them again: {resume} --retry-failed")
    if left := driver.total - len(driver.settled()):
        why = "were cut off by its end" if driver.is_late() else "were stopped from outside"
        log.warning(f"{left:,} trial(s) {why}. To finish them: {resume}")
    for group, entry in winners.items():
        if not all(trial.folder.is_finished() for trial in entry.trials):
            problem = driver.results.problems.get(group, "No final model")
            log.warning(f"{problem}\nTo try again: {resume}")
        winner = f"The winner for {shown(group)}" if key else "The winner"
        count, planned = len(entry.trials), driver.results.repeats[entry.confirmed]
        if count < planned:
            log.warning(f"{winner} has a score from only {count} of its {planned} trials.")
        if driver.settings.confirm_seeds and not entry.confirmed:
            log.warning(f"{winner} is not confirmed, since no fresh seed gave a score.")
        for warning in warnings_in(trial.folder for trial in entry.trials):
            log.warning(f"{winner}, trial {entry.trials[0].number}, warns: {warning}")
    if idle := driver.results.idle_keys.found():
        log.warning(f"No trial's curve depends on {listed(list(idle))}.")
    if ran_different_code(trials):
        log.warning("The trials ran different code. The code column of results.csv says which.")
    if not winners:
        log.warning(f"No trial has a finite {driver.select.metric}, so none is the best.")
    best_files = ["best.csv", "best/"] if key else ["best.yaml"] if winners else []
    names = ", ".join(["report.html", "results.csv", *best_files, "trials/"])
    log.info(f"Results are in {path}: {names}.")
    best = {shown(g): _summary(winners.get(g), driver.select.metric) for g in driver.plan.groups}
    return {"sweep": str(path), "best": best if key else best[""]}


def _require_one_completed(
    driver: Driver, trials: list[Trial], failed: list[Trial], resume: str
) -> None:
    if driver.other_data:
        raise InputError(
            f"{driver.other_data}\nNo further trial was started, since its score would not compare."
            f" Start a new sweep, or put it back and go on with: {resume}"
        )
    if all(trial.status == "interrupted" for trial in trials):
        why = (
            "No trial has completed yet"
            if driver.is_late()
            else "Every trial was stopped from outside"
        )
        raise RunError(f"{why}. To finish them: {resume}")
    if not any(trial.status == "completed" for trial in trials):
        first = (failed or trials)[0]
        unstarted = driver.total - len(driver.settled())
        left = f"{unstarted} were not started (sweep.give_up_after). To go on: {resume}\n"
        raise RunError(
            f"{len(failed)} trial(s) failed and none completed. Trial {first.number}: {first.error}"
            f"\nThe end of {first.folder.log_file}:\n{files.tail(first.folder.log_file, 25)}\n"
            f"{left if driver.waiting else ''}After a fix in the code: {resume} --retry-failed"
        )


def _summary(best: PointScore | None, metric: str) -> dict[str, Any] | None:
    if not best:
        return None
    means, spreads = best.metrics()
    point = {key: shown(text) for key, text in best.point.items()}
    scores: dict[str, Any] = {metric: best.mean, "spread": best.spread}
    scores |= {"metrics": means, "spreads": spreads}
    scores |= {"interval": best.interval} if best.confirmed else {}
    return {"run": str(best.trials[0].folder.path), "point": point, **scores}
