"""Opens Slurm: over saved replies, or live where its commands are found."""

from gputally.model.scheduler import Scheduler
from gputally.reports.site import Site
from gputally.sources.slurm.commands import Commands
from gputally.sources.slurm.fetch import Fetcher, LiveSlurm, SavedSlurm
from gputally.sources.slurm.scheduler import Slurm


def connect(site: Site, clusters: tuple[str, ...]) -> Scheduler | None:
    settings = site.settings
    wanted = site.saved("slurm") or settings.scheduler == "slurm"
    if wanted or (not site.offline and (settings.slurm_path or _commands(site).installed())):
        return Slurm(fetcher_of(site, clusters), clusters, site.remarks)
    return None


def fetcher_of(site: Site, clusters: tuple[str, ...]) -> Fetcher:
    if site.saved("slurm") or (site.offline and site.settings.scheduler != "slurm"):
        return SavedSlurm(site.saved("slurm"), clusters)
    return LiveSlurm(_commands(site), clusters, site.remarks)


def _commands(site: Site) -> Commands:
    return Commands(site.settings.slurm_path, site.settings.timeout)
