"""compare.py on 1,000 runs, and the report of 2,000 trials. The second needs Chromium."""

import sys
import time
from pathlib import Path

from comparison import spread
from scratch import harness, in_project, parse_arguments, timed

sys.path.insert(0, str(harness.TEMPLATE))

import browser
import made_up_folders

# playwright's own waits look only every 500 ms, which would count against the page.
UNTIL_SHOWN = """async (selector) => {
  while (!document.querySelector(selector)) await new Promise(requestAnimationFrame);
  await new Promise((painted) => requestAnimationFrame(() => setTimeout(painted)));
}"""


def listing() -> None:
    for n in range(1000):
        keys = {"seed": n % 5, "optim.lr": 0.001 * (1 + n // 5), "model.hidden": 2 ** (n % 7)}
        made_up_folders.write_run(f"runs/{n}", keys, {"val/loss": 1 / (n + 1), "test/loss": 0.5})
    print(f"Listing 1,000 runs: {spread([timed('compare.py') for _ in range(5)])} s")
    assert len(Path("stdout.txt").read_text().splitlines()) == 1001


def report() -> None:
    sweep, _ = made_up_folders.write_wide_sweep("sweep", 2000, epochs=100)
    seconds = timed("compare.py", sweep, "-o", "report.html")
    size = Path("report.html").stat().st_size / 1e6
    print(f"A report of 2,000 trials: written in {seconds:.1f} s, {size:.1f} MB")
    opening, filtering = [], []
    for _ in range(15):
        with browser.chromium() as chromium:
            started = time.perf_counter()
            with browser.opened(chromium, "report.html") as page:
                page.evaluate(UNTIL_SHOWN, ".plot .point")
                page.locator("#table th button").nth(3).dispatch_event("click")
                page.evaluate(UNTIL_SHOWN, "th[aria-sort]")
                opening.append((opened := time.perf_counter()) - started)
                page.fill("#filter", "model.k9<0.5")
                page.evaluate(UNTIL_SHOWN, "body:has(#count:not(:empty)) .plot .point")
                filtering.append(time.perf_counter() - opened)
    print(f"  until it has drawn its first plots and sorted on a click: {spread(opening)} s")
    print(f"  until a filter has been applied: {spread(filtering)} s")


parts = parse_arguments(__doc__, listing, report).parts
with in_project():
    for part in parts:
        part()
