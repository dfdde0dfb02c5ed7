"""A real Chromium that calls no other host by itself."""

import contextlib
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

BROWSERS = ("chromium", "chromium-browser", "google-chrome", "google-chrome-stable")
CHROME_ON_MACOS = "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome"
QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
QUICK_TIMERS = "{ const later = setTimeout; setTimeout = (f, ms) => later(f, Math.min(ms, 100)) }"

expect.set_options(timeout=30_000)


@contextlib.contextmanager
def running_browser():
    with sync_playwright() as playwright:
        candidates = [
            *map(shutil.which, BROWSERS),
            playwright.chromium.executable_path,
            CHROME_ON_MACOS,
        ]
        found = next((path for path in candidates if path and Path(path).exists()), None)
        if found is None:
            pytest.skip("needs Chromium or Chrome: run `playwright install chromium`")
        yield playwright.chromium.launch(executable_path=found, args=QUIET)


@contextlib.contextmanager
def open_tab(browser):
    """A tab that fails the test on a script error, a broken policy or a call to another host."""
    faults = []
    page = browser.new_page()
    page.add_init_script(QUICK_TIMERS)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
    page.on(
        "request", lambda call: call.url.startswith("http://127.0.0.1:") or faults.append(call.url)
    )
    yield page
    page.close()
    assert faults == []
