"""Runs Slurm's commands: the only place where this source touches the machine."""

import os
import shutil
import subprocess
from collections.abc import Sequence

from gputally.model.encoding import decode_text
from gputally.model.errors import SourceError

CONTROLLER_TIMEOUT_SECONDS = 20
HISTORY_TIMEOUT_SECONDS = 90

# These filter, reformat or redirect a command's output without a word.
_MEDDLING = ("SQUEUE_", "SINFO_", "SACCT_", "SCONTROL_", "SCANCEL_", "SLURM_CLUSTERS")
_FORCED = {
    "SLURM_TIME_FORMAT": "%s",
    "TZ": "UTC",  # sacct reads -S and -E in the caller's zone.
    "SLURM_BITSTR_LEN": "0",  # Otherwise an array's ranges are cut.
}


class RefusedError(SourceError):
    """The command ran and said no."""


class Commands:
    def __init__(self, folder: str | None, timeout_seconds: float | None) -> None:
        self._folder = folder and os.path.expanduser(folder)  # noqa: PTH111 - it may be a PATH
        self._timeout_seconds = timeout_seconds
        self._environment = {
            name: value for name, value in os.environ.items() if not name.startswith(_MEDDLING)
        } | _FORCED

    def installed(self) -> bool:
        return any(shutil.which(name, path=self._folder) for name in ("scontrol", "sacct"))

    def run(self, command: Sequence[str], usual_seconds: float = CONTROLLER_TIMEOUT_SECONDS) -> str:
        name = command[0]
        program = shutil.which(name, path=self._folder)
        if program is None:
            place = f"in {self._folder} (slurm-path)" if self._folder else "on PATH"
            raise SourceError(
                f"{name} was not found {place}. Run gputally on a login node, or name the folder "
                "of Slurm's commands with slurm-path in the config."
            )
        seconds = self._timeout_seconds or usual_seconds
        try:
            done = subprocess.run(
                [program, *command[1:]],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                capture_output=True,  # As bytes: a text pipe would rewrite a \r in a job name.
                timeout=seconds,
            )
        except subprocess.TimeoutExpired:
            raise SourceError(
                f"{name} timed out: no answer in {seconds:g} s. Check that Slurm is up "
                "(`scontrol ping`), or wait longer with --timeout."
            ) from None
        except OSError as error:
            raise SourceError(
                f"Cannot run {program}: {error.strerror}. Check slurm-path."
            ) from None
        complaint = decode_text(done.stderr).strip()
        # squeue with an unknown field, and sacct before 23.11 with any fault, exit 0.
        if done.returncode or _is_failure(complaint, done.stdout):
            said = "; ".join((complaint or decode_text(done.stdout)).strip().split("\n")[-3:])[:400]
            raise RefusedError(
                f"{name} failed: {said or f'exit status {done.returncode}'}. "
                f"Check that `{name}` works in this shell, and the name given to --cluster."
            )
        return decode_text(done.stdout)


def _is_failure(complaint: str, output: bytes) -> bool:
    return "Invalid job format" in complaint or ("error:" in complaint and not output.strip())
