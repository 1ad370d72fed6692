"""Debian's Chromium, driven by Playwright."""

import shutil

import pytest

from tests.labs.support import unavailable

CHROMIUM = shutil.which("chromium")  # Found now, since some tests empty the PATH.


@pytest.fixture(scope="module")
def chromium():
    if not CHROMIUM:
        unavailable("needs chromium; .ci/run installs it")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        environment = {"PATH": "/usr/bin:/bin"}  # Its launcher is a shell script.
        yield playwright.chromium.launch(executable_path=CHROMIUM, env=environment)


@pytest.fixture
def open_tab(chromium):
    """`open_tab(url, **context)`. A console error, dialog or outside request fails the test."""
    contexts, complaints = [], []

    def start(url, **options):
        context = chromium.new_context(base_url=url, **options)
        contexts.append(context)
        tab = context.new_page()
        tab.set_default_timeout(45_000)
        tab.on("console", lambda said: said.type == "error" and complaints.append(said.text))
        tab.on("pageerror", complaints.append)
        tab.on("dialog", lambda dialog: (complaints.append(dialog.message), dialog.dismiss()))
        tab.on("request", lambda asked: asked.url.startswith(url) or complaints.append(asked.url))
        return tab

    yield start
    for context in contexts:
        context.close()
    assert complaints == []


def settled(tab):
    """Waits for the parts that load later, and for the charts."""
    tab.wait_for_load_state()
    pending = "[data-load]:not([data-loaded]), [data-chart]:not(.js-plotly-plot)"
    tab.locator(pending).first.wait_for(state="detached")
    return tab
