"""A card's readings other than utilisation and memory."""

from typing import Any

import pynvml

from gputally.model.readings import Reading
from gputally.sources.nvml.calls import ask

_MILLI = 1000
_CORRECTED = pynvml.NVML_MEMORY_ERROR_TYPE_CORRECTED
_UNCORRECTED = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
_RECOVERY_ACTION_FIELD = 230  # NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, which older bindings lack.

# The call, less its `nvmlDeviceGet`, and its arguments. Of two for one reading, the first that
# answers is taken.
_NUMBERS: list[tuple[Reading, str, tuple[int, ...]]] = [
    (Reading.TEMP_C, "TemperatureV", (pynvml.NVML_TEMPERATURE_GPU,)),
    (Reading.TEMP_C, "Temperature", (pynvml.NVML_TEMPERATURE_GPU,)),
    (Reading.TEMP_MARGIN_C, "MarginTemperature", ()),
    (
        Reading.TEMP_MAX_OPERATING_C,
        "TemperatureThreshold",
        (pynvml.NVML_TEMPERATURE_THRESHOLD_GPU_MAX,),
    ),
    (Reading.SM_CLOCK_MHZ, "ClockInfo", (pynvml.NVML_CLOCK_SM,)),
    (Reading.MEM_CLOCK_MHZ, "ClockInfo", (pynvml.NVML_CLOCK_MEM,)),
    (Reading.SM_CLOCK_MAX_MHZ, "MaxClockInfo", (pynvml.NVML_CLOCK_SM,)),
    (Reading.MEM_CLOCK_MAX_MHZ, "MaxClockInfo", (pynvml.NVML_CLOCK_MEM,)),
    (Reading.SLOWDOWN_REASONS, "CurrentClocksEventReasons", ()),
    (Reading.SLOWDOWN_REASONS, "CurrentClocksThrottleReasons", ()),
    (Reading.ECC_CORRECTED_TOTAL, "TotalEccErrors", (_CORRECTED, pynvml.NVML_VOLATILE_ECC)),
    (Reading.ECC_UNCORRECTED_TOTAL, "TotalEccErrors", (_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)),
    (Reading.PAGE_RETIREMENT_PENDING, "RetiredPagesPendingStatus", ()),
    (Reading.PCIE_REPLAYS_TOTAL, "PcieReplayCounter", ()),
    (Reading.PCIE_LINK_GEN, "CurrPcieLinkGeneration", ()),
    (Reading.PCIE_LINK_GEN_MAX, "MaxPcieLinkGeneration", ()),
    (Reading.PCIE_LINK_WIDTH, "CurrPcieLinkWidth", ()),
    (Reading.PCIE_LINK_WIDTH_MAX, "MaxPcieLinkWidth", ()),
]
_THOUSANDTHS = {
    Reading.POWER_WATTS: "PowerUsage",
    Reading.POWER_LIMIT_WATTS: "EnforcedPowerLimit",
    Reading.POWER_LIMIT_DEFAULT_WATTS: "PowerManagementDefaultLimit",
    Reading.ENERGY_JOULES_TOTAL: "TotalEnergyConsumption",
}
# Calls that return several values, and what the first of those are.
_LISTS = {
    "EncoderUtilization": (Reading.ENCODER_PCT,),
    "DecoderUtilization": (Reading.DECODER_PCT,),
    "EccMode": (Reading.ECC_MODE,),
    "MigMode": (Reading.MIG_MODE,),
    "RemappedRows": (
        Reading.ROWS_REMAPPED_CORRECTABLE_TOTAL,
        Reading.ROWS_REMAPPED_UNCORRECTABLE_TOTAL,
        Reading.ROW_REMAP_PENDING,
        Reading.ROW_REMAP_FAILED,
    ),
}
_RETIREMENT_CAUSES = {
    Reading.PAGES_RETIRED_CORRECTABLE_TOTAL: (
        pynvml.NVML_PAGE_RETIREMENT_CAUSE_MULTIPLE_SINGLE_BIT_ECC_ERRORS
    ),
    Reading.PAGES_RETIRED_UNCORRECTABLE_TOTAL: (
        pynvml.NVML_PAGE_RETIREMENT_CAUSE_DOUBLE_BIT_ECC_ERROR
    ),
}


def read_condition(handle: Any) -> dict[Reading, float]:
    found: dict[Reading, float] = {}
    for reading, call, arguments in _NUMBERS:
        if reading not in found and (value := _get(call, handle, *arguments)) is not None:
            found[reading] = value
    for reading, call in _THOUSANDTHS.items():
        if (value := _get(call, handle)) is not None:
            found[reading] = value / _MILLI
    for call, readings in _LISTS.items():
        found |= zip(readings, _get(call, handle) or (), strict=False)
    for reading, cause in _RETIREMENT_CAUSES.items():
        if (pages := _get("RetiredPages", handle, cause)) is not None:
            found[reading] = len(pages)
    for field in _get("FieldValues", handle, [_RECOVERY_ACTION_FIELD]) or ():
        if field.nvmlReturn == pynvml.NVML_SUCCESS:
            found[Reading.RECOVERY_ACTION] = field.value.uiVal
    return found


def _get(call: str, *arguments: Any) -> Any:
    return ask(f"DeviceGet{call}", *arguments)
