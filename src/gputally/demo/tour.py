"""The commands that `demo --no-serve` runs."""

from gputally.demo import stories
from gputally.demo.fleet import Fleet


def tour(fleet: Fleet) -> list[str]:
    oversized = fleet.planted[stories.OVERSIZED].slurm_id
    return [
        "free",
        f"job {oversized}",
        f"rightsize {oversized}",
        "alerts",
        "health --since 2d",
        "ledger --by pool --table ledger",
    ]
