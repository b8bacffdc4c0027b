"""What a resume may change in a sweep's plan. It may add trials, and may alter none."""

import logging
from dataclasses import replace
from typing import Any

import yaml

from engine.config import changes
from engine.config.layers import KEPT, Layer, merge, split_override
from engine.errors import InputError, refuse_all
from engine.sweep.records.trials import Point
from engine.sweep.search.plan import Plan
from engine.sweep.search.space import lacking

log = logging.getLogger(__name__)

CHANGEABLE = (
    *changes.MOVABLE,
    *(f"sweep.{key}" for key in ("trials", "parallel", "trials_per_gpu", "timeout", "retries")),
    *(f"sweep.{key}" for key in ("grace_seconds", "*_limit_mb", "give_up_after", "start")),
    *("sweep.max_minutes", "sweep.keep_checkpoints", "sweep.confirm_seeds", "sweep.seeds"),
)
ADVICE = (
    f"A resume can widen the space, and change {', '.join(CHANGEABLE)}. "
    "For anything else, start a new sweep."
)


def continuing(wanted: Plan, record: dict[str, Any], points_begun: int, place: object) -> Plan:
    """Return the plan to go on with, and refuse a change that would alter the trials."""
    saved, written = Plan.from_record(record), _written(wanted)
    kept = [each for each in saved.layers if each.place == KEPT]
    kept = [each for each in kept if split_override(each.text)[0] not in written]
    layers = [*kept, *wanted.layers]
    _refuse_narrower(saved, wanted)
    joined = _joined(saved, wanted, yaml.safe_load(record["first_config"]))
    differences = changes.diff(_outline(saved), _outline(Plan(layers, wanted.space)))
    changes.refuse_changes(differences, [*CHANGEABLE, *joined], place, ADVICE)

    known = replace(saved.known, first_point=saved.first_point, joined=saved.known.joined | joined)
    is_wider = _spaces(wanted) != _spaces(saved)
    plan = Plan(layers, wanted.space, replace(known, shape=None) if is_wider else known)
    if plan.points < points_begun:
        log.info(f"{place} has begun {points_begun} points, so its total stays {saved.trials}.")
        return Plan([*layers, Layer(f"sweep.trials={saved.points}")], plan.space, plan.known)
    if is_wider and plan.points == points_begun == plan.settings.trials:
        log.warning(f"All {plan.points} points have begun. To try new ones, raise sweep.trials.")
    return plan


def _refuse_narrower(saved: Plan, wanted: Plan) -> None:
    lost = {
        key: lacking(wanted.swept[key], old) if key in wanted.swept else "its values"
        for key, old in saved.swept.items()
    }
    old, new = (set(plan.settings.seeds or [plan.config.seed]) for plan in (saved, wanted))
    lost["sweep.seeds"] = ", ".join(map(str, sorted(old - new)))
    if saved.settings.seeds and not wanted.settings.seeds:
        lost["sweep.seeds"] = "its values"
    refuse_all(
        [
            f"{key} would lose {values}. A resume can widen the space, but not narrow it. "
            "Keep what it had, or start a new sweep."
            for key, values in lost.items()
            if values
        ]
    )


def _joined(saved: Plan, wanted: Plan, first_config: dict[str, Any]) -> Point:
    """Return the keys that are new in the space, with the value that the trials so far had."""
    keys = [key for key in wanted.swept if key not in saved.swept]
    before, joined = changes.as_typed(first_config, keys), {}
    for key in keys:
        if key not in before or key == saved.group_key:
            raise InputError(f"{key} cannot join the space: the trials so far lack such a key.")
        if not (text := wanted.swept[key].find(before[key])):
            raise InputError(f"The trials so far had {key}={before[key]}. Add that to its values.")
        if key == "loader.batch_size" and not saved.config.loader.eval_batch_size:
            raise InputError(
                f"{key} cannot join the space, since the new trials would validate on other "
                "batches. Start a new sweep."
            )
        joined[key] = text
    return joined


def _written(plan: Plan) -> dict[str, Any]:
    return changes.flatten(merge(plan.layers, []).data())


def _outline(plan: Plan) -> dict[str, Any]:
    """Return the written keys and the sweep's defaults, which tell two plans apart."""
    defaults = changes.flatten(plan.config.model_dump(mode="json", include={"sweep"}))
    ignored = ("sweep.space", "output_dir", "select.mode")  # The task's check compares the mode.
    return {k: v for k, v in (_written(plan) | defaults).items() if not k.startswith(ignored)}


def _spaces(plan: Plan) -> list[str]:
    return [layer.text.replace(" ", "") for layer in plan.space]
