"""An administrator closes a month, or mails its statements, from its page."""

from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse
from starlette.concurrency import run_in_threadpool

from gputally.actions.billing import bill, with_dataset
from gputally.web.admin_forms import actor_of, admins_form, carried_out
from gputally.web.arrangement import Arrangement
from gputally.web.layout import Layout
from gputally.web.login import SEE_OTHER
from gputally.web.refusal import BAD_REQUEST, Refusal
from gputally.web.report_view import ReportView
from gputally.web.service import ReportService
from gputally.web.signin import Authenticator


def billing_routes(
    service: ReportService, authenticator: Authenticator, layout: Layout
) -> APIRouter:
    router = APIRouter()

    @router.post("/statement")
    async def bill_month(request: Request) -> Response:
        viewer, form = await admins_form(request, service, authenticator, "bill a month")
        links, action = layout.links(request), form.get("action")
        if action not in ("close", "send"):
            raise Refusal(BAD_REQUEST, "it must be close or send.", "action")
        month = links.given.get("month", "")
        act = partial(
            bill,
            month=month,
            close=action == "close",
            send=action == "send",
            force="force" in form,
            by=actor_of(viewer),
            seen_cost=form.get("cost", ""),
        )
        report = await carried_out(service, partial(with_dataset, service.config, act))
        if action == "close":
            service.closings += 1
            return RedirectResponse(links.here(), SEE_OTHER)
        # Only this answer has the table of mails. To ask for it again sends nothing twice.
        sheet = ReportView(report, Arrangement(), links, [("month", month)])
        show = partial(layout.render, "statement", request, viewer, report=report, sheet=sheet)
        return await run_in_threadpool(show)

    return router
