"""The drop-ins beside the originals, on real Slurm. docs/reference/drop-ins.md says what differs.

The originals are GPL, and are kept beside the repository. They are only run: not even a traceback
of theirs is shown.
"""

import base64
import gzip
import json
import re
import subprocess
import tarfile
from difflib import unified_diff
from pathlib import Path

import pytest

from tests.labs.prometheus import series
from tests.labs.support import require, wait_until
from tests.slurm_text import GIB, HOUR, NOW, pack

PEERS = Path(__file__).parents[3] / "shared/peers"
pytestmark = pytest.mark.skipif(not PEERS.is_dir(), reason="no originals at ../shared/peers")

# pestat looks in /usr/bin first, so a lab's own Slurm is put there, for this process alone.
WITH_LABS_SLURM = """
for name in sinfo squeue scontrol sacct sacctmgr; do
  [ ! -e "$SLURM_LAB_DIR/bin/$name" ] || mount --bind "$SLURM_LAB_DIR/bin/$name" "/usr/bin/$name"
done
exec "$@"
"""


@pytest.fixture
def differences(ask, monkeypatch, tmp_path):
    """`differences(lab, "pestat", "-G")` runs both, and gives a diff of their status and output."""
    require("gawk", path="/usr/bin")
    for name in ("pestat", "jobstats"):
        with tarfile.open(PEERS / f"{name}.tar.gz") as archive:
            archive.extractall(tmp_path, filter="data")
    programs = {
        "pestat": ["pestat/pestat/pestat"],
        "jobstats": ["/usr/bin/python3", "jobstats/jobstats"],
    }

    def run(lab, name, flags, read=str):
        for key, value in lab.env.items():
            monkeypatch.setenv(key, value)
        command = ["unshare", "--mount", "sh", "-ec", WITH_LABS_SLURM, "-", *programs[name]]
        done = subprocess.run([*command, *flags.split()], capture_output=True, timeout=60)
        config = f"jobstats-config-path: {tmp_path}/jobstats"
        own = ask(name, *flags.split(), config=config, output=None)
        theirs = f"exit {done.returncode}\n{read(done.stdout.decode(errors='replace'))}"
        ours = f"exit {own.status}\n{read(own.stdout)}"
        return "".join(unified_diff(theirs.splitlines(True), ours.splitlines(True), flags, n=0))

    # A node may report its load, or a job pass an age, between the two.
    return lambda *arguments: run(*arguments) and run(*arguments)


def none_of(differences):
    if found := "\n".join(filter(None, differences)):
        pytest.fail(found, pytrace=False)


LISTINGS = [
    *("", "-1", "-2", "-P", "-d", "-c", "-C", "-a", "-S -E", "-f", "-F", "-m 99999999", "-M 1"),
    *("-p short", "-p short -2", "-p a100,short", "-p gpu -p cpu", "-p nowhere"),
    *("-u news", "-u root", "-u nobody", "-g news", "-A biology", "-q normal", "-R none"),
    *("-j 16", "-j 19", "-j 8,9999", "-w a02 -j 7", "-j 7 -w a02", "-n h01,a01", "-n nowhere"),
    *("-t idle", "-s alloc", "-t mix,drained", "-t draining"),
    *("-T -N -a -w a0[1-3]", "-d -t alloc -u mail -p a100", "-G -w a03", "-G -C -N -A biology"),
]
REFUSED = ["-x", "-p", "extra", "-h", "-V", "-j 24", "-m 5 -f", "-m 5 -M 6", "-t bogus"]
REFUSED += ["-g nogroup2", "-A nobody", "-q none"]


def comparable(text):
    """Without what differs on purpose, or from one moment to the next."""
    for shown, raw in {"16_0": 17, "16_1": 18, "19+0": 19, "19+1": 20}.items():
        text = text.replace(f"{shown} ", f"{raw} ")
    text = re.sub(r"(?<= )\d+:\d\d(?= )", "0:00", text)
    # The original miscounts these nodes' GPUs, and so expects another load.
    text = re.sub(r"(?m)^((?:mig|plain|shard)01.{26}).*(?=   64000 )", r"\1", text)
    lines = text.split("\n")
    rows = [line for line in lines if re.match(r"[a-z]+0\d ", line)]
    if "2..N lines" in text:  # sinfo lists a node's partitions in an order that varies.
        return "\n".join(lines[: -len(rows) - 1] + sorted(rows))
    # So the original's `*` varies too, and which partition it shows for a node without a job.
    for row in rows:
        partition = row[9:24].strip(" *") if re.search("games|mail|news", row) else ""
        text = text.replace(row, f"{row[:9]}{partition:>15}{row[24:]}")
    return text


def test_pestat(differences, busy_slurm):
    none_of(differences(busy_slurm, "pestat", flags, comparable) for flags in LISTINGS)
    none_of(differences(busy_slurm, "pestat", flags, lambda _: "") for flags in REFUSED)


def test_pestat_on_nodes_in_other_states(differences, slurm):
    job = slurm.start_job("games", "-w a01")
    slurm.shell(
        "scontrol update node=a01 state=drain reason=x\n"
        "scontrol update node=a02 state=down reason=x\n"
        "scontrol update node=cpu01 state=fail reason=x\n"
        "scontrol create res=r1 nodes=h01 users=mail starttime=now duration=60\n"
        "scontrol create res=r2 nodes=mig01 users=mail starttime=now duration=60 flags=maint\n"
    )
    try:
        wait_until(lambda: slurm.shell("sinfo -h -n h01,mig01 -t resv -o %D"), "the reservations")
        selections = ("", "-d", "-f", "-t down,fail", "-t draining", "-t resv")
        none_of(differences(slurm, "pestat", flags, comparable) for flags in selections)
    finally:
        slurm.end_job(job)
        slurm.shell(
            "scontrol delete res=r1; scontrol delete res=r2\n"
            "scontrol update node=a01,a02,cpu01 state=resume"
        )
        states = "sinfo -h -n a01,a02,cpu01,h01,mig01 -o %t | sort -u"
        wait_until(lambda: slurm.shell(states) == "idle\n", "the nodes to be back")


START = NOW - 3 * HOUR


def host(cpus=4, seconds=7000.4, size=16, used=4.26, **gpus):
    """Each GPU is `_INDEX=(utilisation, GiB used, GiB)`."""
    figures = {"cpus": cpus, "total_time": seconds}
    figures |= {"total_memory": int(size * GIB), "used_memory": int(used * GIB)}
    for key, (util, peak, total) in gpus.items():
        own = {"gpu_used_memory": int(peak * GIB), "gpu_total_memory": int(total * GIB)}
        for name, value in (own | ({} if util is None else {"gpu_utilization": util})).items():
            figures.setdefault(name, {})[key[1:]] = value
    return figures


def accounted(number, hosts, gib=16, seconds=HOUR, **fields):
    """A job for the lab's loader, with the summary of `hosts`."""
    gpus = sum(len(each.get("gpu_total_memory", ())) for each in hosts.values())
    cpus = sum(each["cpus"] for each in hosts.values())
    tres = f"cpu={cpus},mem={gib}G,node={len(hosts)}" + f",gres/gpu={gpus}" * bool(gpus)
    return {
        **{"jobid": str(number), "jobidraw": number, "cluster": "peer", "jobname": "train"},
        **{"user": "ann", "uid": 5000, "account": "physics", "partition": "gpu", "qos": "normal"},
        **{"submit": START, "eligible": START, "start": START, "end": START + seconds},
        **{"ncpus": cpus, "nnodes": len(hosts), "nodelist": ",".join(hosts), "timelimitraw": 120},
        **{"alloctres": tres, "reqtres": tres, "state": "COMPLETED"},
        "admincomment": pack({"gpus": gpus, "nodes": hosts, "total_time": seconds}),
    } | fields


ONE_GPU = {"n1": host(_0=(40, 2, 80))}
STORED = [
    accounted(1, {"n1": host(_0=(45.5, 2.04, 80), _1=(0, 0.5, 80))}),
    accounted(
        2,
        {
            "n2": host(seconds=0, _1=(99.9, 39.5, 39.6), _0=(12.0, 0, 39.6)),
            "n10": host(3, 9000.7, 15.5, 0.0004, _3=(100, 70, 80)),
        },
        gib=31,
    ),
    accounted(
        3, {"n1": host(1, 900, 2000, 1500)}, 2000, timelimitraw="UNLIMITED", jobname="x" * 80
    ),
    accounted(4, {"n1": host(7, 17, 1, 0.9), "n2": host(7, 25199, 1, 1)}, 2, state="TIMEOUT"),
    accounted(5, {"n1": host(_0=(None, 2, 9.75))}),  # A MIG instance has no utilisation.
]
WITHOUT_FIGURES = [
    accounted(6, ONE_GPU, seconds=20, admincomment="JS1:Short"),
    accounted(7, ONE_GPU, admincomment="JS1:None"),
    accounted(8, ONE_GPU, admincomment=""),
]


def report(text):
    """The notes are each tool's own, and so are the words for a figure that is absent."""
    text = text.partition("Notes".center(80))[0].rstrip()
    return text.replace("An error was encountered (1)", "n1 (GPU 0): unknown")


def unpacked(text):
    if not text.startswith("H4s"):
        return text
    return json.dumps(json.loads(gzip.decompress(base64.b64decode(text))), indent=1, sort_keys=True)


def test_jobstats(prometheus, differences, slurm, tmp_path):
    def compare(read, *all_flags):
        none_of(differences(slurm, "jobstats", f"-c peer {flags}", read) for flags in all_flags)

    with (tmp_path / "jobstats/config.py").open("a") as config:
        config.write(f"\nPROM_SERVER = {prometheus.url!r}\n")
    slurm.load_history("\n".join(map(json.dumps, STORED + WITHOUT_FIGURES)))
    compare(report, *(f"-n {number}" for number in range(1, 8)))
    compare(unpacked, *(f"{flag} {number}" for flag in ("-j", "-b") for number in (5, 6, 7)))
    compare(str, "-f -b 1", "-f -j 1", "-j 999", "")

    job = {"cluster": "peer", "jobid": "8"}
    cgroup, gpu = job | {"instance": "n1:9306"}, job | {"instance": "n1:9445", "minor_number": "0"}
    gpu |= {"uuid": "GPU-0", "ordinal": "0", "name": "NVIDIA A100"}
    steady = {"cgroup_cpus": 4, "cgroup_memory_total_bytes": 16 * GIB}
    steady |= {"cgroup_memory_rss_bytes": 3 * GIB, "nvidia_gpu_duty_cycle": 40}
    steady |= {"nvidia_gpu_memory_used_bytes": 2 * GIB, "nvidia_gpu_memory_total_bytes": 80 * GIB}
    prometheus.load(
        [
            series("cgroup_cpu_total_seconds", cgroup, START, [*range(0, 7200, 60), 7140]),
            *(
                series(name, gpu if name.startswith("nvidia") else cgroup, START, [value] * 121)
                for name, value in steady.items()
            ),
        ]
    )
    compare(report, "-f -j 8", "8")
