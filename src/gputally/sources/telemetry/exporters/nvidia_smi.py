"""nvidia_gpu_exporter, whose names follow the fields of nvidia-smi."""

from gputally.model.readings import Reading as R
from gputally.sources.telemetry.table import Exporter, Labels, Metric, prefixed

_MEMORY = {
    "memory_used_bytes": Metric(R.MEM_USED_GIB, "bytes"),
    "memory_free_bytes": Metric(R.MEM_FREE_GIB, "bytes"),
    "memory_reserved_bytes": Metric(R.MEM_RESERVED_GIB, "bytes"),
    "memory_total_bytes": Metric(R.MEM_TOTAL_GIB, "bytes"),
}

EXPORTER = Exporter(
    name="nvidia_gpu_exporter",
    metrics=prefixed(
        "nvidia_smi_",
        {
            "gpu_info": Metric(None),
            "mig_info": Metric(None),
            **_MEMORY,
            **prefixed("mig_", _MEMORY),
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
    ports=(9835,),
    job_words=("nvidia",),
    pod_words=("gpu-exporter",),
)
