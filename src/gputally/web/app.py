"""The routes put together, and the one place where failures become responses."""

import logging
import secrets
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.middleware.gzip import GZipMiddleware
from starlette.middleware.sessions import SessionMiddleware
from starlette.types import ASGIApp

from gputally import __version__
from gputally.web import access, api, metrics
from gputally.web.assets import asset_routes
from gputally.web.billing import billing_routes
from gputally.web.guard import Guard
from gputally.web.layout import Layout
from gputally.web.login import login_routes
from gputally.web.marking import marking_routes
from gputally.web.pages import page_routes
from gputally.web.refusal import NOT_FOUND, NOT_SIGNED_IN, Refusal
from gputally.web.service import ReportService
from gputally.web.signin import Authenticator

_OUR_FAULT = 500
_FOR_PROGRAMS = ("/api/", "/metrics", "/openapi.json", "/healthz", "/static/")


def make_app(service: ReportService, authenticator: Authenticator, port: int) -> ASGIApp:
    settings, layout = service.settings, Layout(service, authenticator)
    app = FastAPI(
        title="gputally",
        version=__version__,
        description="Each route gives the JSON of the command of its name. None changes anything.",
        openapi_url=None,  # It is served below, behind sign-in. FastAPI's viewers need a CDN.
        redirect_slashes=False,
    )

    @app.get("/healthz", summary="The process answers. It says nothing of the data.")
    async def healthz() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/metrics", summary="Figures for Prometheus, each GPU once.", response_class=Response)
    async def prometheus(request: Request) -> Response:
        viewer = authenticator.viewer(request)
        access.admit(settings, viewer)
        timeout = request.headers.get("X-Prometheus-Scrape-Timeout-Seconds", "")
        text = await metrics.exposition(service, viewer, timeout)
        return Response(text, media_type=metrics.MEDIA_TYPE)

    @app.get("/openapi.json", include_in_schema=False)
    async def openapi(request: Request) -> Any:
        access.admit(settings, authenticator.viewer(request))
        return app.openapi() | {"components": api.COMPONENTS}

    @app.exception_handler(Refusal)
    @app.exception_handler(HTTPException)
    @app.exception_handler(Exception)
    async def refuse(request: Request, error: Exception) -> Response:
        refusal = _as_refusal(request, error)
        if request.scope["path"].startswith(_FOR_PROGRAMS) or request.scope["path"].count("/") > 1:
            body = {"error": str(refusal), "parameter": refusal.parameter}
            response: Response = JSONResponse(body, refusal.status)
        else:
            response = layout.refused(request, refusal)
        if refusal.status == NOT_SIGNED_IN:
            response.headers["WWW-Authenticate"] = "Bearer"
        if refusal.status == _OUR_FAULT:  # The server logs the error and drops the connection.
            response.headers["Connection"] = "close"
        return response

    app.include_router(api.api_routes(service, authenticator))
    for router in (
        page_routes(service, authenticator, layout),
        login_routes(authenticator, layout),
        marking_routes(service, authenticator, layout),
        billing_routes(service, authenticator, layout),
        asset_routes(),
    ):
        app.include_router(router, include_in_schema=False)
    sessions = SessionMiddleware(
        app,
        settings.secret or secrets.token_hex(32),
        # Browsers do not keep the cookies of a host's ports apart.
        session_cookie="gputally" if settings.url else f"gputally-{port}",
        max_age=round(settings.session_length) or 1,
        https_only=(settings.url or "").startswith("https:"),
    )
    return Guard(GZipMiddleware(sessions, minimum_size=2000, compresslevel=3), settings)


def _as_refusal(request: Request, error: Exception) -> Refusal:
    if isinstance(error, Refusal):
        return error
    if isinstance(error, HTTPException):
        unknown = "There is no such page or report. /openapi.json lists the reports."
        return Refusal(
            error.status_code, unknown if error.status_code == NOT_FOUND else error.detail
        )
    logging.getLogger("gputally").error("A request for %s failed.", request.scope["path"])
    return Refusal(_OUR_FAULT, "gputally has a fault. The server's log has the details.")
