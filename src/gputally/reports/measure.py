"""What runs did with their GPUs, from the best evidence at hand."""

from collections.abc import Sequence

from gputally.model.runs import Run
from gputally.model.usage import Usage
from gputally.model.window import Window
from gputally.reports.connect.telemetry import connect
from gputally.reports.site import Site


def measure(
    site: Site,
    runs: Sequence[Run],
    *,
    thorough: bool = False,
    window: Window | None = None,
    hosts: bool = True,
    finer: bool = True,
    series_window: Window | None = None,
) -> list[Usage]:
    """One Usage for each run, in their order, from one pass over the telemetry.

    Telemetry is not read for a run whose stored summary is complete, unless `thorough` is set or
    `window` cuts the run. Without `hosts`, CPUs and host memory are not read; without `finer`,
    GpuUse.finer is left empty.
    """
    stored = stored_usage(site, runs, thorough=thorough)
    telemetry = site.source(connect)
    if telemetry is None:
        return stored
    from gputally.reports.measure_telemetry import Wish, with_telemetry

    wish = Wish(
        thorough=thorough, window=window, hosts=hosts, finer=finer, series_window=series_window
    )
    return with_telemetry(site, telemetry, runs, stored, wish)


def stored_usage(site: Site, runs: Sequence[Run], *, thorough: bool = False) -> list[Usage]:
    if site.settings.use_external_db and not site.stored:
        from gputally.reports.connect.jobstats import add_external_summaries

        add_external_summaries(site, runs)
    stored = {}
    for system in {run.system for run in runs}:
        own = [run for run in runs if run.system == system]
        stored[system] = iter(site.scheduler(system).stored_usage(own, thorough=thorough))
    return [next(stored[run.system]) for run in runs]
