import html
import re

import pytest

from gputally.cli.main import run
from gputally.model.remarks import Remarks
from gputally.sources.recording import Recording, encode_recording
from gputally.sources.saved import read_saved
from tests import slurm_text
from tests.labs.web import CONFIG, HOSTILE, as_user

ADMIN = as_user("root")


def link(page, label):
    return html.unescape(re.search(rf'href="\./([^"#]*)[^>]*>{label}</a>', page.text)[1])


@pytest.mark.parametrize(
    "path", ["/workloads", "/job?id=7302", "/nodes?node=n1", "/api/v1/job?id=7302&output=html"]
)
def test_a_jobs_name_stays_text(site, path):
    page = site.get(path, headers=ADMIN)
    assert "<img src=x" not in page.text
    assert HOSTILE in html.unescape(page.text)
    assert "script-src 'self';" in page.headers["content-security-policy"]


@pytest.mark.parametrize("name", ["search", "model", "sort", "since", HOSTILE])
def test_a_parameter_stays_text(site, name):
    assert "<img src=x" not in site.get("/free", params={name: HOSTILE}, headers=ADMIN).text


def test_the_map_has_a_cell_for_each_gpu(site):
    text = site.get("/free", headers=ADMIN).text.partition('class="map"')[2]
    states = re.findall(r'class="fill (\w+)"', text)
    assert [states.count(each) for each in ("allocated", "free", "unavailable")] == [5, 7, 4]
    assert 'title="allocated: 7201 boris (1)"' in text


def test_links_keep_the_window(site):
    page = site.get("/workloads?since=7d", headers=ADMIN)
    assert link(page, "banana") == "job?id=7201&since=7d"
    assert link(page, "CSV") == "api/v1/workloads?since=7d&output=csv&table=workloads"


def test_no_page_grows_with_the_fleet(serve, tmp_path):
    def sizes(count):
        nodes = (slurm_text.node(f"n{n}", more="Partitions=gpu") for n in range(count))
        jobs = (slurm_text.row(n + 1, f"user{n}") for n in range(count))
        (tmp_path / "nodes").write_text("".join(nodes))
        (tmp_path / "jobs").write_text(slurm_text.sacct(*jobs))
        site = serve(CONFIG, **{"from": (str(tmp_path / "nodes"), str(tmp_path / "jobs"))})
        paths = ("", "free", "nodes?group=gpu", "workloads", "alerts", "ledger?by=owner")
        return site, [
            len(site.get(f"/{path}", headers=ADMIN).raise_for_status().text) for path in paths
        ]

    (_, small), (site, large) = sizes(120), sizes(600)
    assert all(after < 1.05 * before for before, after in zip(small, large, strict=True))
    page, seen = site.get("/workloads?sort=-owner&search=user5", headers=ADMIN), []
    while seen.extend(re.findall(r">user(\d+)<", page.text)) or ">Next<" in page.text:
        page = site.get(link(page, "Next"), headers=ADMIN)
    assert seen == [str(n) for n in range(599, 0, -1) if str(n).startswith("5")]


def test_an_empty_store_says_what_to_do(serve, tmp_path):
    site = serve(CONFIG, store=str(tmp_path / "none.db"))
    page = site.get("/", headers=ADMIN)
    assert "gputally collect" in page.text
    assert "gputally demo" in page.text
    assert site.get("/api/v1/free", headers=ADMIN).status_code == 503
    assert 'gputally_report_up{report="free"} 0' in site.get("/metrics", headers=ADMIN).text
    assert site.get("/healthz").status_code == 200


def test_only_a_simulated_store_on_loopback_is_open(serve, tmp_path):
    (tmp_path / "nodes").write_text(slurm_text.node())
    (tmp_path / "jobs").write_text(slurm_text.sacct(slurm_text.row(1)))
    replies = read_saved([str(tmp_path / "nodes"), str(tmp_path / "jobs")], None, Remarks()).replies
    stores = {}
    for simulated in (True, False):
        recording = Recording(taken_at=slurm_text.NOW - 7200, simulated=simulated, replies=replies)
        (tmp_path / "recording").write_bytes(encode_recording(recording))
        stores[simulated] = str(tmp_path / f"{simulated}.db")
        run(
            [
                "collect",
                "--once",
                "--from",
                str(tmp_path / "recording"),
                "--store",
                stores[simulated],
            ]
        )
    assert serve(store=stores[False]).get("/free").status_code == 401
    assert (
        serve("serve: {url: 'https://gpu.example'}", store=stores[True]).get("/").status_code == 401
    )
    demo = serve(store=stores[True])
    for path in ("/", "/free", "/ledger", "/status", "/audit"):
        page = demo.get(path).raise_for_status()
        assert "Simulated data" in page.text
        assert "The data is stale" in page.text
    assert demo.get("/login").status_code == 200
    collected = r"\ngputally_collected_timestamp_seconds.* (\S+)\n"
    assert float(re.search(collected, demo.get("/metrics").text)[1]) == slurm_text.NOW - 7200
    assert demo.get("/api/v1/doctor").status_code == 503
    assert "Doctor has nothing to check" in demo.get("/doctor").raise_for_status().text
