"""Which GPUs are free, who holds the rest, and what each workload really uses."""

from typing import TYPE_CHECKING

from gputally.model.errors import GputallyError, SourceError, UsageError

if TYPE_CHECKING:
    from gputally.api import (
        Result,
        alerts,
        audit,
        backtest,
        budgets,
        card,
        doctor,
        free,
        gpus,
        health,
        impact,
        inference,
        job,
        ledger,
        mig_plan,
        nodes,
        overview,
        reliability,
        rightsize,
        statement,
        store_status,
        waits,
        whatif,
        why,
        workloads,
    )

__version__ = "0.1.0"
__all__ = [
    "GputallyError",
    "Result",
    "SourceError",
    "UsageError",
    "__version__",
    "alerts",
    "audit",
    "backtest",
    "budgets",
    "card",
    "doctor",
    "free",
    "gpus",
    "health",
    "impact",
    "inference",
    "job",
    "ledger",
    "mig_plan",
    "nodes",
    "overview",
    "reliability",
    "rightsize",
    "statement",
    "store_status",
    "waits",
    "whatif",
    "why",
    "workloads",
]


def __getattr__(name: str) -> object:
    """The functions load Polars, which the command line must not pay for."""
    if name not in __all__:
        raise AttributeError(f"module 'gputally' has no attribute {name!r}")
    from importlib import import_module

    return getattr(import_module("gputally.api"), name)
