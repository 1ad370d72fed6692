"""Remedies, in the exporters' own words."""

from collections.abc import Collection, Mapping

from gputally.model.readings import Reading
from gputally.sources.telemetry.exporters import known_exporters
from gputally.sources.telemetry.exporters.dcgm import EXPORTER as DCGM

NODE_LABEL = (
    "Set NODE_NAME on dcgm-exporter, name the label that holds the node as telemetry.labels.node, "
    "or map the names under telemetry.node-names."
)
START_EXPORTER = (
    "On the node, see that the exporter runs (`systemctl status nvidia-dcgm-exporter`, or "
    "`kubectl get pods -A -o wide | grep dcgm`), read its log, and try `curl NODE:9400/metrics`."
)
ADD_TARGET = (
    "Add the exporters to prometheus.yml, as `- job_name: dcgm` with `static_configs: [{targets: "
    "['NODE:9400']}]`. On Kubernetes, enable dcgm-exporter's ServiceMonitor; on Huawei CCE, enable "
    "dcgm-exporter under Settings > Monitoring."
)
ADD_COUNTERS = "Add to dcgm-exporter's counters file (`-f`), and restart it:"
PROFILING = (
    "Profiling counters need an NVIDIA data-centre card from Volta on, and an exporter with the "
    "SYS_ADMIN capability."
)
OTHER_EXPORTER = "Turn them on in the exporter if it has them, or run dcgm-exporter beside it."
CGROUP_LABEL = (
    "The cgroup exporter has not found Slurm's cgroups: use a build that knows this cgroup "
    "version. If the label has another name, give it as telemetry.labels.job."
)

_NEW_NAME_ENDINGS = ("_CELSIUS", "_HERTZ", "_WATTS", "FB_USED_BYTES")


def may_be_gpu_exporter(target: Mapping[str, str], *, by_name: bool) -> bool:
    """From the labels of `up`. A job's name is weak evidence: `gpu-nodes` may scrape anything."""
    job = target.get("job", "").lower()
    ports = tuple(f":{port}" for each in known_exporters() for port in each.ports)
    every_word = ("gpu", *(word for each in known_exporters() for word in each.job_words))
    words = every_word if by_name else DCGM.job_words
    return target.get("instance", "").endswith(ports) or any(word in job for word in words)


def is_job_cgroup_metric(name: str) -> bool:
    return name.startswith("cgroup_")


def counter_lines(purposes: Mapping[Reading, str], present: Collection[str]) -> list[str]:
    """For dcgm-exporter's counters file, in the names of the site's release; none for others."""
    if present and not any(name in DCGM.metrics for name in present):
        return []
    renamed = any(name.endswith(_NEW_NAME_ENDINGS) for name in present)
    lines = []
    for reading, purpose in purposes.items():
        # The long-standing name comes first.
        names = [n for n, m in DCGM.metrics.items() if m.reading is reading and n[:5] == "DCGM_"]
        if reading is Reading.NVLINK_CRC_ERRORS_TOTAL:  # Its other names are new or redundant.
            names = [name for name in names if "FLIT" in name]
        name = names[min(1, len(names) - 1) if renamed else 0]
        kind = "counter" if reading.endswith("_total") else "gauge"
        lines.append(f"{name}, {kind}, {purpose}")
    return lines
