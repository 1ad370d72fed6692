"""The cgroup exporter that Jobstats uses: each job's CPUs and host memory."""

from gputally.model.readings import Reading as R
from gputally.sources.telemetry.table import Exporter, Metric

EXPORTER = Exporter(
    name="Jobstats cgroup exporter",
    metrics={
        "cgroup_cpu_total_seconds": Metric(R.CPU_SECONDS_TOTAL),
        "cgroup_cpus": Metric(R.CPUS_ALLOWED),
        "cgroup_memory_rss_bytes": Metric(R.HOST_MEM_USED_GIB, "bytes"),
        "cgroup_memory_shmem_bytes": Metric(R.HOST_MEM_SHARED_GIB, "bytes"),
        "cgroup_memory_total_bytes": Metric(R.HOST_MEM_ALLOWED_GIB, "bytes"),
    },
    about_hosts=True,
)
