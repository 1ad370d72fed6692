"""What runs did with their GPUs, from the best evidence at hand."""

from collections.abc import Sequence

from gputally.model.runs import Run
from gputally.model.usage import Usage
from gputally.reports.site import Site


def measure(site: Site, runs: Sequence[Run], *, thorough: bool = False) -> list[Usage]:
    """One Usage for each run, in their order."""
    stored = {}
    for system in {run.system for run in runs}:
        own = [run for run in runs if run.system == system]
        stored[system] = iter(site.scheduler(system).stored_usage(own, thorough=thorough))
    return [next(stored[run.system]) for run in runs]
