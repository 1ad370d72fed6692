"""The pages in a real browser, on a simulated store that the real collector filled."""

import time

import pytest

from gputally.cli.main import run
from gputally.web.sitemap import MENU_PAGES
from tests import slurm_text
from tests.labs.browser import settled
from tests.labs.prometheus import Prometheus, card, series
from tests.labs.web import HOSTILE, alone_in, serving

START = (slurm_text.NOW - 2 * 3600) // 300 * 300


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Job 7 has held n1's first card for two hours. Its exporter was away, and then it failed."""
    folder = tmp_path_factory.mktemp("stored")
    began = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(START))
    texts = {
        "nodes": slurm_text.node(used="gpu:a100:1(IDX:0)", more="Partitions=gpu"),
        "jobs": slurm_text.shown_job(
            *(7, "gres/gpu=1", [("n1", "gpu:a100:1(IDX:0)")]),
            name=HOSTILE,
            more=f"StartTime={began} RunTime=02:00:00",
        ),
        "sacct": slurm_text.sacct(slurm_text.row(6)),
    }
    for name, text in texts.items():
        (folder / name).write_text(text)
    readings = {
        "GPU_UTIL": 60,
        "FB_USED": 8192,
        "FB_FREE": 73728,
        "POWER_USAGE": 250,
        "GPU_TEMP": 65,
    }
    labels, count = card("n1", 0, hpc_job="7"), (int(time.time()) - START) // 30
    values = {
        name: [value] * 80 + [None] * 60 + [value] * (count - 140)
        for name, value in readings.items()
    }
    values["XID_ERRORS"] = [0] * 200 + [48] * (count - 200)
    store = str(folder / "store.db")
    with Prometheus() as prometheus:
        prometheus.load([series(f"DCGM_FI_DEV_{n}", labels, START, v) for n, v in values.items()])
        with alone_in(folder):
            sources = [word for name in texts for word in ("--from", str(folder / name))]
            words = ["--prometheus", prometheus.url, "--store", store, "--since", "3h"]
            assert run(["collect", "--once", *sources, *words]) == 0
    with alone_in(folder), serving(folder, store=store) as client:
        yield client


@pytest.fixture
def sign_in(chromium, stored, open_tab):
    def start(**options):
        tab = open_tab(stored.url, **options)
        tab.goto(f"/?token={stored.server.authenticator.one_off}")
        return settled(tab)

    return start


def test_from_the_overview_down_to_a_card(sign_in):
    tab = sign_in(viewport={"width": 1440, "height": 900})

    def follow(panel, text, heading):
        tab.locator(panel).get_by_role("link", name=text, exact=True).first.click()
        tab.get_by_role("heading", level=1, name=heading).wait_for()
        settled(tab)

    assert "token" not in tab.url
    assert "XID 48" in tab.inner_text("#sick")
    follow("#groups", "gpu", "gpu")
    follow("#nodes", "n1", "n1")
    follow("#workloads", HOSTILE, HOSTILE)
    assert "60%" in tab.inner_text(".figures")
    assert tab.locator("#verdicts tbody tr").count() > 0
    chart = tab.locator("[data-chart]").first
    assert "xid 48" in chart.text_content()
    assert chart.locator(".trace").nth(1).locator(".js-line").count() == 2  # The gap is a gap.
    follow("#gpus", "0", "Card n1/0")
    assert tab.locator(".js-plotly-plot").count() == 4
    tab.get_by_role("link", name="1h", exact=True).click()
    tab.wait_for_url("**since=1h")
    with settled(tab).expect_download() as download:
        tab.locator("#faults").get_by_role("link", name="CSV").click()
    assert "XID 48" in download.value.path().read_text()


def test_every_page_fits_a_phone_in_the_dark(sign_in):
    tab = sign_in(viewport={"width": 360, "height": 740}, color_scheme="dark")
    for path in [
        *(page.path for page in MENU_PAGES),
        "job?id=7",
        "card?card=n1/0",
    ]:
        tab.request.get(f"/{path}", timeout=120_000)  # Or a slow machine would show "working".
        tab.goto(f"/{path}")
        assert settled(tab).evaluate("document.documentElement.scrollWidth") == 360, path
    assert tab.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(13, 17, 23)"


def test_the_free_page_by_keyboard_and_its_refresh(sign_in):
    tab = sign_in()
    tab.clock.install()
    tab.goto("/free")
    with tab.expect_response("**/free"):
        tab.clock.fast_forward(16_000)
    tab.keyboard.press("Tab")
    tab.keyboard.press("Enter")  # Skips the menu.
    tab.keyboard.press("Tab")
    with tab.expect_navigation():
        tab.keyboard.type("gpus=3\n")
    assert "--gres=gpu" in tab.inner_text("#fits")


def test_a_selected_request_outlasts_the_refresh_and_is_copied(sign_in):
    tab = sign_in(permissions=["clipboard-read", "clipboard-write"])
    tab.clock.install()
    tab.goto("/free?fit=gpus=1")
    request = tab.locator("#fits pre").first
    request.click()
    asked = []
    tab.on("request", asked.append)
    tab.clock.fast_forward(16_000)
    assert (tab.evaluate("getSelection().toString()").strip(), asked) == (request.inner_text(), [])
    tab.locator("#fits").get_by_role("button", name="Copy").first.click()
    tab.get_by_role("button", name="Copied").wait_for()
    assert tab.evaluate("navigator.clipboard.readText()") == request.inner_text()


# What is wider than its box, or reaches past the screen's edge.
CUT_OFF = """() => [...document.querySelectorAll("main *:not(.chart *, svg *, input, select)")]
  .filter((each) => each.checkVisibility())
  .filter((each) => {
    const box = each.getBoundingClientRect();
    const overflows = each.clientWidth && each.scrollWidth > each.clientWidth + 1;
    return (overflows && !each.matches(".stack, .chart")) || box.left < 0 || box.right > innerWidth;
  })
  .map((each) => `${each.closest("[id]").id} ${each.tagName}.${each.className}`)"""


@pytest.mark.parametrize("width", [1280, 390])
def test_nothing_is_cut_off(chromium, fleet, open_tab, width):
    tab = open_tab(fleet.url, viewport={"width": width, "height": 800})
    tab.goto(f"/?token={fleet.server.authenticator.one_off}")
    for path in ("workloads?since=7d", "nodes", "job?id=101", "free?fit=gpus=9", "rightsize"):
        fleet.get(f"/{path}")  # Or a slow machine would show "working".
        tab.goto(f"/{path}")
        assert settled(tab).evaluate(CUT_OFF) == [], path
    tab.get_by_text("Range").click()
    assert tab.get_by_label("From").evaluate("(e) => e.getBoundingClientRect().left") > 0
    assert tab.get_by_label("From").evaluate("(e) => e.getBoundingClientRect().right") < width


def test_a_tap_on_each_kind_of_chart_gives_its_value(chromium, fleet, open_tab):
    tab = open_tab(
        fleet.url, viewport={"width": 390, "height": 800}, has_touch=True, is_mobile=True
    )
    tab.goto(f"/?token={fleet.server.authenticator.one_off}")
    for path, chart, shown, value in [
        ("", ".chart", ".hoverlayer", "Unused"),
        ("", ".widget .gauge", ".tip", "6 requested, of 9"),
        ("job?id=102", ".chart", ".hoverlayer", "0.1 cards"),
        ("job?id=102", ".account-bar .unused", ".tip", " unused"),
        ("job?id=101", "[data-steps]", ".tip", ": 0"),
        ("waits", ".week .used", ".tip", ":00: 0s"),
    ]:
        fleet.get(f"/{path}")
        tab.goto(f"/{path}")
        settled(tab).locator(chart).first.tap()
        tab.locator(shown).filter(has_text=value).first.wait_for(state="attached", timeout=10_000)
