"""Opening a report in the Chromium that is on the PATH, with no network."""

import contextlib
import shutil
from pathlib import Path

from playwright.sync_api import sync_playwright


@contextlib.contextmanager
def chromium():
    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@contextlib.contextmanager
def opened(browser, path, width=1400, height=900):
    """In a new tab, which takes seconds to compile plotly."""
    with browser.new_page(offline=True) as tab, visited(tab, path, width, height) as page:
        yield page


@contextlib.contextmanager
def visited(tab, path, width=1400, height=900, theme="light"):
    """Fails if the page logs an error, or asks for anything but itself."""
    address, problems = Path(path).absolute().as_uri(), []
    own = (address, "data:", "blob:")
    listeners = {
        "console": lambda line: line.type != "error" or problems.append(line.text),
        "pageerror": lambda error: problems.append(error.stack),
        "request": lambda r: r.url.startswith(own) or problems.append(r.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    try:
        tab.set_viewport_size({"width": width, "height": height})
        tab.emulate_media(color_scheme=theme)
        tab.goto(address)
        yield tab
    finally:
        tab.goto("about:blank")
        for event, listener in listeners.items():
            tab.remove_listener(event, listener)
        assert not problems, problems


def draw_all(page):
    """Scroll past every plot, as each is drawn when it comes into view."""
    for plot in page.locator(".plot").all():
        plot.scroll_into_view_if_needed()
        plot.locator(".main-svg").first.wait_for()
    page.evaluate("scrollTo(0, 0)")
