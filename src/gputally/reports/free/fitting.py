"""`free --fit`: where a request fits now, and how to ask for each place."""

from gputally.dataset.base import Dataset
from gputally.model.fleet import FitRequest, PastedRequest, Placement, Snapshot
from gputally.model.hostlist import fold_hosts
from gputally.model.report import Column, Kind, Row, Table
from gputally.model.units import counted, parse_gib, parse_seconds
from gputally.sources.schedulers import SYSTEMS, leading

NODES_NAMED = 6
_SYNONYMS = {"gpu": "gpus", "cpu": "cpus", "cores": "cpus", "memory": "mem"}


def parse_request(text: str) -> PastedRequest:
    """A scheduler's own form, or else ours. Raises ValueError with the remedy."""
    pasted = (system.read_request(text) for system in SYSTEMS.values())
    return next(filter(None, pasted), None) or PastedRequest(request=_parse_amounts(text))


def _parse_amounts(text: str) -> FitRequest:
    """Read `gpus=2,cpus=8,mem=64G,time=4h`."""
    given = {}
    text = f"gpus={text}" if text.strip().isdecimal() else text
    for item in filter(str.strip, text.lower().split(",")):
        key, equals, value = (part.strip() for part in item.partition("="))
        key = _SYNONYMS.get(key, key)
        if not equals or key not in ("gpus", "cpus", "mem", "time") or key in given:
            raise ValueError(
                f"{item!r} is not understood; write it like gpus=2,cpus=8,mem=64G,time=4h"
            )
        if key in ("gpus", "cpus") and not (value.isdecimal() and 0 < len(value.lstrip("0")) < 9):
            raise ValueError(f"{key} must be a whole number from 1 up, not {value!r}")
        given[key] = value
    return FitRequest(
        gpus=int(given.get("gpus", 1)),
        cpus=int(given["cpus"]) if "cpus" in given else None,
        mem_gib=parse_gib(given["mem"]) if "mem" in given else None,
        seconds=parse_seconds(given["time"]) if "time" in given else None,
    )


def fits_table(data: Dataset, fits: list[tuple[Snapshot, Placement]]) -> Table:
    ways: dict[tuple[str | None, str | None, str], Row] = {}
    for snapshot, placement in fits:
        ask = SYSTEMS[snapshot.system].how_to_ask(placement)
        pool = placement.pool
        row = ways.setdefault(
            (snapshot.cluster, pool.name if pool else None, ask),
            {
                "cluster": snapshot.cluster,
                "partition": pool and pool.name,
                "model": placement.stock.model,
                "nodes": [],
                "ask": ask,
                "caveat": pool and pool.caveat,
            },
        )
        row["nodes"].append(placement.node.name)
    rows = list(ways.values())
    noun = leading({snapshot.system for snapshot, _ in fits}).TRAITS.pool_noun
    for row in rows:
        more = len(row["nodes"]) - NODES_NAMED
        row["where"] = fold_hosts(row["nodes"][:NODES_NAMED])
        row["where"] += f" and {counted(more, 'more node')}" if more > 0 else ""
    if rows:
        data.remarks.note("Fitting is no promise of starting: others that wait may come first.")
    return Table(
        name="fits",
        title="How to ask",
        columns=[
            Column("cluster", shown=len({row["cluster"] for row in rows}) > 1),
            Column("partition", label=noun, optional=True),
            Column("model", optional=True),
            Column("nodes", shown=False),
            Column("where", Kind.PROSE, "Nodes"),
            Column("ask", Kind.PROSE, "Ask with", pasted=True),
            Column("caveat", Kind.PROSE, optional=True),
        ],
        rows=rows,
    )
