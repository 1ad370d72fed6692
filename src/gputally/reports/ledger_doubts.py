"""When an hour without a run is not known to be free: nodes are unknown, or runs unseen."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from gputally.model.errors import SourceError
from gputally.model.remarks import Remarks
from gputally.model.runs import Run
from gputally.model.scheduler import RunQuery
from gputally.model.window import Window

if TYPE_CHECKING:  # It loads Polars, which a ledger from a store can do without.
    from gputally.collect.sightings import Sighting

_PROBE_SECONDS = 60


def note_unknown_nodes(clusters: Iterable[str | None], remarks: Remarks) -> None:
    for name in sorted(each or "the cluster" for each in clusters):
        remarks.note(f"The nodes of {name} are not known, so neither is its capacity.")


def why_unseen(
    sighting: "Sighting", runs: Sequence[Run], now: float, remarks: Remarks
) -> str | None:
    """Why runs may be missing, as a sentence."""
    snapshot = sighting.snapshot
    blame = f"Cluster {sighting.name}:"
    if any(each.message.startswith(blame) for each in remarks.problems) and snapshot:
        return "Its history could not be read."
    if sighting.scheduler.system == "kubernetes":  # Its pods are its history too.
        stocks = (stock for node in snapshot.nodes for stock in node.stocks) if snapshot else ()
        hidden = any(stock.allocated is None for stock in stocks)
        return "Not all of its pods or claims can be listed." if hidden else None
    if len({run.owner for run in runs}) > 1:
        return None
    try:
        probe = Window(now - _PROBE_SECONDS, now)
        sighting.scheduler.history(RunQuery(window=probe, detailed=False, everybodys=True))
    except SourceError as error:
        return str(error)
    return None
