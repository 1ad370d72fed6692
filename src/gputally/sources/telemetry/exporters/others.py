"""Every exporter but NVIDIA's own."""

from gputally.model.readings import Reading as R
from gputally.sources.telemetry.table import Exporter, Labels, Metric, prefixed

CCE = Exporter(
    name="Huawei CCE",
    metrics={
        "cce_gpu_utilization": Metric(R.UTIL_PCT),
        "cce_gpu_encoder_utilization": Metric(R.ENCODER_PCT),
        "cce_gpu_decoder_utilization": Metric(R.DECODER_PCT),
        "cce_gpu_utilization_process": Metric(R.UTIL_PCT, own=True),
        "cce_gpu_encoder_utilization_process": Metric(R.ENCODER_PCT, own=True),
        "cce_gpu_decoder_utilization_process": Metric(R.DECODER_PCT, own=True),
        "cce_gpu_memory_used": Metric(R.MEM_USED_GIB, "bytes"),
        "cce_gpu_memory_free": Metric(R.MEM_FREE_GIB, "bytes"),
        "cce_gpu_memory_total": Metric(R.MEM_TOTAL_GIB, "bytes"),
        "cce_gpu_clock": Metric(R.SM_CLOCK_MHZ),
        "cce_gpu_temperature": Metric(R.TEMP_C),
        # Unverified. Watts taken for milliwatts are too few to be believed, and so do no harm.
        "cce_gpu_power_usage": Metric(R.POWER_WATTS, "milliwatts"),
        "xgpu_core_percentage_used": Metric(R.UTIL_PCT, own=True),
        "xgpu_memory_used": Metric(R.MEM_USED_GIB, "bytes", own=True),
        "xgpu_memory_total": Metric(R.MEM_TOTAL_GIB, "bytes", own=True),
    },
    labels=Labels(index=("gpu_index", "gpu"), model=("modelName", "gpu_model")),
)

# HAMi's "_ratio" series run from 0 to 100. Volcano's vGPU monitor uses HAMi's older names.
HAMI = Exporter(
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
)

_JOBSTATS_ECC: dict[tuple[str, ...], R] = {
    ("corrected", "volatile"): R.ECC_CORRECTED_TOTAL,
    ("uncorrected", "volatile"): R.ECC_UNCORRECTED_TOTAL,
    ("corrected", "aggregate"): R.ECC_CORRECTED_LIFETIME_TOTAL,
    ("uncorrected", "aggregate"): R.ECC_UNCORRECTED_LIFETIME_TOTAL,
}

# Its "_percent" series run from 0 to 1.
JOBSTATS = Exporter(
    name="Jobstats GPU exporter",
    metrics=prefixed(
        "nvidia_gpu_",
        {
            "duty_cycle": Metric(R.UTIL_PCT),
            "graphics_util_percent": Metric(R.ENGINE_ACTIVE_PCT, "ratio"),
            "sm_util_percent": Metric(R.SM_ACTIVE_PCT, "ratio"),
            "sm_occupancy_percent": Metric(R.SM_OCCUPANCY_PCT, "ratio"),
            "any_tensor_util_percent": Metric(R.TENSOR_ACTIVE_PCT, "ratio"),
            "dram_bw_util_percent": Metric(R.DRAM_ACTIVE_PCT, "ratio"),
            "memory_used_bytes": Metric(R.MEM_USED_GIB, "bytes"),
            "memory_total_bytes": Metric(R.MEM_TOTAL_GIB, "bytes"),
            "power_usage_milliwatts": Metric(R.POWER_WATTS, "milliwatts"),
            "temperature_celsius": Metric(R.TEMP_C),
            "jobId": Metric(R.HELD, names_job=True),
            "clock_event_reason": Metric(R.SLOWDOWN_REASONS, detail_labels=("reason",)),
            "ecc_errors": Metric(None, detail_labels=("error", "counter"), variants=_JOBSTATS_ECC),
        },
    ),
    labels=Labels(index=("ordinal",), model=("name",)),
)

JOBSTATS_CGROUP = Exporter(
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

CADVISOR = Exporter(
    name="cAdvisor",
    metrics={
        "container_cpu_usage_seconds_total": Metric(
            R.CPU_SECONDS_TOTAL, detail_labels=("id", "cpu")
        ),
        "container_memory_working_set_bytes": Metric(R.HOST_MEM_USED_GIB, "bytes"),
    },
    about_hosts=True,
)

_SMI_MEMORY = {
    "memory_used_bytes": Metric(R.MEM_USED_GIB, "bytes"),
    "memory_free_bytes": Metric(R.MEM_FREE_GIB, "bytes"),
    "memory_reserved_bytes": Metric(R.MEM_RESERVED_GIB, "bytes"),
    "memory_total_bytes": Metric(R.MEM_TOTAL_GIB, "bytes"),
}

NVIDIA_SMI = Exporter(
    name="nvidia_gpu_exporter",
    metrics=prefixed(
        "nvidia_smi_",
        {
            "gpu_info": Metric(None),
            "mig_info": Metric(None),
            **_SMI_MEMORY,
            **prefixed("mig_", _SMI_MEMORY),
            "utilization_gpu_ratio": Metric(R.UTIL_PCT, "ratio"),
            "utilization_memory_ratio": Metric(R.MEM_BUSY_PCT, "ratio"),
            "utilization_encoder_ratio": Metric(R.ENCODER_PCT, "ratio"),
            "utilization_decoder_ratio": Metric(R.DECODER_PCT, "ratio"),
            "mig_graphics_activity_ratio": Metric(R.ENGINE_ACTIVE_PCT, "ratio"),
            "mig_sm_activity_ratio": Metric(R.SM_ACTIVE_PCT, "ratio"),
            "mig_sm_occupancy_ratio": Metric(R.SM_OCCUPANCY_PCT, "ratio"),
            "mig_tensor_activity_ratio": Metric(R.TENSOR_ACTIVE_PCT, "ratio"),
            "compute_app_used_memory_bytes": Metric(R.MEM_USED_GIB, "bytes", own=True),
            "compute_app_sm_utilization_ratio": Metric(R.UTIL_PCT, "ratio", own=True),
            "power_draw_watts": Metric(R.POWER_WATTS),
            "enforced_power_limit_watts": Metric(R.POWER_LIMIT_WATTS),
            "power_limit_watts": Metric(R.POWER_LIMIT_REQUESTED_WATTS),
            "power_default_limit_watts": Metric(R.POWER_LIMIT_DEFAULT_WATTS),
            "energy_joules_total": Metric(R.ENERGY_JOULES_TOTAL),
            "temperature_gpu": Metric(R.TEMP_C),
            "temperature_memory": Metric(R.MEM_TEMP_C),
            "temperature_gpu_tlimit": Metric(R.TEMP_MARGIN_C),
            "clocks_current_sm_clock_hz": Metric(R.SM_CLOCK_MHZ, "hertz"),
            "clocks_max_sm_clock_hz": Metric(R.SM_CLOCK_MAX_MHZ, "hertz"),
            "clocks_current_memory_clock_hz": Metric(R.MEM_CLOCK_MHZ, "hertz"),
            "clocks_max_memory_clock_hz": Metric(R.MEM_CLOCK_MAX_MHZ, "hertz"),
            "clocks_event_reasons_active": Metric(R.SLOWDOWN_REASONS),
            "clocks_throttle_reasons_active": Metric(R.SLOWDOWN_REASONS),
            "clocks_event_reasons_counters_sw_power_cap_seconds": Metric(
                R.POWER_SLOWDOWN_SECONDS_TOTAL
            ),
            "clocks_event_reasons_counters_sw_thermal_slowdown_seconds": Metric(
                R.THERMAL_SLOWDOWN_SECONDS_TOTAL
            ),
            "pcie_throughput_tx_bytes_per_second": Metric(R.PCIE_TX_BYTES_PER_SECOND),
            "pcie_throughput_rx_bytes_per_second": Metric(R.PCIE_RX_BYTES_PER_SECOND),
            "pcie_link_gen_current": Metric(R.PCIE_LINK_GEN),
            "pcie_link_gen_max": Metric(R.PCIE_LINK_GEN_MAX),
            "pcie_link_width_current": Metric(R.PCIE_LINK_WIDTH),
            "pcie_link_width_max": Metric(R.PCIE_LINK_WIDTH_MAX),
            "xid_errors_total": Metric(R.XID_EVENTS_TOTAL, detail_labels=("xid",)),
            "ecc_errors_corrected_volatile_total": Metric(R.ECC_CORRECTED_TOTAL),
            "ecc_errors_uncorrected_volatile_total": Metric(R.ECC_UNCORRECTED_TOTAL),
            "ecc_errors_corrected_aggregate_total": Metric(R.ECC_CORRECTED_LIFETIME_TOTAL),
            "ecc_errors_uncorrected_aggregate_total": Metric(R.ECC_UNCORRECTED_LIFETIME_TOTAL),
            "ecc_errors_uncorrected_aggregate_sram_threshold_exceeded": Metric(
                R.SRAM_THRESHOLD_EXCEEDED
            ),
            "remapped_rows_correctable": Metric(R.ROWS_REMAPPED_CORRECTABLE_TOTAL),
            "remapped_rows_uncorrectable": Metric(R.ROWS_REMAPPED_UNCORRECTABLE_TOTAL),
            "remapped_rows_pending": Metric(R.ROW_REMAP_PENDING),
            "remapped_rows_failure": Metric(R.ROW_REMAP_FAILED),
            "retired_pages_single_bit_ecc_count": Metric(R.PAGES_RETIRED_CORRECTABLE_TOTAL),
            "retired_pages_double_bit_count": Metric(R.PAGES_RETIRED_UNCORRECTABLE_TOTAL),
            "retired_pages_pending": Metric(R.PAGE_RETIREMENT_PENDING),
            "gpu_recovery_action": Metric(R.RECOVERY_ACTION),
            "ecc_mode_current": Metric(R.ECC_MODE),
            "mig_mode_current": Metric(R.MIG_MODE),
        },
    ),
    labels=Labels(index=("index",), model=("name",)),
    names_holders=False,
)

_AMD = {
    "gpu_gfx_activity": Metric(R.UTIL_PCT),
    "gpu_umc_activity": Metric(R.MEM_BUSY_PCT),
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


def amd(prefix: str) -> Exporter:
    return Exporter(
        name="AMD device-metrics-exporter",
        metrics=_AMD | prefixed(prefix, _AMD),
        labels=Labels(uuid=("gpu_uuid",), index=("gpu_id",), model=("card_model",)),
    )
