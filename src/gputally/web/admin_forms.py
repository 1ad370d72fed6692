"""What the routes that change something share. Each is a form that only an administrator gets."""

import hmac
from collections.abc import Callable, Mapping
from typing import TypeVar

from fastapi import Request
from starlette.concurrency import run_in_threadpool

from gputally.model.errors import GputallyError, UsageError
from gputally.web import access
from gputally.web.login import form_of
from gputally.web.refusal import BAD_REQUEST, FORBIDDEN, UNAVAILABLE, Refusal
from gputally.web.service import ReportService
from gputally.web.signin import Authenticator
from gputally.web.viewers import Viewer

T = TypeVar("T")


async def admins_form(
    request: Request, service: ReportService, authenticator: Authenticator, doing: str
) -> tuple[Viewer, Mapping[str, str]]:
    viewer = authenticator.viewer(request)
    access.admit(service.settings, viewer)
    if not viewer.admin:
        raise Refusal(FORBIDDEN, f"Only administrators may {doing}.")
    form = await form_of(request)
    sent, expected = form.get("form-token", ""), authenticator.form_token(viewer)
    if not hmac.compare_digest(sent.encode(), expected.encode()):
        raise Refusal(FORBIDDEN, "This form is not from its own page. Reload that page.")
    return viewer, form


def actor_of(viewer: Viewer) -> str:
    """As the audit log names them."""
    return f"{viewer.user or 'a token'} (web)"


async def carried_out(service: ReportService, task: Callable[[], T]) -> T:
    try:
        return await run_in_threadpool(service.run, task)
    except GputallyError as error:
        status = BAD_REQUEST if isinstance(error, UsageError) else UNAVAILABLE
        raise Refusal(status, str(error)) from None
