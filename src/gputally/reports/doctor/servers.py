"""The model servers' line of `doctor`: which were seen, and which export nothing."""

import re
from collections.abc import Iterator

from gputally.dataset.base import Dataset
from gputally.model.checks import Check, Status
from gputally.model.idle import MIN_COVERAGE_TO_JUDGE_PCT
from gputally.model.purpose import SERVER_NAME, Purpose, purpose_of
from gputally.model.runs import Phase, Run
from gputally.model.units import SECONDS_PER_HOUR, counted, some_of
from gputally.model.window import Window
from gputally.reports.inference.servers import HOW_TO_READ, servers_of

_CHECK = "model-servers"
_LOADING_SECONDS = 1800  # An engine exports nothing until its model is loaded.
_SIGNS = f"{SERVER_NAME}|llm|inference|triton"


def server_checks(data: Dataset) -> Iterator[Check]:
    """Nothing, at a site with neither such metrics nor a workload that may serve."""
    with data.remarks.muted() as aside, data.remarks.tolerating(_CHECK):
        check = _check(data)
    # What could not be read is not a server without metrics.
    if unread := [each for each in aside.problems if each.source in (_CHECK, "prometheus")]:
        yield Check(_CHECK, Status.SKIPPED, unread[0].message)
    elif check:
        yield check


def _check(data: Dataset) -> Check | None:
    lately = Window(data.now - SECONDS_PER_HOUR, data.now)
    servers = servers_of(data, data.window if data.offline or data.window_given else lately)
    snapshots = data.ask_if_known(lambda each: each.snapshots())
    seen = servers.table.sort("id").to_dicts() if servers else []
    ids = {(each["cluster"], each["id"]) for each in seen}
    unseen = [
        run
        for snapshot in snapshots
        for run in snapshot.runs or ()
        if run.phase is Phase.HOLDING and run.gpus != 0 and (run.cluster, run.workload) not in ids
        if (run.elapsed_seconds or 0) >= _LOADING_SECONDS
    ]
    silent = {run.workload for run in unseen if _seems_a_server(run)}
    others = {run.workload for run in unseen if purpose_of(run) is Purpose.SERVING} - silent
    partial = [
        each["id"]
        for each in seen
        if each["is_running"] and (each["coverage_pct"] or 100) < MIN_COVERAGE_TO_JUDGE_PCT
    ]
    unmatched = servers.unmatched["id"].to_list() if servers else []
    found = {
        f"Metrics of {counted(len(seen), 'server')}": [f"{e['id']} ({e['engine']})" for e in seen],
        "Metrics of no known GPU workload": unmatched,
        "Without metrics": sorted(silent),
        "With metrics of only some pods, or part of the time": partial,
        "Without metrics, but perhaps no model server": sorted(others),
    }
    detail = " ".join(f"{what}: {some_of(names)}." for what, names in found.items() if names)
    status = Status.WARNING if silent or partial else Status.OK if seen else Status.SKIPPED
    remedy = HOW_TO_READ if silent or partial or others else None
    return Check(_CHECK, status, detail, remedy) if detail else None


def _seems_a_server(run: Run) -> bool:
    """By its names alone, since a Deployment may as well be a desktop or a transcoder."""
    names = " ".join(filter(None, (run.kind, run.name, run.container))).lower()
    if purpose_of(run) is Purpose.SERVING:
        return bool(re.search(_SIGNS, names))
    return bool(re.search("vllm|sglang", names))
