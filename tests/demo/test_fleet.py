"""The simulator alone: its fleet must be possible, and its stories there at any hour."""

import time
from collections import Counter, defaultdict

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gputally.demo import stories
from gputally.demo.exporters import Exporters
from gputally.demo.fleet import simulate
from gputally.demo.hardware import POOLS
from gputally.demo.kubernetes import kubernetes_replies
from gputally.demo.slurm import slurm_replies
from gputally.model.window import Window

SUNDAY_NIGHT, WEDNESDAY_MORNING = 1_749_956_400, 1_750_239_000


@pytest.fixture(scope="module", params=[SUNDAY_NIGHT, WEDNESDAY_MORNING])
def fleet(request):
    return simulate(request.param)


def test_the_same_moment_gives_the_same_text():
    first, second = simulate(SUNDAY_NIGHT), simulate(SUNDAY_NIGHT)
    assert slurm_replies(first) == slurm_replies(second)
    assert kubernetes_replies(first) == kubernetes_replies(second)
    hour = Window(first.now - 3600, first.now)
    assert Exporters(first).reply_for(hour) == Exporters(second).reply_for(hour)


def test_nothing_is_given_out_twice(fleet):
    changes = defaultdict(list)
    for job in fleet.jobs:
        assert job.submitted_at < (job.started_at or fleet.now) <= fleet.now
        ask = job.ask
        takes = [((device.number, device.shares), ask.shares) for device in job.devices]
        takes += [((f"{node} CPUs", ask.pool.cpus), ask.cpus) for node in job.nodes]
        takes += [((f"{node} GiB", ask.pool.mem_gib), ask.mem_gib) for node in job.nodes]
        for supply, amount in takes:
            changes[supply] += (job.started_at, amount), (job.ended_at, -amount)
    for (name, most), own in changes.items():
        taken = 0
        for _, amount in sorted(own):
            taken += amount
            assert taken <= most, name


def test_every_pool_is_in_use_and_the_planted_queue_waits(fleet):
    assert {job.ask.pool_name for job in fleet.jobs if job.devices} == set(POOLS)
    waiting = {job.name for job in fleet.jobs if job.ended_at is None}
    assert {plant.name.partition("/")[2] for plant in stories.PLANTS if not plant.nodes} <= waiting


def test_people_work_by_day_and_on_weekdays(fleet):
    times = [time.gmtime(job.submitted_at + fleet.utc_offset) for job in fleet.jobs]
    hours, days = Counter(each.tm_hour for each in times), Counter(each.tm_wday for each in times)
    assert hours[14] > 3 * hours[2]
    assert days[1] + days[2] > 1.3 * (days[5] + days[6])


def test_a_scrape_is_read_by_the_reference_parser(fleet):
    text = Exporters(fleet).text_at(fleet.now - 60)
    families = {each.name: each.samples for each in text_string_to_metric_families(text)}
    power = families["DCGM_FI_DEV_POWER_USAGE"]
    assert len({sample.labels["UUID"] for sample in power}) == 216 - 4  # One exporter is down.
    hoarder = str(fleet.planted[stories.HOARDER].number)
    held = [s for s in families["DCGM_FI_DEV_GPU_UTIL"] if s.labels.get("hpc_job") == hoarder]
    assert [(sample.labels["Hostname"], sample.value) for sample in held] == [("h05", 0)] * 4
    for samples in families.values():
        assert len({frozenset(sample.labels.items()) for sample in samples}) == len(samples)
