"""AMD's device-metrics-exporter."""

from gputally.model.readings import Reading as R
from gputally.sources.telemetry.table import Exporter, Labels, Metric

_METRICS = {
    "gpu_gfx_activity": Metric(R.UTIL_PCT),
    "gpu_umc_activity": Metric(R.MEM_BUSY_PCT),
    # AMD documents these as MB. They are taken as MiB, which no real card has confirmed.
    "gpu_used_vram": Metric(R.MEM_USED_GIB, "mib"),
    "gpu_free_vram": Metric(R.MEM_FREE_GIB, "mib"),
    "gpu_total_vram": Metric(R.MEM_TOTAL_GIB, "mib"),
    "gpu_power_usage": Metric(R.POWER_WATTS),
    "gpu_package_power": Metric(R.POWER_WATTS),
    "gpu_energy_consumed": Metric(R.ENERGY_JOULES_TOTAL, "microjoules"),
    "gpu_edge_temperature": Metric(R.TEMP_C),
    "gpu_junction_temperature": Metric(R.TEMP_C),
    "gpu_memory_temperature": Metric(R.MEM_TEMP_C),
    "gpu_ecc_correct_total": Metric(R.ECC_CORRECTED_TOTAL),
    "gpu_ecc_uncorrect_total": Metric(R.ECC_UNCORRECTED_TOTAL),
    "pcie_replay_count": Metric(R.PCIE_REPLAYS_TOTAL),
    "gpu_health": Metric(R.HEALTH_STATUS, "one-is-healthy"),
}

EXPORTER = Exporter(
    name="AMD device-metrics-exporter",
    metrics=_METRICS,
    labels=Labels(uuid=("gpu_uuid",), index=("gpu_id",), model=("card_series", "card_model")),
    copies_pod_labels=True,
    prefix_setting="amd_prefix",
    pod_words=("metrics-exporter",),
)
