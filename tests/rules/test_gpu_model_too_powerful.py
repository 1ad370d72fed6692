"""The limits are 61 min, 12 cores, 20 %, 10 GB, 32 GB and 24 GPU-hours."""

import pytest

from tests.slurm_text import HOUR, PAGE_ENTRY, row, sacct

FLAGGED, PASSED_OVER, NOT_JUDGED = "flagged", "passed over", "not judged"
RUNNING = {"State": "RUNNING", "End": "Unknown", "AdminComment": ""}


def verdict(ask, job, config=PAGE_ENTRY):
    """Job 2 carries its owner over the threshold. The alert and `why` must agree."""
    saved = [sacct(row(1, **job), row(2))]
    outcome = ask("alerts", saved=saved, config=config)
    assert outcome.status == 0, outcome.stderr
    found = {r["id"]: FLAGGED for r in outcome.rows("findings")}
    found |= {r["id"]: NOT_JUDGED for r in outcome.rows("not_judged")}
    explained = ask("why", "1", saved=saved, config=config).rows("verdicts")[0]["verdict"]
    assert explained == found.get("1", PASSED_OVER)
    return explained


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        ({"seconds": 61 * 60 + 1}, FLAGGED),
        ({"seconds": 61 * 60}, PASSED_OVER),
        ({"cpus": 12}, FLAGGED),
        ({"cpus": 13}, PASSED_OVER),
        ({"cpus": 24, "utils": [5, 5]}, FLAGGED),
        ({"utils": [20]}, FLAGGED),
        ({"utils": [20.1, 19.8, 20.1]}, FLAGGED),
        ({"utils": [20.1]}, PASSED_OVER),
        ({"utils": [0]}, PASSED_OVER),
        ({"utils": [0, 30]}, FLAGGED),
        ({"mems": [10.04]}, FLAGGED),
        ({"mems": [10.06]}, PASSED_OVER),
        ({"utils": [5, 5], "mems": [1, 11]}, PASSED_OVER),
        ({"host_gib": 32.5}, FLAGGED),
        ({"host_gib": 32.6}, PASSED_OVER),
        ({"cpu_pct": 0.04}, PASSED_OVER),
        ({"cpu_pct": 101}, PASSED_OVER),
        ({"gpus": 0, "utils": []}, PASSED_OVER),
        ({"columns": {"State": "OUT_OF_MEMORY"}}, PASSED_OVER),
        ({"columns": {"Partition": "mig"}}, PASSED_OVER),
        ({"columns": {"AllocTRES": "cpu=4,gres/gpu:a100=1"}}, FLAGGED),
        ({"columns": {"TimelimitRaw": "UNLIMITED"}}, FLAGGED),
        ({"without": ["total_time", "cpus"]}, FLAGGED),
        ({"without": ["total_memory"]}, FLAGGED),
        ({"without": ["used_memory"]}, NOT_JUDGED),
        ({"without": ["used_memory"], "utils": [90]}, PASSED_OVER),
        ({"without": ["gpu_utilization"]}, NOT_JUDGED),
        ({"utils": [5, None]}, NOT_JUDGED),
        ({"gpus": 2, "utils": [5]}, NOT_JUDGED),
        ({"host_gib": 200}, NOT_JUDGED),
        ({"mems": [81]}, NOT_JUDGED),
        ({"columns": {"AdminComment": "JS1:None"}}, NOT_JUDGED),
        ({"columns": RUNNING}, NOT_JUDGED),
    ],
    ids=str,
)
def test_edges(ask, job, expected):
    assert verdict(ask, job) == expected


@pytest.mark.parametrize(
    ("setting", "job", "expected"),
    [
        ("num_gpus: 1", {"utils": [5, 5]}, PASSED_OVER),
        ("cpu_util_threshold: 50", {"cpu_pct": 50.1}, PASSED_OVER),
        ("cpu_util_threshold: 50", {"without": ["total_time"]}, NOT_JUDGED),
        ("excluded_users: ann", {}, PASSED_OVER),
        ("excluded_qos: [paid]", {"columns": {"QOS": "paid"}}, PASSED_OVER),
        ("excluded_partitions: gpu", {}, PASSED_OVER),
        ("nodelist: ['n[1-4]']", {}, FLAGGED),
        ("nodelist: n[1,3]", {"columns": {"NodeList": "n[1-2]"}}, PASSED_OVER),
        ("num_cores_threshold: 4", {"cpus": 5}, PASSED_OVER),
        ("gpu_mem_threshold: 5", {"mems": [5]}, PASSED_OVER),
        ("include_running_jobs: true", {"columns": RUNNING}, NOT_JUDGED),
    ],
    ids=str,
)
def test_settings(ask, setting, job, expected):
    assert verdict(ask, job, f"{PAGE_ENTRY}  {setting}\n") == expected


def test_a_job_needs_only_the_figures_that_the_entry_uses(ask):
    only_util = {"without": ["used_memory", "total_memory", "total_time", "gpu_used_memory"]}
    assert verdict(ask, only_util, "gpu-model-too-powerful: {gpu_util_threshold: 20}") == FLAGGED


def test_an_equal_sum_meets_the_owners_threshold(ask):
    tenths = [row(n, "ann", seconds=8640) for n in range(10)]  # Ten of 2.4 hours.
    saved = [sacct(*tenths, row(20, "bob", seconds=24 * HOUR - 1))]
    outcome = ask("alerts", saved=saved, config=PAGE_ENTRY)
    assert {finding["owner"] for finding in outcome.rows("findings")} == {"ann"}


def test_why_names_the_owners_threshold(ask):
    outcome = ask("why", "1002", saved=[sacct(row(1002, seconds=3 * HOUR))], config=PAGE_ENTRY)
    failed = [
        (r["condition"], r["value"], r["threshold"])
        for r in outcome.rows("conditions")
        if not r["holds"]
    ]
    assert failed == [("gpu_hours_threshold", 3, 24)]


def test_a_damaged_summary_costs_only_its_own_job(ask):
    saved = [sacct(row(1, columns={"AdminComment": "JS1:H4sX"}), row(2))]
    outcome = ask("alerts", saved=saved, config=PAGE_ENTRY)
    assert (outcome.status, [each["id"] for each in outcome.rows("findings")]) == (3, ["2"])
    assert outcome.rows("not_judged")[0]["reason"] == "its summary is damaged"


def test_entries_are_picked_by_rule_or_by_name(ask):
    config = """
partition-renamings: {gpu-ee: gpu}
gpu-model-too-powerful-1: {cluster: [della, tiger], partitions: gpu, gpu_util_threshold: 20}
della-gpu-model-too-powerful: {cluster: della, partitions: ['*'], gpu_util_threshold: 15}
gpu-model-too-powerful-3: {gpu_util_threshold: 20, enabled: no}
"""
    saved = [sacct(row(1, columns={"Partition": "gpu-ee"}), row(2, columns={"Cluster": "other"}))]

    def found(name):
        return [
            (r["rule"], r["id"])
            for r in ask("alerts", name, saved=saved, config=config).rows("findings")
        ]

    both = [("gpu-model-too-powerful-1", "1"), ("della-gpu-model-too-powerful", "1")]
    assert found("gpu-model-too-powerful") == both
    assert found("gpu-model-too-powerful-1") == both[:1]


def test_no_jobs(ask):
    outcome = ask("alerts", saved=[sacct()], config=PAGE_ENTRY)
    assert (outcome.status, outcome.rows("findings")) == (0, [])
