"""`free` on 2,008 nodes and 2,000 jobs of a real Slurm, against its own commands run bare."""

import json
import shlex
import sys
import tempfile
from pathlib import Path

from bench.timing import GPUTALLY, compare, run_once, verdict
from tests.labs.slurm import HERE, running_slurm


def commands_run(env: dict[str, str]) -> list[str]:
    """Found by putting a logging script in front of each of Slurm's programs."""
    with tempfile.TemporaryDirectory() as folder:
        for name in ("scontrol", "squeue", "sinfo", "sacct", "sacctmgr"):
            script = Path(folder, name)
            log = f"printf '%q ' {name} \"$@\" >{folder}/$$.call"
            script.write_text(f'#!/bin/bash\n{log}\nexec /usr/bin/{name} "$@"\n')
            script.chmod(0o755)
        run_once([GPUTALLY, "free"], env | {"PATH": f"{folder}:{env['PATH']}"}, None)
        return [file.read_text() for file in Path(folder).glob("*.call")]


def main() -> bool:
    with running_slurm(scale=2000) as lab:
        lab.shell(f"bash {HERE}/fill.sh")
        calls = commands_run(lab.env)
        print(f"free: {', '.join(shlex.split(call)[0] for call in calls)}")
        timings = compare(
            {
                "its commands, bare": ["bash", "-ec", "\n".join(calls)],
                "gputally free": [GPUTALLY, "free"],
                "gputally free -o json": [GPUTALLY, "free", "-o", "json"],
            },
            rounds=9,
            env=lab.env | {"SLURM_TIME_FORMAT": "%s"},
        )
    bare, table, as_json = timings.values()
    total = json.loads(as_json.stdout)["tables"]["nodes"]["total"]
    # fill.sh: 400 jobs of 16 GPUs and 1,600 of 3.
    assert (total["total"], total["allocated"]) == (16_030, 11_200), total
    return all(
        [
            verdict("Slurm commands", len(calls), at_most=5),
            verdict("time over the bare commands, table", table.seconds / bare.seconds, at_most=4),
            verdict("time over the bare commands, JSON", as_json.seconds / bare.seconds, at_most=4),
            verdict("lines of the table", table.stdout.count(b"\n"), at_most=45),
        ]
    )


if __name__ == "__main__":
    sys.exit(not main())
