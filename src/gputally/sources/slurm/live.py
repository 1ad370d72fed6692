"""Which commands answer which question."""

import grp
import os
import pwd
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from itertools import pairwise, zip_longest
from pathlib import Path

from msgspec.structs import replace

from gputally.model.errors import SourceError
from gputally.model.remarks import Remarks
from gputally.model.scheduler import Reply, RunQuery
from gputally.model.units import SECONDS_PER_HOUR
from gputally.model.window import Window, iso_utc
from gputally.sources.slurm.commands import (
    CONFIG_FILES,
    HISTORY_TIMEOUT_SECONDS,
    Commands,
    RefusedError,
)
from gputally.sources.slurm.fetch import SavedSlurm, is_sliced
from gputally.sources.slurm.show import config_value
from gputally.sources.slurm.tabular import whole_records

# Neither list may start or end with free text: see tabular.py.
_QUEUE_FIELDS = (
    "JobID,JobArrayID,Cluster,UserName,Account,Partition,QOS,State,Reason,NodeList,NumTasks,"
    "SubmitTime,EligibleTime,StartTime,EndTime,TimeUsed,TimeLimit,RestartCnt,tres-alloc,"
    "tres-per-job,tres-per-node,tres-per-task,GroupName,Reservation,PriorityLong,Comment,Name,"
    "NumNodes"
)
_HISTORY_FIELDS = (
    "JobIDRaw,JobID,Cluster,User,Partition,QOS,State,Start,End,NodeList,AllocTRES,AdminComment"
)
_DETAIL_FIELDS = ",Account,Submit,Eligible,TimelimitRaw,ReqTRES,Reason,Comment,JobName"
_STEP_FIELDS = ",NTasks,TotalCPU,TRESUsageInMax,TRESUsageInTot"
# An older sacct refuses them. The SLUID matters once cgroups are named by it.
_NEWER_FIELDS = {
    "FailedNode": "23.02",
    "Restarts": "24.11",
    "SLUID": "26.05",
    "OriginalSLUID": "26.05",
}
# No free text: a reason can hold anything, and may name people.
EVENT_FIELDS = "NodeName,TimeStart,TimeEnd,State,ClusterNodes"
_SLICES = 4

Call = Callable[[], Reply]


class LiveSlurm:
    live = True
    has_whole_history = True

    def __init__(self, commands: Commands, clusters: tuple[str, ...], remarks: Remarks) -> None:
        self._commands = commands
        self._clusters = clusters
        self._remarks = remarks

    @property
    def folder(self) -> str | None:
        """Of Slurm's commands."""
        return self._commands.folder

    def clusters(self) -> list[str | None]:
        """None is the local cluster."""
        if "all" in self._clusters:
            listed = self._commands.run(["sacctmgr", "-nP", "show", "cluster", "format=Cluster"])
            return [*listed.split()]
        return [*self._clusters] or [None]

    def snapshot(self, cluster: str | None, *, check_access: bool) -> list[Reply]:
        """Five commands at once. Only the nodes are indispensable."""
        calls: list[Call] = [
            lambda: self._show("nodes", cluster, "-d", "show", "node"),
            lambda: self._queue(cluster),
            lambda: self._show("details", cluster, "-d", "show", "job"),
            lambda: self._show("partitions", cluster, "-o", "show", "partition"),
            lambda: self._show("reservations", cluster, "-o", "show", "reservation"),
            lambda: self._viewer(cluster, check_access),
        ]
        return self._at_once(calls)

    def queued_job(self, cluster: str | None, job_id: str) -> list[Reply]:
        calls: list[Call] = [
            lambda: self._queue(cluster, f"--jobs={job_id}"),
            lambda: self._show("details", cluster, "-d", "show", "job", job_id),
            lambda: self._show("nodes", cluster, "-d", "show", "node"),
        ]
        try:
            return self._at_once(calls, Remarks())
        except RefusedError as error:
            if "Invalid job id" in str(error):
                return []
            raise

    def limits(self, cluster: str | None) -> list[Reply]:
        """With the config, which says whether they are enforced, and what is private."""
        from gputally.sources.slurm.limits import FORMATS

        def listed(kind: str, *where: str) -> Reply:
            command = ["sacctmgr", "-P", "show", kind, *where, f"format={FORMATS[kind]}"]
            return self._reply(kind, self._commands.run(command), "sacctmgr", cluster, {})

        where = [f"cluster={named}"] if (named := cluster or self.local_name) else []
        calls: list[Call] = [
            lambda: self.config(cluster)[0],
            lambda: listed("qos"),
            lambda: listed("assoc", *where),
        ]
        failures, replies = Remarks(), []
        with failures.tolerating("slurm"):
            replies = self._at_once(calls, failures)
        for problem in failures.problems[:1]:
            self._remarks.note(f"Limits of QOSs and accounts are not known. {problem.message}")
        return replies

    def nodes(self, cluster: str | None) -> list[Reply]:
        return [self._show("nodes", cluster, "-d", "show", "node")]

    def config(self, cluster: str | None) -> list[Reply]:
        return [self._show("config", cluster, "show", "config")]

    def accounting_config(self) -> list[Reply]:
        text = self._commands.run(["sacctmgr", "show", "config"])
        return [self._reply("config", text, "sacctmgr", None, {})]

    def events(self, cluster: str | None, window: Window) -> list[Reply]:
        command = ["sacctmgr", "-nP", "show", "event", f"format={EVENT_FIELDS}"]
        command += [f"start={iso_utc(window.start)[:-1]}", f"end={iso_utc(window.end + 1)[:-1]}"]
        command += [f"cluster={named}"] if (named := cluster or self.local_name) else []
        return [self._reply("events", self._commands.run(command), "sacctmgr", cluster, {})]

    def history(self, query: RunQuery) -> Iterator[Reply]:
        assert query.window, "only saved input has no window"
        clusters = query.clusters or self._clusters
        if len(clusters) < 2:
            yield from self._window(query, query.window, clusters)
            return
        # A call each, so that one unknown name or closed database does not hide the others.
        failures = []
        for cluster in clusters:
            try:
                yield from list(self._window(query, query.window, (cluster,)))
            except RefusedError as error:
                failures.append(f"Cluster {cluster}: {error}")
        self._remarks.failures("slurm", failures, fatal=len(failures) == len(clusters))

    def accounted_job(self, job_id: str) -> list[Reply]:
        fields = _HISTORY_FIELDS + _DETAIL_FIELDS + _STEP_FIELDS
        return list(self._sacct(fields, self._clusters, f"--jobs={job_id}"))

    def _window(self, query: RunQuery, window: Window, clusters: Sequence[str]) -> Iterator[Reply]:
        """sacct prints nothing until the database has found every row, which takes as long again.

        So the largest queries are asked in slices, each as soon as the one before begins to print.
        """
        options = [f"--partition={','.join(query.pools)}"] if query.pools else []
        # sacct refuses a name that this host cannot resolve, such as a former user's.
        if query.owners and all(map(is_user, query.owners)):
            options.append(f"--user={','.join(query.owners)}")
        fields = _HISTORY_FIELDS + (_DETAIL_FIELDS if query.detailed else "")

        def start(part: Window) -> Iterator[Reply]:
            times = ["-S", iso_utc(part.start)[:-1], "-E", iso_utc(part.end + 0.999)[:-1]]
            return self._sacct(fields, clusters, "-X", *times, *options)

        slices = _sliced(window, _SLICES if is_sliced(query) else 1)
        ahead = None
        for part, following in zip_longest(slices, slices[1:]):
            replies, ahead = ahead or start(part), None
            try:
                for reply in replies:
                    ahead = ahead or (following and start(following))
                    yield reply
            except RefusedError as error:
                # slurmdbd's MaxQueryTimeRange. Jobs that span a cut come twice, and are merged.
                if "Too wide of a date range" not in str(error) or part.seconds < SECONDS_PER_HOUR:
                    raise
                for half in _sliced(part, 2):
                    yield from self._window(
                        replace(query, measured_from_seconds=None), half, clusters
                    )

    def _sacct(self, fields: str, clusters: Sequence[str], *options: str) -> Iterator[Reply]:
        """Starts it at once. The answer comes in parts, which can be parsed while it prints."""
        newer = [name for name, since in _NEWER_FIELDS.items() if self._version >= since]
        fields = ",".join([fields, *newer, "ElapsedRaw"])
        delimiter = _random_delimiter()
        command = ["sacct", "-a", "-D", "-n", "-P", "--noconvert", f"--delimiter={delimiter}"]
        command += [f"--clusters={','.join(clusters)}"] if clusters else []
        output = self._commands.stream([*command, *options, "-o", fields], HISTORY_TIMEOUT_SECONDS)
        next(output)
        details = {"fields": fields, "delimiter": delimiter, "exact": "1"}
        return (
            self._reply("history", part.decode(errors="replace"), "sacct", None, details)
            for part in whole_records(output, delimiter.encode(), fields.count(","))
        )

    def _queue(self, cluster: str | None, *options: str) -> Reply:
        delimiter = _random_delimiter()
        # `Field:text` prints the whole value and then the text; `Field:` prints only the value.
        layout = _QUEUE_FIELDS.replace(",", f":{delimiter},") + ":"
        command = ["squeue", *self._aimed_at(cluster), "-a", "-h", *options, "-O", layout]
        details = {"fields": _QUEUE_FIELDS, "delimiter": delimiter, "exact": "1"}
        return self._reply("queue", self._commands.run(command), "squeue", cluster, details)

    def _show(self, kind: str, cluster: str | None, *arguments: str) -> Reply:
        text = self._commands.run(["scontrol", *self._aimed_at(cluster), "-a", *arguments])
        return self._reply(kind, text, "scontrol", cluster, {})

    def _viewer(self, cluster: str | None, check_access: bool) -> Reply:
        """Who is asking: that decides what reservations and partitions have to give."""
        details, text = {}, ""
        with suppress(KeyError):  # In a container, the UID may have no user name.
            details["user"] = name = pwd.getpwuid(os.getuid()).pw_name
            details["groups"] = ",".join(_group_names())
            if check_access:
                command = ["sacctmgr", "-nP", "show", "user", f"name={name}", "withassoc"]
                command += [f"cluster={named}"] if (named := cluster or self.local_name) else []
                command.append("format=DefaultAccount,Account,Partition,QOS,DefaultQOS")
                with suppress(SourceError):  # Without accounting, limits are shown as caveats.
                    text = self._commands.run(command)
        return self._reply("viewer", text, "sacctmgr", cluster, details)

    def _at_once(self, calls: Sequence[Call], remarks: Remarks | None = None) -> list[Reply]:
        with ThreadPoolExecutor(len(calls)) as pool:
            first, *others = [pool.submit(call) for call in calls]
        replies = [first.result()]
        for future in others:
            with (remarks or self._remarks).tolerating("slurm"):
                replies.append(future.result())
        return replies

    def _aimed_at(self, cluster: str | None) -> list[str]:
        # -M needs slurmdbd, so the local cluster is never asked for by name.
        # With FederationParameters=fed_display, the siblings' nodes and jobs would be listed too.
        return [f"--clusters={cluster}" if cluster and cluster != self.local_name else "--local"]

    def _reply(
        self, kind: str, text: str, origin: str, cluster: str | None, details: dict[str, str]
    ) -> Reply:
        return Reply(
            source="slurm",
            kind=kind,
            text=text,
            origin=origin,
            cluster=cluster or self.local_name,
            taken_at=time.time(),
            details=details,
        )

    @cached_property
    def _version(self) -> str:
        """Such as "24.11", which sorts as text. Empty if it is not known."""
        with suppress(SourceError):
            if found := re.match(r"\S+ (\d\d\.\d\d)", self._commands.run(["sacct", "-V"])):
                return found[1]
        return ""

    @cached_property
    def local_name(self) -> str | None:
        """From slurm.conf, which saves a call. Failing that, the jobs' records have it."""
        named = os.environ.get("SLURM_CONF")
        for file in [named] if named else CONFIG_FILES:
            with suppress(OSError):
                name = config_value(Path(file).read_text("utf-8", "replace"), "ClusterName")
                return name and name.lower()
        return None


Fetcher = LiveSlurm | SavedSlurm


def _sliced(window: Window, count: int) -> list[Window]:
    cuts = (window.start + window.seconds * number // count for number in range(count))
    return [Window(*ends) for ends in pairwise([*cuts, window.end])]


def _random_delimiter() -> str:
    # squeue would read a leading digit or dot as a width.
    return f"<{os.urandom(5).hex()}>"


def _group_names() -> list[str]:
    names = []
    for number in {os.getgid(), *os.getgroups()}:
        with suppress(KeyError):
            names.append(grp.getgrgid(number).gr_name)
    return names


def is_user(name: str) -> bool:
    try:
        return bool(pwd.getpwnam(name))
    except (KeyError, ValueError):
        return False
