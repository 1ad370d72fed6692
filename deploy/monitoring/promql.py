"""dcgm-exporter's series as one series for each card, instance or holder, in base units.

The exporter repeats a card's readings for each MIG instance and each holder, and renamed most of
them in 4.9. Rules and dashboards both build on this, and the dashboards need no rule installed.
"""

CARD = "cluster, host, gpu, UUID, modelName"
INSTANCE = f"{CARD}, GPU_I_ID, GPU_I_PROFILE"
HOLDER = f"{INSTANCE}, holder, space"
MIB = 2**20

# The most that is plausible, which keeps DCGM's blanks out, then each name with its factor.
Reading = tuple[float, *tuple[tuple[str, float], ...]]
# DCGM 4.6 gives percentages under the name _RATIO.
BUSY: Reading = (
    1,
    ("DEV_GPU_UTIL", 0.01),
    ("DEV_GPU_UTIL_RATIO", 1),
    ("DEV_GPU_UTIL_RATIO", 0.01),
)
ENGINE: Reading = (2, ("PROF_GR_ENGINE_ACTIVE", 1), ("PROF_GR_ENGINE_UTIL_RATIO", 1))
SM: Reading = (2, ("PROF_SM_ACTIVE", 1), ("PROF_SM_UTIL_RATIO", 1))
TENSOR: Reading = (2, ("PROF_PIPE_TENSOR_ACTIVE", 1), ("PROF_TENSOR_UTIL_RATIO", 1))
USED: Reading = (1e13, ("DEV_FB_USED", MIB), ("DEV_FB_USED_BYTES", 1))
FREE: Reading = (1e13, ("DEV_FB_FREE", MIB), ("DEV_FB_FREE_BYTES", 1))
TOTAL: Reading = (1e13, ("DEV_FB_TOTAL", MIB), ("DEV_FB_CAPACITY_BYTES", 1))
POWER: Reading = (1e4, ("DEV_POWER_USAGE", 1), ("DEV_BOARD_POWER_WATTS", 1))
LIMIT: Reading = (1e4, ("DEV_ENFORCED_POWER_LIMIT", 1), ("DEV_BOARD_POWER_LIMIT_ENFORCED_WATTS", 1))
HEAT: Reading = (130, ("DEV_GPU_TEMP", 1), ("DEV_GPU_TEMP_CELSIUS", 1))
CLOCK: Reading = (1e10, ("DEV_SM_CLOCK", 1e6), ("DEV_SM_CLOCK_HERTZ", 1))
REASONS: Reading = (1e6, ("DEV_CLOCK_THROTTLE_REASONS", 1), ("DEV_CLOCKS_EVENT_REASONS", 1))
XID: Reading = (1e3, ("DEV_XID_ERRORS", 1), ("DEV_XID_ERROR", 1))
CORRECTED: Reading = (2e9, ("DEV_ECC_SBE_VOL_TOTAL", 1))
UNCORRECTED: Reading = (2e9, ("DEV_ECC_DBE_VOL_TOTAL", 1))
REMAP_FAILED: Reading = (1, ("DEV_ROW_REMAP_FAILURE", 1), ("DEV_ROW_REMAP_FAILED", 1))


def first_of(series: str, label: str, *sources: str) -> str:
    """Sets `label` to the first of `sources` that has a value, without any port."""
    quoted = ", ".join(f'"{source}"' for source in sources)
    joined = f'label_join({series}, "{label}", ";", {quoted})'
    return f'label_replace({joined}, "{label}", "$1", "{label}", ";*([^;:]*).*")'


def labelled(series: str, label: str) -> str:
    """Only the series that have the label."""
    return f"({series} unless on ({label}) vector(1))"


def constant(value: float, label: str, text: str) -> str:
    return f'label_replace(vector({value}), "{label}", "{text}", "", "")'


def on_host(series: str) -> str:
    return first_of(series, "host", "node", "Hostname", "hostname", "instance")


def raw(reading: Reading, *where: str) -> str:
    most, *names = reading
    matchers = ", ".join(filter(None, where))
    selector = f"{{{matchers}}}" if matchers else ""
    scaled = [f"DCGM_FI_{name}{selector}" + f" * {by:.10g}" * (by != 1) for name, by in names]
    return " or ".join(f"{each} <= {most:g}" for each in scaled)


def per_card(reading: Reading, *where: str) -> str:
    return f"max by ({CARD}) ({on_host(raw(reading, *where))})"


def per_instance(reading: Reading, *where: str) -> str:
    """A whole card is one instance. A sharer's own figure never exceeds the card's for long."""
    return f"max by ({INSTANCE}) ({on_host(raw(reading, *where))})"


def per_holder(reading: Reading, *where: str) -> str:
    series = first_of(on_host(raw(reading, *where)), "holder", "hpc_job", "exported_pod", "pod")
    series = first_of(series, "space", "exported_namespace", "namespace")
    # Prometheus labels a free card with the exporter's own pod.
    series = f'label_replace({series}, "holder", "", "holder", ".*dcgm-exporter.*")'
    return labelled(f"max by ({HOLDER}) ({series})", "holder")


def activity(reading: Reading, *where: str) -> str:
    """A card's own, or its instances' weighted by their compute slices."""
    instances = per_instance(reading, 'GPU_I_ID!=""', *where)
    sized = f'label_replace({instances}, "slices", "$1", "GPU_I_PROFILE", ".*?([1-7])g.*")'
    sizes = " or ".join(constant(size, "slices", str(size)) for size in (1, 2, 3, 4, 7))
    busy = f"sum by ({CARD}) ({sized} * on (slices) group_left () ({sizes}))"
    of = f'label_replace({busy}, "of", "7", "", "")'
    of = f'label_replace({of}, "of", "4", "modelName", ".*(A30|RTX.PRO.6000).*")'
    wholes = f"{constant(4, 'of', '4')} or {constant(7, 'of', '7')}"
    whole = per_card(reading, 'GPU_I_ID=""', *where)
    return f"({whole} or sum by ({CARD}) ({of} / on (of) group_left () ({wholes})))"


def utilisation(*where: str) -> str:
    return f"({per_card(BUSY, *where)} or {activity(ENGINE, *where)})"


def capacity(*where: str) -> str:
    """Of each instance. Without FB_TOTAL it lacks the driver's reserve."""
    used, free = per_instance(USED, *where), per_instance(FREE, *where)
    return f"({per_instance(TOTAL, *where)} or {used} + {free})"


def memory_used(*where: str) -> str:
    return f"sum by ({CARD}) ({per_instance(USED, *where)})"


def slowed(*where: str) -> str:
    """1 for the bits 0x8, 0x20, 0x40 and 0x80: heat or hardware. The power cap is normal."""
    mask = per_card(REASONS, *where)
    return f"(floor({mask} / 8) % 2 + floor({mask} / 32) % 8 > bool 0)"
