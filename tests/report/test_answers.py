import math
import re
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from engine.report import analysis, reading
from engine.report.entries import ranked
from made_up_folders import edit, live, write_run, write_sweep

SWEEP = Path("sweep")


def answers_of(folder):
    sweep = reading.read_sweep(folder, "sweep")
    return [text for _, text in analysis.about(sweep.trials, sweep.ranked(sweep.trials), sweep)]


def answers(space, trials, **options):
    return answers_of(write_sweep(SWEEP, space, trials, **options))


def lead_over_seeds(ours, theirs):
    trials = [({"x": x}, loss) for x, losses in enumerate([ours, theirs]) for loss in losses]
    return answers({"x": "0,1"}, trials, seeds=len(ours))[3]


def assert_agrees(answer, test):
    ends = map(float, re.search(r"interval of (\S+) to (\S+)", answer).groups())
    assert tuple(ends) == pytest.approx(test.confidence_interval(), rel=5e-3)
    assert answer.startswith("Yes." if test.pvalue < 0.05 else "Cannot tell.")


@pytest.mark.parametrize(
    ("best", "answer"),
    [(5, "No. None of the 6 points after trial 5"), (9, "Yes. The last 3 of 12 points took")],
)
def test_a_search_is_improving_if_its_last_quarter_has_the_winner(best, answer):
    trials = [({"x": n / 12}, 1.0 if n == best else 2.0) for n in range(12)]
    assert answers({"x": "interval(0, 1)"}, trials)[1].startswith(answer)


@pytest.mark.parametrize(
    ("space", "best", "answer"),
    [
        ("interval(0.0001, 1)", 0.01, "Yes: x=0.01 is at the low end of 0.0001 to 1"),
        ("tag(log, interval(0.0001, 1))", 0.01, "No."),
        ("tag(log, interval(0.0001, 1))", 0.5, "Yes: x=0.5 is at the high end"),
        ("1,0.3,100", 1, "No."),
        ("1,0.3,100", 100, "Yes: x=100 is at the high end"),
        ("tag(log, interval(0.0001, 1))", 0, "Yes: x=0 is beyond the low end of 0.0001 to 1"),
        ("0.1,0.3,0.5", 2, "Yes: x=2 is beyond the high end"),
        ("small,0.3", "small", "No key has a range"),
    ],
)
def test_the_edge_of_a_range_follows_its_scale(space, best, answer):
    assert answers({"x": space}, [({"x": 0.3}, 2.0), ({"x": best}, 1.0)])[2].startswith(answer)


def test_one_seed_leaves_the_lead_unknown_even_if_a_point_came_twice():
    trials = [({"x": 1}, 1.0), ({"x": 1}, 1.0), ({"x": 2}, 2.0)]
    assert answers({"x": "1,2"}, trials)[3].startswith("Cannot tell. It is ahead of")


def test_a_rerun_under_another_name_is_no_second_seed():
    runs = {"a": (1, 1.0), "again": (1, 1.1), "b": (2, 2.0)}
    for name, (x, loss) in runs.items():
        write_run(name, {"data.x": x, "tracking.name": name}, {"val/loss": loss})
    entries = [reading.read_run(Path(name), name) for name in runs]
    found = dict(analysis.about(entries, ranked(entries), None))
    assert found["Is its lead more than chance?"].startswith("Cannot tell. It is ahead of")
    assert "data.x" in found["Do these scores compare?"]


def test_a_better_point_that_has_lost_a_seed_is_named():
    trials = [({"x": 1}, 2.0), ({"x": 1}, 2.2), ({"x": 2}, 1.0), ({"x": 2}, math.nan)]
    best, _, _, lead = answers({"x": "1,2"}, trials, seeds=2)
    assert best.startswith("trial 0") and "trial 2 has 1, but ranks lower" in best
    assert lead.startswith("Cannot tell. It is behind trial 2")


def test_progress_counts_points_and_not_their_seeds():
    trials = [({"x": n / 8}, 9.0 - n + seed) for n in range(8) for seed in range(3)]
    assert answers({"x": "interval(0, 1)"}, trials, seeds=3)[1].startswith("Yes. The last 2 of 8")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ([1.0, 1.2], [1.3, 1.9]),  # The lead is larger than the spread, and p is 0.24.
        ([1.0, 2.0, 3.0], [1.1, 2.12, 3.09]),  # Only the pairing shows this one.
        ([1.0, 1.1, 0.9, 1.05, 1.0], [1.1, 1.0, 1.2, 1.0, 1.1]),
    ],
)
def test_a_lead_on_the_same_seeds_gets_scipys_paired_interval(ours, theirs):
    assert_agrees(lead_over_seeds(ours, theirs), stats.ttest_rel(theirs, ours))


@pytest.mark.parametrize("theirs", [[1.2, 1.9], [2.0, 2.1, 2.4], [1.5, 1.4, 1.9, 1.3, 1.6]])
def test_a_lead_on_other_seeds_gets_welchs_interval(theirs):
    ours = [1.0, 1.1, 0.8]
    for seed, (x, loss) in enumerate([*((0, x) for x in ours), *((1, x) for x in theirs)]):
        write_run(str(seed), {"model.x": x, "seed": seed}, {"val/loss": loss})
    entries = [reading.read_run(path, path.name) for path in Path().iterdir()]
    found = dict(analysis.about(entries, ranked(entries), None))["Is its lead more than chance?"]
    assert_agrees(found, stats.ttest_ind(theirs, ours, equal_var=False))


@pytest.mark.parametrize(
    ("ours", "theirs", "answer"),
    [
        ([1.0], [1.0], "No. It ties with trial 1."),
        ([0.1, 0.2], [0.15, 0.15], "No. It ties with trial"),
        ([1.0], [9.0], "Cannot tell. It is ahead of trial 1 by 8, but"),
        ([1.0, 1.0], [2.0, 2.0], "Cannot tell. It is ahead of trial 2 by 1 with every seed"),
    ],
)
def test_a_tie_one_seed_and_idle_seeds_show_no_lead(ours, theirs, answer):
    assert lead_over_seeds(ours, theirs).startswith(answer)


def test_a_seed_that_is_swept_as_a_key_is_still_a_seed():
    losses = {0: [1.0, 4.0, 4.5], 1: [2.0, 2.1, 2.2]}
    trials = [({"x": x, "seed": n}, y) for x, own in losses.items() for n, y in enumerate(own)]
    best, _, _, lead = answers({"x": "0,1", "seed": "0,1,2"}, trials)
    assert best.startswith("trial 0") and "sweep.average_over=seed" in lead
    assert_agrees(lead, stats.ttest_rel(losses[0], losses[1]))


def test_points_that_still_run_are_not_beaten():
    trials = [({"x": n // 2 / 20}, 1.0 + n // 2 + n % 2 * n / 10) for n in range(24)]
    trials[20] = trials[20][0], 0.1  # This point's other seed is running.
    write_sweep(SWEEP, {"x": "interval(0, 1)"}, trials[:-1], seeds=2)
    with live(SWEEP, running=[18, 19, 21]):
        best, progress, _, lead = answers_of(SWEEP)
    assert best.startswith("So far trial 0") and "lost" not in best and "of trial 2 " in lead
    assert "trial 20 has 0.1 so far" in best
    assert progress.startswith("No. None of the 8 points after trial 0")


def test_the_folds_of_a_seed_count_as_one_sample():
    losses = {0: [[1.0, 5.0], [1.2, 5.1], [0.9, 5.3]], 1: [[1.3, 5.2], [1.3, 5.6], [1.0, 5.3]]}
    runs = [(x, seed, fold) for x in (0, 1) for seed in range(3) for fold in (0, 1)]
    write_sweep(SWEEP, {}, [({"x": x, "fold": n}, losses[x][s][n]) for x, s, n in runs], seeds=6)
    for number, (_, seed, _) in enumerate(runs):
        edit(SWEEP / f"trials/{number}/trial.json", seed=seed)
    ours, theirs = (np.mean(losses[x], axis=1) for x in (0, 1))
    assert_agrees(answers_of(SWEEP)[3], stats.ttest_rel(theirs, ours))
