import itertools
import json
import os
import random
import re
import shutil
import signal
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pandas as pd
import pytest
from PIL import Image, ImageStat
from scipy import stats

from browser import chromium, draw_all, opened, visited
from engine.cli import compare
from engine.report.page import write_report
from harness import results, until
from made_up_folders import edit, live, write_run, write_sweep, write_wide_sweep

SWEEP = Path("sweep")
HOSTILE = ["<img src=x onerror=document.title=1>", "=1+1", "$\\frac$ 猫", "<b>%{x}</b>&amp;"]
PLACE_OF_RATE = "importances(state.group, state.group.rows).findIndex(([x]) => x === 'optim.lr')"


LONG = [f"pretrained/a-very-long-name-of-a-model-{size}-patch16-224" for size in ("base", "tiny")]
OVERLAPS = """() => [...document.querySelectorAll('.plot')].flatMap((plot) => {
  const texts = [...plot.querySelectorAll('.xtick, .ytick, .annotation-text, .legendtext')];
  const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
    && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 2;
  return texts.flatMap((a, n) => texts.slice(0, n)
    .filter((b) => meet(a.getBoundingClientRect(), b.getBoundingClientRect()))
    .map((b) => [a.textContent, b.textContent]));
})"""


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on the PATH")
    with chromium() as started:
        yield started


@pytest.fixture(scope="module")
def visit(browser, tmp_path_factory):
    """One tab opens a copy of each report at one address, and so compiles plotly only once."""
    tab, copy = browser.new_page(offline=True), tmp_path_factory.mktemp("tab") / "report.html"
    return lambda path, *size, **theme: visited(tab, shutil.copy(path, copy), *size, **theme)


@pytest.fixture
def seeded():
    """Points whose means, 9.5, 10.5 and 100.5, have another order as text."""
    points = [{"optim.lr": 0.1, "model.act": "relu"}, {"optim.lr": 0.01, "model.act": "gelu"}]
    points.append({"optim.lr": 0.001, "model.act": "leaky relu"})
    losses = [(10.0, 11.0), (100.0, 101.0), (9.25, 9.75)]
    trials = [(point, x) for point, own in zip(points, losses, strict=True) for x in own]
    return write_sweep(SWEEP, {"optim.lr": "0.1,0.01,0.001"}, trials, seeds=2)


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


def answer(page, question):
    return page.locator("#findings dt", has_text=question).locator("+ dd").text_content()


def saved(page, button):
    with page.expect_download() as started:
        button.click()
    started.value.save_as(name := started.value.suggested_filename)
    return Path(name)


def filter_by(page, text):
    """Return the numbers of the trials that are left, and the page's complaint."""
    page.evaluate("document.querySelector('#table table').id = 'before'")
    page.fill("#filter", text)
    page.locator("#before").wait_for(state="detached")
    return sorted(int(x.split()[1]) for x in column(page, "name")), page.text_content("#problem")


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
        assert set(HOSTILE[1:]) < set(page.locator(".ytick text").all_text_contents())
        assert page.title() == "sweep" and not page.locator("img, a").count()
        failure = page.locator("#sections").text_content()
        assert "trial 12, trial 13, trial 14, with probe.do=raise" in failure
        assert "in misbehave" in failure and "boom <script>" in failure

        assert filter_by(page, "<b>%{x}") == ([9, 10, 11], "")
        page.fill("#filter", "")
        page.locator("#count:empty").wait_for(state="attached")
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
    points = dict(zip(line["epoch"], line["y"], strict=True))
    assert len(points) < 2100 and (points[1], points[4322], points[10000]) == (2, 9, 1.5)


def test_a_filtered_sweep_is_ranked_anew_and_any_test_metric_is_hidden(visit):
    trials = [({"x": 1}, 3.0), ({"x": 1}, 0.0), ({"x": 2}, 2.0), ({"x": 2}, 2.0)]
    write_sweep(SWEEP, {"x": "1,2"}, trials, seeds=2)
    record = SWEEP / "trials" / "0" / "run.json"
    record.write_text(record.read_text().replace("test/loss", "Accuracy/Test"))
    compare.main([str(SWEEP), "--where", "seed=0", "-o", "part.html"])
    with visit(write_report(SWEEP)) as page:
        assert column(page, "mean of its point") == ["1.500 ± 2.121"] * 2 + ["2.000 ± 0.000"] * 2
    with visit("part.html") as page:
        assert column(page, "name") == ["trial 0", "trial 2"]  # by their means over both seeds
        assert column(page, "mean of its point") == ["1.500 ± 2.121", "2.000 ± 0.000"]
        assert "Accuracy/Test" not in page.inner_text("body")


def test_the_mean_of_a_point_sorts_as_a_number(visit, seeded):
    with visit(write_report(seeded)) as page:
        for expected in ([9.5, 10.5, 100.5], [100.5, 10.5, 9.5]):
            page.get_by_role("button", name="mean of its point").click()
            assert [float(x.split()[0]) for x in column(page, "mean of its point")][::2] == expected


NO_OR = 'takes one value. All conditions must hold, so there is no "or".'


def test_a_filter_is_taken_as_it_is_typed_or_says_what_is_wrong(visit, seeded):
    everything = list(range(6))
    cases = {
        "optim.lr < 0.05": ([2, 3, 4, 5], ""),
        "mean of its point > 10": ([0, 1, 2, 3], ""),
        "Mean of its point <= 10.5 and seed == 1": ([1, 5], ""),
        "lr>=1e-2, act = 'GELU'": ([2, 3], ""),
        "model.act = leaky relu seed != 0": ([5], ""),
        "relu val/loss ≤ 10": ([0, 4, 5], ""),
        "trial 3": ([3], ""),
        "LR < 0.05": ([2, 3, 4, 5], ""),
        "gelu completed": ([2, 3], ""),
        "seed != 0,1": (everything, f"seed {NO_OR}"),
        "lr = 0.1 or lr = 0.01": ([2, 3], f"lr {NO_OR}"),
        "lrr < 1": (everything, "There is no column lrr."),
        "optim.lr < small": (everything, "small is not a number."),
        "optim.lr <": (everything, "optim.lr < needs a value."),
        "status > 1": (everything, "status holds no numbers."),
        "0.05 < lr": (everything, "Write the column first, as in val/loss < 1."),
        "test/loss < 17": (everything, "Switch on the test scores to filter by test/loss."),
        "status = done": ([], "No row has status = done."),
        "swish": ([], 'No row has the text "swish".'),
        "act = gelu lr = 0.1": ([], "No row meets all of these at once."),
    }
    with visit(write_report(seeded)) as page:
        assert {text: filter_by(page, text) for text in cases} == cases


def test_the_flags_of_compare_reach_the_page(visit, seeded):
    flags = ["--where", "optim.lr>0.005", "--sort", "test/loss", "--reverse"]
    compare.main([str(seeded), *flags, "--columns", "name,test/*,optim.name", "-o", "sweep.html"])
    with visit("sweep.html") as page:
        assert column(page, "name") == ["trial 3", "trial 2", "trial 1", "trial 0"]
        assert page.locator("#table th").all_text_contents() == ["name", "test/loss", "optim.name"]
        assert "Only those with optim.lr>0.005" in page.inner_text("#summary")
    for name, accuracy in {"a": 0.5, "b": 0.9, "c": 0.7, "d": 0.1}.items():
        write_run(f"runs/{name}", metrics={"val/loss": accuracy, "val/accuracy": accuracy})
    compare.main(["--sort", "val/accuracy", "--where", "name != d", "-o", "runs.html"])
    with visit("runs.html") as page:
        assert column(page, "name") == ["b", "c", "a"]
        assert page.text_content("th[aria-sort=descending]") == "val/accuracy"


def test_curves_share_one_unit_which_the_reader_chooses(visit):
    rows = [{"step": 5, "epoch": 1, "val/loss": 4.0}]
    rows += [{"step": 10, "epoch": 1, "val/loss": 1.0, "time/epoch_seconds": 6.0}]
    rows += [{"step": 20, "epoch": 2, "val/loss": 2.0, "time/epoch_seconds": 3.0}]
    by_step = [{"step": step, "val/loss": 5.0} for step in (100, 400)]
    for name, own, loss in (("timed", rows, 1.0), ("general", by_step, 5.0)):
        run = write_run(f"runs/{name}", metrics={"val/loss": loss})
        (run / "metrics.jsonl").write_text("\n".join(map(json.dumps, own)))
    compare.main(["-o", "runs.html"])
    expected = {
        "steps": ("step", {"timed": [5, 10, 20], "general": [100, 400]}, "step 10"),
        "epochs": ("epoch", {"timed": [0.5, 1, 2]}, "epoch 1"),
        "time": ("seconds of training", {"timed": [3, 6, 9], "general": [0.5, 2]}, "epoch 1"),
    }
    with visit("runs.html") as page:
        assert page.input_value("#unit") == "step"  # That is the one which both have.
        for unit, (title, places, best) in expected.items():
            page.select_option("#unit", label=unit)
            curves = plot(page, "val/loss")
            lines = curves.evaluate("plot => plot.data.map((x) => [x.name, x.x.slice(0, -1)])")
            assert {name: x for name, x in lines if x} == places
            assert curves.locator(".xtitle").text_content() == title
            assert curves.locator(".annotation-text").text_content() == f"best: 1 at {best}"
            assert ("no epochs: 1 of 2 runs" in page.inner_text("#sections")) == (unit == "epochs")


def test_the_answers_and_the_table_name_one_winner_over_seeds(visit):
    for name, losses in {"lucky": [1.0, 4.0, 4.5], "steady": [2.0, 2.1, 2.2]}.items():
        for seed, loss in enumerate(losses):
            write_run(f"runs/{name}-{seed}", {"model.kind": name, "seed": seed}, {"val/loss": loss})
    compare.main(["-o", "runs.html"])
    with visit("runs.html") as page:
        assert answer(page, "best").startswith("steady-0, with val/loss 2.100 ± 0.100 over 3 runs")
        assert answer(page, "lead").startswith(
            "Cannot tell. It is ahead of the setting of lucky-0 by 1.07"
        )
        best = page.locator("#table tr.best td:first-child").all_text_contents()
        assert best == ["steady-0", "steady-1", "steady-2"]


def test_a_box_may_be_narrow_or_start_outside_the_axes_and_the_plot_stays_in_place(visit):
    trials = [({"x": n / 10, "y": n % 2}, 1.0 + n) for n in range(10)]
    write_sweep(SWEEP, {"x": "interval(0, 0.9)", "y": "0,1"}, trials)
    with visit(write_report(SWEEP)) as page:
        best = plot(page, "The best so far")
        box, points = best.bounding_box(), best.locator(".scatterlayer .point")
        places = sorted(centre(point) for point in points.all())
        (x, y), top = places[4], places[9][1]
        page.mouse.move(x - 3, top - 3)  # It is above the point, which plotly's own box would take.
        page.mouse.down()
        page.mouse.move(x + 3, y - 20)
        page.mouse.up()
        assert page.text_content("#problem") == "That box holds no points."
        drag(page, (box["x"] + 2, box["y"] + box["height"] - 2), (x + 4, y - 4))
        assert column(page, "name") == [f"trial {n}" for n in range(5)]
        assert plot(page, "The best so far").bounding_box()["y"] == pytest.approx(box["y"], abs=1)

        page.click("#clear")
        box = plot(page, "All keys at once").locator(".nsewdrag").bounding_box()
        x = box["x"] + box["width"] * 1.4 / 3  # just before the axis of y, and not touching it
        drag(page, (x - 9, box["y"] + box["height"] / 2), (x, box["y"] - 30))
        assert column(page, "name") == [f"trial {n}" for n in (1, 3, 5, 7, 9)]


@pytest.mark.parametrize(("width", "theme"), [(1400, "light"), (700, "dark")])
def test_no_ticks_overlap_long_names_are_whole_and_the_theme_is_followed(visit, width, theme):
    points = itertools.product(LONG, (0.5, 0.51, 0.52, 1.5), ("plateau", "constant", "cosine"))
    keys = ["model.name", "model.width", "model.a_long_key_for_the_kind_of_schedule"]
    trials = [(dict(zip(keys, x, strict=True)), 1 + n / 7) for n, x in enumerate(points)]
    write_sweep(SWEEP, {"model.width": "0.5,0.51,0.52,1.5"}, trials)
    with visit(write_report(SWEEP), width, theme=theme) as page:
        draw_all(page)
        assert page.evaluate(OVERLAPS) == []
        assert plot(page, "model.name").locator(".ytick").all_text_contents() == LONG
        assert set(LONG) < set(plot(page, "All keys").locator(".annotation").all_text_contents())
        assert keys[2] in plot(page, "Which keys").locator(".ytick").all_text_contents()
        is_cut = "cells => cells.some((cell) => cell.scrollWidth > cell.clientWidth + 1)"
        assert not page.locator("#table td").evaluate_all(is_cut)
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        for part in (page.locator("#table"), plot(page, "The best so far")):
            part.screenshot(path="part.png")
            (brightness,) = ImageStat.Stat(Image.open("part.png").convert("L")).mean
            assert brightness < 60 if theme == "dark" else brightness > 200


def test_each_plot_saves_as_svg_and_png_on_white(visit, seeded):
    with visit(write_report(seeded), theme="dark") as page:
        buttons = page.get_by_role("button", name="SVG").all()
        assert len(buttons) == page.locator(".plot").count() > 5
        drawings = {path.name: path for path in (saved(page, button) for button in buttons)}
        assert len(drawings) == len(buttons)
        words = set(ElementTree.parse(drawings["sweep-model-act.svg"]).getroot().itertext())
        assert {"leaky relu", "val/loss"} <= words
        picture = Image.open(saved(page, page.get_by_role("button", name="PNG").first))
        assert picture.height == 3 * 340 and picture.convert("L").getpixel((0, 0)) == 255
        assert picture.convert("L").getextrema()[0] < 100


def test_the_filtered_table_saves_as_compare_writes_it(visit):
    names = [
        *HOSTILE,
        "@SUM(A1)",
        "-2+3",
        r"\input{x} 100% a_b & #1 ~^",
        "[a--b] ,, \"q\" 'r'",
        "out",
    ]
    for number, (name, seed) in enumerate(itertools.product(names, range(2))):
        keys = {"tracking.name": name, "model.text": name, "seed": seed}
        write_run(f"runs/{number}", keys, {"val/loss": -2.5e-7 * (number + 1) / 3, "=x": 1.5})
    flags = ["--average", "--sort", "val/loss", "--columns", "name,val/loss,=x,model.text"]
    compare.main([*flags, "-o", "runs.html"])
    for name in ("table.csv", "table.tex"):
        compare.main([*flags, "--where", "name!=out", "-o", name])
    with visit("runs.html") as page:
        page.fill("#filter", "name != out")
        page.get_by_text("8 of 9 shown").wait_for()
        ours, latex = (saved(page, page.locator(button)) for button in ("#csv", "#latex"))
    found = pd.read_csv(ours)
    pd.testing.assert_frame_equal(found, pd.read_csv("table.csv"), check_dtype=False, atol=0)
    assert {"'=1+1", "'@SUM(A1)", "'-2+3"} < set(found["name"]) and "'=x" in found
    assert latex.read_text().split() == Path("table.tex").read_text().split()


@pytest.mark.skipif(not shutil.which("pdftoppm"), reason="pdftoppm is not on the PATH")
def test_the_page_prints_every_plot_and_column_on_white(visit):
    write_wide_sweep(SWEEP, 30)
    with visit(write_report(SWEEP), theme="dark") as page:
        names = page.locator("#table th").all_text_contents()
        page.pdf(path="page.pdf", format="A4")
        assert page.locator("#table table").count() == 1  # The screen is as it was.
    text = subprocess.check_output(["pdftotext", "-raw", "page.pdf", "-"], text=True)
    tables, plots = text.split("The search\n")
    assert all(name in tables for name in names) and "The first 20 of 30 rows" in tables
    assert all(x in plots for x in ("best so far", "trials, in order", "worst", "best: "))
    assert len(re.findall(r"^model\.k\d+$", plots.partition("against each key")[2], re.M)) >= 12
    subprocess.run(["pdftoppm", "-r", "30", "-gray", "page.pdf", "sheet"], check=True)
    sheets = [ImageStat.Stat(Image.open(path)).mean[0] for path in Path().glob("sheet*")]
    assert len(sheets) > 2 and all(220 < brightness < 254.5 for brightness in sheets)


def test_groups_come_with_the_least_gain_over_their_baseline_first(visit):
    scores = {"north": (1.0, 4.0), "south": (30.0, 20.0), "west": (9.0, 10.0)}
    write_sweep(SWEEP, {}, [({"shop": shop}, loss) for shop, (loss, _) in scores.items()])
    edit(SWEEP / "sweep.json", group_key="shop", groups=[*scores])
    for number, (loss, baseline) in enumerate(scores.values()):
        metrics = {"val/loss": loss, "val/baseline_loss": baseline}
        metrics |= {"test/loss": loss, "test/baseline_loss": 2 * loss}
        edit(SWEEP / f"trials/{number}/run.json", metrics=metrics)
    with visit(write_report(SWEEP)) as page:
        gains = page.locator("#groups td:nth-child(-n+2)").all_text_contents()
        assert gains == ["south", "-50.0%", "west", "+10.0%", "north", "+75.0%"]
        assert column(page, "name") == ["trial 1"] and "+50.0%" not in page.inner_text("#groups")
        page.check("#test")
        assert page.locator("#groups td:nth-child(3)").all_text_contents() == ["+50.0%"] * 3

    rows = [(n, f"shop {n % 6}", n, n + n % 6 * (-1) ** (n // 6), n + 4) for n in range(18)]
    frame = pd.DataFrame(rows, columns=["row", "group", "truth", "prediction", "baseline"])
    frame.to_csv(write_run("run", curve=[1.0]) / "out_of_fold.csv", index=False)
    errors = frame[["prediction", "baseline"]].sub(frame.truth, axis=0).abs()
    errors = errors.groupby(frame.group).mean()
    expected = (1 - errors.prediction / errors.baseline).sort_values()
    with visit(write_report(Path("run"))) as page:
        titles = page.locator("figcaption span").all_text_contents()
        assert titles[0].startswith("Gain over") and titles[-4].endswith("rows of shop 5")
        bars = plot(page, "Gain over")
        assert bars.locator(".ytick").all_text_contents() == list(expected.index)
        assert bars.evaluate("plot => plot.data[0].x") == pytest.approx(list(expected))


def test_an_open_tab_follows_a_live_sweep_and_keeps_what_the_reader_has_set(browser):
    write_wide_sweep(SWEEP, 40)
    for number in range(30, 40):
        (SWEEP / f"trials/{number}").rename(f"later-{number}")

    def add_trials(numbers):
        for number in numbers:
            Path(f"later-{number}").rename(SWEEP / f"trials/{number}")
        write_report(SWEEP)
        page.clock.fast_forward(10_000)
        page.get_by_text(f"search of {numbers[-1] + 1} trials").wait_for(state="attached")

    def places():
        lines = page.locator("figure", has_text="All keys").bounding_box()["y"]
        return round(lines), page.locator("#table").evaluate("table => table.scrollLeft")

    with live(SWEEP, running=[29]), opened(browser, write_report(SWEEP)) as page:
        page.clock.install()
        page.reload()
        assert answer(page, "best").startswith("So far")
        assert page.evaluate("pointsOf(state.group.rows).length") == 29
        page.get_by_role("button", name="model.k3").click()
        filter_by(page, "model.act = relu")
        before = column(page, "name")
        add_trials(range(30, 35))
        assert set(column(page, "model.act")) == {"relu"}
        assert set(before) < set(column(page, "name"))
        assert column(page, "model.k3") == sorted(column(page, "model.k3"), key=float)

        box = plot(page, "All keys at once").locator(".nsewdrag").bounding_box()
        drag(page, (box["x"] + 9, box["y"]), (box["x"] + 70, box["y"] + box["height"] / 2))
        page.locator("#table").evaluate("table => table.scrollTo(200, 0)")
        page.locator("#sections").evaluate("x => scrollBy(0, x.getBoundingClientRect().top + 450)")
        before = column(page, "name"), places()
        edit(SWEEP / "sweep.json", ended=True)
        add_trials(range(35, 40))
        assert (column(page, "name"), places()) == before
        assert "updates itself" not in page.text_content("#summary")
        page.clock.fast_forward(10_000)
        assert not page.locator("iframe").count()


def test_fresh_seeds_name_the_winner_and_stay_out_of_the_analysis_of_the_search(visit):
    searched = [({"x": n / 8, "y": n % 2}, 1.0 + n) for n in range(8)]
    fresh = {0: [5.0, 5.5, 5.2], 1: [3.0, 3.3, 3.4]}
    repeats = [(searched[n][0], loss) for n, losses in fresh.items() for loss in losses]
    write_sweep(SWEEP, {"x": "interval(0, 1)", "y": "0,1"}, searched + repeats)
    write_sweep("plain", {"x": "interval(0, 1)", "y": "0,1"}, searched)
    for n in range(6):
        edit(SWEEP / f"trials/{8 + n}/trial.json", index=n // 3, confirms=n // 3, seed=1001 + n % 3)
    edit(SWEEP / "sweep.json", idle_keys=["y"])

    def of_the_search():
        said = [answer(page, question) for question in ("keys matter", "improving")]
        line = plot(page, "The best so far").evaluate("plot => [plot.data[0].x, plot.data[0].y]")
        return said, line, page.locator("figcaption span").all_text_contents()

    with visit(write_report(Path("plain"))) as page:
        expected = of_the_search()
    expected[0][1] += " This goes by the search's own scores, without the fresh seeds."
    with visit(write_report(SWEEP)) as page:
        low, high = stats.ttest_1samp(fresh[1], 0).confidence_interval()
        score = f"3.233 (95% interval {low:.4g} to {high:.4g}, 3 fresh seeds)"
        assert answer(page, "best").startswith(f"trial 11, with val/loss {score}")
        low, high = stats.ttest_rel(*fresh.values()).confidence_interval()
        assert f"trial 8 by 2 in the mean, with a 95% interval of {low:.3g} to {high:.3g}" in (
            answer(page, "lead")
        )
        assert column(page, "confirms") == ["trial 1"] * 3 + ["trial 0"] * 3 + [""] * 8
        assert page.locator("tr.best").count() == 3 and of_the_search() == expected
        assert plot(page, "The best so far").evaluate("plot => plot.data.at(-1).y") == [2]
        assert "No trial's curve depends on y." in answer(page, "change nothing")


@pytest.mark.parametrize("own", [0, 1e-6, 5])
def test_a_winner_outside_the_space_is_drawn(visit, own):
    trials = [({"x": own}, 1.0), *(({"x": 10.0**-n}, 2.0 + n) for n in range(4))]
    with visit(
        write_report(write_sweep(SWEEP, {"x": "tag(log, interval(1e-3, 1))"}, trials))
    ) as page:
        drawn = plot(page, re.compile("^x")).evaluate("plot => plot.layout.xaxis")
    low, high = (10**end if drawn["type"] == "log" else end for end in drawn["range"])
    assert low < min(own, 1e-3) and max(own, 1) < high


def test_keys_are_seldom_named_for_scores_that_are_noise(visit):
    space, named = {f"k{n}": "interval(0, 1)" for n in range(7)}, 0
    for seed in range(8):
        draw = random.Random(seed).random
        trials = [({key: draw() for key in space}, draw()) for _ in range(30)]
        with visit(write_report(write_sweep(Path(str(seed)), space, trials))) as page:
            named += "explains" in answer(page, "keys matter")
    assert named <= 1


def test_one_diverged_trial_does_not_flatten_the_others(visit):
    trials = [({"x": n / 20}, 0.3 + n / 40 if n else 25.0) for n in range(20)]
    with visit(write_report(write_sweep(SWEEP, {"x": "interval(0, 1)"}, trials))) as page:
        assert plot(page, re.compile("^x")).evaluate("plot => plot.layout.yaxis.type") == "log"


def test_a_forecast_has_one_point_for_each_date_and_a_curve_does_not_pose_as_the_score(visit):
    write_run("run", metrics={"val/loss": 0.5})
    Path("run/metrics.jsonl").write_text('{"step": 1, "val/loss": 0.75}\n')
    rows = [
        f"{day},{day},{day + ahead},{day + ahead},{ahead},0"
        for day in (1, 2, 3)
        for ahead in (1, 2, 3)
    ]
    header = "row,time,forecast_for,truth,prediction,baseline"
    Path("run/out_of_fold.csv").write_text("\n".join([header, *rows]))
    with visit(write_report(Path("run"))) as page:
        lines = plot(page, "latest forecast").evaluate("p => p.data.map((x) => [x.name, x.y])")
        mark = plot(page, "val/loss").locator(".annotation-text").text_content()
    assert dict(lines)["truth"] == [2, 3, 4, 5, 6] and dict(lines)["prediction"] == [1, 1, 1, 2, 3]
    assert mark == "best logged: 0.75 at step 1"


def test_a_failed_run_beside_means_gives_no_axis_and_its_error_stays_out_of_a_paper(visit):
    for number, (x, seed) in enumerate(itertools.product((1, 2), (0, 1))):
        write_run(f"runs/{number}", {"model.x": x, "seed": seed}, {"val/loss": x + seed / (x + 3)})
    write_run("runs/bad", {"model.x": 3, "seed": 1})
    edit(Path("runs/bad/run.json"), status="failed", error="It has broken")
    compare.main(["--average", "-o", "runs.html"])
    with visit("runs.html") as page:
        titles = page.locator("figcaption span").all_text_contents()
        assert "model.x" in titles and "seed" not in titles
        assert "ahead of the setting of " in answer(page, "lead")
        assert "It has broken" in column(page, "error")
        with page.expect_download() as saving:
            page.get_by_role("button", name="LaTeX").click()
        latex = Path(saving.value.path()).read_text()
    assert "failed" in latex and "broken" not in latex


def test_the_page_of_a_sweep_that_was_stopped_is_not_live(cli, gated, visit):
    sweep = cli.start_sweep("gated", SWEEP, "gate=0,1", "sweep.parallel=1")
    until(Path("waiting-0").exists)
    with visit(write_report(SWEEP)) as page:
        assert "updates itself" in page.text_content("#summary")
    os.kill(sweep.pid, signal.SIGINT)
    sweep.wait(130)
    with visit(SWEEP / "report.html") as page:
        summary = page.text_content("#summary")
    assert "It was interrupted" in summary and "updates itself" not in summary


def test_the_page_of_a_sweep_that_has_given_up_is_not_live(cli, visit):
    keys = ["seed=0,1", "sweep={parallel: 1, give_up_after: 1}"]
    cli.sweep("toy", SWEEP, *keys, TOY_RAISE_IN="training pass 1", status=1)
    with visit(SWEEP / "report.html") as page:
        assert "updates itself" not in page.text_content("#summary")
