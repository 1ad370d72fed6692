import time_machine

from tests.demo.conftest import NOW
from tests.labs.web import alone_in, serving
from tests.web.reading import panel, words


def test_the_pages_know_of_the_demos_mail_also_under_plain_serve(demo, tmp_path, monkeypatch):
    monkeypatch.setattr("gputally.web.server.FRONT_REPORTS", [])
    monkeypatch.setattr("gputally.web.server.LARGE_STORE_BYTES", 2**60)
    config = demo.config.read_text()
    with alone_in(tmp_path), time_machine.travel(NOW + 60), serving(tmp_path, config) as site:
        told = words(panel(site.get("/alerts?rule=idle-interactive-job"), "owners"))
        assert "suppressed last mailed 2025-06-16" in told
        assert "1 mail sent" in words(site.get("/audit?rule=idle-interactive-job"))
        assert "user03" in words(site.get("/impact?rule=idle-interactive-job"))
