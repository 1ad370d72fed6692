"""`reliability` on made-up histories, whose answers are worked out by hand."""

import itertools
import math

import pytest

import gputally
from gputally.model.window import iso_utc
from gputally.reports.reliability.rates import count_interval
from tests import slurm_text
from tests.labs import kube
from tests.labs.prometheus import card, series

HOUR, DAY = 3600, 86400
T0 = (slurm_text.NOW // DAY - 12) * DAY
WINDOW = ("--since", str(T0), "--until", str(T0 + 10 * DAY))
NODES = "".join(slurm_text.node(f"n{number}") for number in range(1, 17))
_numbers = itertools.count(1)


def job(nodes, start, hours, state="COMPLETED", user="ann", name="train", gpus=4, **more):
    """`start` is in hours from T0."""
    times = [T0 + round(HOUR * each) for each in (start, start + hours)]
    cells = [more.get("id") or next(_numbers), user, name, state, *times, nodes]
    return "|".join(map(str, [*cells, f"cpu=1,gres/gpu={gpus}", more.get("failed", "")]))


def sacct(*jobs):
    return "\n".join(
        ["JobID|User|JobName|State|Start|End|NodeList|AllocTRES|FailedNode", *jobs, ""]
    )


def events(*rows):
    """As `sacctmgr -P show event` prints them."""
    lines = (
        f"lab|{node}|{iso_utc(T0 + start * HOUR)[:-1]}|{iso_utc(T0 + end * HOUR)[:-1]}|{state}|a|b"
        for node, start, end, state in rows
    )
    return "\n".join(["Cluster|NodeName|TimeStart|TimeEnd|State|Reason|User", *lines, ""])


def background(user="bea", name="train"):
    """Each of 16 nodes works for the last five days."""
    return [job(f"n{number}", 120, 120, user=user, name=name) for number in range(1, 17)]


@pytest.fixture
def report(ask):
    def run(*jobs, saved=(), options=()):
        done = ask("reliability", *WINDOW, *options, saved=[sacct(*jobs), *saved])
        assert done.status == 0, done.stderr
        return done

    return run


def blamed(done):
    return {row["node"]: row["failures"] for row in done.rows("nodes") if row["failures"]}


def suspects(done):
    return [row["node"] for row in done.rows("nodes") if row["suspect"]]


# Halves of the chi-squared table's 2.5% and 97.5% points, as in Ulm (1990).
@pytest.mark.parametrize(
    ("count", "interval"),
    [(0, (0, 3.689)), (1, (0.0253, 5.572)), (10, (4.795, 18.39)), (100, (81.36, 121.63))],
)
def test_the_interval_is_the_published_one(count, interval):
    assert count_interval(count) == pytest.approx(interval, rel=1e-3)


def test_rates_hours_and_checkpoints(report):
    done = report(
        job("n1", 0, 24, "NODE_FAIL", id=900),
        job("n1", 12, 12.01, "NODE_FAIL", user="bob", gpus=1),  # The same failure.
        job("n2", 25, 48, id=900),
        job("n[3-4]", -24, 72, gpus=8),
        job("n3", 100, 24, "FAILED"),
        job("n3", 130, 24, "REQUEUED"),
        options=["--checkpoint-minutes", "2"],
    )
    total = done.total("nodes")
    assert (total["failures"], total["node_days"]) == (1, pytest.approx(9, abs=1e-3))
    assert total["failures_per_node_day"] == pytest.approx(1 / 9, rel=1e-3)
    assert (total["crashes"], total["requeues"], total["lost_hours"]) == (1, 2, None)
    assert total["interrupted_hours"] == pytest.approx(4 * 24 + 12.01)
    sizes = {row["size"]: row for row in done.rows("sizes")}
    four, eight = sizes["3-4"], sizes["5-8"]
    assert (four["jobs"], four["failures"], four["mttf_seconds"]) == (4, 1, 5 * DAY)
    bounds = four["mttf_low_seconds"], four["mttf_high_seconds"]
    assert bounds == pytest.approx((5 * DAY / 5.572, 5 * DAY / 0.0253), rel=1e-3)
    assert (eight["mttf_seconds"], eight["mttf_high_seconds"]) == (None, None)
    assert eight["projected_mttf_seconds"] == pytest.approx(4.5 * DAY, rel=1e-3)
    assert eight["checkpoint_seconds"] == pytest.approx(math.sqrt(240 * 4.5 * DAY), rel=1e-3)


def test_without_failures_there_is_only_a_bound(report, ask, tmp_path):
    done = report(*background())
    [size] = done.rows("sizes")
    assert (size["mttf_seconds"], size["checkpoint_seconds"]) == (None, None)
    said = ask("reliability", saved=[sacct(*background())], output=None).stdout
    assert "under 46.1 per 1,000" in " ".join(said.split())  # 3.689 in 80 node-days.
    whole = gputally.reliability(saved=[tmp_path / "saved0"])
    assert whole["nodes"]["node_days"].to_list() == [5] * 16
    assert report(job("n1", -50, 2)).rows("nodes") == []
    assert ask("reliability", "--checkpoint-minutes", "0", saved=[sacct()]).status == 2


@pytest.mark.parametrize(
    ("failed", "more", "outages", "expected"),
    [
        ("", [], [], {"n1": 0.25, "n2": 0.25, "n3": 0.25, "n4": 0.25}),
        ("n3", [], [], {"n3": 1}),
        ("", [], [("n2", 10, 11, "DOWN*"), ("n4", 9.9, 30, "DRAIN")], {"n2": 1}),
        ("", [], [("n4", 10, 30, "DRAIN")], {"n4": 1}),
        ("", [job("n1", 5, 5, "NODE_FAIL")], [], {"n1": 1}),
        ("", [job("n[1-2]", 5, 20)], [], {"n3": 0.5, "n4": 0.5}),
    ],
)
def test_which_of_a_large_jobs_nodes_failed(report, failed, more, outages, expected):
    large = job("n[1-4]", 0, 10, "NODE_FAIL", gpus=8, failed=failed)
    done = report(large, *more, saved=[NODES, events(*outages)])
    assert (blamed(done), done.total("nodes")["failures"]) == (expected, 1)


@pytest.mark.parametrize(
    ("state", "outages", "cause"),
    [
        ("FAILED", [], None),
        ("FAILED", [("n1", 10.01, 20, "DRAIN")], "node drained"),
        ("REQUEUED", [("n1", 10, 20, "DOWN")], "node down"),
        ("FAILED", [("n1", 11, 20, "DOWN")], None),
        ("FAILED", [("n1", 5, 20, "DRAIN")], None),
        ("FAILED", [("n1", 5, 20, "DOWN")], None),  # With --no-kill it ran on for five hours.
        ("FAILED", [(f"n{n}", 10, 20, "DRAIN") for n in range(1, 5)], None),
        ("CANCELLED by 0", [("n1", 10, 20, "DOWN")], None),
        ("COMPLETED", [("n1", 10, 20, "DRAIN")], None),
    ],
)
def test_a_node_event_makes_a_failure_only_of_the_job_that_it_ended(report, state, outages, cause):
    done = report(job("n1", 0, 10, state), saved=[NODES, events(*outages)])
    assert [row["cause"] for row in done.rows("failures")] == [cause] * bool(cause)
    assert done.total("nodes")["outages"] == (len(outages) or None)


@pytest.mark.parametrize("other", ["NODE_FAIL", "CANCELLED by 0"])
def test_a_heterogeneous_job_fails_once_and_as_a_whole(report, other):
    parts = [("n2", other, "80+0"), ("n1", "NODE_FAIL", "80+1")]
    done = report(*(job(node, 0, 10, state, id=id, failed="n1") for node, state, id in parts))
    assert (blamed(done), done.total("nodes")["interrupted_hours"]) == ({"n1": 1}, 8 * 10)
    assert [(row["size"], row["jobs"]) for row in done.rows("sizes")] == [("5-8", 1)]


def test_a_resize_is_no_requeue(report):
    done = report(job("n[1-2]", 0, 10, "RESIZING", id=6, gpus=8), job("n2", 10, 10, id=6))
    assert done.total("nodes")["requeues"] == 0


def failing(nodes, state="NODE_FAIL", users=("ann", "bob", "cat", "dan", "eve"), name="train"):
    return [job(nodes, 20 * n, 10, state, user, name) for n, user in enumerate(users)]


def test_a_node_that_fails_under_everybody_is_suspect_and_chance_is_not(report):
    others = [job("n2", 2, 3, "NODE_FAIL"), job("n3", 30, 3, "NODE_FAIL")]
    assert suspects(report(*background(), *others, *failing("n1"))) == ["n1"]
    assert suspects(report(*background(), *others, *failing("n1")[:2])) == []


def test_the_more_nodes_are_tested_the_more_it_takes(report):
    # Each node's share of the work is a 16th, however many others did next to nothing.
    three = [job("n1", 1 + n, 0, "NODE_FAIL", user) for n, user in enumerate("abc")]
    assert suspects(report(*background(), *three)) == ["n1"]  # 16 ** 3 is above 40 * 16.
    many = job("x[1-200]", 0, 0.001)
    assert suspects(report(*background(), *three, many)) == []  # And below 40 * 216.


@pytest.mark.parametrize("state", ["FAILED", "NODE_FAIL"])
def test_one_persons_code_blames_no_node(report, state):
    crashes = [job("n1", 5 * n, 1, state, "bea", "leaky") for n in range(24)]
    assert suspects(report(*background(), *crashes)) == []


def test_code_that_does_well_on_the_peers_is_not_at_fault(report):
    assert suspects(
        report(*background(name="run1"), *failing("n1", users=["bea"] * 5, name="run2"))
    ) == ["n1"]


def test_a_node_that_stays_up_and_crashes_everybodys_jobs(report):
    def history(crashing):
        return [
            job(f"n{node}", 24 * day + place, 0.5, "FAILED" if bad else "COMPLETED", user)
            for day in range(3)
            for place, user in enumerate("abcd")
            for node in range(1, 17)
            for bad in [node == 5 and user in crashing]
        ]

    done = report(*history("abcd"))
    assert (suspects(done), blamed(done)) == (["n5"], {})
    assert suspects(report(*history("a"))) == []


def test_the_node_that_failed_jobs_have_in_common_takes_their_blame(report):
    jobs = [job(f"n[1,2,{3 + n}]", 10 * n, 1, "NODE_FAIL", f"u{n}") for n in range(8)]
    together = report(*background(), *jobs)
    assert suspects(together) == []
    assert "One of n1, n2" in together.rows("nodes")[0]["why"]
    apart = [job(f"n[1,{11 + n}]", 90 + 5 * n, 1, "NODE_FAIL", f"u{n}") for n in range(4)]
    done = report(*background(), *jobs, *apart)
    assert (suspects(done), blamed(done)) == (["n1"], {"n1": 12})


def test_power_cuts_blame_no_node(report):
    cuts = [each for node in range(1, 5) for each in failing(f"n{node}")]
    done = report(*(job(f"x{n}", 0, 240) for n in range(60)), *cuts)
    assert (suspects(done), done.total("nodes")["failures"]) == ([], 20)


def test_a_model_that_fails_more_is_set_against_its_own_kind(report):
    nodes = "".join(slurm_text.node(f"h{n}", "gpu:h100:4", "") for n in range(3))
    jobs = [job(f"h{n % 3}", 7 * n, 1, "NODE_FAIL", f"u{n}") for n in range(15)]
    assert len(suspects(report(*background(), *jobs))) == 3
    assert suspects(report(*background(), *jobs, saved=[NODES + nodes])) == []


def test_a_cards_fault_names_the_node_and_has_the_ledgers_hours(prometheus, report, ask):
    jobs = [job("n[1-2]", 1, 2, "FAILED", gpus=2, id=70), job("n3", 1, 2, "FAILED", gpus=1)]
    cards = [card(node, 0, hpc_job="70") for node in ("n1", "n2")]
    prometheus.load(
        [
            *(series("DCGM_FI_DEV_GPU_UTIL", each, T0 + HOUR, [90] * 240) for each in cards),
            series("DCGM_FI_DEV_XID_ERRORS", cards[1], T0 + HOUR, [0] * 236 + [79] * 4),
        ]
    )
    options = ["--prometheus", prometheus.url, "--until", str(T0 + 4 * HOUR)]
    done = report(*jobs, saved=[NODES], options=options)
    assert (blamed(done), done.rows("failures")[0]["cause"]) == ({"n2": 1}, "card fault")
    ledger = ask("ledger", *WINDOW, *options, saved=[sacct(*jobs), NODES]).total("ledger")
    assert done.total("nodes")["lost_hours"] == ledger["lost_hours"] == 4


def test_a_training_runs_pods_are_one_job_and_a_cordon_is_no_failure(prometheus, ask):
    def pod(name, on, hours, kind="PyTorchJob"):
        owner = kube.thing("kubeflow.org/v1", kind, kind.lower(), "ml")
        times = {"started": T0 + HOUR, "ended": T0 + round(hours * HOUR)}
        return kube.pod(name, {kube.GPU: 8}, on, phase="Failed", owner=owner, **times)

    def hourly(metric, name, values, **labels):
        minutes = [value for value in values for _ in range(60)]
        return series(metric, {"node": name, **labels}, T0, minutes, step=60)

    names, ready = ("k1", "k2", "k3"), {"condition": "Ready", "status": "true"}
    prometheus.load(
        [
            *(
                hourly("kube_node_status_capacity", n, [8] * 5, resource="nvidia_com_gpu")
                for n in names
            ),
            hourly("kube_node_status_condition", "k2", [1, 1, 1, 0, 1], **ready),
            hourly("kube_node_spec_unschedulable", "k3", [0, 0, 1, 1, 0]),
            hourly("kube_node_status_condition", "k3", [1, 1, 1, 0, 1], **ready),
        ]
    )
    pods = [pod("w0", "k1", 3.2), pod("w1", "k2", 3.1), pod("web", "k3", 2, "StatefulSet")]
    window = ["--since", str(T0), "--until", str(T0 + 5 * HOUR), "--prometheus", prometheus.url]
    done = ask("reliability", *window, saved=[kube.as_list(*map(kube.node, names), *pods)])
    assert blamed(done) == {"k2": 1}
    assert [(row["size"], row["failures"]) for row in done.rows("sizes")] == [
        ("5-8", 0),
        ("9-16", 1),
    ]
    assert done.total("nodes")["interrupted_hours"] == pytest.approx(8 * 2.2 + 8 * 2.1)
