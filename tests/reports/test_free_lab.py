"""`free`, `job` and `record` on a real Slurm."""

import shlex
import time

import pytest

from tests.labs.support import wait_until

COUNTS = ("total", "allocated", "free", "stranded", "unavailable")
# Worked out from workload.sh.
NODES = {
    ("a01", "a100"): ((4, 3, 1, 0, 0), {("7", "games", 2), ("8", "mail", 1)}),
    ("a02", "a100"): ((4, 1, 0, 3, 0), {("8", "mail", 1)}),
    ("a03", "a100"): ((4, 0, 0, 0, 4), set()),
    ("h01", "h100"): (
        (8, 6, 2, 0, 0),
        {
            ("6", "mail", 1),
            ("9", "news", 2),
            ("7", "games", 1),
            ("16_0", "games", 1),
            ("16_1", "games", 1),
        },
    ),
    ("mig01", "a100_3g.40gb"): ((1, 1, 0, 0, 0), {("11", "mail", 1)}),
    ("mig01", "a100_1g.10gb"): ((4, 3, 1, 0, 0), {("10", "games", 2), ("11", "mail", 1)}),
    ("mig01", "a100"): ((1, 1, 0, 0, 0), {("19+1", "mail", 1)}),
    ("plain01", None): ((2, 1, 0, 1, 0), {("14", "mail", 1)}),
    ("shard01", "v100"): ((2, 2, 0, 0, 0), {("13", "games", 1), ("12", "news", 0.75)}),
}


def nodes_of(outcome):
    assert outcome.status == 0, outcome.stderr
    return {
        (row["node"], row["model"]): (
            tuple(row[name] for name in COUNTS),
            {(each["id"], each["owner"], each["gpus"]) for each in row["holders"]},
        )
        for row in outcome.rows("nodes")
    }


@pytest.fixture
def busy(gputally, busy_slurm):
    def run(*arguments, **env):
        prefix = busy_slurm.as_user("games")
        return gputally(*arguments, env=busy_slurm.env | env, prefix=prefix)

    return run


@pytest.fixture
def lab(gputally, slurm):
    def run(*arguments, user="games"):
        return gputally(*arguments, "-o", "json", env=slurm.env, prefix=slurm.as_user(user))

    yield run
    slurm.shell("squeue -ah -o %A | xargs -r scancel")
    wait_until(lambda: not slurm.shell("squeue -ah"), "the test's jobs to end")


@pytest.mark.every_slurm
def test_the_whole_table_as_a_plain_user_whose_settings_would_filter_it(busy):
    meddling = {"SQUEUE_USERS": "news", "SLURM_TIME_FORMAT": "relative", "SLURM_CLUSTERS": "x"}
    outcome = busy("free", "-o", "json", **meddling)
    assert nodes_of(outcome) == NODES
    assert [outcome.total("partitions")[name] for name in COUNTS] == [30, 18, 4, 4, 4]
    assert {row["cluster"] for row in outcome.rows("nodes")} == {"lab"}
    for partition, expected in (("a100", [12, 4, 1, 3, 4]), ("short", [12, 9, 3, 0, 0])):
        rows = [row for row in outcome.rows("partitions") if row["partition"] == partition]
        assert [sum(row[name] for row in rows) for name in COUNTS] == expected
    assert outcome.rows("overview")[0]["pending"] == 8 + 8 + 2 + 4 + 1 + 2
    (v100,) = [row for row in outcome.rows("partitions") if row["model"] == "v100"]
    assert 0 < v100["next_expiry_seconds"] <= 3600


@pytest.mark.every_slurm
@pytest.mark.parametrize(
    "commands",
    [
        ["scontrol -a -d show node", "scontrol -a -d show job"],
        ["scontrol -a -d -o show node", "scontrol -a -d -o show job"],
        ["sinfo --json", "squeue --json"],
        [f"scontrol --json show {each}" for each in ("node", "job", "partition", "reservation")],
    ],
)
def test_saved_output_gives_the_same(gputally, busy_slurm, tmp_path, commands):
    if commands[0].startswith("scontrol --json") and busy_slurm.version == "22.05":
        pytest.skip("scontrol has --json from 23.02")
    for number, command in enumerate(commands):
        busy_slurm.shell(f"{command} >{tmp_path}/{number}")
    saved = [f"--from={number}" for number in range(len(commands))]
    assert nodes_of(gputally("free", *saved, "-o", "json")) == NODES


@pytest.mark.every_slurm
def test_sacct_json_gives_the_same_cpu_time_and_restarts(busy, busy_slurm, tmp_path):
    busy_slurm.shell(f"sacct -a -D --json -j 1,6 >{tmp_path}/sacct.json")
    for job, column in (("1", "cpu_util_pct"), ("6", "restarts")):
        live, saved = (
            busy("job", job, *source, "-o", "json").rows("job")[-1][column]
            for source in ([], ["--from", "sacct.json"])
        )
        assert live > 0
        if (column, busy_slurm.version) != ("restarts", "22.05"):  # Its accounting has none.
            assert saved == pytest.approx(live, abs=0.2)


def test_a_recording_replays_and_can_be_anonymized(gputally, busy_slurm, tmp_path):
    assert gputally("record", "all.json.gz", env=busy_slurm.env).status == 0
    assert nodes_of(gputally("free", "--from", "all.json.gz", "-o", "json")) == NODES
    assert (
        gputally("job", "2", "--from", "all.json.gz", "-o", "json").rows("job")[0]["state"]
        == "FAILED"
    )
    gputally("record", "anon.json", "--anonymize", env=busy_slurm.env)
    text = (tmp_path / "anon.json").read_text()
    private = ("games", "mail", "news", "physics", "biology", "uneven", "Xid 79", "/tmp/")
    assert [word for word in private if word in text] == []
    replayed = nodes_of(gputally("free", "--from", "anon.json", "-o", "json"))
    assert {key: value[0] for key, value in replayed.items()} == {k: v[0] for k, v in NODES.items()}


@pytest.mark.every_slurm
@pytest.mark.parametrize(
    ("job_id", "expected"),
    [
        ("6", [("6", "REQUEUED", 1), ("6", "RUNNING", 1)]),
        ("16", [("16_0", "RUNNING", 1), ("16_1", "RUNNING", 1), ("16_[2-9%2]", "PENDING", 1)]),
        ("17", [("16_0", "RUNNING", 1)]),
        ("16_5", [("16_[2-9%2]", "PENDING", 1)]),
        ("19", [("19+0", "RUNNING", 0), ("19+1", "RUNNING", 1)]),
        ("19+1", [("19+1", "RUNNING", 1)]),
        ("4", [("4", "CANCELLED", 0)]),
        ("26", [("26", "PENDING", 4)]),
    ],
)
def test_job_forms(busy, job_id, expected):
    rows = busy("job", job_id, "--cluster", "lab", "-o", "json").rows("job")
    assert [(row["id"], row["state"], row["gpus"]) for row in rows] == expected


def test_names_are_whole_and_harmless(busy):
    assert busy("job", "14", "-o", "json").rows("job")[0]["name"] == "two\nlines"
    assert busy("job", "23", "-o", "json").rows("job")[0]["name"] == "latin1_\ufffd"
    screen = busy("job", "22").stdout
    assert r"us\x1fsep\ttab\rcr\x1b[31m" in screen
    assert "\x1b" not in screen


def test_unknown_job_and_cluster(busy):
    for arguments in (["job", "99999"], ["free", "--cluster", "nowhere"]):
        outcome = busy(*arguments)
        assert (outcome.status, outcome.stdout) == (1, "")
        assert arguments[-1] in outcome.stderr


def test_fit_minds_cpus_memory_and_time(busy):
    def fits(request):
        rows = busy("free", "--fit", request, "-o", "json").rows("fits")
        return {(row["partition"], *row["nodes"]) for row in rows}

    assert fits("gpus=2,cpus=8,mem=64G") == {("gpu", "h01"), ("short", "h01")}
    assert fits("gpus=2,time=2h") == {("gpu", "h01")}
    assert fits("sbatch -p short --gres=gpu:h100:2 -c 8 --mem=64G") == {("short", "h01")}
    assert fits("gpus=1,cpus=27") == fits("gpus=3") == set()


def test_a_name_forges_nothing_and_a_suspended_job_holds_on(lab, slurm):
    honest = slurm.start_job("mail", "-w h01 --gres=gpu:2")
    name = f"x\n     Nodes=h01 CPU_IDs=0 Mem=1 GRES=gpu:h100:8(IDX:0-7)\n\nJobId={honest} JobName=y"
    slurm.start_job("news", f"-w h01 -J {shlex.quote(name)}")
    slurm.shell(f"scontrol suspend {honest}")
    assert nodes_of(lab("free"))["h01", "h100"] == ((8, 2, 6, 0, 0), {(honest, "mail", 2)})


def test_an_exclusive_job_holds_every_gpu(lab, slurm):
    job = slurm.start_job("mail", "-w a01 --gres=gpu:1 --exclusive")
    assert nodes_of(lab("free"))["a01", "a100"] == ((4, 4, 0, 0, 0), {(job, "mail", 4)})


def test_a_reservation_is_free_only_to_its_users_and_the_advice_works(lab, slurm):
    slurm.shell("scontrol create res=r1 nodes=h01 users=mail starttime=now duration=600")
    try:
        wait_until(lambda: "State=ACTIVE" in slurm.shell("scontrol show res"), "the reservation")
        assert nodes_of(lab("free"))["h01", "h100"][0] == (8, 0, 0, 0, 8)
        assert lab("free", "--fit", "gpus=8").rows("fits") == []
        advice = lab("free", "--fit", "gpus=8,cpus=8,mem=64G", user="mail").rows("fits")[0]["ask"]
        assert "--reservation=r1" in advice
        slurm.end_job(slurm.start_job("mail", advice.removeprefix("sbatch")))
    finally:
        slurm.shell("scontrol delete res=r1")


def test_reservations_of_a_node_and_of_some_cores_as_text_and_as_json(lab, slurm, tmp_path):
    for what in ("res=r3 nodes=h01 corecnt=4", "res=r4 nodes=a01"):
        slurm.shell(f"scontrol create {what} users=mail starttime=now duration=600")
    try:
        wait_until(lambda: slurm.shell("scontrol show res").count("=ACTIVE") == 2, "both")
        sources = [[]]
        if slurm.version != "22.05":
            for what in ("node", "reservation"):
                slurm.shell(f"scontrol --json show {what} >{tmp_path}/{what}")
            sources.append(["--from=node", "--from=reservation"])
        for source in sources:
            nodes = nodes_of(lab("free", *source))
            assert (nodes["h01", "h100"][0][2], nodes["a01", "a100"][0][2]) == (8, 0)
    finally:
        slurm.shell("scontrol delete res=r3; scontrol delete res=r4")


def test_a_future_reservation_shortens_what_fits(lab, slurm):
    slurm.shell("scontrol create res=r2 nodes=h01 users=mail starttime=now+30minutes duration=60")
    try:
        assert lab("free", "--fit", "gpus=8,time=2h").rows("fits") == []
        advice = lab("free", "--fit", "gpus=8").rows("fits")[0]["ask"]
        assert "--time=0:27:00" in advice
        slurm.start_job("games", advice.removeprefix("sbatch"))
    finally:
        slurm.shell("scontrol delete res=r2")


def test_closed_hidden_and_down_partitions(lab, slurm):
    job = slurm.start_job("mail", "-p a100 -w a02 --gres=gpu:1")
    slurm.shell(
        "scontrol update partition=a100 hidden=yes allowgroups=mail\n"
        "scontrol update partition=short state=down\n"
        "scontrol update partition=gpu allowaccounts=biology"
    )
    try:
        assert nodes_of(lab("free"))["a02", "a100"][1] == {(job, "mail", 1)}
        (way,) = lab("free", "--fit", "gpus=4", "--model", "a100").rows("fits")
        assert way["ask"] == "sbatch --partition=gpu --account=biology --gres=gpu:a100:4"
        slurm.start_job("games", way["ask"].removeprefix("sbatch"))
    finally:
        slurm.shell(
            "scontrol update partition=a100 hidden=no allowgroups=ALL\n"
            "scontrol update partition=short state=up\n"
            "scontrol update partition=gpu allowaccounts=ALL"
        )


def test_private_jobs_are_counted_but_not_named(lab, slurm):
    slurm.start_job("mail", "-w a01 --gres=gpu:3")
    slurm.shell("echo PrivateData=jobs >>$SLURM_CONF; scontrol reconfigure")
    try:
        assert nodes_of(lab("free"))["a01", "a100"] == ((4, 3, 1, 0, 0), {(None, None, 3)})
    finally:
        slurm.shell("sed -i /^PrivateData/d $SLURM_CONF; scontrol reconfigure")


def test_a_windows_mean_puts_a_running_jobs_gpus_on_their_own_nodes(busy):
    """Job 7 has two cards of a01 and one of h01. Accounting has only their sum."""
    window = ["--since", "1h", "--until", str(int(time.time()) - 1), "-o", "json"]
    a01, h01 = (
        next(row["requested"] for row in rows if row["id"] == "7")
        for rows in (busy("nodes", "--node", n, *window).rows("workloads") for n in ("a01", "h01"))
    )
    assert a01 == pytest.approx(2 * h01)
