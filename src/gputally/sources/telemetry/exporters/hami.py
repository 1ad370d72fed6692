"""HAMi's monitor and scheduler, and Volcano's vGPU monitor, which uses HAMi's older names."""

from gputally.model.readings import Reading as R
from gputally.sources.telemetry.table import Exporter, Labels, Metric

# HAMi's "_ratio" series run from 0 to 100.
EXPORTER = Exporter(
    name="HAMi and Volcano vGPU",
    metrics={
        "HostCoreUtilization": Metric(R.UTIL_PCT),
        "hami_host_gpu_utilization_ratio": Metric(R.UTIL_PCT),
        "HostGPUMemoryUsage": Metric(R.MEM_USED_GIB, "bytes"),
        "hami_host_gpu_memory_used_bytes": Metric(R.MEM_USED_GIB, "bytes"),
        "Device_utilization_desc_of_container": Metric(R.UTIL_PCT, own=True),
        "hami_container_device_utilization_ratio": Metric(R.UTIL_PCT, own=True),
        "vGPU_device_memory_usage_in_bytes": Metric(R.MEM_USED_GIB, "bytes", own=True),
        "hami_vgpu_memory_used_bytes": Metric(R.MEM_USED_GIB, "bytes", own=True),
        "vGPU_device_memory_limit_in_bytes": Metric(R.MEM_TOTAL_GIB, "bytes", own=True),
        "hami_vgpu_memory_limit_bytes": Metric(R.MEM_TOTAL_GIB, "bytes", own=True),
        # The schedulers' series tell which node a card is on, which the monitors may not.
        "GPUDeviceMemoryLimit": Metric(None),
        "hami_gpu_memory_limit_bytes": Metric(None),
        "volcano_vgpu_device_memory_limit": Metric(None),
    },
    labels=Labels(
        uuid=("deviceuuid", "device_uuid", "devID"),
        index=("deviceidx", "device_index"),
        model=("devicetype", "device_type"),
    ),
    names_holders=False,
    ports=(9394,),
    job_words=("hami",),
    pod_words=("vgpu-monitor",),
)
