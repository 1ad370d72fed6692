"""A run's readings reduced to one figure each. `job` shows these and the rules judge them."""

import math

from msgspec import Struct

from gputally.model.catalogue import mig_share
from gputally.model.idle import is_idle
from gputally.model.runs import Run, Sharing
from gputally.model.usage import Evidence, GpuUse, HostUse, Usage


class Figures(Struct, kw_only=True, gc=False):
    """GPU figures rest on the GPUs that were measured; the counts say how many those are."""

    devices: int  # Held, or seen if that is not known.
    util_devices: int = 0
    idle_devices: int = 0  # Those whose mean is 0.
    util_pct: float | None = None
    util_rounded_pct: float | None = None  # To a tenth, as Job Defense Shield shows it.
    util_low_pct: float | None = None  # The mean of the least busy GPU.
    util_high_pct: float | None = None
    least_busy: str | None = None  # Which that is, among several.
    coverage: float | None = None  # The share of the run's GPU time, 0 to 1, behind util_pct.
    mem_devices: int = 0
    mem_peak_gib: float | None = None
    mem_total_gib: float | None = None  # Of the GPU that had the peak.
    mem_fill_pct: float | None = None  # Each GPU's peak over its size, both to a tenth; averaged.
    mem_mean_gib: float | None = None  # The highest of any GPU.
    whole_card: bool = False  # Utilisation is a shared card's, not the run's own.
    mem_whole_card: bool = False
    cpu_pct: float | None = None
    host_cpus: float | None = None
    idle_hosts: int | None = None  # Those on which it used no CPU time at all.
    host_mem_peak_gib: float | None = None
    host_mem_total_gib: float | None = None


def devices_held(run: Run) -> int | None:
    """A part of a card is on one device, at least."""
    if not run.grants:
        return None if run.gpus is None else math.ceil(run.gpus)
    count = 0
    for each in run.grants:
        count += each.devices or len(each.indexes or each.uuids) or math.ceil(each.gpus or 1)
    return count


def figures_of(run: Run, usage: Usage) -> Figures:
    # Plain loops: this runs for every job of a week.
    gpus, hosts = usage.gpus, usage.hosts
    figures = Figures(devices=devices_held(run) or len(gpus))
    if 0 < len(gpus) < figures.devices and any(
        g.sharing is Sharing.TIME_SLICING for g in run.grants
    ):
        figures.devices = len(gpus)  # Two time slices may be of one card.
    if figures.devices:
        _add_utilisation(figures, gpus, run.elapsed_seconds or 1, by_size=run.is_pod)
        _add_memory(figures, gpus)
    # A sum over some of the nodes would pass for the whole job's.
    if hosts and (len(hosts) >= (len(run.nodes) or run.node_count or 0) or hosts[0].node is None):
        _add_hosts(figures, hosts, run.elapsed_seconds)
    return figures


def _add_utilisation(
    figures: Figures, gpus: tuple[GpuUse, ...], elapsed: float, *, by_size: bool
) -> None:
    """A pod counts in physical cards. A job's MIG instance is 1, as in its stored summary."""
    covered = weights = busy_seconds = high = 0.0
    low, least = math.inf, None
    for gpu in gpus:
        if gpu.whole_card:
            figures.whole_card = True
        if (util := gpu.util_pct) is None:
            continue
        figures.util_devices += 1
        figures.idle_devices += is_idle(gpu)
        covered += gpu.coverage
        weight = gpu.coverage
        if by_size and gpu.instance is not None:
            weight *= mig_share(gpu.profile, gpu.model) or 1
        weights += weight
        busy_seconds += elapsed * weight * (util / 100)
        if util < low:
            low, least = util, gpu
        if util > high:
            high = util
    figures.coverage = covered / max(figures.devices, len(gpus))
    if covered and least:
        mean = 100 * busy_seconds / (elapsed * weights)
        # Rounded, so that the noise of adding floats cannot tip a job over a threshold.
        figures.util_pct, figures.util_rounded_pct = round(mean, 9), round(mean, 1)
        figures.util_low_pct, figures.util_high_pct = low, high
        if len(gpus) > 1:
            figures.least_busy = (
                f"{least.node or '?'}/{'?' if least.index is None else least.index}"
            )


def _add_memory(figures: Figures, gpus: tuple[GpuUse, ...]) -> None:
    filled, sized = 0.0, 0
    for gpu in gpus:
        if (peak := gpu.mem_peak_gib) is None:
            continue
        # The scheduler's counter is one peak for all of the run's GPUs.
        figures.mem_devices += figures.devices if gpu.evidence is Evidence.ACCOUNTING else 1
        if gpu.mem_whole_card:
            figures.mem_whole_card = True
        if figures.mem_peak_gib is None or peak > figures.mem_peak_gib:
            figures.mem_peak_gib, figures.mem_total_gib = peak, gpu.mem_total_gib
        if gpu.mem_mean_gib is not None:
            figures.mem_mean_gib = max(gpu.mem_mean_gib, figures.mem_mean_gib or 0)
        if gpu.mem_total_gib:
            filled += 100 * round(peak, 1) / (round(gpu.mem_total_gib, 1) or gpu.mem_total_gib)
            sized += 1
    if sized and sized == figures.mem_devices:
        figures.mem_fill_pct = filled / sized


def _add_hosts(figures: Figures, hosts: tuple[HostUse, ...], elapsed: float | None) -> None:
    first = hosts[0]
    cpus, seconds, used, size = (
        first.cpus,
        first.cpu_seconds,
        first.mem_peak_gib,
        first.mem_total_gib,
    )
    idle = int(seconds == 0)
    for host in hosts[1:]:
        cpus, seconds = _plus(cpus, host.cpus), _plus(seconds, host.cpu_seconds)
        used, size = _plus(used, host.mem_peak_gib), _plus(size, host.mem_total_gib)
        idle += host.cpu_seconds == 0
    figures.host_cpus, figures.host_mem_peak_gib, figures.host_mem_total_gib = cpus, used, size
    if seconds is not None:
        figures.idle_hosts = idle
        if cpus and elapsed:
            figures.cpu_pct = 100 * seconds / (cpus * elapsed)


def _plus(total: float | None, amount: float | None) -> float | None:
    return None if total is None or amount is None else total + amount
