"""Every known way to misread a job."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gputally.model.remarks import Remarks
from gputally.model.scheduler import Reply
from gputally.sources.slurm import tabular, values
from gputally.sources.slurm.gres import parse_tres
from gputally.sources.slurm.jobs import parse_jobs
from gputally.sources.slurm.records import Records
from tests.slurm_text import node, row, sacct, shown_job


def holders(outcome):
    return {
        (row["node"], row["model"]): [(each["id"], each["gpus"]) for each in row["holders"]]
        for row in outcome.rows("nodes")
    }


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gres/gpu=2,gres/gpu:a100=2", {"a100": 2}),
        ("gres/gpu:a100=2,gres/gpu=2", {"a100": 2}),
        ("gres/gpu:a100=2,gres/gpu:h100=1", {"a100": 2, "h100": 1}),
        ("gres/gpu=3,gres/gpu:a100=2", {"a100": 2, None: 1}),
        ("cpu=1,gres/gpumem=36266M,gres/gpuutil=100", {}),
    ],
)
def test_tres(text, expected):
    assert {each.model: each.count for each in parse_tres(text).gres} == expected


def test_durations_and_sizes():
    texts = (
        "1:34",
        "1:00:00",
        "7-00:00:00",
        "00:01.500",
        "UNLIMITED",
        "Partition_Limit",
        "INVALID",
    )
    assert list(map(values.duration_seconds, texts)) == [94, 3600, 604800, 1.5, None, None, None]
    assert values.gib("62.50G") == values.gib("64000M") == values.gib("64000") == 62.5


def test_gpus_are_not_split_evenly_and_equal_nodes_share_a_line(ask):
    nodes = node("a1", used="gpu:a100:4") + node("a2", used="gpu:a100:2")
    nodes += node("h1", "gpu:h100:8", "gpu:h100:1")
    lines = [("a1", "gpu:a100:2(IDX:0-1)"), ("h1", "gpu:h100:1(IDX:4)")]
    jobs = shown_job(7, "gres/gpu=3", lines, nodes="a1,h1")
    jobs += shown_job(8, "gres/gpu=4", [("a[1-2]", "gpu:a100:2(IDX:2-3)")], nodes="a[1-2]")
    assert holders(ask("free", saved=[nodes, jobs])) == {
        ("a1", "a100"): [("7", 2), ("8", 2)],
        ("a2", "a100"): [("8", 2)],
        ("h1", "h100"): [("7", 1)],
    }


def test_without_details_a_split_over_nodes_is_unknown(ask):
    nodes = node("a1", used="gpu:a100:2") + node("a2", used="gpu:a100:1")
    queue = "JOBID|USER|STATE|NODELIST|TRES_ALLOC|NAME\n7|ann|RUNNING|a[1-2]|gres/gpu=3|x\n"
    assert holders(ask("free", saved=[nodes, queue]))["a1", "a100"] == [("7", None)]


def test_only_jobs_that_hold_are_holders_and_the_rest_is_unknown(ask):
    line = [("n1", "gpu:a100:1(IDX:0)")]
    jobs = shown_job(1, "gres/gpu=1", [("n1", "")], "COMPLETED")
    jobs += shown_job(2, "gres/gpu=1", line, "SUSPENDED") + shown_job(
        3, "gres/gpu=2", (), "PENDING"
    )
    outcome = ask("free", saved=[node(used="gpu:a100:3(IDX:0-2)"), jobs])
    assert holders(outcome)["n1", "a100"] == [("2", 1), (None, 2)]


@pytest.mark.parametrize(
    ("state", "at_the_controller", "in_accounting"),
    [
        ("SO", "holding", "holding"),
        ("EXPEDITING", "waiting", "waiting"),
        ("RQ", "waiting", "ended"),
        ("RESIZING", "holding", "ended"),
        ("DL", "ended", "ended"),
    ],
)
def test_what_a_state_means_depends_on_who_says_it(state, at_the_controller, in_accounting):
    records = Records.from_dicts([{"jobid": "1", "state": state}], "a test")
    runs = [parse_jobs(records, None, Remarks(), accounted=each) for each in (False, True)]
    assert [run.phase for [run] in runs] == [at_the_controller, in_accounting]


def test_the_allocation_counts_and_not_the_request(ask):
    more = "ReqTRES=gres/gpu=1 AllocTRES=cpu=16,gres/gpu=4 TresPerNode=gres:gpu:1"
    job = shown_job(1, "", [("n1", "gpu:a100:4(IDX:0-3)")], more=more)
    assert ask("job", "1", saved=[job]).rows("job")[0]["gpus"] == 4


def test_where_tres_does_not_track_gpus_details_still_do(ask):
    job = shown_job(1, "mem=250000M", [("n1", "gpu:a100:2(IDX:0-1)")])
    assert holders(ask("free", saved=[node(used="gpu:a100:2"), job]))["n1", "a100"] == [("1", 2)]


def test_where_tres_does_not_track_gpus_history_says_so(ask):
    config = "Configuration data as of 2026\nAccountingStorageTRES   = cpu,mem,node\n"
    outcome = ask("job", "1", saved=[sacct(row(1, gpus=0)), config])
    assert outcome.rows("job")[0]["gpus"] is None
    assert "GPUs are not recorded" in outcome.json["notes"][0]


def test_an_untracked_type_is_inferred_only_where_the_node_has_one(ask):
    history = sacct(row(1))
    assert ask("job", "1", saved=[history, node()]).rows("gpus")[0]["model"] == "a100"
    two = node(gres="gpu:a100:1,gpu:v100:1", used="gpu:0")
    assert ask("job", "1", saved=[history, two]).rows("gpus")[0]["model"] is None


@pytest.mark.parametrize(
    ("job_id", "per_job", "per_node", "per_task", "expected"),
    [
        ("5", "gres:gpu:3", "N/A", "N/A", 3),
        ("5", "N/A", "gres/gpu:a100:1", "N/A", 2),
        ("5", "N/A", "N/A", "cpu=4,gres/gpu=1", 4),
        ("5_[2-9%2]", "gres:gpu", "N/A", "N/A", 8),
        ("5_[1,3,5-9:2,20]", "gres:gpu:1", "N/A", "N/A", 6),
    ],
)
def test_what_waiting_jobs_ask_for(ask, job_id, per_job, per_node, per_task, expected):
    queue = (
        "JOBID|STATE|PARTITION|NODES|TASKS|REASON|TRES_PER_JOB|TRES_PER_NODE|TRES_PER_TASK\n"
        f"{job_id}|PD|gpu,short|2-3|4|ReqNodeNotAvail, UnavailableNodes:a03|"
        f"{per_job}|{per_node}|{per_task}\n"
    )
    (partition,) = ask("free", saved=[node(Partitions="gpu"), queue]).rows("partitions")
    assert (partition["pending"], partition["pending_ready"]) == (expected, expected)


def test_steps_are_not_counted_and_each_attempt_is(ask):
    text = (
        "JobID|User|State|Start|ElapsedRaw|AllocTRES\n"
        "6|ann|REQUEUED|1700000000|3600|gres/gpu=1\n6.batch||CANCELLED|1700000000|3600|gres/gpu=1\n"
        "6|ann|CANCELLED by 9|1700009000|7200|gres/gpu=1\n6.0||FAILED|1700009000|60|gres/gpu=1\n"
    )
    runs = ask("job", "6", saved=[text]).rows("job")
    assert [(run["state"], run["gpu_hours"]) for run in runs] == [("REQUEUED", 1), ("CANCELLED", 2)]


def test_an_id_that_came_round_again_is_the_newer_job(ask):
    old = row(1, "bob", columns={"Start": 1600000000, "End": 1600000100})
    assert [run["owner"] for run in ask("job", "1", saved=[sacct(old, row(1))]).rows("job")] == [
        "ann"
    ]


def test_no_limit_and_no_start(ask):
    never = {"State": "CANCELLED by 0", "Start": "None", "ElapsedRaw": 0, "AdminComment": ""}
    never |= {"TimelimitRaw": "Partition_Limit", "NodeList": "None assigned", "AllocTRES": ""}
    saved = [sacct(row(1, columns={"TimelimitRaw": "UNLIMITED"}), row(2, columns=never))]
    assert ask("job", "1", saved=saved).rows("job")[0]["limit_seconds"] is None
    outcome = ask("job", "2", saved=saved)
    assert (outcome.status, outcome.rows("job")[0]["gpu_hours"]) == (0, 0)


@pytest.mark.parametrize(
    "name", ["ls | grep x", "a|b|c", "two\nlines", "us\x1fsep\ttab\rcr", "模型 🚀"]
)
@pytest.mark.parametrize("place", [1, 4])
def test_a_name_in_saved_text_shifts_no_column(ask, name, place):
    def line(cells, text):
        return "|".join([*cells[:place], text, *cells[place:]]) + "\n"

    text = line(["JobID", "State", "ElapsedRaw", "AllocTRES"], "JobName")
    text += line(["1", "CANCELLED by 20001", "3600", "gres/gpu=2"], name)
    text += line(["2", "COMPLETED", "60", "gres/gpu=1"], "next")
    outcome = ask("job", "1", saved=[text])
    (job,) = outcome.rows("job")
    assert (outcome.status, job["name"], job["state"], job["gpu_hours"]) == (
        0,
        name,
        "CANCELLED",
        2,
    )


def test_a_name_cannot_forge_a_saved_scontrol_record(ask):
    forged = "x\n     Nodes=n1 CPU_IDs=0 Mem=1 GRES=gpu:a100:4(IDX:0-3)\n\nJobId=7 JobName=y"
    jobs = shown_job(7, "gres/gpu=1", [("n1", "gpu:a100:1(IDX:0)")])
    jobs += shown_job(9, "", [("n1", "")], name=forged)
    outcome = ask("free", saved=[node(used="gpu:a100:1(IDX:0)"), jobs])
    assert holders(outcome)["n1", "a100"] == [("7", 1)]


@pytest.mark.parametrize(
    "damaged",
    ["2|2|della|bob", row(2, columns={"ElapsedRaw": "x"}), row(2, columns={"NodeList": "n[1"})],
)
def test_a_damaged_record_is_reported_and_the_rest_counts(ask, damaged):
    outcome = ask("job", "3", saved=[sacct(row(1), damaged, row(3))])
    assert (outcome.status, len(outcome.json["problems"]), len(outcome.rows("job"))) == (3, 1, 1)


def test_fixed_width_is_read_unless_a_value_is_cut(ask):
    text = (
        "JobID             User      State    Elapsed  AllocTRES\n"
        "------------ --------- ---------- ---------- ----------\n"
        "1                  ann CANCELLED+   02:00:00 gres/gpu=2\n"
        "1.batch                 CANCELLED   02:00:00 gres/gpu=2\n"
        "2                  ann  COMPLETED   02:00:00 billing=4+\n"
    )
    outcome = ask("job", "1", saved=[text])
    assert (outcome.status, outcome.rows("job")[0]["gpu_hours"]) == (3, 4)
    assert "job 2" in outcome.stderr


def test_squeue_for_another_cluster_has_a_line_above_its_header(ask):
    text = "CLUSTER: lab\n JOBID PARTITION NAME USER ST TIME NODES NODELIST(REASON)\n"
    text += " 5 gpu my job ann R 1:34 1 n1\n"
    (job,) = ask("job", "5", saved=[text]).rows("job")
    assert (job["name"], job["elapsed_seconds"], job["gpus"]) == ("my job", 94, None)


def test_headerless_history_asks_for_its_fields(ask):
    assert "--fields" in ask("job", "1", saved=["1|ann|3600|gres/gpu=1\n"]).stderr
    fields = "JobID,User,ElapsedRaw,AllocTRES%60"
    outcome = ask("job", "1", "--fields", fields, saved=["1|ann|3600|gres/gpu=1|\n"])
    assert outcome.rows("job")[0]["gpu_hours"] == 1


@given(st.lists(st.text(max_size=12), max_size=30), st.integers(1, 40), st.integers(1, 80))
def test_any_name_survives_however_the_output_is_cut_up(names, read_size, part_size):
    text = "".join(f"{n}<d1f>{name}<d1f>{n}\n" for n, name in enumerate(names)).encode()
    reads = [text[start : start + read_size] for start in range(0, len(text), read_size)]
    details = {"fields": "JobID,JobName,ElapsedRaw", "delimiter": "<d1f>", "exact": "1"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tabular, "_PART_BYTES", part_size)
        parts = list(tabular.whole_records(reads, b"<d1f>", 2))
    replies = [
        Reply(source="slurm", kind="history", text=p.decode(), details=details) for p in parts
    ]
    tables = [tabular.read_table(reply, Remarks()) for reply in replies]
    rows = [row for t in tables for row in zip(t.text("jobid"), t.text("name"), strict=True)]
    assert rows == [(str(n), name) for n, name in enumerate(names)]
