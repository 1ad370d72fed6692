"""What did this job do with its GPUs?"""

from gputally.analysis.figures import Figures, figures_of
from gputally.model.hostlist import fold_hosts, natural_key
from gputally.model.report import Column, Kind, Report, Row, Table
from gputally.model.runs import Phase, Run
from gputally.model.units import counted
from gputally.model.usage import Evidence, GpuUse, Usage
from gputally.reports.measure import measure
from gputally.reports.site import Site

_JOB_COLUMNS = [
    Column("id"),
    Column("cluster", shown=False),
    Column("name", optional=True),
    Column("owner"),
    Column("group", shown=False),
    Column("pool", shown=False),
    Column("state"),
    Column("reason", Kind.PROSE, optional=True),
    Column("nodes", shown=False),
    Column("started_at", Kind.TIME, optional=True),
    Column("ended_at", Kind.TIME, shown=False),
    Column("elapsed_seconds", Kind.SECONDS),
    Column("limit_seconds", Kind.SECONDS, shown=False),
    Column("gpus", Kind.COUNT),
    Column("gpu_hours", Kind.DECIMAL, "GPU-hours"),
    Column("util_pct", Kind.PERCENT, "GPU util"),
    Column("coverage_pct", Kind.PERCENT, shown=False),
    Column("mem_peak_gib", Kind.GIB, "GPU mem peak"),
    Column("cpus", Kind.COUNT, shown=False),
    Column("cpu_util_pct", Kind.PERCENT, shown=False),
    Column("host_mem_peak_gib", Kind.GIB, shown=False),
    Column("host_mem_gib", Kind.GIB, shown=False),
]


def job_report(site: Site, run_id: str) -> Report:
    runs = sorted(site.find(run_id), key=lambda run: (natural_key(run.id), run.started_at or 0))
    jobs, gpus, hosts = [], [], []
    for run, usage in zip(runs, measure(site, runs, thorough=True), strict=True):
        figures = figures_of(run, usage)
        jobs.append(_job_row(run, figures))
        if run.phase is not Phase.WAITING and (run.started_at or run.nodes or run.elapsed_seconds):
            label = {"id": run.id, "started_at": run.started_at}
            gpus += [label | row for row in _gpu_rows(run, usage, figures)]
            hosts += [label | row for row in _host_rows(run, usage)]
            _explain(site, run, usage, figures, several=len(runs) > 1)
    several = len(runs) > 1
    which = [
        Column("id", shown=several),
        Column("started_at", Kind.TIME, shown=len({run.id for run in runs}) < len(runs)),
    ]
    gpu_columns = [
        *which,
        Column("node"),
        Column("index", Kind.COUNT),
        Column("model", optional=True),
        Column("util_pct", Kind.PERCENT, "Mean util"),
        Column("mem_peak_gib", Kind.GIB, "Peak memory"),
        Column("mem_total_gib", Kind.GIB, "Of"),
        Column("mem_peak_pct", Kind.PERCENT, "Full"),
        Column("evidence", optional=True),
    ]
    host_columns = [
        *which,
        Column("node"),
        Column("cpus", Kind.COUNT),
        Column("cpu_util_pct", Kind.PERCENT, "CPU util"),
        Column("mem_peak_gib", Kind.GIB, "Peak memory"),
        Column("mem_total_gib", Kind.GIB, "Of"),
    ]
    tables = [
        Table(name="job", title="Runs" if several else "Job", columns=_JOB_COLUMNS, rows=jobs),
        Table(name="gpus", title="GPUs", columns=gpu_columns, rows=gpus),
        Table(name="hosts", title="CPUs and host memory", columns=host_columns, rows=hosts),
    ]
    if several:
        hours = [row["gpu_hours"] for row in jobs]
        tables[0].total = {"gpu_hours": None if None in hours else sum(hours)}
    return site.report("job", f"Job {run_id}", tables)


def _job_row(run: Run, figures: Figures) -> Row:
    row = {
        "id": run.id,
        "cluster": run.cluster,
        "name": run.name,
        "owner": run.owner,
        "group": run.group,
        "pool": ",".join(run.pools) or None,
        "state": run.state,
        "reason": run.reason,
        "nodes": fold_hosts(run.nodes) or None,
        "started_at": run.started_at,
        "ended_at": run.ended_at,
        "elapsed_seconds": run.elapsed_seconds,
        "limit_seconds": run.limit_seconds,
        "gpus": run.gpus,
        "gpu_hours": run.gpu_hours,
        "cpus": run.cpus,
        "cpu_util_pct": _possible(figures.cpu_pct),
        "host_mem_peak_gib": figures.host_mem_peak_gib,
        "host_mem_gib": run.host_mem_gib,
    }
    if run.gpus != 0 and run.phase is not Phase.WAITING:  # Otherwise they do not apply.
        row["util_pct"] = figures.util_pct
        row["coverage_pct"] = figures.coverage and 100 * figures.coverage
        row["mem_peak_gib"] = figures.mem_peak_gib
    return row


def _gpu_rows(run: Run, usage: Usage, figures: Figures) -> list[Row]:
    """A GPU that was held but not measured gets a row too."""
    models = {grant.model for grant in run.grants}
    only_model = models.pop() if len(models) == 1 else None
    rows = [_measured(gpu, only_model) for gpu in usage.gpus]
    if any(gpu.evidence is Evidence.ACCOUNTING for gpu in usage.gpus):
        return rows
    blank = dict.fromkeys(("util_pct", "mem_peak_gib", "mem_total_gib", "mem_peak_pct"))
    if rows:
        return rows + [blank | {"index": None}] * (figures.devices - len(rows))
    return [
        blank | {"node": grant.node, "index": index, "model": grant.model}
        for grant in run.grants
        for index in grant.indexes or [None] * max(1, round(grant.gpus or 1))
    ]


def _measured(gpu: GpuUse, model: str | None) -> Row:
    peak, size = gpu.mem_peak_gib, gpu.mem_total_gib
    return {
        "node": gpu.node,
        "index": gpu.index,
        "model": gpu.model or model,
        "util_pct": gpu.util_pct,
        "mem_peak_gib": peak,
        "mem_total_gib": size,
        "mem_peak_pct": 100 * peak / size if peak is not None and size else None,
        "evidence": gpu.evidence.value,
    }


def _host_rows(run: Run, usage: Usage) -> list[Row]:
    return [
        {
            "node": host.node or fold_hosts(run.nodes),
            "cpus": host.cpus,
            "cpu_util_pct": _possible(100 * host.cpu_seconds / (host.cpus * run.elapsed_seconds))
            if host.cpu_seconds is not None and host.cpus and run.elapsed_seconds
            else None,
            "mem_peak_gib": host.mem_peak_gib,
            "mem_total_gib": host.mem_total_gib,
        }
        for host in usage.hosts
    ]


def _possible(percent: float | None) -> float | None:
    return percent if percent is not None and round(percent, 1) <= 100 else None


def _explain(site: Site, run: Run, usage: Usage, figures: Figures, *, several: bool) -> None:
    subject = "Some runs" if several else "This job"
    if run.gpus == 0:
        site.remarks.note(f"{subject} had no GPU.")
    elif usage.missing and figures.util_pct is None:
        lacking = "GPU utilisation" if figures.mem_peak_gib is not None else "GPU figures"
        site.remarks.note(f"No {lacking} for {subject.lower()}: {usage.missing}.")
        site.remarks.note(usage.remedy or "")
    elif figures.util_pct is None:
        site.remarks.note(
            f"No GPU utilisation was recorded for {subject.lower()}. That is usual on MIG "
            "instances; otherwise check the exporter with `gputally doctor`."
        )
    elif figures.util_devices < figures.devices:
        site.remarks.note(
            f"Utilisation was recorded for {figures.util_devices} of job {run.id}'s "
            f"{counted(figures.devices, 'GPU')}. Its mean is theirs alone."
        )
    if shares := sum(grant.shares or 0 for grant in run.grants):
        site.remarks.note(f"Job {run.id} holds part of a card: {counted(shares, 'share')}.")
