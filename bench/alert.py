"""The too-powerful alert on 100,000 jobs in a real slurmdbd, against Job Defense Shield."""

import json
import re
import sys
from pathlib import Path

from bench.peer import SHIELD, long_history
from bench.timing import GPUTALLY, compare, run_once, verdict

FLAGS = ["--config-file", "config.yaml", "--gpu-model-too-powerful"]
FIELDS = (
    "JobIDRaw,JobID,Cluster,User,Partition,QOS,State,Start,End,NodeList,AllocTRES,AdminComment,"
    "ElapsedRaw"
)
BARE = f"sacct -a -X -D -n -P --noconvert -M alpha -r gpu -S now-7days -E now -o {FIELDS}"


def same_jobs(env: dict[str, str], folder: Path) -> bool:
    """The peer's table is widened to list every job. Both read one fixed window."""
    config = (folder / "config.yaml").read_text()
    wide = config.replace("gpu_util_target:", "max_num_jobid_admin: 9999, gpu_util_target:")
    (folder / "wide.yaml").write_text(wide)
    alerts = [GPUTALLY, "alerts", "gpu-model-too-powerful", "--config", "wide.yaml", "-o", "json"]
    report = json.loads(run_once(alerts, env, folder).stdout)
    ours = {(row["owner"], row["id"]) for row in report["tables"]["findings"]["rows"]}
    since, until = (report["window"][key].removesuffix("Z") for key in ("since", "until"))
    peer = [SHIELD, "--config-file", "wide.yaml", FLAGS[-1], "-S", since, "-E", until]
    table = run_once(peer, env | {"TZ": "UTC"}, folder).stdout.decode()
    rows = re.findall(r"^ *(u\d+) +[\d.]+ +\d+ +([\d_,]+)", table, re.M)
    theirs = {(user, job) for user, jobs in rows for job in jobs.split(",")}
    print(
        f"  {len(ours)} jobs of {len({user for user, _ in ours})} users; the peer has {len(theirs)}"
    )
    for user, job in sorted(ours ^ theirs):
        print(f"  only {'here' if (user, job) in ours else 'in the peer'}: {user} {job}")
    return verdict("jobs that differ", len(ours ^ theirs), at_most=0) and bool(ours)


def main() -> bool:
    with long_history() as (lab, folder):
        print("The too-powerful alert, 100,000 jobs")
        peer, ours, bare = compare(
            {
                "Job Defense Shield 1.3.4": [SHIELD, *FLAGS],
                "gputally shield": [GPUTALLY, "shield", *FLAGS],
                "bare sacct, same rows": BARE.split(),
            },
            env=lab.env | {"SLURM_TIME_FORMAT": "%s"},
            cwd=folder,
        ).values()
        print(f"  {'time over bare sacct (goal 1.3)':<44} {ours.seconds / bare.seconds:8.2f}")
        return all(
            [
                verdict("times faster than the peer", peer.seconds / ours.seconds, at_least=6),
                verdict("share of the peer's memory", ours.peak_mib / peer.peak_mib, at_most=0.5),
                same_jobs(lab.env, folder),
            ]
        )


if __name__ == "__main__":
    sys.exit(not main())
