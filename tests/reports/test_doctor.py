"""`doctor` on real Slurm and Prometheus, over simulated cards, with each link broken in turn."""

import time
from contextlib import ExitStack
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import pytest

from tests.labs import nvml as lab
from tests.labs.kube import GPU, as_list, node, pod
from tests.labs.prometheus import Exporter, Prometheus, card, exposition, series
from tests.labs.support import free_port, wait_until

# The Slurm lab's physical cards. mig01 has one whole card, and one in five instances.
FLEET = {"a01": 4, "a02": 4, "a03": 4, "h01": 8, "mig01": 2, "shard01": 2, "plain01": 2}
USUAL = {"GPU_UTIL": 50, "FB_USED": 1000, "FB_FREE": 80000, "GPU_TEMP": 50}


def scrape(fleet=FLEET, metrics=USUAL, holders=None):
    """`holders` gives (node, index) its further labels."""
    return exposition(
        (
            f"DCGM_FI_DEV_{metric}",
            card(name, index, **(holders or {}).get((name, index), {})),
            value,
        )
        for name, count in fleet.items()
        for index in range(count)
        for metric, value in metrics.items()
    )


@pytest.fixture(scope="module")
def job(slurm):
    job_id = slurm.start_job("games", "-w a01 --gres=gpu:1")
    yield job_id
    slurm.end_job(job_id)


@pytest.fixture(scope="module")
def sites(job):
    """One Prometheus for many sites, each a scrape job that telemetry.selector picks out."""
    held = {("a01", 0): {"hpc_job": job}}
    whole = scrape(holders=held)
    texts = {
        "well": [whole],
        "down": [whole, None],
        "dcgm": [None],
        "other": ["node_load1 0.5\n"],
        "no-util": [scrape(metrics={"FB_USED": 5}, holders=held)],
        "no-labels": [scrape()],
        "old-label": [scrape(holders=held | {("a02", 0): {"hpc_job": "987654"}})],
        "misnamed": [scrape({"ip-10-0-0-1": 4})],
        "lost-card": [scrape(FLEET | {"h01": 7}, holders=held)],
        "lost-node": [scrape(FLEET | {"a02": 0}, holders=held)],
        "s12": [whole + 'cgroup_cpu_total_seconds{cluster="alpha"} 5\n'],
        "cgroups": [whole + f'cgroup_cpus{{jobid="{job}"}} 2\n'],
    }
    with ExitStack() as stack:

        def target(text):
            if text is None:
                return f"127.0.0.1:{free_port()}"
            return urlsplit(stack.enter_context(Exporter(text)).url).netloc

        jobs = [
            {"job_name": name, "static_configs": [{"targets": list(map(target, each))}]}
            for name, each in texts.items()
        ]
        server = stack.enter_context(Prometheus(scrape=jobs))
        targets = sum(map(len, texts.values()))
        wait_until(lambda: len(server.query("up offset 1s")) == targets, "every target's scrape")
        yield server


@pytest.fixture
def doctor(gputally, slurm, sites):
    def run(site, env=None, output="json"):
        env = slurm.env | {"GPUTALLY_TELEMETRY_SELECTOR": f'job="{site}"'} | (env or {})
        return gputally("doctor", "--prometheus", sites.url, "-o", output, env=env)

    return run


def line(done, check):
    [row] = [row for row in done.rows("checks") if row["check"] == check]
    return row


def failures(done):
    rows = [row for row in done.rows("checks") if row["status"] == "failed"]
    assert all(row["remedy"] for row in rows)
    assert done.status == (1 if rows else 0)
    return {row["check"]: f"{row['detail']} {row['remedy']}" for row in rows}


def test_a_sound_site_passes_every_link(doctor):
    done = doctor("well")
    assert failures(done) == {}
    links = (
        "slurm-controller prometheus scraping clocks metrics freshness node-names coverage labels"
    )
    assert {check: line(done, check)["status"] for check in links.split()} == dict.fromkeys(
        links.split(), "ok"
    )
    assert "26 cards" in line(done, "coverage")["detail"]
    assert "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL, counter," in line(done, "optional-metrics")["remedy"]


@pytest.mark.parametrize(
    ("site", "expected"),
    [
        ("down", {"scraping": "1 of 2 exporters down: 127.0.0.1:"}),
        ("dcgm", {"scraping": "curl", "metrics": "no current GPU metrics"}),
        ("other", {"scraping": "prometheus.yml", "metrics": "no current GPU metrics"}),
        ("typo", {"scraping": "telemetry.selector matches none", "metrics": "no current"}),
        ("no-util", {"metrics": "DCGM_FI_DEV_GPU_UTIL, gauge,"}),
        ("misnamed", {"node-names": "ip-10-0-0-1", "coverage": "h01,mig01"}),
        ("lost-card", {"coverage": "h01 shows 7 of 8 cards"}),
        ("lost-node", {"coverage": "No readings from a02."}),
        ("s12", {"cgroup-labels": "cgroup_cpu_total_seconds has no jobid label"}),
        ("cgroups", {}),
    ],
)
def test_a_broken_link_is_named_with_its_remedy(doctor, site, expected):
    found = failures(doctor(site))
    assert found.keys() == expected.keys()
    for check, words in expected.items():
        assert words in found[check]


def test_slurm_jobs_without_labels_work_but_are_a_warning(doctor, job):
    done = doctor("no-labels")
    row = line(done, "labels")
    assert (failures(done), row["status"]) == ({}, "warning")
    assert f"1 of 1 job with GPUs: {job}" in row["detail"]
    assert "--hpc-job-mapping-dir" in row["remedy"]


def test_a_label_that_the_epilog_left_behind(doctor):
    row = line(doctor("old-label"), "labels")
    assert (row["status"], "987654" in row["detail"]) == ("warning", True)


def test_silent_nodes_that_are_drained_are_no_failure(doctor, slurm):
    slurm.shell("scontrol update NodeName=a02 State=DRAIN Reason=repair")
    try:
        done = doctor("lost-node")
    finally:
        slurm.shell("scontrol update NodeName=a02 State=RESUME")
    assert (failures(done), line(done, "coverage")["status"]) == ({}, "warning")


def test_an_unreachable_controller_leaves_the_other_links_tested(doctor, slurm, tmp_path):
    settings = (slurm.folder / "etc/slurm.conf").read_text()
    (tmp_path / "slurm.conf").write_text(f"{settings}\nSlurmctldPort={free_port()}\n")
    done = doctor("well", env={"SLURM_CONF": str(tmp_path / "slurm.conf"), "GPUTALLY_TIMEOUT": "1"})
    assert list(failures(done)) == ["slurm-controller"]
    assert (line(done, "metrics")["status"], line(done, "coverage")["status"]) == ("ok", "skipped")


def test_the_lines_for_the_counters_file_can_be_copied(doctor):
    text = doctor("no-util", output="table").stdout
    assert "\nDCGM_FI_DEV_GPU_UTIL, gauge, utilisation\n" in text
    assert "Start with metrics." in text


def test_a_dead_prometheus_is_one_failure(gputally):
    url = f"http://someone:hunter2@127.0.0.1:{free_port()}"
    done = gputally(
        "doctor", "--prometheus", url, "-o", "json", env={"GPUTALLY_TELEMETRY_RETRIES": "0"}
    )
    assert list(failures(done)) == ["prometheus"]
    assert "hunter2" not in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("answer", "check"),
    [
        ((500, "no"), "exporter"),
        ("<html><body>Sign in</body></html>", "exporter"),
        ("up 1\n", "metrics"),
    ],
)
def test_an_exporter_that_gives_something_else(gputally, exporter, answer, check):
    exporter.text = answer
    assert list(failures(gputally("doctor", "--scrape", exporter.url, "-o", "json"))) == [check]


def test_a_clock_that_is_off(gputally, exporter, monkeypatch):
    exporter.text = scrape()
    late = lambda *_: formatdate(time.time() - 610, usegmt=True)  # noqa: E731
    monkeypatch.setattr(BaseHTTPRequestHandler, "date_time_string", late)
    found = failures(gputally("doctor", "--scrape", exporter.url, "-o", "json"))
    assert list(found) == ["clocks"]
    assert "is 10m" in found["clocks"]
    assert "behind" in found["clocks"]


def test_old_readings_and_a_frozen_exporter(gputally, prometheus):
    def freshness():
        done = gputally("doctor", "--prometheus", prometheus.url, "-o", "json")
        assert line(done, "scraping")["status"] == "skipped"
        return line(done, "freshness")

    def load(name, start, metrics):
        prometheus.load(
            series(f"DCGM_FI_DEV_{m}", card(name, 0), start, [v] * 20) for m, v in metrics.items()
        )

    load("late", time.time() - 770, USUAL)
    assert (freshness()["status"], "late" in freshness()["detail"]) == ("warning", True)
    load("frozen", time.time() - 575, USUAL | {"TOTAL_ENERGY_CONSUMPTION": 12345678})
    assert (freshness()["status"], "frozen" in freshness()["detail"]) == ("failed", True)


def test_the_remedy_uses_the_names_of_the_sites_release(gputally, exporter):
    exporter.text = scrape(metrics={"GPU_TEMP_CELSIUS": 40, "GPU_UTIL_RATIO": 0.5})
    done = gputally("doctor", "--scrape", exporter.url, "-o", "json")
    assert "DCGM_FI_DEV_FB_USED_BYTES, gauge," in failures(done)["metrics"]


@pytest.mark.parametrize(
    ("labels", "status"),
    [({"pod": "train", "namespace": "ml"}, "ok"), ({"pod": "dcgm-exporter-x2v4b"}, "failed")],
)
def test_pods_need_their_labels(gputally, exporter, tmp_path, labels, status):
    running = pod("train", {GPU: 1}, "n1", started=time.time() - 3600)
    (tmp_path / "cluster.json").write_text(as_list(node("n1"), running))
    exporter.text = scrape({"n1": 8}, holders={("n1", 3): labels})
    done = gputally("doctor", "--from", "cluster.json", "--scrape", exporter.url, "-o", "json")
    assert (line(done, "labels")["status"], line(done, "coverage")["status"]) == (status, "ok")


def test_with_nothing_at_all_it_says_where_to_begin(gputally):
    done = gputally("doctor", "-o", "json")
    assert list(failures(done)) == ["scheduler"]
    assert "--prometheus" in line(done, "telemetry")["remedy"]


def test_a_broken_local_driver(gputally, nvml):
    nvml.show(init=lab.VERSION_MISMATCH)
    done = gputally("doctor", "--scheduler", "none", "-o", "json", env=nvml.env)
    assert "version mismatch" in failures(done)["driver"]


def test_without_nodes_no_cards_node_is_called_wrong(ask):
    scrape = exposition([("DCGM_FI_DEV_GPU_UTIL", card("n1", 0), 1)])
    outcome = ask("doctor", saved=[as_list(pod("p", {GPU: 1}, "n1")), scrape])
    statuses = {row["check"]: row["status"] for row in outcome.rows("checks")}
    assert (statuses["node-names"], statuses["coverage"]) == ("skipped", "skipped")
