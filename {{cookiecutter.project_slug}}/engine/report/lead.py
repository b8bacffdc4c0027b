"""Whether the winner's lead over the runner-up is more than the chance of its seeds."""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence

from engine.report.entries import Entry, differing_keys, is_repetition, ranked
from engine.report.table import measured


def in_words(best: Entry, others: Sequence[Entry], is_sweep: bool) -> str:
    advice = ""
    if is_sweep and not any(each.members[1:] for each in [best, *others]):
        # The sweep has ranked single trials, among which a seed or a fold may be a key.
        trials = [best.members[0], *(each.members[0] for each in others)]
        means = ranked(trials)
        best = next(each for each in means if trials[0] in (each, *each.members))
        keys = [key for key in differing_keys(means) if not is_repetition(key)]
        others = [each for each in means if each.values(keys) != best.values(keys)]
        if repeated := differing_keys(best.members):
            advice = f" With sweep.average_over={repeated[0]}, the sweep would rank by means."
    if not others:
        return "There is no other setting to compare it with."
    second, lead = others[0], others[0].loss - best.loss
    rival = second.name if is_sweep or not second.members[1:] else f"the setting of {second.name}"
    if math.isclose(second.loss, best.loss):
        return f"No. It ties with {rival}.{advice}"
    side = "ahead of" if lead > 0 else "behind"
    found = f"It is {side} {rival} by {measured(abs(lead), 3)}"
    margin, method = _margin(best.members, second.members)
    if not method:
        fix = "Set sweep.confirm_seeds=3" if is_sweep else "Run them with other seeds"
        return f"Cannot tell. {found}, but one seed shows no spread. {fix} to find out."
    if margin < 1e-9 * abs(lead):
        return f"Cannot tell. {found} with every seed, which gives no interval.{advice}"
    verdict = "Cannot tell" if abs(lead) <= margin else "Yes" if lead > 0 else "No"
    if verdict == "Yes" and is_sweep and others[1:] and not best.confirms:
        advice += " The search chose it by these same scores, which flatters it."
    ends = f"{measured(abs(lead) - margin, 3)} to {measured(abs(lead) + margin, 3)}"
    return f"{verdict}. {found} in the mean, with a 95% interval of {ends} ({method}).{advice}"


def _margin(ours: Sequence[Entry], theirs: Sequence[Entry]) -> tuple[float, str]:
    """Return half the 95% interval of the difference of two means, and the test that gave it."""
    keys = sorted({*differing_keys(ours), *differing_keys(theirs)})
    if all("seed" in differing_keys(runs) for runs in (ours, theirs)):
        keys = ["seed"]  # The folds of one seed are not independent samples.
    a, b = _losses(ours, keys), _losses(theirs, keys)
    if min(len(a), len(b)) < 2:
        return 0, ""
    from scipy.special import stdtrit  # Few commands need it, and it takes a while to import.

    if a.keys() == b.keys():
        error = statistics.stdev(a[seed] - b[seed] for seed in a) / math.sqrt(len(a))
        return float(stdtrit(len(a) - 1, 0.975)) * error, f"paired t-test, {len(a)} pairs"
    u, v = (statistics.variance(each.values()) / len(each) for each in (a, b))
    freedom = (u + v) ** 2 / (u**2 / (len(a) - 1) + v**2 / (len(b) - 1)) if u + v else 1
    margin = float(stdtrit(freedom, 0.975)) * math.sqrt(u + v)
    return margin, f"Welch's t-test, {len(a)} and {len(b)} samples"


def _losses(runs: Sequence[Entry], keys: Sequence[str]) -> dict[str, float]:
    found = defaultdict(list)
    for run in runs:
        found[run.values(keys)].append(run.loss)
    return {values: statistics.fmean(losses) for values, losses in found.items()}
