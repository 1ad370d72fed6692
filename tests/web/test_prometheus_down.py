"""A collector on the Kubernetes lab whose real Prometheus stops, and comes back."""

import time

import pytest

from gputally.web.sitemap import MENU_PAGES
from tests.labs import kube as objects
from tests.labs.prometheus import card, series
from tests.labs.support import wait_until
from tests.labs.web import CONFIG, as_user

BANNER = "the collector could not read all of prometheus"
ADMIN = as_user("root")


def test_pages_say_so_count_nothing_as_idle_and_recover(kube, prometheus, serve, ask, tmp_path):
    # One card at 80%, simulated. Its first half hour is collected while all is well.
    start = time.time() // 300 * 300 - 4200
    kube.create(objects.node("n"), objects.pod("train", {objects.GPU: 1}, "n", started=start))
    labels = card("n", 0, namespace="ml", pod="train", container="main")
    prometheus.load([series("DCGM_FI_DEV_GPU_UTIL", labels, start, [80] * 240)])
    sources = ("--kubeconfig", kube.kubeconfig, "--prometheus", prometheus.url, "--store", "s.db")
    hour = f"since={start:.0f}&until={start + 3600:.0f}"

    def collect(*window):
        return ask("collect", "--once", *sources, *window, config="telemetry: {retries: 0}").status

    def hours():
        answer = site.get(f"/api/v1/workloads?{hour}", headers=ADMIN).json()
        total = answer["tables"]["workloads"]["total"]
        return [total[f"{name}_hours"] for name in ("used", "unused", "unmeasured")]

    def warns(path="workloads", headers=ADMIN):
        return BANNER in site.get(f"/{path}", headers=headers).text

    assert collect("--since", f"{start:.0f}", "--until", f"{start + 1800:.0f}") == 0
    site = serve(CONFIG.replace("refresh: 1h", "refresh: 0.5"), store=str(tmp_path / "s.db"))
    assert not warns()

    prometheus.stop()
    assert collect() == 3
    wait_until(warns, "the banner")
    assert [page.path for page in MENU_PAGES if not warns(page.path)] == []
    assert prometheus.url in site.get("/workloads", headers=ADMIN).text
    users = site.get("/workloads", headers=as_user("sam")).text
    assert (BANNER in users, prometheus.url in users) == (True, False)
    used, unused, _ = hours()
    assert (used, unused) == pytest.approx((0.4, 0.1), abs=0.03)

    prometheus.start()
    assert collect() == 0
    wait_until(lambda: not warns(), "the banner to go")
    wait_until(lambda: hours() == pytest.approx([0.8, 0.2, 0], abs=0.01), "the gap to be filled")
