"""The real command, killed, doubled, starved of disk and cut off from its servers."""

import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager

import pytest

from gputally.store.store import Store
from tests.labs.postgres import Postgres
from tests.labs.prometheus import Prometheus, card, exposition, series
from tests.labs.support import require, unavailable, wait_until
from tests.slurm_text import node

HOUR = 3600
START = (int(time.time()) // HOUR - 60) * HOUR
WINDOW = ("--since", str(START), "--until", str(START + 48 * HOUR))
CARDS = 4
# Every card runs one job after another, each for two of every three hours, at 25%.
EXPECTED = {"capacity_hours": 192, "held_hours": 128, "used_hours": 32, "unmeasured_hours": 0}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Saved Slurm output and a real Prometheus, and the options that name them."""
    folder, rows, samples = tmp_path_factory.mktemp("cluster"), [], []
    for number in range(16 * CARDS):
        start, index = START + 3 * HOUR * (number // CARDS), number % CARDS
        rows.append(f"{number + 1}|u{index}|COMPLETED|{start}|{start + 2 * HOUR}|n1|gres/gpu=1\n")
        labels = card("n1", index, hpc_job=str(number + 1))
        samples.append(series("DCGM_FI_DEV_GPU_UTIL", labels, start, [25] * 120, step=60))
    (folder / "jobs").write_text("JobID|User|State|Start|End|NodeList|AllocTRES\n" + "".join(rows))
    (folder / "nodes").write_text(node())
    with Prometheus() as server:
        server.load(samples)
        saved = ("--from", folder / "jobs", "--from", folder / "nodes", "--cluster", "alpha")
        yield server, (*saved, "--prometheus", server.url, *WINDOW)


@pytest.fixture
def start(tmp_path):
    """Starts `gputally collect` and does not wait for it."""
    started = []

    def run(*arguments, **settings):
        env = {f"GPUTALLY_COLLECT_{key.upper()}": str(value) for key, value in settings.items()}
        log = tmp_path / f"log{len(started)}"
        with log.open("wb") as file:
            command = [sys.executable, "-m", "gputally", "collect", *map(os.fspath, arguments)]
            env |= {"HOME": str(tmp_path), "PATH": "", "TZ": "UTC"}
            started.append(subprocess.Popen(command, env=env, stdout=file, stderr=file))
        started[-1].log = log
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.wait()
        assert "Traceback" not in process.log.read_text()


def totals(gputally, store, **options):
    total = gputally("ledger", "--store", store, *WINDOW, "-o", "json", **options).total("ledger")
    return {name: total[name] for name in EXPECTED}


def is_writing(location):
    if "://" in location:
        import psycopg

        with psycopg.connect(location) as connection:
            writers = "FROM pg_stat_activity WHERE backend_xid IS NOT NULL"
            return connection.execute(f"SELECT COUNT(*) {writers}").fetchone()[0] > 0
    with closing(sqlite3.connect(location, timeout=0, isolation_level=None)) as connection:
        try:
            connection.execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError:
            return True
    return False


def kill_in_a_write(process, location, after):
    """It is frozen before each look, so it dies in the very transaction that was seen."""
    writes, was_writing = 0, False
    while process.poll() is None:
        process.send_signal(signal.SIGSTOP)
        writing = is_writing(location)
        writes, was_writing = writes + (writing and not was_writing), writing
        process.send_signal(signal.SIGKILL if writes > after else signal.SIGCONT)
        time.sleep(0.004)
    return process.returncode == -signal.SIGKILL


def test_kill_in_mid_write(gputally, start, cluster, store_location):
    arguments = (*cluster[1], "--once", "--store", store_location)
    Store.for_writing(store_location, zone="UTC").database.close()
    killed = [kill_in_a_write(start(*arguments), store_location, after) for after in (1, 3, 5)]
    assert any(killed)
    # The dead collector's lease has a minute left, and is not waited for.
    assert gputally("collect", *arguments, "-o", "json").rows("clusters")[0]["status"] == "ok"
    assert totals(gputally, store_location) == pytest.approx(EXPECTED)


def test_two_at_once_on_a_store_that_does_not_exist_yet(gputally, start, cluster, store_location):
    both = [start(*cluster[1], "--once", "--store", store_location) for _ in range(2)]
    assert [each.wait(120) for each in both] == [0, 0], [each.log.read_text() for each in both]
    assert totals(gputally, store_location) == pytest.approx(EXPECTED)


def test_prometheus_is_down_and_comes_back(gputally, cluster, store_location):
    server, arguments = cluster
    options = ("--once", "--store", store_location)
    server.stop()
    try:
        failed = gputally("collect", *arguments, *options, env={"GPUTALLY_TELEMETRY_RETRIES": "0"})
    finally:
        server.start()
    assert failed.status == 3
    unmeasured = EXPECTED | {"used_hours": 0, "unmeasured_hours": 128}
    assert totals(gputally, store_location) == pytest.approx(unmeasured)
    [status] = gputally("store", "status", "--store", store_location, "-o", "json").rows("clusters")
    assert status["unread_seconds"] >= 48 * HOUR
    assert gputally("collect", *arguments, *options).status == 0
    assert totals(gputally, store_location) == pytest.approx(EXPECTED)


@contextmanager
def small_disk(folder):
    """A file system in memory that only commands run through the yielded prefix can see."""
    require("unshare", "nsenter", "mount")
    folder.mkdir()
    mount = f"mount -t tmpfs -o size=64m,mode=700 none {folder} && echo up && exec cat"
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", mount], **pipes) as holder:
        if not holder.stdout.readline():
            unavailable("a full disk needs the right to mount a tmpfs")
        yield ["/usr/bin/nsenter", f"--target={holder.pid}", "--mount"]


def fill_up(prefix, folder):
    filler = f"cat /dev/zero > {folder}/filler; truncate -s -60K {folder}/filler"
    subprocess.run([*prefix, "sh", "-c", filler], stderr=subprocess.DEVNULL, check=True)


def survives_a_full_disk(gputally, cluster, store, prefix, folder):
    arguments = ("collect", *cluster[1], "--once", "--store", store)
    half = ("--until", str(START + 3 * HOUR))
    assert gputally(*arguments, *half, prefix=prefix).status == 0
    before = totals(gputally, store, prefix=prefix)
    fill_up(prefix, folder)
    refused = gputally(*arguments, prefix=prefix)
    assert refused.status == 1
    assert "Free some space" in refused.stderr
    subprocess.run([*prefix, "rm", folder / "filler"], check=True)
    assert totals(gputally, store, prefix=prefix) == before
    assert gputally(*arguments, prefix=prefix).status == 0
    assert totals(gputally, store, prefix=prefix) == pytest.approx(EXPECTED)


def test_a_full_disk_under_sqlite(gputally, cluster, tmp_path):
    with small_disk(folder := tmp_path / "disk") as prefix:
        survives_a_full_disk(gputally, cluster, folder / "store.db", prefix, folder)


def test_a_full_disk_under_postgresql(gputally, cluster):
    server = Postgres()
    with small_disk(folder := server.folder / "disk") as prefix:
        server.prefix = prefix
        with server:
            subprocess.run([*prefix, "chown", "--reference", server.folder, folder], check=True)
            survives_a_full_disk(gputally, cluster, server.database(folder), prefix, folder)


def reached(location):
    store = Store.for_writing(location)
    try:
        return max((each.state.reached_at or 0 for each in store.clusters()), default=0)
    finally:
        store.database.close()


def goes_on(location):
    now = time.time()
    wait_until(lambda: reached(location) > now, "another pass", seconds=90)


@pytest.fixture
def scraped(exporter):
    exporter.text = exposition([("DCGM_FI_DEV_GPU_UTIL", card("n1", 0), 40)])
    return "--scheduler", "none", "--scrape", exporter.url, "--since", "1m"


def test_a_standby_takes_over_from_a_frozen_collector(gputally, start, scraped, store_location):
    def collector():
        status = gputally("store", "status", "--store", store_location, "-o", "json")
        return status.rows("clusters")[0]["collector"].split()[1]

    arguments = (*scraped, "--store", store_location)
    first = start(*arguments, interval=1, lease=3)
    goes_on(store_location)
    second = start(*arguments, interval=1, lease=3)
    wait_until(lambda: f"by process {first.pid}" in second.log.read_text(), "the standby", 90)
    while first.send_signal(signal.SIGSTOP) or is_writing(store_location):
        first.send_signal(signal.SIGCONT)
        time.sleep(0.05)
    goes_on(store_location)
    first.send_signal(signal.SIGCONT)
    wait_until(lambda: f"by process {second.pid}" in first.log.read_text(), "it to stand by", 90)
    assert collector() == str(second.pid)
    second.terminate()
    assert second.wait(60) == 0
    goes_on(store_location)
    assert collector() == str(first.pid)
    [row] = gputally("gpus", "--store", store_location, "-o", "json").rows("cards")
    assert (row["node"], row["util_pct"]) == ("n1", 40)


def test_a_collector_outlives_a_restart_of_the_database(start, scraped, postgres):
    location = postgres.database()
    process = start(*scraped, "--store", location, interval=1)
    goes_on(location)
    postgres.stop()
    try:
        wait_until(lambda: "Check that the server is up" in process.log.read_text(), "the failure")
    finally:
        postgres.start()
    goes_on(location)


def test_exporters_are_found_on_the_schedulers_nodes(gputally, exporter, tmp_path):
    exporter.text = exposition([("DCGM_FI_DEV_GPU_UTIL", card("n1", 0), 40)])
    nodes = node(NodeAddr="127.0.0.1") + node("cpu1", "(null)", None, NodeAddr="127.0.0.1")
    (tmp_path / "nodes").write_text(nodes)
    pattern = exporter.url.replace("127.0.0.1", "{node}")
    done = gputally("collect", "--from", "nodes", "--scrape", pattern, "-o", "json")
    assert done.json["problems"] == []
    assert len(exporter.requests) == 1
    # Nothing was named, so both commands used the default store.
    assert [row["util_pct"] for row in gputally("gpus", "-o", "json").rows("cards")] == [40]
