"""Each page asks the report service for its report, and hands it to a template."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from msgspec.structs import replace
from starlette.concurrency import run_in_threadpool

from gputally.model.hostlist import expand_hosts, fold_hosts
from gputally.model.report import Report, Row
from gputally.reports.request import Parameter
from gputally.web import access, arrangement
from gputally.web.backtest_form import with_trials
from gputally.web.grid import Grid
from gputally.web.layout import Layout
from gputally.web.links import Links
from gputally.web.login import SEE_OTHER
from gputally.web.questions import MOST_HOSTS
from gputally.web.refusal import Refusal
from gputally.web.report_view import ReportView
from gputally.web.search import Search
from gputally.web.service import ReportService
from gputally.web.signin import Authenticator
from gputally.web.sitemap import PAGES, Page
from gputally.web.viewers import Viewer

_BROWSER_WAIT_SECONDS = 25
_ACCEPTED = 202
_PAST = "30d"  # How far back a node or a card is looked for, if it is not there now.
_NO_DOCTOR = (
    "This fleet is simulated, so Doctor has nothing to check. On a real site it tests each "
    "link to the scheduler and to the GPUs' telemetry, and says how to mend it."
)

Pairs = list[tuple[str, str]]


def page_routes(service: ReportService, authenticator: Authenticator, layout: Layout) -> APIRouter:
    router = APIRouter()

    def add(page: Page) -> None:
        @router.get(f"/{page.path}")
        async def show(request: Request) -> Response:
            links = layout.links(request)
            if secret := request.query_params.get("token"):
                authenticator.sign_in_with_token(request, secret)
                return RedirectResponse(links.here(), SEE_OTHER)  # Out of the address bar.
            viewer = authenticator.viewer(request)
            public = service.settings.public
            if public and not (page.path or viewer.signed_in or page.report in public):
                return RedirectResponse(links.to(public[0]), SEE_OTHER)
            service.admit(viewer, page.report)
            if not service.systems:
                await service.learn_clusters()
                links = layout.links(request)
            shown, asked = arrangement.split(links.pairs, paged=True)
            asked = asked_of(page, asked)
            if (prompt := _prompt(service, viewer, page, layout.fields(page), links)) is not None:
                return layout.render("ask", request, viewer, help=prompt)
            # A browser is told to wait, before a proxy gives up on it. The work goes on meanwhile.
            browsing = request.headers.get("sec-fetch-mode") == "navigate"
            try:
                async with asyncio.timeout(_BROWSER_WAIT_SECONDS if browsing else None):
                    report = await _answer(service, viewer, links, asked, own=shown.mine)
            except TimeoutError:
                waiting = layout.render("working", request, viewer, _ACCEPTED)
                waiting.headers["Refresh"] = "1"
                return waiting
            if isinstance(report, str):
                return RedirectResponse(report, SEE_OTHER)

            def render() -> Response:
                # The links are made anew, since the clusters may have been learnt meanwhile.
                sheet = ReportView(report, shown, layout.links(request), asked)
                return layout.render(page.template, request, viewer, report=report, sheet=sheet)

            return await run_in_threadpool(render)

    for page in PAGES.values():
        add(page)

    @router.get("/faults")
    async def faults(request: Request) -> Response:
        """The part of a workload's page that `health` gives."""
        viewer, links = authenticator.viewer(request), layout.links(request)
        access.admit(service.settings, viewer)
        return layout.render("faults", request, viewer, grid=await _faults(service, viewer, links))

    return router


def _prompt(
    service: ReportService, viewer: Viewer, page: Page, fields: list[Parameter], links: Links
) -> str | None:
    """What the page says while something has yet to be typed, or where it has no report."""
    if page.report == "doctor" and service.only_simulated:
        return _NO_DOCTOR
    if "me" in page.flags and not viewer.user:
        return "You are here without a user name, so no job is yours. Search for an owner instead."
    if page.path == "search" and not links.given.get("q", "").strip():
        return "Search for a job by its id or name, a node, a card, an owner or a group."
    lacking = any(each.required and each.name not in links.given for each in fields)
    return service.endpoints[page.report].help if lacking else None


async def _answer(
    service: ReportService, viewer: Viewer, links: Links, asked: Pairs, *, own: bool
) -> Report | str:
    """A page's report, or the URL of the page to go to in its place."""
    if links.path == "search":
        search = Search(service, viewer, links, asked)
        return await search.only_page() or await search.report()
    try:
        return await service.report(viewer, PAGES[links.path].report, asked, stale=True, own=own)
    except Refusal as refusal:
        if refusal.parameter in ("node", "card") and not links.has_window:
            return links.here(since=_PAST)
        raise


async def _faults(service: ReportService, viewer: Viewer, links: Links) -> Grid | None:
    asked = asked_of(PAGES["job"], links.pairs)
    job = await service.report(viewer, "job", asked, stale=True)
    if job.tables[0].name == "states":  # It may list only some of its runs.
        job = await service.report(viewer, "job", [*asked, ("all", "true")], stale=True)
    runs = next(table.rows for table in job.tables if table.name == "job")
    with suppress(Refusal):
        if place := _place_of(runs, job.as_of):
            clusters = [each for each in asked if each[0] == "cluster"]
            health = await service.report(viewer, "health", [*place, *clusters], stale=True)
            ids, findings = {run["id"] for run in runs}, health.tables[0]
            repaired = next(table.rows for table in health.tables if table.name == "repaired")
            rows = [
                row
                for row in (*findings.rows, *repaired)
                if ids & {h["id"] for h in row["holders"]}
            ]
            return Grid(replace(findings, title="Faults", rows=rows), links, sortable=False)
    return None


def asked_of(page: Page, pairs: Pairs) -> Pairs:
    """The page's parameters as its report's."""
    pairs = with_trials(pairs) if page.report == "backtest" else pairs
    given = dict(pairs)
    dropped = {"in", *(["cluster"] if "in" in given else [])}
    dropped |= {"since", "until"} if page.timeless else set()
    dropped |= {"me", "last"} if page.report == "job" else set()  # Its pages have one or the other.
    has_window = given.keys() & {"since", "until"}
    return [
        *([("since", page.since)] if page.since and not has_window else []),
        *((flag, "true") for flag in page.flags),
        *(each for each in pairs if each[0] not in dropped),
        *([("cluster", given["in"])] if "in" in given else []),
    ]


def _place_of(rows: Sequence[Row], now: float) -> Pairs:
    """Where and when its runs were, as the parameters of `health`."""
    runs = [run for run in rows if run["started_at"] and run["nodes"]]
    nodes = {name for run in runs for name in expand_hosts(run["nodes"])}
    if not nodes:
        return []
    hosts = fold_hosts(nodes)
    ends = [run["ended_at"] for run in runs]
    # From a little earlier, so that a fault is not taken for one that was there all along.
    since = max(1e9, min(run["started_at"] for run in runs) - 600)
    return [
        *([("nodelist", hosts)] if len(nodes) <= MOST_HOSTS and len(hosts) < 1000 else []),
        ("since", f"{since:.0f}"),
        *([] if None in ends else [("until", f"{min(max(ends) + 600, now):.0f}")]),
    ]
