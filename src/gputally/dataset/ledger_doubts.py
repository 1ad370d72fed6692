"""When an hour without a run is not known to be free: nodes are unknown, or runs unseen."""

from collections.abc import Sequence
from functools import reduce

from gputally.model.capacity import CapacityInterval
from gputally.model.remarks import Remarks
from gputally.model.window import Window, joined, without


def gaps_in(asked: Window, known: Window, capacity: Sequence[CapacityInterval]) -> list[Window]:
    """The times whose runs may be missing. Give `capacity` for a scheduler without accounting.

    That forgets a run once it is deleted. So where every node is only assumed, nobody was watching.
    """
    assumed, seen = (
        joined(Window(each.start, each.end) for each in capacity if each.supply.assumed is flag)
        for flag in (True, False)
    )
    return joined([*without([asked], known), *reduce(without, seen, assumed)], asked)


def without_capacity(
    without_nodes: set[str | None],
    unseen: dict[str | None, str | None],
    as_given: set[str | None],
    remarks: Remarks,
) -> set[str | None]:
    """Says why for each. `unseen` has the reason that a cluster's runs may be missing, if any.

    Those `as_given` come from saved accounting, which counts as whole even if it is one person's.
    """
    for name in sorted(each or "the cluster" for each in without_nodes):
        remarks.note(f"The nodes of {name} are not known, so neither is its capacity.")
    for cluster, why in unseen.items():
        if why and cluster not in as_given:
            remarks.note(
                f"Only the runs that were seen on {cluster or 'the cluster'} are counted, so its "
                f"free hours are not known. {why}"
            )
        elif why and cluster not in without_nodes:
            remarks.note(f"Hours without a job in the input count as free. {why}")
    return without_nodes | ({cluster for cluster, why in unseen.items() if why} - as_given)
