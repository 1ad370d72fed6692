"""The process in which NVML runs. It writes one Sweep a line until its standard input closes.

With no arguments it gives one thorough sweep. With `INTERVAL_SECONDS MARK` it follows the command
that its parent starts.
"""

import os
import resource
import signal
import sys
import threading
import time
import warnings

import msgspec

from gputally.model.local import Sweep
from gputally.sources.nvml import driver
from gputally.sources.nvml.lineage import Lineage, process_name


def main(arguments: list[str]) -> None:
    # Schedulers signal every process of a job; those signals are for the command.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    warnings.simplefilter("ignore")
    threading.Thread(target=_end_with_parent, daemon=True).start()
    if failure := driver.start():
        _send(failure)
    elif arguments:
        _follow(float(arguments[0]), Lineage(os.getppid(), arguments[1]))
    else:
        _look_once()
    os._exit(0)  # Shutting NVML down can hang as well.


def _follow(interval_seconds: float, lineage: Lineage) -> None:
    reader = driver.Driver(thorough=False)
    pause = driver.MIN_COUNTER_SPAN_SECONDS
    while True:
        sweep = reader.sweep()
        verdicts = lineage.sort({process.pid for process in sweep.processes})
        for process in sweep.processes:
            process.own = verdicts.get(process.pid)
        _send(sweep)
        time.sleep(pause)
        pause = min(pause * 1.5, interval_seconds)  # A short command still gets a few samples.


def _look_once() -> None:
    reader = driver.Driver(thorough=True)
    sweep = reader.sweep()
    if any(device.instance for device in sweep.devices):
        time.sleep(2 * driver.MIN_COUNTER_SPAN_SECONDS)
        sweep = reader.sweep()
    for process in sweep.processes:
        process.name = process_name(process.pid)
    _send(sweep)


def _send(sweep: Sweep) -> None:
    # The library prints its own warnings to standard output, not always with a line end.
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(sweep) + b"\n")
    sys.stdout.buffer.flush()


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1:])
