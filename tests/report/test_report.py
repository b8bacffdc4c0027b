import html
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from harness import results

SWEEP = Path("sweep")
HOSTILE = ["<img src=x onerror=document.title=1>", "=1+1", "$\\frac$ 猫"]

INSPECT = """<script>
const column = (name) => {
  const header = [...document.querySelectorAll("th")].find((th) => th.textContent === name);
  const rows = () => [...document.querySelectorAll("tbody tr")];
  return {header, cells: () => rows().map((row) => row.cells[header.cellIndex].textContent)};
};
const x = column("probe.x"), seen = {ranked: x.cells(), texts: column("probe.do").cells()};
x.header.click(); seen.up = x.cells();
x.header.click(); seen.down = x.cells();
addEventListener("load", () => {
  Object.assign(seen, {title: document.title, images: document.images.length,
    figures: [...document.querySelectorAll("svg")].filter((svg) => svg.clientWidth > 200).length,
    text: document.body.innerText});
  document.body.textContent = JSON.stringify(seen);
});
</script>"""


def in_chromium(page):
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update"]
    flags += [
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={Path('profile').absolute()}",
    ]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    Path("page.html").write_text(page.replace("</body>", f"{INSPECT}</body>"))
    command = ["chromium", *flags, "--dump-dom", Path("page.html").absolute().as_uri()]
    dom = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    return json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))


def test_the_report_opens_offline_sorts_and_keeps_users_text_as_text(cli):
    values = ",".join(f"'{text}'" for text in HOSTILE)
    cli.sweep("probe", SWEEP, f"probe.do={values},raise", "probe.x=10,0.3,-9")
    rows = results(SWEEP)
    assert [row["probe.do"] for row in rows[::3]] == [HOSTILE[0], "'=1+1", HOSTILE[2], "raise"]
    assert rows[2]["probe.x"] == "-9"
    page = (SWEEP / "report.html").read_text()
    assert not re.search(r"""(src|href)=["'](?!#)""", page)
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on the PATH, so the page was not opened")
    seen = in_chromium(page)
    assert seen["ranked"][:9] == ["0.3"] * 3 + ["-9"] * 3 + ["10"] * 3
    assert seen["up"] == seen["down"][::-1] == ["-9"] * 4 + ["0.3"] * 4 + ["10"] * 4
    assert set(seen["texts"]) == {*HOSTILE, "raise"}
    assert (seen["title"], seen["images"]) == ("sweep", 0)
    assert seen["figures"] == 4  # the curves, two parameters and memory
    assert "in misbehave" in seen["text"] and "boom <script>" in seen["text"]


def test_a_single_run_has_a_report_too(reference):
    from engine.report.page import write_report

    page = write_report(Path(shutil.copytree(reference, "run"))).read_text()
    assert "test/accuracy" in page and "task: toy" in page and page.count("<svg") >= 5
