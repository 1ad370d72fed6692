from typing import Annotated

from gputally.dataset.base import Dataset
from gputally.model.report import Report
from gputally.model.runs import Sharing
from gputally.reports.request import Names, Option, Owners, Request

_SHARINGS = tuple(each.value for each in Sharing)


class WorkloadsRequest(Request, frozen=True):
    """What each workload asks for and uses: now, or in a window.

    \b
    gputally workloads --sort util_pct
    gputally workloads --since 7d --group ml --containers
    """

    watchable = True

    group: Annotated[
        Names,
        Option("Only this namespace or Slurm account.", "GROUP", short="n", alias="namespace"),
    ] = ()
    owner: Owners = ()
    pool: Annotated[
        Names, Option("Only in this node group or partition.", "POOL", short="p", alias="partition")
    ] = ()
    model: Annotated[Names, Option("Only on this model: a100, 1g.10gb, mig.", "M")] = ()
    sharing: Annotated[
        Names,
        Option(f"Only this way of sharing: {', '.join(_SHARINGS)}.", "TYPE", choices=_SHARINGS),
    ] = ()
    scheduled_by: Annotated[
        Names, Option("Only what this scheduler placed, as its column names it.", "NAME")
    ] = ()
    containers: Annotated[bool, Option("A row for each container or job.")] = False

    @property
    def narrows(self) -> bool:
        filters = self.group, self.owner, self.pool, self.model, self.sharing, self.scheduled_by
        return any(filters)

    def answer(self, data: Dataset) -> Report:
        from gputally.reports.workloads.report import workloads_report

        return workloads_report(data, self)
