"""Job Defense Shield as a peer, and a long history for it. It is GPL: it is only ever run."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.labs.slurm import HERE, SlurmLab, running_slurm

VENV = Path(os.environ.get("SHIELD_VENV") or Path(__file__).parent.parent / ".labs/shield")
SHIELD = VENV / "bin/job_defense_shield"


def install_peer() -> None:
    if not SHIELD.exists():
        subprocess.run([sys.executable, "-m", "venv", VENV], check=True)
        # It is three times slower with pandas 3.
        packages = ["job-defense-shield==1.3.4", "pandas<3"]
        subprocess.run([VENV / "bin/pip", "install", "--quiet", *packages], check=True)


@contextmanager
def long_history(jobs: int = 100_000, seed: int = 1) -> Iterator[tuple[SlurmLab, Path]]:
    """A lab whose database holds that many simulated jobs, and a folder with config.yaml."""
    install_peer()
    make = [sys.executable, HERE / "history/make_jobs.py", f"--jobs={jobs}", f"--seed={seed}"]
    with running_slurm() as lab, tempfile.TemporaryDirectory() as folder:
        lab.load_history(subprocess.check_output([*make, f"--now={time.time():.0f}"], text=True))
        shutil.copy(Path(__file__).with_name("shield.yaml"), Path(folder, "config.yaml"))
        yield lab, Path(folder)
