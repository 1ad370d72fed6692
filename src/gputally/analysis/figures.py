"""A run's readings reduced to one figure each. `job` shows these and the rules judge them."""

import math

from msgspec import Struct

from gputally.model.runs import Run
from gputally.model.usage import Evidence, Usage


class Figures(Struct, kw_only=True, gc=False):
    """GPU figures rest on the GPUs that were measured; the counts say how many those are."""

    devices: int  # Held, or seen if that is not known.
    util_devices: int
    mem_devices: int
    util_pct: float | None
    coverage: float | None  # The share of the run's GPU time, 0 to 1, that util_pct rests on.
    mem_peak_gib: float | None
    mem_total_gib: float | None  # Of the GPU that had the peak.
    whole_card: bool  # Some figure is a shared card's, not the run's own.
    cpu_pct: float | None
    host_mem_peak_gib: float | None
    host_mem_total_gib: float | None


def devices_held(run: Run) -> int | None:
    """A part of a card is on one device, at least."""
    if not run.grants:
        return None if run.gpus is None else math.ceil(run.gpus)
    return sum(
        each.devices or len(each.indexes) or math.ceil(each.gpus or 1) for each in run.grants
    )


def figures_of(run: Run, usage: Usage) -> Figures:
    gpus, hosts = usage.gpus, usage.hosts
    devices = devices_held(run) or len(gpus)
    covered = weighted = 0.0
    util_devices = mem_devices = 0
    peak = size = None
    for gpu in gpus:
        if gpu.util_pct is not None:
            util_devices += 1
            covered += gpu.coverage
            weighted += gpu.coverage * gpu.util_pct
        if gpu.mem_peak_gib is not None:
            # The scheduler's counter is one peak for all of the run's GPUs.
            mem_devices += devices if gpu.evidence is Evidence.ACCOUNTING else 1
            if peak is None or gpu.mem_peak_gib > peak:
                peak, size = gpu.mem_peak_gib, gpu.mem_total_gib
    # A sum over some of the nodes would pass for the whole job's.
    all_hosts = bool(hosts) and (len(hosts) >= len(run.nodes) or hosts[0].node is None)
    cpu_seconds = _sum([host.cpu_seconds for host in hosts]) if all_hosts else None
    cpus = _sum([host.cpus for host in hosts])
    return Figures(
        devices=devices,
        util_devices=util_devices,
        mem_devices=mem_devices,
        # Rounded, so that the noise of adding floats cannot tip a job over a threshold.
        util_pct=round(weighted / covered, 9) if covered else None,
        coverage=covered / max(devices, len(gpus)) if devices else None,
        mem_peak_gib=peak,
        mem_total_gib=size,
        whole_card=any(gpu.whole_card for gpu in gpus),
        cpu_pct=100 * cpu_seconds / (cpus * run.elapsed_seconds)
        if cpu_seconds is not None and cpus and run.elapsed_seconds
        else None,
        host_mem_peak_gib=_sum([host.mem_peak_gib for host in hosts]) if all_hosts else None,
        host_mem_total_gib=_sum([host.mem_total_gib for host in hosts]) if all_hosts else None,
    )


def _sum(amounts: list[float | None]) -> float | None:
    total = 0.0
    for amount in amounts:
        if amount is None:
            return None
        total += amount
    return total
