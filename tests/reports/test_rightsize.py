import math

import pytest

from tests.advice_text import CPU_ONLY, PRICES, SLICED, WHOLE, job, node, sacct
from tests.labs import kube
from tests.labs.prometheus import card, series
from tests.pipeline.simulated import reply
from tests.slurm_text import HOUR, NOW, spread

# At 10%: the load at 36%, 0.92 * 0.36 ** 2.545, is 0.19 of that utilisation.
LOAD = 0.92 * 0.36**2.545 / 0.36 * 0.1
ON_1G = 1 + LOAD * (math.sqrt(7 * 8) - 1)


@pytest.fixture
def advise(ask):
    def call(*jobs, of="1", nodes=WHOLE + SLICED + CPU_ONLY, config=PRICES, output="json"):
        saved = [sacct(*jobs), *([nodes] if nodes else [])]
        return ask("rightsize", *([of] if of else []), saved=saved, config=config, output=output)

    return call


def only(outcome):
    (row,) = outcome.rows("advice")
    return row


def test_a_small_job_is_sent_to_the_smallest_slice(advise):
    row = only(advise(job(1)))
    assert (row["id"], row["current"], row["target"]) == ("1", "a100", "a100_1g.10gb")
    assert row["slowdown"] == pytest.approx(ON_1G)
    assert row["slowdown_low"] <= row["slowdown"] < row["slowdown_high"]
    assert row["extrapolated"]
    assert row["saved_gpu_hours"] == pytest.approx(10 * (1 - ON_1G / 7))
    assert row["saved_cost"] == pytest.approx(2 * row["saved_gpu_hours"])
    lines = row["change"].splitlines()
    assert lines[:2] == ["#SBATCH --partition=mig", "#SBATCH --gres=gpu:a100_1g.10gb:1"]
    days, _, clock = lines[2].removeprefix("#SBATCH --time=").rpartition("-")
    hours = 24 * int(days or 0) + int(clock[:2]) + int(clock[3:5]) / 60
    assert 0 <= hours - 12 * row["slowdown_high"] < 0.25


@pytest.mark.parametrize(("qos", "per_hour"), [("normal", 5), ("scavenger", 0)])
def test_a_saving_is_at_the_price_that_its_holder_pays(advise, qos, per_hour):
    own = "price-overrides: [{owner: ann, per-hour: 5}, {qos: scavenger, per-hour: 0}]"
    row = only(advise(job(1, more={"QOS": qos, "User": "ann"}), config=PRICES + own))
    assert row["saved_cost"] == pytest.approx(per_hour * 10 * (1 - ON_1G / 7))


def test_the_lines_stand_alone_in_the_table(advise):
    assert "\n#SBATCH --gres=gpu:a100_1g.10gb:1\n" in advise(job(1), output="table").stdout


@pytest.mark.parametrize(
    ("others", "target"),
    [
        ([job(2, mems=[8.3])], "a100_1g.10gb"),
        ([job(2, mems=[8.5])], "a100_3g.40gb"),  # With 15% to spare it is over 9.625 GiB.
        ([job(2, utils=[10, 10], mems=[4, 30])], "a100_3g.40gb"),
        ([job(2, mems=[50])], "a100"),
        ([job(2, mems=[50], name="other")], "a100_1g.10gb"),
        ([job(2, mems=[50], user="bob")], "a100_1g.10gb"),
    ],
)
def test_memory_must_fit_in_every_run_of_the_workload(advise, others, target):
    assert only(advise(job(1), *others))["target"] == target


@pytest.mark.parametrize("gib", [76, 60.5])
def test_a_reserved_card_proves_nothing(advise, gib):
    nodes = WHOLE + SLICED + node("h1", "gpu:h100_80gb_3g.40gb:2", "mig")
    row = only(advise(job(1, utils=[5], mems=[gib]), nodes=nodes))
    assert (row["target"], row["change"], row["saved_gpu_hours"]) == ("a100", None, 0)
    assert "proves no need and no fit" in row["caveat"]


@pytest.mark.parametrize(
    ("jobs", "reason"),
    [
        ([job(1, without=["gpu_used_memory"])], "memory was not measured"),
        ([job(1, utils=[10, None])], "utilisation was not measured"),
        ([job(1, more={"AdminComment": ""})], "no stored summary"),
        ([job(1), job(2, more={"AdminComment": "JS1:None"})], "less than 80%"),
        ([job(1, hours=0.1)], "less than 10m"),
    ],
)
def test_thin_evidence_gives_no_advice(advise, jobs, reason):
    outcome = advise(*jobs)
    assert outcome.rows("advice") == []
    assert reason in outcome.rows("not_advised")[0]["reason"]


def hours_ago(job_id, hours, **more):
    return job(job_id, start=NOW - hours * HOUR, hours=5, **more)


WITHOUT_GPU = {"AllocTRES": "cpu=4,mem=128G,node=1"}
UNUSED, HALF_USED = {"utils": [0], "mems": [0]}, {"utils": [90, 0], "mems": [50, 0]}


@pytest.mark.parametrize(
    ("old", "new", "followed"),
    [
        ({}, {"model": "a100_1g.10gb"}, True),
        ({}, {"model": "a100_3g.40gb"}, True),  # Part of the way.
        ({}, {"model": "a100_1g.10gb", "name": "other"}, False),
        ({}, {"utils": [10, 10], "mems": [4, 4]}, False),
        ({}, {"more": WITHOUT_GPU}, False),
        (HALF_USED, {"utils": [90], "mems": [50]}, True),
        (UNUSED, {"more": WITHOUT_GPU}, True),
        (UNUSED, {"more": WITHOUT_GPU, "user": "bob"}, False),
    ],
)
def test_advice_ends_once_it_is_followed(advise, old, new, followed):
    jobs = hours_ago(1, 30, **old), hours_ago(2, 20, **new)
    for outcome in (advise(*jobs), advise(*jobs, of=None)):
        assert ("1" not in [row["id"] for row in outcome.rows("advice")]) == followed
        reasons = {row["id"]: row["reason"] for row in outcome.rows("not_advised")}
        assert ("has since changed" in reasons.get("1", "")) == followed


def test_advice_comes_back_when_the_workload_does(advise):
    jobs = hours_ago(1, 30), hours_ago(2, 20, model="a100_1g.10gb"), hours_ago(3, 10)
    assert only(advise(*jobs))["target"] == "a100_1g.10gb"


def test_only_what_the_cluster_offers_is_advised(advise):
    assert only(advise(job(1), nodes=WHOLE))["action"] == "no change"
    drained = SLICED.replace("State=MIXED", "State=IDLE+DRAIN")
    assert only(advise(job(1), nodes=WHOLE + drained))["action"] == "no change"
    barred = PRICES + "advice: {excluded-pools: [mig]}"
    assert only(advise(job(1), config=barred))["action"] == "no change"
    row = only(advise(job(1), nodes=WHOLE + node("t1", "gpu:t4:4", "small")))
    assert (row["target"], row["action"]) == ("t4", "smaller model")
    assert row["saved_cost"] == pytest.approx(10 * (2 - 0.3 * row["slowdown"]))
    assert row["saved_gpu_hours"] < 0


def test_without_nodes_the_offers_are_what_ran(advise):
    other = job(2, model="a100_1g.10gb", user="bob")
    assert only(advise(job(1), other, nodes=None))["target"] == "a100_1g.10gb"


def test_untyped_gpus_are_named_in_the_config(advise):
    nodes = node("n1", "gpu:4", "gpu") + node("m1", "gpu:28", "mig")
    untyped = job(1, more={"AllocTRES": "cpu=4,mem=128G,node=1,gres/gpu=1"})
    assert "advice.cards" in only(advise(untyped, nodes=nodes))["caveat"]
    cards = "advice: {cards: {gpu: A100 80GB, mig: A100 80GB 1g.10gb}}"
    row = only(advise(untyped, nodes=nodes, config=cards))
    assert row["slowdown"] == pytest.approx(ON_1G)
    assert row["change"].startswith("#SBATCH --partition=mig\n#SBATCH --gres=gpu:1\n")


def test_shards_are_asked_for_by_number(advise):
    row = only(advise(job(1, mems=[12]), nodes=node("n1", "gpu:a100:2,shard:a100:16", "gpu")))
    assert row["action"] == "fraction"
    assert "--gres=shard:a100:2\n" in row["change"]


def test_memory_is_not_cut_below_a_peak_that_few_samples_saw(ask):
    brief = job(2, utils=[95], hours=1, more={"AdminComment": ""})
    labels, start = {"jobid": "2", "instance": "n1:9306"}, NOW - 2 * HOUR
    seen = series("cgroup_memory_rss_bytes", labels, start, [40 * 2**30] * 10)
    saved = [sacct(job(1, utils=[95], start=NOW - 20 * HOUR, host_gib=8), brief), WHOLE]
    for more, line in (([], "--mem=10G"), ([reply([seen])], "--mem=50G")):
        assert line in only(ask("rightsize", "1", saved=saved + more, config=PRICES))["change"]


def test_idle_gpus_cores_and_memory_are_given_back(advise):
    wasteful = job(1, utils=[95, 0, 0, 0], mems=[50, 0, 0, 0.4], cpus=32, cpu_pct=5, host_gib=8)
    row = only(advise(wasteful))
    assert row["action"] == "fewer GPUs, fewer cores, less host memory"
    assert (row["slowdown"], row["saved_gpu_hours"], row["saved_cost"]) == (1, 30, 60)
    assert row["change"].split("\n") == [
        "#SBATCH --gres=gpu:a100:1",
        "#SBATCH --cpus-per-task=4",
        "#SBATCH --mem=10G",
    ]
    killed = job(2, utils=[95], more={"State": "OUT_OF_MEMORY"}, host_gib=8)
    assert "--mem" not in only(advise(wasteful, killed))["change"]


@pytest.mark.parametrize(
    ("gpus", "cpus", "cpu_pct", "said", "line"),
    [
        (1, 16, 5, "0.8 cores on average, so 2 would do.", "task=2"),
        (2, 16, 5, "0.8 cores on average, so 2 would do: 1 for each GPU.", "gpu=1"),
        (4, 32, 2.5, "0.8 cores on average, so 4 would do: 1 for each GPU.", "gpu=1"),
        (4, 32, 7.5, "2.4 cores on average, so 8 would do: 2 for each GPU.", "gpu=2"),
        (4, 4, 10, None, None),  # One for each GPU is what it has.
        (4, 12, 20, None, None),  # Twice 2.4 takes two for each GPU, and 8 is over half of 12.
    ],
)
def test_the_cores_in_the_sentence_are_those_in_the_line(advise, gpus, cpus, cpu_pct, said, line):
    busy = job(1, utils=[95] * gpus, mems=[50] * gpus, cpus=cpus, cpu_pct=cpu_pct)
    assert only(advise(busy))["change"] == (line and f"#SBATCH --cpus-per-{line}")
    text = " ".join(advise(busy, output="table").stdout.split())
    assert said in text if said else "cores" not in text


def test_no_gpu_only_if_it_never_used_one(advise):
    row = only(advise(job(1, utils=[0], mems=[0])))
    assert (row["target"], row["saved_gpu_hours"]) == ("no GPU", 10)
    assert row["change"] == "#SBATCH --partition=cpu\n#SBATCH --gres=none"
    assert only(advise(job(1, utils=[0], mems=[0]), job(2)))["target"] != "no GPU"
    assert only(advise(job(1, utils=[0], mems=[6])))["target"] != "no GPU"


def test_work_counts_even_in_a_run_that_was_measured_in_part(advise):
    idle = job(1, utils=[0], mems=[0], hours=100)
    busy = job(2, utils=[90], without=["gpu_used_memory"], hours=1)
    assert only(advise(idle, busy))["target"] != "no GPU"


def test_job_leaves_the_note_on_unread_nodes_to_rightsize(ask):
    notes = [
        " ".join(ask(name, "1", saved=[sacct(job(1))]).json["notes"])
        for name in ("job", "rightsize")
    ]
    assert ["were not read" in each for each in notes] == [False, True]


def test_an_idle_job_is_not_sent_to_another_model(advise):
    nodes = WHOLE + node("t1", "gpu:t4:4", "small")
    assert "end it" in only(advise(job(1, utils=[0.9, 0.9]), nodes=nodes))["caveat"]


def test_nobody_is_sent_to_another_platform(advise):
    nodes = WHOLE + node("r1", "gpu:mi250x:4", "amd")
    assert (
        only(advise(job(1), nodes=nodes, config="prices: {a100: 2, mi250x: 0.1}"))["change"] is None
    )


def test_several_working_gpus_are_never_sent_to_slices(advise):
    assert only(advise(job(1, utils=[10, 10])))["action"] == "no change"


@pytest.mark.parametrize(("names", "target"), [("h1", "2 x a100"), ("h1 h2", "2 x h100")])
def test_a_job_on_two_nodes_needs_two_of_the_target(advise, names, target):
    wide = spread(1, utils=[[95], [95]], columns={"JobName": "train"})
    nodes = WHOLE + node("n2", "gpu:a100:4", "gpu")
    nodes += "".join(node(name, "gpu:h100:4", "large") for name in names.split())
    config = "prices: {a100: 2, h100: 2}\nadvice: {cards: {h100: H100 SXM 80GB}}"
    assert only(advise(f"{NOW - 40 * HOUR}|{wide}", nodes=nodes, config=config))["target"] == target


def test_a_busy_job_is_told_of_a_larger_card(advise):
    nodes = WHOLE + SLICED + node("h1", "gpu:h100:8", "gpu")
    row = only(advise(job(1, utils=[98], mems=[50]), nodes=nodes))
    assert (row["target"], row["action"]) == ("h100", "larger card")
    assert row["slowdown"] < 0.8
    assert row["saved_cost"] < 0


def test_a_measured_ratio_replaces_the_prediction(advise):
    whole = [job(1, hours=10), job(2, hours=10)]
    sliced = [job(n, model="a100_1g.10gb", hours=h) for n, h in ((3, 16), (4, 18))]
    row = only(advise(*whole, *sliced))
    assert row["slowdown"] == pytest.approx(math.sqrt(16 * 18) / 10)
    assert row["basis"].startswith("measured")
    assert not row["extrapolated"]
    too_slow = [job(n, model="a100_1g.10gb", hours=50) for n in (3, 4)]
    assert only(advise(*whole, *too_slow))["target"] == "a100_3g.40gb"
    earlier = {"model": "a100_1g.10gb", "start": NOW - 80 * HOUR}
    unlike = [job(n, hours=h, **earlier) for n, h in ((3, 2), (4, 60))]
    assert only(advise(*whole, *unlike))["basis"] == "utilisation"


def test_a_plateau_is_mentioned_before_a_smaller_profile(advise):
    flat = job(1, model="a100_3g.40gb", utils=[33])
    row = only(advise(flat))
    assert row["target"] == "a100_1g.10gb"
    assert "ceiling" in row["caveat"]


def test_the_fleet_is_ranked_by_saving_with_waits(advise):
    jobs = [job(n, name="big", utils=[95], mems=[50], waited=n * HOUR) for n in (1, 2, 3)]
    jobs += [job(n, name="on", model="a100_1g.10gb", waited=60) for n in (4, 5, 6)]
    jobs += [job(7, name="short", hours=2, waited=2 * HOUR), job(8, name="long", waited=2 * HOUR)]
    outcome = advise(*jobs, of=None)
    rows = outcome.rows("advice")
    assert [row["id"] for row in rows] == ["8", "7"]
    assert (rows[0]["wait_seconds"], rows[0]["target_wait_seconds"]) == (2 * HOUR, 60)
    assert {row["name"] for row in outcome.rows("not_advised")} == {"big", "on"}


def test_an_empty_window_says_so(ask):
    outcome = ask("rightsize", "--until", "2020-01-01", saved=[sacct(job(1))], output="table")
    assert "No workload held a GPU in this window" in outcome.stdout


def described(ask, model="a100-40gb", util="70", mem="6", *more):
    return ask("rightsize", "--model", model, "--util", util, "--mem-gib", mem, *more)


def test_a_described_job_needs_no_cluster(ask):
    outcome = described(ask, "NVIDIA A100-PCIE-40GB", "70", "6", "--power", "160")
    rows = {row["target"].split()[-1]: row for row in reversed(outcome.rows("options"))}
    assert {"1g.5gb", "1g.10gb", "2g.10gb", "3g.20gb", "4g.20gb", "7g.40gb", "T4"} <= set(rows)
    assert rows["2g.10gb"]["slowdown"] == pytest.approx(1 + 0.451 * (math.sqrt(14) - 1))
    assert (rows["1g.5gb"]["fits"], rows["2g.10gb"]["fits"]) == (False, True)
    assert rows["1g.5gb"]["slowdown"] > rows["2g.10gb"]["slowdown"]
    cheapest = min(row["cost_ratio"] or 9 for row in outcome.rows("options") if row["fits"])
    assert rows["3g.20gb"]["cost_ratio"] == pytest.approx(rows["3g.20gb"]["slowdown"] * 3 / 7)
    assert cheapest < 1
    assert only(outcome)["slowdown"] <= 2


def test_a_described_full_card_fits_nothing_smaller(ask):
    outcome = described(ask, "h100", "5", "76")
    assert outcome.rows("options")[0]["fits"] is None
    assert only(outcome)["target"] == "H100 SXM"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a1000"], "Did you mean 'a100'"),
        (["t4 1g.5gb"], "no MIG profile"),
        (["a100", "101"], "--util"),
        (["a100", "nan"], "--util"),
        (["a100", "50", "-1"], "--mem-gib"),
        (["a100", "50", "90"], "--mem-gib"),
        (["t4", "50", "4", "--power", "300"], "--power"),
        (["t4", "50", "4", "--mem-util", "inf"], "--mem-util"),
        (["t4", "50", "4", "7"], "not two of them"),
    ],
)
def test_impossible_descriptions_are_refused(ask, arguments, message):
    outcome = described(ask, *arguments)
    assert outcome.status == 2
    assert message in outcome.stderr


def test_the_mail_and_job_give_the_same_advice(advise, ask):
    jobs = [job(1, hours=30), job(2, hours=30, mems=[20], utils=[30])]
    change = only(advise(*jobs))["change"]
    assert "a100_3g.40gb" in change  # The flagged job alone would fit the smallest.
    saved = [sacct(*jobs), WHOLE + SLICED]
    config = "gpu-model-too-powerful: {gpu_util_threshold: 20}\nemail-domain-name: example.org"
    mail = ask("alerts", "--preview", saved=saved, config=config).stderr
    assert f"\n{change}\n" in mail
    assert "USD" not in mail
    assert "USD" in ask("alerts", "--preview", saved=saved, config=PRICES + config).stderr
    assert ask("job", "1", saved=saved).rows("advice")[0]["change"] == change


def test_the_store_gives_the_same_advice(advise, ask):
    jobs = [job(n, name=f"n{n % 3}", start=NOW - 30 * n * HOUR, utils=[9 * n]) for n in range(1, 6)]
    jobs.append(job(9, start=NOW - 170 * HOUR))  # The window cuts it.
    window = ["--since", str(NOW - 168 * HOUR), "--until", str(NOW)]
    saved = [sacct(*jobs), WHOLE + SLICED]
    ask("collect", "--once", "--store", "s.db", "--cluster", "della", saved=saved)
    direct, stored = (
        ask("rightsize", *window, *source, saved=own).rows("advice")
        for source, own in (([], saved), (["--store", "s.db"], []))
    )
    assert len(direct) == 4
    assert stored == [pytest.approx(row) for row in direct]


def test_a_stored_workload_counts_whole_whoever_its_pods_name(ask):
    start, objects, readings = NOW - 4 * HOUR, [], []
    parent = {"apiVersion": "batch/v1", "kind": "Job", "name": "train", "uid": "j"}
    for who, util, gib in (("ann", 0, 0), ("bob", 90, 50)):
        times = {"started": start, "ended": start + 3 * HOUR}
        pod = kube.pod(who, {kube.GPU: 1}, f"on-{who}", labels={"who": who}, **times)
        pod["metadata"]["ownerReferences"] = [parent | {"controller": True}]
        objects += [kube.node(f"on-{who}"), pod]
        labels = card(f"on-{who}", 0, namespace="ml", pod=who, container="main")
        for metric, value in {"GPU_UTIL": util, "FB_USED": gib * 1024, "FB_FREE": 9000}.items():
            readings.append(series(f"DCGM_FI_DEV_{metric}", labels, start, [value] * 180, 60))
    saved, config = [kube.as_list(*objects), reply(readings)], "kubernetes: {owner-keys: who}"
    ask("collect", "--once", "--store", "s.db", "--cluster", "k", saved=saved, config=config)
    for source, own in (([], saved), (["--store", "s.db"], [])):
        (row,) = ask("job", "ml/ann", *source, saved=own, config=config).rows("advice")
        assert row["advice"].startswith("Keep")  # Ann's pod alone would need no GPU.
