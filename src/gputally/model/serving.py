"""What model servers say of their own work, in no engine's words. Null is unknown."""

from collections.abc import Iterator
from typing import Protocol

import polars as pl
from msgspec import Struct

from gputally.model.window import Window

# Each engine's table maps its metrics to these.
COUNTERS = (
    *("requests", "input_tokens", "output_tokens"),
    *("first_token_seconds", "first_tokens"),  # The sum and the count of a histogram.
    "received_tokens",  # Input whose cache another server had computed.
)
GAUGES = ("cache_pct", "running", "waiting")
POD, JOB, ADDRESS = "pod", "job", "address"
PREFILL, DECODE = "prefill", "decode"
RAY_CLUSTER = "ray.io/cluster"  # KubeRay's label. The head's pod is CLUSTER-head[-SUFFIX].

HOLDER = ("cluster", "kind", "holder")  # `kind` is POD, JOB or ADDRESS. `cluster` is only a label.
DESCRIPTION = ("engine", "model", "role")
SERIES_SCHEMA: dict[str, pl.DataType] = {
    **dict.fromkeys((*HOLDER, *DESCRIPTION, "quantity"), pl.String()),
    "key": pl.Int64(),  # Equal for copies of one counter or gauge, such as its old and new name.
    "copy": pl.Int64(),  # Tells those copies apart.
    "endpoint": pl.Int64(),  # Equal for all that one scrape gives.
    "shows_work": pl.Boolean(),  # While it is there and nothing grows, no request came.
}
# A row is a holder and five minutes or an hour, from `start`.
FACT_SCHEMA: dict[str, pl.DataType] = {
    **dict.fromkeys((*HOLDER, *DESCRIPTION), pl.String()),
    **dict.fromkeys(("start", "first_at", "last_at"), pl.Float64()),  # The last two: its samples'.
    "seconds": pl.Float64(),  # The time in which a request would have been seen.
    **dict.fromkeys(COUNTERS, pl.Float64()),  # How much each grew.
    # What they stood at when first seen, at `opened_at`. That counts only if the run was new.
    **dict.fromkeys((*(f"{name}_opening" for name in COUNTERS), "opened_at"), pl.Float64()),
    # The peak is the highest five-minute mean.
    **{f"{name}_{part}": pl.Float64() for name in GAUGES for part in ("sum", "count", "peak")},
    "most_running": pl.Float64(),  # In any one sample.
}
# For a run: its server's id, and the measured time since any replica of that had a request.
PAUSE_SCHEMA: dict[str, pl.DataType] = {
    **dict.fromkeys(("cluster", "id", "server"), pl.String()),
    "idle_seconds": pl.Float64(),
}


class ServerSamples(Struct):
    series: pl.DataFrame  # SERIES_SCHEMA.
    frame: pl.DataFrame  # `series` (a place in the above), `time` and `value`.


class ServerFeed(Protocol):
    def server_samples(self, window: Window, *, whole: bool = False) -> Iterator[ServerSamples]:
        """Oldest first, in parts unless `whole`. Some may lie just outside the window.

        It raises SourceError at the first part that cannot be read.
        """


def known_sum(name: str) -> pl.Expr:
    return pl.when(pl.col(name).count() > 0).then(pl.col(name).sum())
