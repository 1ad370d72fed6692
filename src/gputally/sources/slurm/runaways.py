"""Jobs whose end never reached accounting, which therefore shows them running for ever."""

from contextlib import suppress

from gputally.model.errors import SourceError
from gputally.model.remarks import Remarks
from gputally.model.runs import Phase, Run
from gputally.model.units import SECONDS_PER_HOUR, counted
from gputally.sources.slurm.fetch import Fetcher
from gputally.sources.slurm.snapshot import parse_snapshot

RUNAWAY = "RUNAWAY"
_GRACE_SECONDS = SECONDS_PER_HOUR


def end_runaways(runs: list[Run], fetcher: Fetcher, remarks: Remarks) -> None:
    """When one ended is not known, so it gets no hours.

    The controller is asked only about a job well past its limit, which OverTimeLimit may allow.
    """
    overdue = [run for run in runs if run.phase is Phase.HOLDING and _is_overdue(run)]
    lost = []
    for cluster in fetcher.clusters() if overdue else ():
        with suppress(SourceError):  # A silent controller shows nothing either way.
            snapshot = parse_snapshot(fetcher.snapshot(cluster, check_access=False), Remarks())
            if snapshot.runs is not None:
                listed = {run.raw_id for run in snapshot.runs}
                lost += [
                    run
                    for run in overdue
                    if run.raw_id not in listed
                    and (run.cluster == snapshot.cluster or None in (run.cluster, snapshot.cluster))
                ]
    for run in lost:
        run.phase, run.state = Phase.ENDED, RUNAWAY
        run.ended_at, run.elapsed_seconds, run.expires_at = run.started_at, None, None
    if lost:
        remarks.note(
            f"Not counted: {counted(len(lost), 'job')} ({lost[0].id}, for one) that accounting "
            "shows as running long past the time limit, and that the controller does not know. An "
            "administrator can mend that with `sacctmgr show runawayjobs`."
        )


def _is_overdue(run: Run) -> bool:
    limit = run.limit_seconds
    return limit is not None and (run.elapsed_seconds or 0) > limit + _GRACE_SECONDS
