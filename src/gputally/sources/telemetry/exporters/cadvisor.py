"""The kubelet's cAdvisor: each container's CPUs and host memory."""

from gputally.model.readings import Reading as R
from gputally.sources.telemetry.table import Exporter, Metric

EXPORTER = Exporter(
    name="cAdvisor",
    metrics={
        "container_cpu_usage_seconds_total": Metric(
            R.CPU_SECONDS_TOTAL, detail_labels=("id", "cpu")
        ),
        "container_memory_working_set_bytes": Metric(R.HOST_MEM_USED_GIB, "bytes"),
    },
    about_hosts=True,
)
