"""Each rule at its edges. The expected figures are worked out by hand."""

import csv

import pytest

from tests.labs.prometheus import card, series
from tests.pipeline.simulated import reply
from tests.slurm_text import HOUR, NOW, row, sacct, spread

FLAGGED, PASSED_OVER, NOT_JUDGED = "flagged", "passed over", "not judged"
RUNNING = {"State": "RUNNING", "End": "Unknown", "AdminComment": ""}
NO_SUMMARY = {"AdminComment": "JS1:None"}

ZERO = "zero-util-gpu-hours: {gpu_hours_threshold_user: 30, gpu_hours_threshold_admin: 30}"
LOW_GPU = "low-gpu-efficiency: {eff_thres_pct: 25, absolute_thres_hours: 30}"
LOW_CPU = "low-cpu-efficiency: {eff_thres_pct: 60, absolute_thres_hours: 120}"
MEM_PER_GPU = "too-much-cpu-mem-per-gpu: {cpu_mem_per_gpu_limit: 64, cpu_mem_per_gpu_target: 60}"
CORES = "too-many-cores-per-gpu: {cores_per_gpu_limit: 18, cores_per_gpu_target: 12}"
GPU_SPREAD = "multinode-gpu-fragmentation: {gpus_per_node: 4}"
GPU_TIME = "excessive-time-gpu: {absolute_thres_hours: 40, overall_ratio_threshold: 0.5}"
CPU_TIME = "excessive-time-cpu: {absolute_thres_hours: 160, overall_ratio_threshold: 0.5}"
ZERO_CPU = "zero-cpu-utilization: {cpu_hours_threshold: 40}"
MEMORY = (
    "excess-cpu-memory: {tb_hours_threshold: 3, ratio_threshold: 0.25, mean_ratio_threshold: 0.25,"
    " median_ratio_threshold: 0.25}"
)
SERIAL = "serial-allocating-multiple: {cpu_hours_threshold: 89}"
CPU_SPREAD = (
    "multinode-cpu-fragmentation: {cores_per_node: 32, cores_fraction: 0.5, mem_per_node: 100,"
    " safety_frac: 0.2}"
)
IDLE = "idle-interactive-job: {idle_minutes: 60}"
HELD = "gpu-memory-without-compute: {min_gpu_mem: 4}"
LAGGING = "lagging-gpu: {lag_ratio: 0.5}"
STARVED = "gpu-starved-by-cpu: {num_cores_per_gpu: 4}"


def plus(entry, keys):
    return f"{entry[:-1]}, {keys}}}"


EDGES = [
    (ZERO, row(1, utils=[0]), FLAGGED),
    (ZERO, row(1, utils=[0.1]), PASSED_OVER),
    (ZERO, row(1, utils=[0], seconds=30 * HOUR - 1), PASSED_OVER),
    (ZERO, row(1, utils=[0, 90, 0], seconds=15 * HOUR), FLAGGED),
    (ZERO, row(1, utils=[0, None]), NOT_JUDGED),
    (ZERO, row(1, without=["gpu_utilization"]), NOT_JUDGED),
    (ZERO, row(1, utils=[0], without=["total_memory"]), FLAGGED),  # S1
    (ZERO, row(1, utils=[], gpus=0), PASSED_OVER),  # S18
    (ZERO, row(1, utils=[0], columns={"AllocTRES": "cpu=4,gres/gpu:a100=1"}), FLAGGED),  # W23
    (ZERO, row(1, utils=[0], columns={"JobName": "ls | x", "State": "CANCELLED by 2"}), FLAGGED),
    (ZERO, row(1, columns=RUNNING), NOT_JUDGED),
    (plus(ZERO, "min_run_time: 1800"), row(1, utils=[0]), FLAGGED),
    (plus(ZERO, "min_run_time: 1801"), row(1, utils=[0]), PASSED_OVER),
    (plus(ZERO, "clusters: [DELLA, x]"), row(1, utils=[0]), FLAGGED),  # W6
    (plus(ZERO, "nodelist: ['n[1-4]']"), row(1, utils=[0]), FLAGGED),  # W24
    (plus(ZERO, "excluded_users: ann"), row(1, utils=[0]), PASSED_OVER),
    (LOW_GPU, row(1, utils=[25.4]), FLAGGED),
    (LOW_GPU, row(1, utils=[25.6]), PASSED_OVER),
    (LOW_GPU, row(1, seconds=29 * HOUR), PASSED_OVER),
    (plus(LOW_GPU, "gpu_mem_eff_pct: 90"), row(1, utils=[5], mems=[72]), FLAGGED),
    (LOW_CPU, row(1, cpu_pct=60.4), FLAGGED),
    (LOW_CPU, row(1, cpu_pct=60.6), PASSED_OVER),
    (LOW_CPU, row(1, cpu_pct=101), NOT_JUDGED),
    (MEM_PER_GPU, row(1), FLAGGED),
    (MEM_PER_GPU, row(1, utils=[9, 9]), PASSED_OVER),
    (MEM_PER_GPU, row(1, host_gib=127.6), PASSED_OVER),
    (MEM_PER_GPU, row(1, columns={"State": "OUT_OF_MEMORY"}), PASSED_OVER),
    (MEM_PER_GPU, row(1, without=["total_memory"]), NOT_JUDGED),  # S1
    (CORES, row(1, cpus=19), FLAGGED),
    (CORES, row(1, cpus=18), PASSED_OVER),
    (plus(CORES, "cpu_eff_threshold: 50"), row(1, cpus=19, cpu_pct=50.1), PASSED_OVER),
    (plus(CORES, "gpu_hours_threshold: 30"), row(1, cpus=19), PASSED_OVER),
    (GPU_SPREAD, spread(1, utils=[(50, 50), (50, 50)]), FLAGGED),
    (GPU_SPREAD, spread(1, utils=[(50,) * 3] * 2), PASSED_OVER),  # W27
    (GPU_TIME, row(1), FLAGGED),
    (GPU_TIME, row(1, seconds=32 * HOUR), PASSED_OVER),
    (GPU_TIME, row(1, columns={"State": "FAILED"}), PASSED_OVER),
    (GPU_TIME, row(1, columns={"TimelimitRaw": "UNLIMITED"}), PASSED_OVER),  # W8, S17
    (GPU_TIME, row(1, columns={"TimelimitRaw": "Partition_Limit"}), PASSED_OVER),
    (GPU_TIME, row(1, columns=NO_SUMMARY), FLAGGED),  # W28
    (GPU_TIME, row(1, utils=[], gpus=0), PASSED_OVER),  # W28
    (CPU_TIME, row(1, utils=[], gpus=0), FLAGGED),
    (plus(CPU_TIME, "median_ratio_threshold: 0.4"), row(1), PASSED_OVER),
    (ZERO_CPU, spread(1, busy=[90, 0]), FLAGGED),
    (ZERO_CPU, spread(1, busy=[90, 0.01]), PASSED_OVER),
    (ZERO_CPU, spread(1, busy=[90, 0], cpus=3), PASSED_OVER),
    (ZERO_CPU, spread(1, busy=[0]), NOT_JUDGED),
    (MEMORY, row(1), FLAGGED),  # 120 GB for 30 hours: 3.6 TB-hours.
    (MEMORY, row(1, host_gib=12), PASSED_OVER),  # 3.48
    (MEMORY, row(1, without=["total_memory", "used_memory"]), NOT_JUDGED),  # W29
    (plus(MEMORY, "cores_per_node: 4, cores_fraction: 0.9"), row(1), PASSED_OVER),
    (plus(MEMORY, "cores_per_node: 8, mem_per_node: 256"), row(1), PASSED_OVER),
    (SERIAL, row(1, cpu_pct=25), FLAGGED),
    (SERIAL, row(1, cpu_pct=25.1), PASSED_OVER),
    (SERIAL, row(1, cpus=5, cpu_pct=17), FLAGGED),  # W30: 0.85 is the default, and is enough.
    (SERIAL, row(1, cpus=5, cpu_pct=16.9), PASSED_OVER),
    (plus(SERIAL, "ignore_job_arrays: true"), row("1_2", cpu_pct=25), PASSED_OVER),
    (CPU_SPREAD, spread(1, cpus=15), FLAGGED),
    (CPU_SPREAD, spread(1, cpus=16), PASSED_OVER),
    (CPU_SPREAD, spread(1, gib=100, used_gib=41), PASSED_OVER),  # 82 GB need both nodes.
    (CPU_SPREAD, spread(1, busy=[90, 0]), PASSED_OVER),
    (plus(CPU_SPREAD, "min_nodes_thres: 3"), spread(1), PASSED_OVER),  # W30
    ("multinode-cpu-fragmentation: {cores_per_node_thres: 5}", spread(1), FLAGGED),
    (IDLE, row(1, utils=[1], columns={"JobName": "sys/dashboard/sys/jupyter"}), FLAGGED),
    (IDLE, row(1, utils=[0], columns={"JobName": "Jupyter-lab"}), FLAGGED),
    (IDLE, row(1, utils=[0], columns={"JobName": "bashful"}), PASSED_OVER),
    (IDLE, row(1, utils=[0, 1.1], columns={"JobName": "interactive"}), PASSED_OVER),
    (IDLE, row(1, columns=RUNNING | {"JobName": "interactive"}), NOT_JUDGED),
    (HELD, row(1, utils=[0], mems=[4]), FLAGGED),
    (HELD, row(1, utils=[0], mems=[3.9]), PASSED_OVER),
    (HELD, row(1, utils=[0], seconds=HOUR), PASSED_OVER),
    (LAGGING, row(1, utils=[90, 40, 70]), FLAGGED),
    (LAGGING, row(1, utils=[90, 40.1, 70]), PASSED_OVER),
    (LAGGING, row(1, utils=[39, 1]), PASSED_OVER),
    (LAGGING, row(1, utils=[90, 90, None]), NOT_JUDGED),
    (STARVED, row(1, utils=[40], cpu_pct=90), FLAGGED),
    (STARVED, row(1, utils=[40], cpu_pct=89.9), PASSED_OVER),
    (STARVED, row(1, utils=[0], cpu_pct=99), PASSED_OVER),
    (STARVED, row(1, cpu_pct=99, cpus=5), PASSED_OVER),
    (STARVED, row(1, without=["total_time"]), NOT_JUDGED),
]


@pytest.mark.parametrize(
    ("entry", "job", "expected"),
    EDGES,
    ids=[f"{place}-{entry.partition(':')[0]}" for place, (entry, _, _) in enumerate(EDGES)],
)
def test_edges(ask, entry, job, expected):
    """A busy neighbour shows that GPUs are recorded. The alert and `why` must agree."""
    saved, job_id = [sacct(job, row(9, "bob", utils=[95], seconds=60))], job.partition("|")[0]
    outcome = ask("alerts", saved=saved, config=entry)
    found = {each["id"]: FLAGGED for each in outcome.rows("findings")}
    found |= {each["id"]: NOT_JUDGED for each in outcome.rows("not_judged")}
    explained = ask("why", job_id, saved=saved, config=entry).rows("verdicts")[0]["verdict"]
    assert (outcome.status, found.get(job_id, PASSED_OVER), explained) == (0, expected, expected)


FIRST_FLAGGED = {
    entry.partition(":")[0]: (entry, job) for entry, job, e in reversed(EDGES) if e == FLAGGED
}
LOGGED = {
    "zero-util-gpu-hours": "JobID=1 Partition=gpu GPUs=1 GPUs-Unused=1 GPU-Hours-At-0%=30.0",
    "low-gpu-efficiency": "Partition(s)=gpu GPU-Hours=30 GPU-Rank=1/1 Efficiency=25 Jobs=1",
    "excessive-time-gpu": "GPU-Hours-Unused=42 Jobs=1",
    "excess-cpu-memory": "Mem-Hrs-Unused=4 Ratio=0.06",
    "serial-allocating-multiple": "JobID=1 Partition=gpu CPU-Cores=4 CPU-Util=25.0 Hours=30.0",
    "multinode-cpu-fragmentation": "JobID=1 Partition=gpu Nodes=2 Cores-per-Node=15 "
    "Mem-per-Node=4 GB Hours=10 Nodes-Needed=1",
}


@pytest.mark.parametrize("name", FIRST_FLAGGED)
def test_each_default_notice_is_whole_and_sent_once(ask, smtp, tmp_path, name):
    entry, job = FIRST_FLAGGED[name]
    for _ in range(2):
        outcome = ask("alerts", "--send", saved=[sacct(job)], config=smtp.config + entry)
        assert outcome.status == 0, outcome.stdout
    assert smtp.recipients == ["ann@example.org"]
    text = smtp.text()
    assert ("<" in text, "The cost: " in text, "gputally job 1 " in text) == (False, True, True)
    folder = name.replace("time", "time-limits").replace("-", "_")
    [logged] = csv.DictReader((tmp_path / "violations" / folder / "ann.csv").open())
    cells = [f"{key}={value}" for key, value in logged.items()]
    assert cells[:3] == ["User=ann", "Cluster=della", "Alert-Partitions=ALL-PARTITIONS"]
    assert " ".join(cells[3:-1]) == LOGGED.get(name) or name not in LOGGED


@pytest.fixture
def filled(ask, smtp, tmp_path):
    def send(entry, template, *jobs):
        (tmp_path / "t.txt").write_text(template)
        config = smtp.config + plus(entry, "email_file: t.txt")
        assert ask("alerts", "--send", saved=[sacct(*jobs)], config=config).status == 0
        return smtp.text(smtp.recipients.index("ann@example.org")).strip()

    return send


def test_w26_the_mail_names_a_flagged_job_and_a_true_rank(filled):
    others = [row(100 + n, f"u{n}", utils=[90], seconds=99 * HOUR) for n in range(20)]
    elsewhere = row(1, utils=[], gpus=0, columns={"Cluster": "tiger"})
    jobs = [elsewhere, row(2, utils=[20]), row(3, utils=[10]), *others]
    text = filled(plus(LOW_GPU, "num_top_users: 21"), "<RANK>|<EFFICIENCY>|<JOBSTATS>", *jobs)
    assert text == "the 21st most|15%|    $ jobstats 3 -c della"


def test_w26_the_number_shown_is_not_the_total(filled):
    jobs = [row(n, seconds=(30 - n) * HOUR) for n in (1, 2, 3)]
    text = filled(
        plus(GPU_TIME, "num_jobs_display: 2"), "<NUM-JOBS-DISPLAY> <CASE>\n<TABLE>", *jobs
    )
    first, _, *rows = text.split("\n")
    assert first == "2 2 of your 3 jobs"
    assert [line.split()[:4] for line in rows] == [
        ["2", "1-04:00:00", "3-00:00:00", "39%"],
        ["3", "1-03:00:00", "3-00:00:00", "38%"],
    ]


def test_w29_an_owners_partitions_are_one_row(filled):
    jobs = [row(1), row(2, columns={"Partition": "cpu"})]
    assert filled(MEMORY, "<UNUSED> <PERCENT> <PARTITIONS>", *jobs) == "7 6% cpu,gpu"


def test_w30_every_rule_counts_its_jobs(filled):
    assert filled(CORES, "<NUM-JOBS> <TARGET>", row(1, cpus=19), row(2, cpus=20)) == "2 12"


def test_advice_is_worked_out_from_the_jobs(filled):
    text = filled(CPU_SPREAD, "<NUM-CORES>\n<SBATCH>", spread(1, nodes=8, cpus=8))
    assert text.split("\n") == ["64", "    #SBATCH --nodes=2", "    #SBATCH --ntasks-per-node=32"]


def test_w11_the_top_owners_are_those_who_waste_most(ask):
    jobs = [row(1, "ann", cpu_pct=25), row(2, "zoe", cpu_pct=25, seconds=60 * HOUR)]
    outcome = ask("alerts", saved=[sacct(*jobs)], config=plus(SERIAL, "num_top_users: 1"))
    assert [each["owner"] for each in outcome.rows("findings")] == ["zoe"]


def test_only_the_top_owners_are_tested_and_the_pool_counts_everyone(ask):
    jobs = [row(1, "ann"), row(2, "bob", utils=[90, 90]), row(3, "eve", columns=NO_SUMMARY)]

    def flagged(keys):
        return bool(
            ask("alerts", saved=[sacct(*jobs)], config=plus(LOW_GPU, keys)).rows("findings")
        )

    cases = ("num_top_users: 1", "proportion_thres_pct: 25", "proportion_thres_pct: 26")
    assert [*map(flagged, cases)] == [False, True, False]


def test_s4_a_job_that_fills_its_memory_is_counted_as_left_out(ask):
    config = plus(LOW_GPU, "gpu_mem_eff_pct: 90")
    outcome = ask("alerts", saved=[sacct(row(1, utils=[5], mems=[76]))], config=config)
    [left_out] = outcome.rows("not_judged")
    assert (outcome.rows("findings"), "fills much" in left_out["reason"]) == ([], True)


def test_s2_why_names_the_threshold_that_kept_a_job_out(ask):
    config = "zero-util-gpu-hours: {gpu_hours_threshold_user: 100, gpu_hours_threshold_admin: 24}"
    outcome = ask(
        "why", "1002", saved=[sacct(row(1002, utils=[0], seconds=3 * HOUR))], config=config
    )
    failed = [row for row in outcome.rows("conditions") if not row["holds"]]
    assert [(each["condition"], each["value"], each["threshold"]) for each in failed] == [
        ("gpu_hours_threshold_admin", 3, 24),
        ("gpu_hours_threshold_user", 3, 100),
    ]


@pytest.mark.parametrize(
    ("entry", "job"),
    [
        (ZERO.replace("user: 30", "user: 31"), row(1, utils=[0])),
        ("zero-cpu-utilization: {}", row(1, cpus=3, cpu_pct=0)),
    ],
)
def test_an_owner_can_be_listed_and_not_mailed(ask, smtp, entry, job):
    outcome = ask("alerts", "--send", saved=[sacct(job)], config=smtp.config + entry)
    assert (len(outcome.rows("findings")), smtp.messages) == (1, [])


def test_a_mistyped_partition_is_pointed_out(ask):
    outcome = ask("alerts", saved=[sacct(row(1))], config=plus(ZERO, "partitions: gpus"))
    assert "partition 'gpus'. Did you mean 'gpu'?" in " ".join(outcome.json["notes"])


def test_without_a_config_the_defaults_report_and_never_send(ask, smtp):
    saved = [sacct(row(1), row(2, "bob", utils=[0], mems=[1]), row(3, "eve", utils=[95]))]
    found = {(each["rule"], each["id"]) for each in ask("alerts", saved=saved).rows("findings")}
    assert found == {("gpu-model-too-powerful", "1"), ("zero-util-gpu-hours", "2")}
    refused = ask("alerts", "--send", saved=saved, config=smtp.config)
    assert (refused.status, smtp.messages) == (2, [])


def test_w20_a_running_job_without_samples_costs_only_itself(ask):
    def running(number, host):
        own = {"JobName": "interactive", "NodeList": host, "Start": NOW - 3 * HOUR}
        return row(number, seconds=3 * HOUR, columns=RUNNING | own)

    labels = card("n1", 0, hpc_job="1")
    # It worked for its first hour. Its mean since the start would hide that it then stopped.
    busy = series("DCGM_FI_DEV_GPU_UTIL", labels, NOW - 3 * HOUR, [80] * 60 + [0] * 180, 60)
    saved = [sacct(running(1, "n1"), running(2, "n2")), reply([busy])]
    outcome = ask("alerts", "--until", str(NOW), saved=saved, config=IDLE)
    tables = [[each["id"] for each in outcome.rows(name)] for name in ("findings", "not_judged")]
    assert (outcome.status, tables) == (0, [["1"], ["2"]])
