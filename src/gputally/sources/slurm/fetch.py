"""Saved input, behind the same methods as live.py's commands."""

from collections.abc import Iterable

from msgspec.structs import replace

from gputally.model.scheduler import Reply, RunQuery
from gputally.model.units import SECONDS_PER_DAY
from gputally.model.window import Window

_SNAPSHOT_KINDS = frozenset(
    {"nodes", "sinfo", "partitions", "reservations", "queue", "jobs", "details", "viewer", "json"}
)


class SavedSlurm:
    live = False
    folder = None
    local_name: str | None = None

    def __init__(self, replies: list[Reply], clusters: tuple[str, ...]) -> None:
        # --cluster picks among recorded clusters, and names input that does not say.
        name = clusters[0] if len(clusters) == 1 and clusters != ("all",) else None
        self._replies = [replace(each, cluster=each.cluster or name) for each in replies]
        if any(each.kind == "history" for each in replies):
            from gputally.sources.slurm.naming import name_replies

            name_replies(self._replies)
        self._wanted = () if "all" in clusters else clusters
        # A recording answers as the cluster did. Otherwise a saved queue adds the jobs it knows.
        lists = [each for each in replies if each.kind in ("history", "queue", "jobs", "json")]
        self.has_whole_history = any(each.kind == "history" for each in lists) and all(
            each.details.get("exact") for each in lists
        )

    def clusters(self) -> list[str | None]:
        """None is input that names no cluster."""
        names = [each.cluster for each in self._replies if each.kind in _SNAPSHOT_KINDS]
        if not names:
            return []
        chosen = [name for name in dict.fromkeys(names) if name in self._wanted or not self._wanted]
        return chosen or [None]

    def snapshot(self, cluster: str | None, *, check_access: bool) -> list[Reply]:
        return [each for each in self._replies if each.cluster == cluster]

    def limits(self, cluster: str | None) -> list[Reply]:
        return []  # They are in the snapshot.

    def queued_job(self, cluster: str | None, job_id: str) -> list[Reply]:
        return self.nodes(cluster)

    def nodes(self, cluster: str | None) -> list[Reply]:
        return [each for each in self._replies if each.cluster in (cluster, None)]

    def config(self, cluster: str | None) -> list[Reply]:
        return [each for each in self.nodes(cluster) if each.kind == "config"]

    def accounting_config(self) -> list[Reply]:
        # scontrol's or sacctmgr's.
        return [each for each in self._replies if each.kind == "config"]

    def events(self, cluster: str | None, window: Window) -> list[Reply]:
        return [each for each in self.nodes(cluster) if each.kind == "events"]

    def history(self, query: RunQuery) -> Iterable[Reply]:
        return self.accounted_job("")

    def accounted_job(self, job_id: str) -> list[Reply]:
        return [each for each in self._replies if each.kind in ("history", "json")]


def is_sliced(query: RunQuery) -> bool:
    """Only where many jobs are likely: for a few, more calls would be slower."""
    for_many_rules = query.measured_from_seconds is not None and query.detailed
    is_long = query.window is not None and query.window.seconds > SECONDS_PER_DAY
    return for_many_rules and is_long and not query.owners
