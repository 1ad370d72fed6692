"""Intel's XPU Manager: `xpum_*` in 1.x, and OpenTelemetry's `hw_*` from 2.0."""

from gputally.model.readings import Reading as R
from gputally.sources.telemetry.table import Exporter, Labels, Metric

# Its figure for the whole GPU can be missing, or be a mean over engines that mostly rest. So every
# engine and group counts as utilisation, and the busiest stands. Its help says %, wrongly.
_ENGINE = Metric(R.UTIL_PCT, "ratio")


def _device_memory(reading: R) -> Metric:
    """An integrated GPU reports the host's memory, as `system`."""
    return Metric(
        None, "bytes", detail_labels=("hw_memory_location",), variants={("device",): reading}
    )


_VERSION_1 = {
    "xpum_engine_ratio": _ENGINE,
    "xpum_engine_group_ratio": _ENGINE,
    "xpum_memory_bandwidth_ratio": Metric(R.DRAM_ACTIVE_PCT, "ratio"),
    "xpum_memory_used_bytes": Metric(R.MEM_USED_GIB, "bytes"),
    "xpum_power_watts": Metric(R.POWER_WATTS),
    "xpum_energy_joules_total": Metric(R.ENERGY_JOULES_TOTAL),
    "xpum_temperature_celsius": Metric(
        None, detail_labels=("location",), variants={("gpu",): R.TEMP_C, ("mem",): R.MEM_TEMP_C}
    ),
    "xpum_frequency_mhz": Metric(
        None, detail_labels=("location", "type"), variants={("gpu", "actual"): R.SM_CLOCK_MHZ}
    ),
}

_VERSION_2 = {
    "hw_gpu_info": Metric(None),
    "hw_gpu_utilization_ratio": _ENGINE,
    "hw_memory_bandwidth_utilization_ratio": Metric(R.DRAM_ACTIVE_PCT, "ratio"),
    "hw_memory_usage_bytes": _device_memory(R.MEM_USED_GIB),
    "hw_memory_size_bytes": _device_memory(R.MEM_TOTAL_GIB),
    # Its sensors contain one another (card, package), so the highest is the card's.
    "hw_power_watts": Metric(R.POWER_WATTS),
    "hw_energy_joules_total": Metric(R.ENERGY_JOULES_TOTAL),
    "hw_temperature_celsius": Metric(
        None,
        detail_labels=("hw_sensor_location", "statistic"),
        variants={("gpu", "max"): R.TEMP_C, ("memory", "max"): R.MEM_TEMP_C},
    ),
    "hw_frequency_hertz": Metric(
        None,
        "hertz",
        detail_labels=("hw_frequency_domain", "aggregation"),
        variants={("gpu", "avg"): R.SM_CLOCK_MHZ},
    ),
}

EXPORTER = Exporter(
    name="Intel XPU Manager",
    metrics=_VERSION_1 | _VERSION_2,
    labels=Labels(
        # Its own UUID can be made of the model and the PCI address, and so repeat on every node.
        uuid=("pci_bdf",),
        bus_id=("pci_bdf",),
        index=(),  # dev_file counts the display adapter too, which no scheduler does.
        model=("dev_name", "hw_model"),
        tile=("sub_dev", "com_intel_subdevice_id"),
        pod=("kube_pod",),
        namespace=("kube_namespace",),
        container=("kube_container",),
    ),
    ids_repeat=True,
    omits_last_newline=True,
    ports=(29999,),
    job_words=("xpum",),
    pod_words=("xpumanager", "xpumd"),
)
