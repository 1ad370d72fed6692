"""The commands that `demo --no-serve` runs."""

from gputally.demo import stories
from gputally.demo.fleet import Fleet


def tour(fleet: Fleet) -> list[str]:
    oversized = fleet.planted[stories.OVERSIZED].slurm_id
    return ["free", f"job {oversized}", "alerts", "health", "ledger", f"rightsize {oversized}"]
