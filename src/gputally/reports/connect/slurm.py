"""Opens Slurm: over saved replies, or live where its commands are found."""

from gputally.model.scheduler import Scheduler
from gputally.reports.site import Site


def connect(site: Site, clusters: tuple[str, ...]) -> Scheduler | None:
    from gputally.sources.slurm.commands import Commands
    from gputally.sources.slurm.fetch import LiveSlurm, SavedSlurm
    from gputally.sources.slurm.scheduler import Slurm

    settings = site.settings
    if replies := site.saved("slurm"):
        return Slurm(SavedSlurm(replies, clusters), clusters, site.remarks)
    commands = Commands(settings.slurm_path, settings.timeout)
    named = settings.scheduler == "slurm"
    if named or (not site.offline and (settings.slurm_path or commands.installed())):
        return Slurm(LiveSlurm(commands, clusters, site.remarks), clusters, site.remarks)
    return None
