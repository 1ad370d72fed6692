"""A run's lines, split among its nodes as its hours were."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import polars as pl
from msgspec.structs import replace

from gputally.model.facts import number_of
from gputally.model.ledger import Amounts, Line

_WEIGHTS = ("held", "used", "unused", "borrowed", "unsampled")
# The weight by which each other amount is split. All the rest follow `held`.
_FOLLOWS = {"hung": "used", "blocking": "unused", "blocked_jobs": "unused"} | {
    name: "unsampled" for name in Amounts._fields if name.startswith(("unsampled", "summary"))
}
_WEIGHT_OF = [
    _WEIGHTS.index(name if name in _WEIGHTS else _FOLLOWS.get(name, "held"))
    for name in Amounts._fields
]


def on_nodes(lines: Iterable[Line], hours: pl.DataFrame, edges: Sequence[float] = ()) -> list[Line]:
    """`hours` are rows of ClusterFacts.hours, by period if there are `edges`.

    A line whose run is not among them keeps no node.
    """
    starts = [edges[period] for period in hours["period"]] if edges else [None] * hours.height
    rows = hours.select("run", "model", "node", *(f"{name}_seconds" for name in _WEIGHTS))
    places = defaultdict(list)
    for start, (run, model, node, *weights) in zip(starts, rows.iter_rows(), strict=True):
        places[run, start].append((model, node, weights))
    split = []
    for line in lines:
        run = line.run and number_of(line.key.cluster, line.run)
        found = places.get((run, line.start if edges else None), [])
        # An untyped GPU may have been given its model at another time than its line was.
        found = [each for each in found if each[0] == line.key.model] or found
        totals = [sum(each) for each in zip(*(weights for _, _, weights in found), strict=True)]
        for _, node, weights in found:
            shares = [
                own / total if total > 0 else weights[0] / totals[0]
                for own, total in zip(weights, totals, strict=True)
            ]
            amounts = (each * shares[n] for each, n in zip(line.amounts, _WEIGHT_OF, strict=True))
            key = replace(line.key, node=node)
            split.append(replace(line, key=key, amounts=Amounts._make(amounts)))
        split += [] if found else [line]
    return split
