"""Runs Slurm's commands: the only place where this source touches the machine."""

import fcntl
import os
import selectors
import shutil
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from gputally.model.errors import SourceError
from gputally.model.units import SECONDS_PER_HOUR

CONTROLLER_TIMEOUT_SECONDS = 20
HISTORY_TIMEOUT_SECONDS = 90
CONFIG_FILES = ("/etc/slurm/slurm.conf", "/run/slurm/conf/slurm.conf")
_PACKAGED = ("/usr/bin/", "/bin/")
_PIPE_BYTES = 2**20
_READ_BYTES = 2**16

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
        self._folder = folder and os.path.expanduser(folder)
        self._timeout_seconds = timeout_seconds
        self._environment = {
            name: value for name, value in os.environ.items() if not name.startswith(_MEDDLING)
        } | _FORCED

    @property
    def folder(self) -> str | None:
        found = shutil.which("scontrol", path=self._folder)
        return str(Path(found).absolute().parent) if found else None

    def installed(self) -> bool:
        found = shutil.which("scontrol", path=self._folder) or shutil.which(
            "sacct", path=self._folder
        )
        return found is not None and not (found.startswith(_PACKAGED) and self._unconfigured())

    def _unconfigured(self) -> bool:
        """A distribution's package can be on a machine that belongs to no cluster."""
        named = self._environment.keys() & {"SLURM_CONF", "SLURM_CONF_SERVER"}
        if named or any(Path(file).exists() for file in CONFIG_FILES):
            return False
        try:
            self.run(["scontrol", "ping"])  # It may yet find a controller through DNS.
        except SourceError as error:
            return "configuration source" in str(error)
        return False

    def run(self, command: Sequence[str]) -> str:
        return b"".join(self.stream(command, CONTROLLER_TIMEOUT_SECONDS)).decode(errors="replace")

    def stream(self, command: Sequence[str], usual_seconds: float) -> Iterator[bytes]:
        """Its output as it comes, in bytes: a text pipe would rewrite a \\r in a job name.

        The first piece is empty, and comes as soon as the command has started.
        """
        name, seconds = command[0], self._timeout_seconds or usual_seconds
        output = complaint = b""
        with self._start(command) as process:
            try:
                yield b""
                for pipe, data in _read(process, time.monotonic() + seconds):
                    if pipe is process.stderr:
                        complaint += data
                    else:
                        output = output or data.strip()
                        yield data
            except subprocess.TimeoutExpired:
                raise SourceError(
                    f"{name} timed out: no answer in {seconds:g} s. Check that Slurm is up "
                    "(`scontrol ping`), or wait longer with --timeout."
                ) from None
            finally:
                process.kill()
        # squeue with an unknown field, and sacct before 23.11 with any fault, exit 0.
        silent_failure = b"Invalid job format" in complaint or (
            b"error:" in complaint and not output
        )
        if process.returncode or silent_failure:
            lines = (complaint or output).decode(errors="replace").strip().split("\n")
            said = "; ".join(lines[-3:])[:400]
            raise RefusedError(
                f"{name} failed: {said or f'exit status {process.returncode}'}. "
                f"Check that `{name}` works in this shell, and the name given to --cluster."
            )

    def _start(self, command: Sequence[str]) -> subprocess.Popen[bytes]:
        program = shutil.which(command[0], path=self._folder)
        if program is None:
            place = f"in {self._folder} (slurm-path)" if self._folder else "on PATH"
            raise SourceError(
                f"{command[0]} was not found {place}. Run gputally on a login node, or name the "
                "folder of Slurm's commands with slurm-path in the config."
            )
        try:
            return subprocess.Popen(
                [program, *command[1:]],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
            )
        except OSError as error:
            raise SourceError(
                f"Cannot run {program}: {error.strerror}. Check slurm-path."
            ) from None


def _read(process: subprocess.Popen[bytes], deadline: float) -> Iterator[tuple[object, bytes]]:
    assert process.stdout
    assert process.stderr
    with suppress(OSError, AttributeError):  # A wide pipe lets sacct print on while we parse.
        fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    with selectors.PollSelector() as pipes:
        pipes.register(process.stdout, selectors.EVENT_READ)
        pipes.register(process.stderr, selectors.EVENT_READ)
        while pipes.get_map():
            if (seconds_left := deadline - time.monotonic()) <= 0:
                raise subprocess.TimeoutExpired(process.args, 0)
            for pipe, _ in pipes.select(min(seconds_left, SECONDS_PER_HOUR)):
                if data := os.read(pipe.fd, _READ_BYTES):
                    yield pipe.fileobj, data
                else:
                    pipes.unregister(pipe.fileobj)
    process.wait(max(1, deadline - time.monotonic()))
