import itertools
import json
import math
import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image
from scipy import stats

from browser import chromium, draw_all, visited
from engine.cli import compare
from engine.report import analysis, reading
from engine.report.page import write_report
from harness import results
from made_up_folders import write_run, write_sweep, write_wide_sweep

SWEEP = Path("sweep")
HOSTILE = ["<img src=x onerror=document.title=1>", "=1+1", "$\\frac$ 猫", "<b>%{x}</b>&amp;"]
PLACE_OF_RATE = "importances(state.group, state.group.rows).findIndex(([x]) => x === 'optim.lr')"


@pytest.fixture(scope="module")
def visit(tmp_path_factory):
    """One tab opens a copy of each report at one address, and so compiles plotly only once."""
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on the PATH")
    with chromium() as started:
        tab, copy = started.new_page(offline=True), tmp_path_factory.mktemp("tab") / "report.html"
        yield lambda path, *size: visited(tab, shutil.copy(path, copy), *size)


def column(page, name):
    place = page.locator("#table th").all_text_contents().index(name)
    return page.locator(f"#table td:nth-child({place + 1})").all_text_contents()


def plot(page, title):
    area = page.locator("figure", has=page.locator("figcaption", has_text=title)).locator(".plot")
    area.first.scroll_into_view_if_needed()
    area.first.locator(".main-svg").first.wait_for()
    return area.first


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def drag(page, start, end):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*end, steps=4)
    page.mouse.up()
    page.locator("#clear").wait_for()


def answers(space, trials, **options):
    sweep = reading.read_sweep(write_sweep(SWEEP, space, trials, **options), "sweep")
    return [answer for _, answer in analysis.about(sweep.trials, sweep)]


def test_a_real_sweep_sorts_filters_and_keeps_users_text_as_text(cli, visit):
    values = ",".join(f"'{text}'" for text in HOSTILE)
    cli.sweep("probe", SWEEP, f"probe.do={values},raise", "probe.x=10,0.3,-9")
    assert [row["probe.do"] for row in results(SWEEP)[:6:3]] == [HOSTILE[0], "'=1+1"]
    with visit(SWEEP / "report.html") as page:
        assert column(page, "probe.x")[:12] == ["0.3"] * 4 + ["-9"] * 4 + ["10"] * 4
        for expected in (["-9", "0.3", "10"], ["10", "0.3", "-9"]):
            page.get_by_role("button", name="probe.x").click()
            assert column(page, "probe.x") == [x for x in expected for _ in range(5)]
        assert set(column(page, "probe.do")) == {*HOSTILE, "raise"}
        draw_all(page)
        assert set(HOSTILE[1:]) < set(page.locator(".xtick text").all_text_contents())
        assert page.title() == "sweep" and not page.locator("img, a").count()
        failure = page.locator("#sections").text_content()
        assert "trial 12, trial 13, trial 14, with probe.do=raise" in failure
        assert "in misbehave" in failure and "boom <script>" in failure

        page.fill("#filter", "x<1")
        page.get_by_text("There is no column x.").wait_for()
        page.fill("#filter", "")
        assert "test/loss" not in page.inner_text("body")
        page.check("#test")
        assert "-94.09" in column(page, "test/loss")

        page.fill("#filter", "frac  probe.x > 0 name=trial *")
        page.get_by_text("2 of 15 shown").wait_for()
        assert column(page, "name") == ["trial 6", "trial 7"]
        best = plot(page, "The best so far")
        assert best.locator(".scatterlayer .point").count() == 2
        page.mouse.move(*centre(best.locator(".scatterlayer .point").first))
        shown = best.locator(".hovertext").text_content()
        assert shown.startswith("trial 6val/loss: 94.09") and HOSTILE[2] in shown


@pytest.mark.parametrize("width", [1400, 700])
def test_with_14_keys_the_deciding_one_is_first_and_the_score_stays_in_view(visit, width):
    write_wide_sweep(SWEEP, 40)
    with visit(write_report(SWEEP), width) as page:
        assert plot(page, "Which keys").locator(".ytick").first.text_content() == "model.k9"
        assert "Which keys matter?\nmodel.k9 explains" in page.inner_text("#findings")
        page.locator("#table").evaluate("table => table.scrollTo(1e4, 0)")
        assert 0 < centre(page.get_by_role("button", name="val/loss"))[0] < 300
        draw_all(page)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        axes = page.evaluate(
            "[...document.querySelectorAll('.plot')].map((plot) => plot.layout.xaxis)"
        )
        scales = {each["title"].get("text"): each.get("type") for each in axes}
        assert (scales["optim.lr"], scales["model.k0"]) == ("log", "linear")


def test_a_selection_narrows_the_table_and_the_other_plots(visit):
    _, trials = write_wide_sweep(SWEEP, 40)
    with visit(write_report(SWEEP)) as page:
        lines = plot(page, "All keys at once")
        box = lines.locator(".nsewdrag").bounding_box()
        x, middle = box["x"] + box["width"] * 9.5 / 15, box["y"] + box["height"] / 2
        drag(page, (x - 20, middle), (x + 20, box["y"] + 2))
        upper = {f"trial {n}" for n, (point, _) in enumerate(trials) if point["model.k9"] > 0.5}
        assert set(column(page, "name")) == upper
        points = plot(page, "The best so far").locator(".scatterlayer .point")
        assert points.count() == len(upper)
        x, y = centre(points.first)
        drag(page, (x - 7, y - 7), (x + 7, y + 7))
        page.get_by_text("1 of 40 shown").wait_for()
        page.click("#clear")
        assert len(column(page, "name")) == 40

        rate = page.locator(".plot").nth(3 + page.evaluate(PLACE_OF_RATE))
        rate.scroll_into_view_if_needed()
        x, _ = centre(rate.locator(".xtick text", has_text="1e−2"))
        box = rate.locator(".nsewdrag").bounding_box()
        drag(page, (x, box["y"] + 2), (box["x"] + box["width"], box["y"] + box["height"]))
        high = {f"trial {n}" for n, (point, _) in enumerate(trials) if point["optim.lr"] > 0.01}
        assert set(column(page, "name")) == high


def test_the_first_keys_importance_is_the_effect_size_of_kruskal_wallis(visit):
    points = [{"a": a, "b": b} for a, b in itertools.product("xyz", range(8))]
    losses = [1.0 + "xyz".index(point["a"]) + point["b"] * 5 % 4 for point in points]
    write_sweep(
        SWEEP, {"a": "x,y,z"}, [({"a": p["a"]}, x) for p, x in zip(points, losses, strict=True)]
    )
    h = stats.kruskal(losses[:8], losses[8:16], losses[16:]).statistic
    with visit(write_report(SWEEP)) as page:
        (share,) = plot(page, "Which keys").evaluate("plot => plot.data[0].x")
    assert share == pytest.approx((h - 2) / (24 - 3))


def test_pruned_trials_appear_after_the_completed_ones(cli, visit):
    keys = ["probe.x=0.3,1,2,3,4,5", "probe.epochs=9", "probe.seconds=0.1", "sweep.parallel=1"]
    cli.sweep("probe", SWEEP, *keys, "sweep.pruner=asha")
    statuses = [row["status"] for row in results(SWEEP)]
    with visit(SWEEP / "report.html") as page:
        assert column(page, "status") == sorted(statuses) and "pruned" in statuses
        assert plot(page, "The best so far").locator(".scatterlayer .point").count() == 6


def test_each_group_has_its_own_view_and_its_name_stays_whole(cli, visit):
    names = ["007", "1e5", "1234567890.1234"]
    cli.sweep("shops", SWEEP, f"shop={','.join(names)},broken", "x=2,1", "sweep.for_each=shop")
    with visit(SWEEP / "report.html") as page:
        assert page.locator("#groups td:first-child").all_text_contents() == [*names, "broken"]
        assert column(page, "name") == ["trial 4", "trial 0"]
        page.select_option("#group", label="1e5")
        assert column(page, "name") == ["trial 5", "trial 1"]
        page.locator("#groups td", has_text="broken").click()
        assert "no such shop" in page.inner_text("#sections")


def test_a_runs_view_shows_its_curves_and_what_its_task_left(reference, visit):
    run = Path(shutil.copytree(reference, "run"))
    (run / "media").mkdir()
    for step in range(9):
        Image.new("L", (8, 8)).save(run / "media" / f"{step:08}-samples.png")
    (run / "media" / "00000003-story.txt").write_text(HOSTILE[0])
    (run / "confusion_matrix.csv").write_text("true/predicted,007,'=x\n007,5,1\n'=x,0,7\n")
    gains = [{"feature": "2020", "gain": 3.0}, {"feature": "<b>", "gain": 1.0}]
    (run / "importances.json").write_text(json.dumps({"features": gains}))
    days = {"row": [1, 2], "time": ["2020-01-01", "2020-01-02"]}
    frame = pd.DataFrame(days | {"truth": [1, 2], "prediction": [3, 4], "baseline": [5, 6]})
    frame.to_csv(run / "out_of_fold.csv", index=False)
    (run / "test_predictions.csv").write_text("mine\n1\n")
    with visit(write_report(run)) as page:
        assert plot(page, "val/loss").locator(".scatterlayer .point").count() == 4
        assert "007" not in page.inner_text("body")
        page.get_by_role("button", name="Show test results").click()
        matrix = plot(page, "Confusion matrix, test")
        assert matrix.locator(".xtick text").all_text_contents() == ["007", "=x"]
        assert matrix.evaluate("plot => plot.data[0].text") == [["5", "1"], ["", "7"]]
        bars = plot(page, "Feature importance")
        assert bars.locator(".ytick").all_text_contents() == ["2020", "<b>"]
        assert bars.evaluate("plot => plot.data[0].x") == [0.75, 0.25]
        lines = plot(page, "validation rows").evaluate("p => p.data.map((x) => [x.name, x.y])")
        assert dict(lines) == {"truth": [1, 2], "prediction": [3, 4], "baseline": [5, 6]}
        assert page.evaluate("[...document.images].map((x) => x.naturalWidth)") == [8] * 4
        text = page.inner_text("body")
        assert all(x in text for x in ("step 8", HOSTILE[0], "task: toy", "cannot be shown"))


def test_the_releases_folders_and_their_comparison_open(released, visit):
    runs = Path(shutil.copytree(released / "runs", "runs"))
    compare.main(["-o", "all.html"])
    names = ["for_each", "tpe", "tabular-finished", "tabular-interrupted"]
    for path in ["all.html", *(write_report(runs / name) for name in names)]:
        with visit(path) as page:
            draw_all(page)
            assert column(page, "status") and "damaged" not in page.inner_text("body")


def test_thinning_keeps_a_long_curves_spike_and_ends():
    curve = [2.0] + [1.0] * 9998 + [1.5]
    curve[4321] = 9.0
    page = write_report(write_run("run", metrics={"val/loss": 1.0}, curve=curve)).read_text()
    data = json.loads(page.partition('application/json">')[2].partition("</script>")[0])
    line = data["groups"][0]["rows"][0]["curves"]["val/loss"]
    points = dict(zip(line["x"], line["y"], strict=True))
    assert len(points) < 2100 and (points[1], points[4322], points[10000]) == (2, 9, 1.5)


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
        ("small,0.3", "small", "No key has a range"),
    ],
)
def test_the_edge_of_a_range_follows_its_scale(space, best, answer):
    assert answers({"x": space}, [({"x": 0.3}, 2.0), ({"x": best}, 1.0)])[2].startswith(answer)


@pytest.mark.parametrize(("second", "answer"), [([1.1, 1.3], "No."), ([2.0, 2.2], "Yes.")])
def test_the_lead_is_compared_with_the_spread_over_seeds(second, answer):
    trials = [({"x": 1}, 1.0), ({"x": 1}, 1.2), *(({"x": 2}, loss) for loss in second)]
    found = answers({"x": "1,2"}, trials, seeds=2)[3]
    assert found.startswith(answer) and "deviation is 0.141" in found


def test_one_seed_leaves_the_lead_unknown_even_if_a_point_came_twice():
    trials = [({"x": 1}, 1.0), ({"x": 1}, 1.0), ({"x": 2}, 2.0)]
    assert answers({"x": "1,2"}, trials)[3].startswith("That is unknown")


def test_a_rerun_under_another_name_is_no_second_seed():
    runs = {"a": (1, 1.0), "again": (1, 1.0), "b": (2, 2.0)}
    for name, (x, loss) in runs.items():
        write_run(name, {"data.x": x, "tracking.name": name}, {"val/loss": loss})
    found = dict(analysis.about([reading.read_run(Path(name), name) for name in runs], None))
    assert found["Is its lead larger than the spread over seeds?"].startswith("That is unknown")
    assert "data.x" in found["Do these scores compare?"]


def test_a_better_point_that_has_lost_a_seed_is_named():
    trials = [({"x": 1}, 2.0), ({"x": 1}, 2.2), ({"x": 2}, 1.0), ({"x": 2}, math.nan)]
    best, _, _, lead = answers({"x": "1,2"}, trials, seeds=2)
    assert best.startswith("trial 0") and "trial 2 has 1 from one run, but ranks lower" in best
    assert lead.startswith("It has no lead over trial 2")


def test_progress_counts_points_and_not_their_seeds():
    trials = [({"x": n / 8}, 9.0 - n + seed) for n in range(8) for seed in range(3)]
    assert answers({"x": "interval(0, 1)"}, trials, seeds=3)[1].startswith("Yes. The last 2 of 8")


def test_a_filtered_sweep_is_ranked_anew_and_any_test_metric_is_hidden(visit):
    trials = [({"x": 1}, 3.0), ({"x": 1}, 0.0), ({"x": 2}, 2.0), ({"x": 2}, 2.0)]
    write_sweep(SWEEP, {"x": "1,2"}, trials, seeds=2)
    record = SWEEP / "trials" / "0" / "run.json"
    record.write_text(record.read_text().replace("test/loss", "Accuracy/Test"))
    compare.main([str(SWEEP), "--where", "seed=0", "-o", "part.html"])
    with visit(write_report(SWEEP)) as page:
        assert column(page, "mean of its point") == ["1.500 ± 2.121"] * 2 + ["2.000 ± 0.000"] * 2
    with visit("part.html") as page:
        assert column(page, "name") == ["trial 2", "trial 0"]
        assert "Accuracy/Test" not in page.inner_text("body")


def test_several_points_in_an_epoch_are_drawn_by_step():
    rows = [{"step": step, "epoch": 1, "train/lr": 1 / step} for step in (1, 2, 3)]
    (write_run("run") / "metrics.jsonl").write_text("\n".join(map(json.dumps, rows)))
    assert '"train/lr":{"axis":"step","x":[1,2,3]' in write_report(Path("run")).read_text()
