"""An administrator marks a card, from its page."""

from functools import partial

from fastapi import APIRouter, Request, Response
from fastapi.responses import RedirectResponse

from gputally.actions.marking import mark
from gputally.model.health import MarkState
from gputally.web.admin_forms import actor_of, admins_form, carried_out
from gputally.web.layout import Layout
from gputally.web.login import SEE_OTHER
from gputally.web.pages import asked_of
from gputally.web.refusal import BAD_REQUEST, Refusal
from gputally.web.service import ReportService
from gputally.web.signin import Authenticator
from gputally.web.sitemap import PAGES


def marking_routes(
    service: ReportService, authenticator: Authenticator, layout: Layout
) -> APIRouter:
    router = APIRouter()

    @router.post("/card")
    async def mark_card(request: Request) -> Response:
        viewer, form = await admins_form(request, service, authenticator, "mark a card")
        links = layout.links(request)
        if form.get("state") not in tuple(MarkState):
            raise Refusal(BAD_REQUEST, f"it must be one of {', '.join(MarkState)}.", "state")
        # The mark is on the faults that the page showed, so it has the page's window and cluster.
        pairs = [each for each in links.pairs if each[0] not in ("table", "sort", "search", "page")]
        question = await service.question("card", asked_of(PAGES["card"], pairs))
        config = question.applied_to(service.config)
        name = form.get("node") or links.given.get("card") or links.given["name"]
        state, note = MarkState(form["state"]), form.get("note", "")
        await carried_out(service, partial(mark, config, name, state, note, actor_of(viewer)))
        return RedirectResponse(links.here(), SEE_OTHER)

    return router
