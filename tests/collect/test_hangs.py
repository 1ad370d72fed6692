"""A store's hangs are those that are found live, however the passes were cut."""

import random

import pytest
from msgspec.structs import replace

from gputally.dataset.open import open_dataset
from gputally.model.window import Window
from gputally.store.store import Store
from tests.collect.world import HOUR, T0, _config, stored_site
from tests.simulated_hangs import HANGS, HOURS, LOOK_ALIKES, MINUTE, story, world_of

WHOLE = Window(T0, T0 + HOURS * HOUR)
SMALL = {"step": 60, "shape": (2, 2), "profiled": True}


def live(world):
    data = open_dataset(_config(None, 0, None, store="none"))
    data.now, data.schedulers = world.now, [world]
    data.telemetry = world.telemetry(data.remarks)
    return rounded(data.facts(WHOLE).hangs)


def stored(location):
    data = stored_site(location)
    try:
        return rounded(data.facts(WHOLE).hangs)
    finally:
        data.close()


def rounded(hangs):
    return [replace(h, spans=[tuple(map(round, each)) for each in h.spans]) for h in hangs]


@pytest.mark.parametrize("system", ["slurm", "kubernetes"])
def test_passes_of_any_length_find_the_hangs_and_no_look_alike(system, tmp_path):
    kinds = (*HANGS, *LOOK_ALIKES)
    stories = [story(seed, kind, system, **SMALL) for seed, kind in enumerate(kinds, 500)]
    location, chance, at = str(tmp_path / "db"), random.Random(1), 1
    expected = live(world_of(stories, system))
    hung = {run.raw_id for told in stories if told.hang for run in told.runs}
    assert {each.identity.partition("/")[0] for each in expected} == hung
    world = world_of([each for each in stories if each.hang or "checkpoint" in each.kind], system)
    while at < HOURS:
        at = min(HOURS, at + chance.choice([0.07, 0.8, 1.3]))
        world.collect(location, at=at, since=T0 if at < 2 else None)
    assert stored(location) == expected


def test_a_card_that_falls_off_the_bus_is_named(tmp_path):
    told = story(3, "one falls off", step=60, shape=(1, 4), gaps=False)
    [hang] = live(world_of([told], "slurm"))
    assert [(each.name, each.silent) for each in hang.stopped] == [(*told.stopped, True)]
    assert 0 <= hang.start - told.hang[0] < 6 * MINUTE


def test_samples_that_come_late_can_take_a_hang_back(tmp_path):
    """A quarter of an hour was missing, in which the job turns out to have worked."""
    told, location = story(4, "all spin", step=60, shape=(1, 1), gaps=False), str(tmp_path / "db")
    gap = Window(told.hang[0] + 15 * MINUTE, told.hang[0] + 30 * MINUTE)
    whole, world = told.series, world_of([told], "slurm")
    world.series = [(k, [s for s in own if not gap.start <= s[0] < gap.end]) for k, own in whole]
    world.collect(location)
    [before] = stored(location)
    assert before.start < gap.start

    def worked(samples):
        earlier = dict(samples)
        return [
            (at, earlier[at - 30 * MINUTE] if gap.start <= at < gap.end else v) for at, v in samples
        ]

    world.series = [(labels, worked(samples)) for labels, samples in whole]
    world.collect(location)
    [after] = stored(location)
    assert ([after], after.start >= gap.end) == (live(world), True)


def test_a_store_that_is_behind_gives_the_same_and_old_hangs_outlast_their_buckets(tmp_path):
    told, location = story(5, "recovers", **SMALL, gaps=False), str(tmp_path / "db")
    world = world_of([told], "slurm")
    world.collect(location)
    [hang] = stored(location)

    store = Store.for_writing(location)
    [cluster] = store.clusters()
    with store.database.writing():
        cluster.state.hangs_until = 0
        store.save_state(cluster)
        store.database.run("DELETE FROM hangs")
    store.database.close()
    assert stored(location) == [hang]

    world.collect(location, at=72, since=None, keep_five_minutes=1)
    world.collect(location, at=73, keep_five_minutes=1)
    assert stored(location) == [hang]


def without(told, gap, node=None):
    """As if that node's exporter, or every one, had been down."""
    told.series = [
        (labels, [s for s in own if not (gap.start <= s[0] < gap.end and is_down)])
        for labels, own in told.series
        for is_down in [node in (None, labels["Hostname"])]
    ]


def test_an_outage_on_the_node_that_spins_does_not_begin_the_count_anew():
    told = story(5, "one spins", gaps=False, **SMALL)
    places = {f"{run_node}/{index}" for run_node in told.runs[0].nodes for index in (0, 1)}
    [spinning] = places - told.stopped
    onset = told.hang[0]
    without(told, Window(onset + 12 * MINUTE, onset + 25 * MINUTE), spinning.partition("/")[0])
    [hang] = live(world_of([told], "slurm"))
    assert hang.start < onset + 6 * MINUTE


@pytest.mark.parametrize("down_minutes", [(0, 0), (-3, 7), (20, 37)])
def test_a_hang_is_dated_as_found_when_a_pass_would_have_found_it(down_minutes):
    told = story(6, "all spin", step=60, shape=(1, 2), gaps=False)
    without(told, Window(*(told.hang[0] + each * MINUTE for each in down_minutes)))
    world = world_of([told], "slurm")
    [hang] = live(world)
    world.now = hang.found_at + 1
    assert [each.holds_at(world.now) for each in live(world)] == [True]
    world.now = hang.found_at - 2 * MINUTE - 1
    assert live(world) == []
