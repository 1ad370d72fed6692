import base64
import gzip

import pytest

from tests.slurm_text import js1, pack, row, sacct


def test_mean_over_gpus_and_the_highest_peak(ask):
    outcome = ask("job", "1", saved=[sacct(row(1, utils=[10, 30], mems=[4, 60], cpu_pct=25))])
    (job,) = outcome.rows("job")
    assert (job["gpus"], job["gpu_hours"], job["util_pct"], job["mem_peak_gib"]) == (2, 60, 20, 60)
    assert (job["cpu_util_pct"], job["host_mem_peak_gib"]) == (25, 8)
    gpus = [
        (g["index"], g["util_pct"], g["mem_peak_gib"], g["mem_total_gib"])
        for g in outcome.rows("gpus")
    ]
    assert gpus == [(0, 10, 4, 80), (1, 30, 60, 80)]


def test_a_summary_without_host_memory_shows_the_rest(ask):
    text = sacct(row("1001_5", without=["total_memory", "used_memory"]))
    outcome = ask("job", "1001_5", saved=[text])
    (job,) = outcome.rows("job")
    assert (outcome.status, job["util_pct"], job["host_mem_peak_gib"]) == (0, 10, None)


def test_idle_no_gpu_and_unknown_differ(ask):
    saved = [
        sacct(row(1, utils=[0]), row(2, gpus=0, utils=[]), row(3, without=["gpu_utilization"]))
    ]
    jobs = [ask("job", job_id, saved=saved).rows("job")[0] for job_id in "123"]
    assert [(job["gpus"], job["util_pct"]) for job in jobs] == [(1, 0), (0, None), (1, None)]
    idle, none, unknown = (
        ask("job", job_id, saved=saved, output="table").stdout for job_id in "123"
    )
    assert (" 0%" in idle, "no GPU" in none, "?" in unknown, " 0%" in unknown) == (
        True,
        True,
        True,
        False,
    )


@pytest.mark.parametrize("util", [-1, 140, 1.4e16, float("nan"), "12", True])
def test_an_impossible_value_is_no_reading(ask, util):
    outcome = ask("job", "1", saved=[sacct(row(1, utils=[util]))])
    assert (outcome.status, outcome.rows("job")[0]["util_pct"]) == (0, None)


@pytest.mark.parametrize("comment", ["", "JS1:Short", "JS1:None", "moved by the admins"])
def test_no_summary_is_no_error_and_says_how_to_get_figures(ask, comment):
    outcome = ask("job", "1", saved=[sacct(row(1, columns={"AdminComment": comment}))])
    assert (outcome.status, outcome.rows("job")[0]["util_pct"]) == (0, None)
    assert "gputally run" in " ".join(outcome.json["notes"])


@pytest.mark.parametrize(
    "comment",
    [
        "JS1:H4s!",
        js1()[:-12],
        pack([1]),
        pack({"nodes": {"n1": 3}}),
        "JS1:" + base64.b64encode(gzip.compress(b" " * 40_000_000)).decode(),
    ],
    ids=["not base64", "cut", "a list", "wrong shape", "bomb"],
)
def test_a_damaged_summary_is_reported(ask, comment):
    outcome = ask("job", "1", saved=[sacct(row(1, columns={"AdminComment": comment}))])
    assert (outcome.status, outcome.rows("job")[0]["gpu_hours"]) == (3, 30)
    assert "job 1 is damaged" in outcome.stderr


@pytest.mark.parametrize(
    ("gpus", "tasks", "highest", "summed", "expected"),
    [
        (1, 1, "36864M", "36864M", 36),
        (2, 2, "10G", "18G", 10),
        (2, 1, "18G", "18G", None),
        (1, 1, "0", "0", None),
    ],
)
def test_slurms_own_counters_give_memory_but_never_utilisation(
    ask, gpus, tasks, highest, summed, expected
):
    text = (
        "JobID|State|ElapsedRaw|NTasks|AllocTRES|TRESUsageInMax|TRESUsageInTot\n"
        f"1|COMPLETED|3600||gres/gpu={gpus}||\n1.0|COMPLETED|3600|{tasks}|gres/gpu={gpus}|"
        f"gres/gpumem={highest},gres/gpuutil=100|gres/gpumem={summed},gres/gpuutil=200\n"
    )
    (job,) = ask("job", "1", saved=[text]).rows("job")
    assert (job["mem_peak_gib"], job["util_pct"]) == (expected, None)
