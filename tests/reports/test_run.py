"""`run` through NVIDIA's own binding, over simulated GPUs."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import replace

import pytest

from tests.labs import nvml as lab
from tests.labs.nvml import OWN, Gpu, captured_gpu, scene
from tests.labs.support import require, unavailable, wait_until

A, B, C = "GPU-aaaa1111", "GPU-bbbb2222", "GPU-cccc3333"
STRANGER = os.getpid()  # Alive, and no descendant of the command.


@pytest.fixture
def measure(gputally, nvml, tmp_path):
    """Plays scenes under `run`. Before the first, the cards give no utilisation, so that a mean
    does not depend on how quickly the command starts."""

    def run(*scenes, before=None, env=None, shell=None, prefix=(), output="json"):
        def resting(card):
            if not isinstance(card, Gpu):
                return card
            migs = [replace(resting(mig), calls={}) for mig in card.migs]
            return replace(card, util=None, used_mib=0, processes=[], mps_clients=[], migs=migs)

        nvml.show(*(before or map(resting, scenes[0])))
        words = [sys.executable, *nvml.workload(*(scene(*cards) for cards in scenes))]
        if shell:
            words = ["/bin/sh", "-c", shell.format(shlex.join(words))]
        report = tmp_path / "report"
        options = ["--interval", "0.11", "-o", output, "--report", report]
        env = nvml.env | {"PATH": os.environ["PATH"]} | (env or {})
        done = gputally("run", *options, "--", *words, env=env, prefix=prefix)
        assert (done.status, done.stdout) == (0, ""), done.stderr
        done.stdout = report.read_text()
        return done

    return run


def figures(done, *more):
    names = ("uuid", "util_pct", "mem_peak_gib", "whole_card", *more)
    return [tuple(row[name] for name in names) for row in done.rows("gpus")]


def notes(done):
    return " ".join(done.json["notes"])


def mine(uuid, util, mib, **more):
    return Gpu(uuid, util=util, processes=[(OWN, mib)], **more)


def test_the_peak_of_a_passing_phase_is_kept(measure):
    done = measure([mine(A, 80, 1024)], [mine(A, 80, 30720)], [mine(A, 80, 2048)])
    assert figures(done, "mem_total_gib") == [(A, 80, 30, False, 80)]
    [run] = done.rows("run")
    assert (run["gpus"], run["util_pct"], run["mem_peak_gib"], run["exit_status"]) == (1, 80, 30, 0)
    assert [row["mem_peak_gib"] for row in done.rows("processes")] == [30]
    assert done.json["problems"] == []


@pytest.mark.parametrize("visible", ["1,2", f"{B},{C}", "GPU-bb, 2", "2,1,9,0"])
def test_a_card_that_was_given_and_left_idle_counts_and_a_neighbours_does_not(measure, visible):
    cards = [Gpu(A, util=99, processes=[(STRANGER, 70000)]), mine(B, 90, 4096), Gpu(C, util=0)]
    done = measure(cards, env={"CUDA_VISIBLE_DEVICES": visible})
    assert figures(done) == [(B, 90, 4, False), (C, 0, 0, False)]
    assert done.rows("run")[0]["util_pct"] == 45


def test_s10_inside_a_cgroup_number_0_is_the_first_card_that_may_be_opened(measure):
    cards = [lab.NO_PERMISSION, mine(B, 98, 1024, model="NVIDIA L40S", calls={"MinorNumber": 3})]
    done = measure(cards, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert figures(done, "model", "minor") == [(B, 98, 1, False, "NVIDIA L40S", 3)]
    assert done.json["problems"] == []


def test_on_unlike_cards_the_one_that_was_used_beats_the_number(measure):
    cards = [Gpu(A, "Tesla T4", util=0), mine(B, 60, 1024)]
    assert figures(measure(cards, env={"CUDA_VISIBLE_DEVICES": "0"})) == [(B, 60, 1, False)]


def test_without_the_variable_only_cards_that_it_opened_count(measure):
    done = measure([Gpu(A, util=0), mine(B, 70, 1024), Gpu(C, util=0)])
    assert figures(done) == [(B, 70, 1, False)]
    assert "2 GPUs that it never opened" in notes(done)


def test_other_peoples_processes_on_a_shared_card_are_left_out(measure):
    card = Gpu(A, util=95, processes=[(STRANGER, 40960, 70), (OWN, 2048, 25)])
    done = measure([card])
    assert figures(done, "card_util_pct", "card_mem_peak_gib") == [(A, 25, 2, False, 95, 42)]


@pytest.mark.parametrize(
    "sharing",
    [
        {"processes": [(STRANGER, 40960), (OWN, 2048)]},
        {"processes": [(STRANGER, 30, 95)], "mps_clients": [(OWN, 2048)]},
        {"processes": [(STRANGER, 40960), (OWN, 2048)], "calls": {"Activity": "4100000 95"}},
        {"processes": [(OWN, 2048)], "used_mib": 43008},
    ],
    ids=["no figures per process", "MPS", "two numberings", "hidden neighbour"],
)
def test_work_that_cannot_be_told_from_a_neighbours_is_marked_and_never_zero(measure, sharing):
    done = measure([Gpu(A, util=95, **sharing)])
    assert figures(done) == [(A, 95, 2, True)]
    assert "Utilisation is the whole card's" in notes(done)


def test_a_driver_that_gives_0_bytes_per_process_does_not_make_the_peak_0(measure):
    done = measure([mine(A, 50, 0, used_mib=8192)])
    assert figures(done) == [(A, 50, 8, True)]


@pytest.mark.parametrize(
    "shell",
    ["env -i /bin/sh -c '\"$@\"; true' sh {}; true", "({} &) | cat"],
    ids=["grandchild without the environment", "orphan"],
)
def test_descendants_are_the_commands(measure, shell):
    card = Gpu(A, util=95, processes=[(STRANGER, 40960, 70), (OWN, 2048, 25)])
    assert figures(measure([card], shell=shell)) == [(A, 25, 2, False)]


def test_in_a_pid_namespace_the_hosts_numbers_give_the_cards_figures_marked(measure):
    require("unshare")
    prefix = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*prefix, "true"], check=False).returncode:
        unavailable("needs the right to make a PID namespace")
    cards = [Gpu(A, util=0), Gpu(B, util=88, processes=[(3_000_000, 10240)])]
    done = measure(cards, prefix=prefix)
    assert figures(done) == [(B, 88, 10, True)]
    assert "container" in notes(done)


def test_a_command_that_leaves_a_busy_card_alone_is_not_credited_with_it(measure):
    cards = [Gpu(A, util=99, processes=[(STRANGER, 71680)])]
    done = measure(cards, before=cards)
    assert figures(done) == [(A, 0, 0, False)]
    assert "99% busy, peak memory 70.00 GiB" in notes(done)


def mig_card(**calls):
    first = Gpu("MIG-11", "NVIDIA H100 MIG 3g.40gb", instance=2, processes=[(STRANGER, 30000)])
    second = Gpu("MIG-22", "NVIDIA H100 MIG 1g.10gb", total_mib=10240, instance=9, calls=calls)
    return Gpu(A, migs=[first, replace(second, processes=[(OWN, 3072)])])


@pytest.mark.parametrize("visible", ["MIG-22", f"MIG-{A}/9/0"])
def test_mig_without_utilisation_is_unknown_and_has_its_own_memory(measure, visible):
    done = measure([mig_card()], env={"CUDA_VISIBLE_DEVICES": visible})
    more = ("instance", "profile", "mem_total_gib")
    assert figures(done, *more) == [(A, None, 3, False, "9", "1g.10gb", 10)]
    assert done.rows("run")[0]["util_pct"] is None
    assert "Hopper" in notes(done)


def test_mig_on_hopper_has_engine_activity(measure):
    done = measure([mig_card(Engine=42)], env={"CUDA_VISIBLE_DEVICES": "MIG-22"})
    assert figures(done) == [(A, 42, 3, False)]


def test_an_empty_variable_means_no_gpu(measure):
    done = measure([Gpu(A, util=50)], env={"CUDA_VISIBLE_DEVICES": ""})
    assert (done.rows("gpus"), done.rows("run")[0]["gpus"]) == ([], 0)


@pytest.mark.parametrize(
    ("fault", "told"), [("crash", "Segmentation fault"), (lab.GPU_IS_LOST, "GPU is lost")]
)
def test_what_was_measured_before_a_fault_stands(measure, fault, told):
    done = measure([mine(A, 80, 1024)], [mine(A, fault, 1024)], shell="{}; sleep 0.3")
    assert figures(done) == [(A, 80, 1, False)]
    assert told in done.json["problems"][0]["message"]


def test_a_driver_that_hangs_midway_is_named_and_lowers_the_coverage(measure):
    done = measure([mine(A, 80, 1024)], [mine(A, "hang", 1024)], shell="{}; sleep 3.2")
    assert figures(done) == [(A, 80, 1, False)]
    assert done.rows("gpus")[0]["coverage_pct"] < 70
    assert "gave no answer in the last" in done.json["problems"][0]["message"]


@pytest.mark.parametrize(
    ("init", "told"),
    [
        ("hang", "gave no answer"),
        ("crash", "Segmentation fault"),
        (lab.DRIVER_NOT_LOADED, "no working NVIDIA driver"),
        (lab.VERSION_MISMATCH, "version mismatch"),
    ],
)
def test_a_broken_driver_never_harms_the_command(gputally, nvml, init, told):
    nvml.show(init=init)
    words = ["/bin/sh", "-c", "echo out; /bin/sleep 0.5; exit 7"]
    done = gputally("run", "-o", "json", *words, env=nvml.env)
    assert (done.status, done.stdout) == (7, "out\n")
    report, _ = json.JSONDecoder().raw_decode(done.stderr)
    [run] = report["tables"]["run"]["rows"]
    assert (run["gpus"], run["util_pct"], run["mem_peak_gib"]) == (None, None, None)
    assert told in report["problems"][0]["message"]


def test_the_table_for_people(measure):
    text = measure([mine(A, 80, 30720)], output="table").stdout
    assert "on 1 GPU: 80% busy, peak memory 30.00 GiB." in text
    assert "NVIDIA A100-SXM4-80GB" in text


def taking_over(gpu, pid):
    processes = [(OWN if each[0] == pid else each[0], *each[1:]) for each in gpu.processes]
    return replace(gpu, processes=processes, migs=[taking_over(mig, pid) for mig in gpu.migs])


@pytest.mark.parametrize(
    ("capture", "pid", "util_pct", "mib", "total_mib"),
    [
        ("h100", "11345", 99, 15690, 81559),  # gpu_burn, beside two idle memory hogs
        ("h100", "11327", 0, 2566, 81559),  # one of the hogs, on a card that is 100% busy
        ("l40s", "20038", 6, 681, 46068),
        ("h200-mig", "12267", None, 13526, 71424),
    ],
)
def test_real_captures(measure, real, capture, pid, util_pct, mib, total_mib):
    card = taking_over(captured_gpu(real / "nvidia-smi" / capture, "load"), pid)
    [row] = measure([card]).rows("gpus")
    assert (row["util_pct"], row["whole_card"]) == (util_pct, False)
    assert row["mem_peak_gib"] * 1024 == pytest.approx(mib, abs=0.5)
    assert row["mem_total_gib"] * 1024 == pytest.approx(total_mib, abs=0.5)


def test_the_real_l40s_that_reads_100_with_no_process_is_not_the_commands_work(measure, real):
    cards = [captured_gpu(real / "nvidia-smi/l40s", "idle")]
    done = measure(cards, before=cards)
    assert done.rows("gpus")[0]["util_pct"] is None
    assert "busy with no process" in notes(done)


def test_in_a_slurm_job_the_tasks_of_srun_are_the_commands(slurm, nvml, tmp_path):
    """slurmstepd starts them, so they are no descendants. The job's card is Slurm's choice."""
    nvml.show(Gpu(A), Gpu(B))
    shared = Gpu(A, util=95, processes=[(STRANGER, 40960, 70), (OWN, 2048, 25)])
    workload = [sys.executable, *nvml.workload(scene(shared, Gpu(B, util=0)))]
    run = [sys.executable, "-m", "gputally", "run", "--interval", "0.11", "-o", "json"]
    script = shlex.join([*run, "--report", str(tmp_path / "report"), "--", "srun", *workload])
    variables = shlex.join(f"{name}={value}" for name, value in nvml.env.items())
    submit = f"env {variables} sbatch --parsable -w h01 --gres=gpu:1 -o /dev/null"
    job = slurm.shell(f"{submit} --wrap {shlex.quote(script)}").strip()
    wait_until(lambda: slurm.state(job) == "COMPLETED", "the job")
    [row] = json.loads((tmp_path / "report").read_text())["tables"]["gpus"]["rows"]
    assert (row["uuid"], row["util_pct"], row["mem_peak_gib"]) == (A, 25, 2)
