"""Hangs from the exporter's words to each report, on both schedulers. The GPUs are simulated."""

import math
from dataclasses import dataclass, field

import pytest

from tests.simulated_site import CONFIG, HOUR, KUBERNETES, MINUTE, SLURM, T0, Node, Run, Site

ONSET, NOW = T0 + 2 * HOUR, T0 + 4 * HOUR
WORK, SPIN, STILL = (97, 600), (100, 130), (0, 120)  # Utilisation and watts.


@dataclass
class HangingSite(Site):
    loads: dict = field(default_factory=dict)  # By run: a function of the device and the time.

    def _readings(self, device, holders, at):
        util, watts = self.loads[holders[0].name](device, at) if holders else (0, 70)
        since, code = device.xid or (0, 0)
        return {
            "DEV_GPU_UTIL": util,
            "DEV_POWER_USAGE": watts + at // self.step_seconds % 2,
            "DEV_XID_ERRORS": code if at >= since else 0,
        }


def site():
    """Four H100s each. In job 1 and the pods of `pair`, one card stops at 02:00."""
    slurm = [Node(f"n{n}", SLURM, "gpu", "h100", 4) for n in range(1, 5)]
    kube = [Node(f"k{n}", KUBERNETES, "gpu", "h100", 2) for n in range(1, 6)]
    slurm[0].devices[2].xid = (ONSET, 79)

    def hangs(stops=None, until=math.inf):
        return lambda d, at: WORK if not ONSET <= at < until else STILL if d is stops else SPIN

    loads = {
        "1": hangs(slurm[0].devices[2]),
        "2": hangs(until=ONSET + HOUR),
        "3": hangs(until=ONSET + 25 * MINUTE),
        "4": lambda device, at: SPIN,
        "pair-0": hangs(),
        "pair-1": hangs(kube[1].devices[0]),
        "waits-0": hangs(),
        "waits-1": lambda device, at: WORK,
        "web-0": hangs(),
    }
    parents = dict.fromkeys(("pair", "waits"), "Job") | {"web": "Deployment"}
    runs = [
        Run(name, node.devices, T0, math.inf, 0)
        for name, node in zip(loads, slurm + kube, strict=True)
    ]
    for run in runs[4:]:
        name = run.name.partition("-")[0]
        run.parent = f"{parents[name]}/{name}"
    return HangingSite(slurm + kube, runs, T0, NOW, stale_seconds=0, loads=loads)


@pytest.fixture(params=["files", "store"])
def at_now(request, ask, tmp_path):
    return asking(site(), request.param, ask, tmp_path)


def asking(world, kind, ask, tmp_path):
    source = ["--store", tmp_path / "store.db"]
    if kind == "files":
        source = world.save(tmp_path / "saved")
    for minute in (137, 163, 240) if kind == "store" else ():
        at = T0 + minute * MINUTE
        saved = world.save(tmp_path / str(minute), at)
        done = ask("collect", "--once", "--since", str(T0), *source, *saved, config=CONFIG)
        assert done.status == 0, done.stderr
    return lambda *words, config=CONFIG, **more: ask(*words, *source, config=config, **more)


def test_no_report_clears_a_part_of_a_card_of_hanging(ask, tmp_path):
    nodes = [
        Node("k1", KUBERNETES, "gpu", "a100", 1),
        Node("k2", KUBERNETES, "gpu", "a100", 1, time_slices=2),
        Node("n1", SLURM, "gpu", "a100", 1, mig=("3g.40gb",)),
    ]
    runs = [Run(n, e.devices, T0, T0 + HOUR, 50) for n, e in zip("ab1", nodes, strict=True)]
    saved = Site(nodes, runs, T0, T0 + HOUR, detailed=True).save(tmp_path / "saved")
    store, window = ("--store", "s.db"), ("--since", str(T0), "--until", str(T0 + HOUR))
    ask("collect", "--once", *window, *store, *saved, config=CONFIG)
    for source in (saved, store):
        for name, *by in (["workloads"], ["ledger", "--by", "workload"]):
            rows = ask(name, *by, *window, *source, config=CONFIG).rows(name)
            hung = {row["id"][-1]: (row["hung_hours"], row["hung_cost"]) for row in rows}
            assert hung == {"a": (0, 0), "b": (None, None), "1": (None, None)}, name


def test_every_report_tells_of_the_same_hangs(at_now):
    alerts = at_now("alerts", "hung-job")
    found = {row["id"]: row for row in alerts.rows("findings")}
    assert (set(found), alerts.rows("not_judged")) == (
        {"1", "physics/pair-0", "physics/pair-1"},
        [],
    )
    first = found["1"]
    assert (first["stopped_card"], first["rests_on"]) == ("n1/2", "utilisation, power")
    assert (first["hung_minutes"], first["hung_hours"]) == pytest.approx((120, 3 * 2))
    assert (first["working_watts"], first["hung_watts"]) == pytest.approx((600, 130), abs=1)
    assert "79" in first["fault"]
    assert (found["physics/pair-0"]["stopped_card"], found["physics/pair-0"]["fault"]) == (
        "k2/0",
        None,
    )

    # Cards that spun times hours, at 3 an hour. Job 2 recovered, and job 3 only paused.
    hours = {"1": 6, "2": 4, "3": 0, "4": 0, "physics/Job/pair": 6, "physics/Job/waits": 0}
    hours["physics/Deployment/web"] = 0
    window = ("--since", str(T0), "--until", str(NOW))
    for table, rows in (("workloads", ()), ("ledger", ("--by", "workload"))):
        report = at_now(table, *rows, *window)
        assert {row["id"]: row["hung_hours"] for row in report.rows(table)} == pytest.approx(hours)
        total = report.total(table)
        assert (total["hung_hours"], total["hung_cost"]) == pytest.approx((16, 48))
    job = at_now("job", "2")
    assert (job.total("job")["hung_hours"], job.total("job")["hung_cost"]) == pytest.approx((4, 12))
    assert [(row["status"], row["hung_seconds"]) for row in job.rows("hangs")] == [("ended", HOUR)]
    assert "n1/2 stopped" in " ".join(at_now("job", "1", output="table").stdout.split())
    # One pod alone spins, but the other works.
    assert at_now("job", "physics/waits-0").total("job")["hung_hours"] == 0

    # A window that ends before the hangs are found, and one that begins long after their onset.
    for since, until, expected in ((90, 130, 10 * (3 + 4 + 3) / 60), (217, 227, 10 * 6 / 60)):
        window = ("--since", str(T0 + since * MINUTE), "--until", str(T0 + until * MINUTE))
        totals = [
            at_now(name, *window).total(name)["hung_hours"] for name in ("workloads", "ledger")
        ]
        assert totals == pytest.approx([expected] * 2)


@pytest.mark.parametrize("at_now", ["store"], indirect=True)
def test_the_rule_goes_by_the_windows_end_and_explains_itself(at_now):
    def found(minute):
        rows = at_now("alerts", "hung-job", "--until", str(T0 + minute * MINUTE)).rows("findings")
        return {row["id"] for row in rows if row["cluster"] == SLURM}

    assert (found(149), found(150), found(190)) == (set(), {"1", "2"}, {"1"})
    verdicts = [
        at_now("why", job, "--rule", "hung-job").rows("verdicts")[0]
        for job in ("1", "2", "physics/web-0")
    ]
    assert [each["because"] for each in verdicts] == [
        "it meets every condition",
        "its time in a hang, 0 minutes, is below the rule's 30 minutes",
        "its name is web, and the rule leaves out what is a server; its time in a hang, 0 "
        "minutes, is below the rule's 30 minutes",
    ]
    assert "only report" in at_now("alerts", "hung-job", "--send").stderr
    entry = CONFIG + "sender: ops@example.org\nemail-domain-name: example.org\nhung-job: {}\n"
    mail = " ".join(at_now("alerts", "--preview", config=entry, output=None).stderr.split())
    assert "Look first at the rank on n1/2" in mail
    assert "12.0 GPU-hours hung" in mail

    replay = at_now("backtest", "hung-job", "--set", "hung_minutes=30,90", "--since", str(T0))
    assert [row["jobs_flagged"] for row in replay.rows("results")] == [4, 3]
    stops = ("--set", "cancel_minutes=40,100", "--set", "sampling_period_minutes=10")
    replay = at_now("backtest", "hung-job", *stops, "--since", str(T0))
    results = [(r["jobs_stopped"], r["stopped_then_worked"]) for r in replay.rows("results")]
    assert results == [(2, 1), (1, 0)]  # No namespace is open to stops.

    # Job 2 is hung from its 120th minute to its 180th. What is no finding is not stopped.
    for setting, stopped in (("hung_minutes=30,70", [2, 1]), ("min_run_time=100,190", [2, 1])):
        stops = ("--set", setting, "--set", "cancel_minutes=40")
        stops += ("--set", "sampling_period_minutes=10")
        replay = at_now("backtest", "hung-job", *stops, "--since", str(T0))
        assert [row["jobs_stopped"] for row in replay.rows("results")] == stopped, setting


def phases(*changes):
    """It works from its start, and from each minute on has the load that follows it."""
    steps = [(0, WORK), *zip(changes[::2], changes[1::2], strict=True)]
    return lambda _, at: [load for minute, load in steps if at >= T0 + minute * MINUTE][-1]


@pytest.mark.parametrize("kind", ["files", "store"])
def test_a_hang_is_a_runs_own_and_does_not_span_a_long_gap(kind, ask, tmp_path):
    light, ends = phases(0, SPIN), phases(60, STILL)
    # By run: the minutes of its start and end, and its load.
    plots = {
        "1": (0, math.inf, lambda card, at: (light if card.position else ends)(card, at)),
        "2": (0, math.inf, phases(60, SPIN, 105, WORK, 225, SPIN)),  # It works unseen.
        "3": (0, math.inf, phases(20, SPIN)),
        "next-0": (0, 120, phases()),
        "next-1": (125, math.inf, light),
        "beside-0": (0, 60, phases()),
        "beside-1": (0, math.inf, light),
        "again-0": (0, 120, phases(60, SPIN)),
        "again-1": (120, math.inf, light),
    }
    nodes, runs = {}, []
    for name, (start, end, _) in plots.items():
        nodes[name] = Node(f"n{name}", SLURM if name.isdecimal() else KUBERNETES, "gpu", "h100", 2)
        parent = None if name.isdecimal() else f"Job/{name[:-2]}"
        times = T0 + start * MINUTE, T0 + end * MINUTE
        runs.append(Run(name, nodes[name].devices, *times, 0, parent=parent))
    nodes["2"].gaps = [(T0 + 100 * MINUTE, T0 + 230 * MINUTE)]
    nodes["3"].gaps = [(T0 + 150 * MINUTE, T0 + 190 * MINUTE)]
    loads = {name: load for name, (_, _, load) in plots.items()}
    world = HangingSite([*nodes.values()], runs, T0, NOW, stale_seconds=0, loads=loads)
    report = asking(world, kind, ask, tmp_path)

    # Job 3's working level is far behind it, and it is found again all the same.
    found = report("alerts", "hung-job").rows("findings")
    assert {row["id"]: row["hung_minutes"] for row in found} == pytest.approx({"3": 50})
    rows = report("workloads", "--since", str(T0), "--until", str(NOW)).rows("workloads")
    minutes = {"2": 40, "3": 130 + 50, "physics/Job/again": 60}
    assert {row["id"]: row["hung_hours"] for row in rows if row["hung_hours"]} == pytest.approx(
        {name: 2 * each / 60 for name, each in minutes.items()}, abs=0.04
    )


@pytest.mark.parametrize("kind", ["files", "store"])
def test_workloads_and_the_ledger_price_hung_time_alike(kind, ask, tmp_path):
    """Each shares it out itself, since the stored ledger does without Polars."""
    nodes = [Node("n1", SLURM, "gpu", "h100", 1), Node("n2", SLURM, "gpu", "a100", 1)]
    start = T0 - 2 * HOUR
    run = Run("1", [node.devices[0] for node in nodes], start, math.inf, 0)
    loads = {"1": lambda _, at: (100, 350) if at < T0 - HOUR else (100, 100)}
    saved = HangingSite(nodes, [run], start, T0 + 2 * HOUR, stale_seconds=0, loads=loads)
    source = saved.save(tmp_path / "saved")
    config = CONFIG + "price-overrides: [{model: h100, per-hour: 10, from: 2026-05-29}]\n"
    if kind == "store":
        ask("collect", "--once", "--since", str(start), "--store", "s.db", *source, config=config)
        source = ["--store", "s.db"]
    window = ("--since", str(start + 70 * MINUTE), "--until", str(T0 + 90 * MINUTE))
    # 50 minutes before the price changes and 90 after, on each card.
    expected = pytest.approx((2 * 140 / 60, (50 * (3 + 2) + 90 * (10 + 2)) / 60))
    for name in ("workloads", "ledger"):
        total = ask(name, *window, *source, config=config).total(name)
        assert (total["hung_hours"], total["hung_cost"]) == expected, name


def test_without_power_nothing_is_known(ask, tmp_path):
    node = Node("n1", SLURM, "gpu", "h100", 2)
    saved = Site([node], [Run("1", node.devices, T0, math.inf, 100)], T0, NOW).save(tmp_path)
    [row] = ask("alerts", "hung-job", *saved).rows("not_judged")
    assert row["reason"] == "its GPUs have no recent readings of power"
    for words in (("job", "1"), ("workloads",), ("ledger",)):
        assert ask(*words, *saved).total(words[0])["hung_hours"] is None
