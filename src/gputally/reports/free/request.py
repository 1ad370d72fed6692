from typing import Annotated

from gputally.dataset.base import Dataset
from gputally.model.errors import UsageError
from gputally.model.quotas import Requester
from gputally.model.report import Report
from gputally.reports.request import Names, NodeLists, Option, Request, hosts_in, names_in


class FreeRequest(Request, frozen=True):
    """Which GPUs are free, and who holds the rest.

    \b
    gputally free -p gpu --model a100
    gputally free --fit gpus=2,cpus=8,mem=64G
    gputally free --fit '--gres=gpu:a100:2 -c 8 --mem=64G -t 4:00:00'
    """

    watchable = True

    partition: Annotated[
        Names, Option("Only these partitions or node groups.", "POOL", short="p", alias="pool")
    ] = ()
    nodelist: NodeLists = ()
    model: Annotated[Names, Option("Only this model: a100, 1g.10gb, mig.", "M")] = ()
    fit: Annotated[
        str | None,
        Option("Where gpus=2,cpus=8,mem=64G,time=4h fits, or when it should.", "REQUEST"),
    ] = None
    all: Annotated[bool, Option("List every node, with its holders.", short="a")] = False
    quotas: Annotated[bool, Option("Show quota against use, for all that have one.")] = False
    check: Annotated[
        bool, Option("Read the config's telemetry too, and offer no card that has a fault.")
    ] = False
    # Over HTTP these would tell of other people's limits.
    group: Annotated[
        str | None,
        Option(
            "Ask in this account or namespace, and list its quotas.",
            "GROUP",
            short="n",
            alias="namespace",
            served=False,
        ),
    ] = None
    qos: Annotated[
        str | None, Option("Ask with this QOS, and list its limits.", "QOS", served=False)
    ] = None

    def answer(self, data: Dataset) -> Report:
        from gputally.reports.free.choice import FreeFilter
        from gputally.reports.free.fitting import parse_request
        from gputally.reports.free.report import free_report

        try:
            wanted = None if self.fit is None else parse_request(self.fit)
        except ValueError as error:
            raise UsageError(f"--fit: {error}.") from None
        if wanted and wanted.unheeded:
            data.remarks.note(f"This leaves aside the request's {', '.join(wanted.unheeded)}.")
        # Options overrule the pasted text, as a command line does a job's script.
        choice = FreeFilter(
            pools=names_in(self.partition) or (wanted.pools if wanted else ()),
            nodes=frozenset(hosts_in(self.nodelist) or (wanted.nodes if wanted else ())),
            models=names_in(self.model) or (wanted.models if wanted else ()),
            request=wanted.request if wanted else None,
            requester=Requester(group=self.group, qos=self.qos),
            quotas=self.quotas or data.settings.table == "quotas",
            check=self.check,
            every_node=self.all or data.settings.table == "nodes",
        )
        return free_report(data, choice)
