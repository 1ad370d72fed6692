import threading

import pytest

from gputally.web import cache
from gputally.web.cache import Cache


class Bench:
    """A cache on a clock of its own, whose results are numbered and take `cost` seconds."""

    def __init__(self, cost=0.0, weight=1):
        self.now, self.made, self.failing, self.cost = 0.0, 0, False, cost
        self.allowed = threading.Event()
        self.allowed.set()

        def make(key):
            self.allowed.wait(10)
            self.now += self.cost
            self.made += 1
            if self.failing:
                raise ValueError(key)
            return self.made

        self.get = Cache(make, lambda value: weight, 5, lambda: self.now).get


def test_readers_at_once_share_one_making():
    bench = Bench()
    bench.allowed.clear()
    waiting = [bench.get("free") for _ in range(20)]
    bench.allowed.set()
    assert [each.result() for each in waiting] == [1] * 20


def test_a_slow_result_is_renewed_behind_a_page_but_before_the_api():
    bench = Bench(cost=2)
    bench.get("free").result()
    bench.now += 19
    assert bench.get("free").result() == 1
    bench.now += 2
    bench.allowed.clear()
    assert bench.get("free", stale=True).result() == 1
    waiting = bench.get("free")
    bench.allowed.set()
    assert waiting.result() == 2
    bench.now += 20 + cache.LONGEST_STALE_SECONDS
    assert bench.get("free", stale=True).result() == 3


def test_a_source_that_fails_is_not_hidden_by_an_old_result():
    bench = Bench(cost=2)
    bench.get("free").result()
    bench.now, bench.failing = 100, True
    bench.get("free").exception()
    with pytest.raises(ValueError, match="free"):
        bench.get("free", stale=True).result()
    bench.now, bench.failing = 110, False
    assert bench.get("free", stale=True).result() == 3


def test_the_least_used_result_makes_room():
    bench = Bench(weight=cache.MOST_WEIGHT // 2)
    assert [bench.get(key).result() for key in "abacab"] == [1, 2, 1, 3, 1, 4]


def test_past_its_limit_only_what_is_kept_or_under_way_is_given(monkeypatch):
    monkeypatch.setattr(cache, "MOST_UNDER_WAY", 3)
    bench = Bench()
    bench.get("kept").result()
    bench.allowed.clear()
    waiting = [bench.get(key) for key in ("a", "b", "c", "a")]
    with pytest.raises(cache.Overloaded):
        bench.get("d")
    assert bench.get("kept").result() == 1
    bench.allowed.set()
    assert [each.exception() for each in waiting] == [None] * 4
    assert bench.get("d").result() == 5


def test_quick_results_do_not_push_out_a_dear_one(monkeypatch):
    monkeypatch.setattr(cache, "MOST_ENTRIES", 3)
    bench = Bench(cost=60)
    bench.get("health").result()
    bench.cost = 0
    assert [bench.get(job).result() for job in range(5)] == [2, 3, 4, 5, 6]
    assert (bench.get("health").result(), bench.get(0).result()) == (1, 7)
