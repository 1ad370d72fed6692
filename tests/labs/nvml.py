"""Simulated GPUs behind a stand-in libnvidia-ml.so.1, which is built from nvml.c."""

import csv
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests.labs.support import require

MIB = 2**20
NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST, VERSION_MISMATCH = "!4", "!9", "!15", "!18"
OWN = "@own"  # In a scene that `Nvml.workload` plays, this stands for its own pid.

# Plays scenes as a GPU program would: each stays until the sampler has seen it twice.
_WORKLOAD = """
import os, sys, time
state, *scenes = sys.argv[1:]
def sweeps():
    return os.path.getsize(state + ".sweeps") if os.path.exists(state + ".sweeps") else 0
for scene in scenes:
    text = open(scene).read().replace("@own", str(os.getpid()))
    with open(state + ".new", "w") as file:
        file.write(text)
    os.replace(state + ".new", state)
    wanted = sweeps() + (1 if "crash" in text or "hang" in text else 3)
    deadline = time.monotonic() + 30
    while sweeps() < wanted and time.monotonic() < deadline:
        time.sleep(0.01)
"""


@dataclass
class Gpu:
    """A card or a MIG device. A process is (pid, MiB), or (pid, MiB, utilisation)."""

    uuid: str
    model: str = "NVIDIA A100-SXM4-80GB"
    util: int | str | None = None
    total_mib: int = 81920
    used_mib: int | None = None  # By default, that of its processes.
    reserved_mib: int = 500
    processes: list[tuple] = field(default_factory=list)
    mps_clients: list[tuple] = field(default_factory=list)
    migs: list["Gpu"] = field(default_factory=list)
    instance: int | None = None
    calls: dict[str, object] = field(default_factory=dict)  # Further answers, as in nvml.c.

    def lines(self, handle):
        def listed(processes):
            return " ".join(f"{pid} {mib * MIB}" for pid, mib, *_ in processes)

        used = self.used_mib
        if used is None:
            used = sum(process[1] for process in self.processes + self.mps_clients)
        active = [process for process in self.processes if process[2:]]
        answers = {
            "UUID": self.uuid,
            "Name": self.model,
            "Util": self.util,
            "Memory": f"{self.total_mib * MIB} {self.reserved_mib * MIB} {used * MIB}",
            "Compute": listed(self.processes),
            "MPSCompute": listed(self.mps_clients),
            "Activity": " ".join(f"{pid} {util}" for pid, _, util in active),
            "GpuInstanceId": self.instance,
            "MigMode": "1 1" if self.migs else None,
            "MaxMigDeviceCount": 7,
        }
        for slot, mig in enumerate(self.migs):
            answers[f"MigDeviceHandleByIndex.{slot}"] = handle + 1 + slot
            answers[f"Engine.{mig.instance}"] = mig.calls.get("Engine")
            yield from mig.lines(handle + 1 + slot)
        for call, answer in (answers | self.calls).items():
            if answer is not None:
                yield f"{handle} {call} {answer}"


def scene(*cards, init="0", driver="580.65.06"):
    """A card may also be the error that asking for it gives."""
    lines = [f"0 Init {init}", f"0 Driver {driver}", f"0 Count {len(cards)}"]
    for index, card in enumerate(cards):
        handle = 100 * (index + 1)
        if isinstance(card, Gpu):
            lines += [f"0 Handle.{index} {handle}", *card.lines(handle)]
        else:
            lines.append(f"0 Handle.{index} {card}")
    return "\n".join(lines) + "\n"


class Nvml:
    def __init__(self, library_folder, folder):
        self.folder = folder
        self.state = folder / "nvml-state"
        self.env = {"LD_LIBRARY_PATH": str(library_folder), "SIMULATED_NVML": str(self.state)}

    def show(self, *cards, **options):
        self.state.write_text(scene(*cards, **options))

    def workload(self, *scenes):
        """The arguments for Python that make it play these scenes in turn."""
        script = self.folder / "workload.py"
        script.write_text(_WORKLOAD)
        files = [self.folder / f"scene{number}" for number in range(len(scenes))]
        for file, text in zip(files, scenes, strict=True):
            file.write_text(text)
        return [str(each) for each in (script, self.state, *files)]


def captured_gpu(folder, moment):
    """The card in one of nvidia-smi's captures, with the processes that it lists."""
    [row] = csv.DictReader((folder / f"{moment}-query-gpu.csv").open(), skipinitialspace=True)

    def number(column, scale=1):
        found = re.match(r"[\d.]+", row[column])
        return round(float(found[0]) * scale) if found else None

    report = (folder / f"{moment}-q.txt").read_text()
    listed = re.findall(
        r"GPU instance ID +: (\S+).*?Process ID +: (\d+).*?: (\d+) MiB", report, re.S
    )
    busy = {}
    for line in (folder / f"{moment}-pmon.txt").read_text().splitlines()[2:]:
        _, pid, _, sm, *_ = line.split()
        busy.setdefault(pid, [int(sm)] if sm != "-" else [])

    def processes(instance):
        return [(pid, int(mib), *busy[pid]) for on, pid, mib in listed if on == instance]

    names = re.findall(r"MIG (\S+) .*UUID: (\S+)\)", (folder / "list.txt").read_text())
    sizes = re.findall(r"GPU Instance ID +: (\d+).*?Total +: (\d+).*?Used +: (\d+)", report, re.S)
    return Gpu(
        row["uuid"],
        row["name"],
        util=number("utilization.gpu [%]"),
        total_mib=number("memory.total [MiB]"),
        used_mib=number("memory.used [MiB]"),
        reserved_mib=number("memory.reserved [MiB]"),
        processes=processes("N/A"),
        migs=[
            Gpu(
                uuid,
                f"{row['name']} MIG {profile}",
                total_mib=int(total),
                used_mib=int(used),
                reserved_mib=0,
                processes=processes(instance),
                instance=int(instance),
            )
            for (profile, uuid), (instance, total, used) in zip(names, sizes, strict=True)
        ],
        calls={
            "PowerUsage": number("power.draw [W]", 1000),
            "EnforcedPowerLimit": number("enforced.power.limit [W]", 1000),
            "Temperature.0": number("temperature.gpu"),
            "MarginTemperature": number("temperature.gpu.tlimit"),
            "ClockInfo.1": number("clocks.current.sm [MHz]"),
            "CurrentClocksEventReasons": int(row["clocks_event_reasons.active"], 16),
            "TotalEccErrors.1.0": number("ecc.errors.uncorrected.volatile.total"),
            "CurrPcieLinkWidth": number("pcie.link.width.current"),
            "MaxPcieLinkWidth": number("pcie.link.width.max"),
        },
    )


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    require("cc")
    folder = tmp_path_factory.mktemp("nvml")
    source = Path(__file__).with_suffix(".c")
    command = ["cc", "-shared", "-fPIC", "-o", folder / "libnvidia-ml.so.1", source]
    subprocess.run(command, check=True)
    return folder


@pytest.fixture
def nvml(nvml_library, tmp_path):
    return Nvml(nvml_library, tmp_path)
