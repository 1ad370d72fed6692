"""Model servers' hourly facts over a window, live or stored."""

import math
from collections.abc import Sequence

import polars as pl

from gputally.model.remarks import Remarks
from gputally.model.serving import FACT_SCHEMA, ServerFeed
from gputally.model.units import SECONDS_PER_HOUR
from gputally.model.window import Window
from gputally.pipeline.serving import NOTHING_COUNTED, SLOT_SECONDS, combined, count
from gputally.store.servers import HOURS, SLOTS, ServerBlocks
from gputally.store.store import Cluster, Store


def live_server_hours(feed: ServerFeed, window: Window, remarks: Remarks) -> pl.DataFrame | None:
    hours, growing, counted = [], pl.DataFrame(schema=FACT_SCHEMA), NOTHING_COUNTED
    with remarks.tolerating("prometheus"):
        for samples in feed.server_samples(window):
            new, counted = count(samples, window, counted)
            slots = combined(pl.concat([growing, new]), SLOT_SECONDS)
            slots = slots.filter(pl.col("last_at") > window.start)
            # The next part may add to the latest five minutes.
            is_recent = pl.col("start") >= pl.col("start").max() - 2 * SLOT_SECONDS
            hours.append(combined(slots.filter(~is_recent), SECONDS_PER_HOUR))
            growing = slots.filter(is_recent)
    rows = pl.concat([*hours, growing])
    return combined(rows, SECONDS_PER_HOUR) if len(rows) else None


def stored_server_hours(
    store: Store, clusters: Sequence[Cluster], window: Window, remarks: Remarks
) -> pl.DataFrame | None:
    frames = [pl.DataFrame(schema=FACT_SCHEMA)]
    for cluster in clusters:
        with remarks.tolerating("store"):
            rows = _stored(ServerBlocks(store, cluster), window, cluster.state.first_at or 0)
            frames.append(rows.with_columns(cluster=pl.lit(cluster.name, pl.String)))
    rows = pl.concat(frames)
    return rows if len(rows) else None


def _stored(blocks: ServerBlocks, window: Window, collected_from: float) -> pl.DataFrame:
    """A row belongs to the window that has its middle, so adjoining windows add up."""
    middle = (pl.max_horizontal("start", "first_at", collected_from) + pl.col("last_at")) / 2
    inside = (middle > window.start) & (middle <= window.end)
    rows, cut = blocks.facts(HOURS, window), []
    for start in {math.floor(at / SECONDS_PER_HOUR) for at in (window.start, window.end)}:
        hour = Window(start * SECONDS_PER_HOUR, (start + 1) * SECONDS_PER_HOUR)
        if len(slots := blocks.facts(SLOTS, hour)):
            rows = rows.filter(pl.col("start") != hour.start)
            cut.append(combined(slots.filter(inside), SECONDS_PER_HOUR))
    return pl.concat([rows.filter(inside), *cut])
