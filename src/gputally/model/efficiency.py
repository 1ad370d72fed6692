"""What limits a run, and what it could gain, from the means of its readings.

The thresholds follow DCGM's guidance and KempnerPulse's classes: docs/reference/efficiency.md.
"""

import polars as pl
from msgspec import Struct

from gputally.model.readings import Reading
from gputally.model.report import Row

TARGET_FLOP_PCT = 40  # What well-tuned large training reaches.
_GB = 1e9
_SHORTEST_HOURS = 5 / 60  # On each GPU. A few samples show a phase, and not the run.


class Limit(Struct, frozen=True):
    sign: str
    remedy: str


LIMITS = {
    "compute": Limit(
        "The arithmetic units are kept busy.",
        "Only less arithmetic, lower precision where the code allows it, or a faster card helps.",
    ),
    "memory": Limit(
        "The card's memory moves data near its top speed.",
        "Fuse kernels, use larger batches or smaller number formats, or take a card with more "
        "bandwidth.",
    ),
    "input": Limit(
        "Data comes from the host while the card has little to do.",
        "Use more loader workers and CPUs, prefetch into pinned memory, and keep data on a local "
        "disk.",
    ),
    "communication": Limit(
        "The cards exchange much data and compute little.",
        "Overlap collectives with compute, give each card more work per step, or use fewer cards.",
    ),
    "too small": Limit(
        "Kernels are running, on a small part of the card.",
        "Use larger batches, run several tasks on one card, or take a MIG instance or a smaller "
        "card.",
    ),
}
# Each figure's name in a sentence, and its unit.
_EVIDENCE = {
    "util_pct": ("busy", "%"),
    Reading.SM_ACTIVE_PCT: ("SM", "%"),
    Reading.TENSOR_ACTIVE_PCT: ("tensor", "%"),
    Reading.FP64_ACTIVE_PCT: ("FP64", "%"),
    Reading.DRAM_ACTIVE_PCT: ("DRAM", "%"),
    Reading.PCIE_RX_BYTES_PER_SECOND: ("PCIe in", " GB/s"),
    Reading.PCIE_TX_BYTES_PER_SECOND: ("PCIe out", " GB/s"),
    Reading.NVLINK_RX_BYTES_PER_SECOND: ("NVLink in", " GB/s"),
    Reading.NVLINK_BYTES_PER_SECOND: ("NVLink", " GB/s"),
}
_busy = pl.col("util_pct")
_sm = pl.col(Reading.SM_ACTIVE_PCT.value)
_tensor = pl.col(Reading.TENSOR_ACTIVE_PCT.value)
_fp64 = pl.col(Reading.FP64_ACTIVE_PCT.value)
_dram = pl.col(Reading.DRAM_ACTIVE_PCT.value)
_pcie_in = pl.col(Reading.PCIE_RX_BYTES_PER_SECOND.value)
_pcie_out = pl.col(Reading.PCIE_TX_BYTES_PER_SECOND.value)
_nvlink_in = pl.col(Reading.NVLINK_RX_BYTES_PER_SECOND.value)
_nvlink_both = pl.col(Reading.NVLINK_BYTES_PER_SECOND.value)


def activity() -> pl.Expr:
    """Over rows of runs or workloads. The first test that is true decides, and null is not true."""
    pipes = pl.max_horizontal(_tensor, _fp64)
    nvlink = pl.coalesce(_nvlink_in, _nvlink_both / 2)
    several = pl.col("devices") > 1
    running = _busy >= 60
    # Without SM activity, code that has no use for tensor cores cannot be told from a slack run.
    slack = pl.coalesce(_sm < 70, _tensor.is_between(1, 15)) & (pipes.fill_null(0) < 30)
    slack &= _dram < 50
    # A collective sends as much as it receives, also over PCIe to a network card.
    exchanging = (nvlink >= 10 * _GB) | (several & (_pcie_in >= _GB) & (2 * _pcie_out > _pcie_in))
    loading = (_pcie_in >= _GB) & (~several | (2 * _pcie_out <= _pcie_in))
    # Cards that wait for one another look small too, so their links must be seen to be quiet.
    alone = ~several | pl.coalesce(_pcie_in < _GB, nvlink.is_not_null())
    measured_hours = pl.col("held_hours") - pl.col("unmeasured_hours")
    too_short = measured_hours < _SHORTEST_HOURS * pl.col("gpus")
    # Idle cards or idle hours among busy ones lower the means, and say nothing of the kernels.
    uneven = pl.col("util_p95_pct") - _busy > 35
    tests = [
        (None, (_busy.fill_null(0) < 5) | too_short | (pl.col("figures_of") == "card")),
        (None, pl.col("hung_hours") > measured_hours / 10),  # Its means are partly the hang's.
        ("memory", (_dram >= 50) & (_dram > pipes.fill_null(0))),
        ("compute", pipes >= 50),
        (None, uneven),
        ("input", ~running & (_dram < 50) & (_pcie_in >= _GB / 10)),
        ("too small", ~running & ~several & (_sm < 0.4 * _busy) & (_dram < 0.3 * _busy)),
        (None, ~running),
        ("communication", slack & exchanging),
        ("input", slack & loading & (_sm.fill_null(0) < 40)),
        ("too small", slack & alone & (_sm < 40) & (_dram < 30)),
        ("compute", (_dram < 50) & ((_sm >= 70) | (pipes >= 30))),
    ]
    word = pl.lit(None, pl.String)
    for name, test in reversed(tests):
        word = pl.when(test).then(pl.lit(name, pl.String)).otherwise(word)
    return word.alias("activity")


def evidence(row: Row) -> str:
    """`busy 98%, SM 21%, PCIe in 4.0 GB/s`: the readings that it has."""
    return ", ".join(
        f"{label} {value:.0f}%" if unit == "%" else f"{label} {value / _GB:,.1f}{unit}"
        for name, (label, unit) in _EVIDENCE.items()
        if (value := row[name]) is not None
    )


def gain_hours() -> pl.Expr:
    """The card-hours that the same arithmetic would spare at the target. Null where none is due."""
    # A few tensor instructions among other arithmetic do not make it tensor code.
    least = pl.max_horizontal(1, pl.coalesce(_sm, _busy) / 10)
    could = (_tensor >= least) & (_tensor > _fp64.fill_null(0))
    # Over its busy time alone, so that a server with quiet hours counts as limited by memory too.
    could &= ~((2 * _dram >= _busy) & (_dram > _tensor)).fill_null(False)
    spared = pl.col("flop_hours") * (1 - pl.col("flop_pct") / TARGET_FLOP_PCT).clip(0)
    return pl.when(could).then(spared.round(6)).alias("gain_hours")
