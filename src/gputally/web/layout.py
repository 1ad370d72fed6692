"""The templates, and what surrounds every page: the menu, the picker and the banners."""

import re
import time
from typing import Any

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, Undefined
from markupsafe import Markup, escape

from gputally import __version__
from gputally.model.report import Column, Kind
from gputally.model.units import duration_text
from gputally.model.window import local_time
from gputally.render import cells
from gputally.render.text import printable, printable_lines
from gputally.reports.request import Parameter
from gputally.rules import RULE_NAMES
from gputally.web import drawings
from gputally.web.access import may_ask
from gputally.web.assets import asset_url
from gputally.web.links import Links
from gputally.web.refusal import NOT_SIGNED_IN, Refusal
from gputally.web.service import ReportService
from gputally.web.signin import Authenticator
from gputally.web.sitemap import MENU, PAGES, Page
from gputally.web.viewers import PUBLIC, Viewer
from gputally.web.views import VIEWS

STALE_SECONDS = 900
_TABLE_OPTION = re.compile(r"`?--table ([a-z_]+)`?")


class Layout:
    def __init__(self, service: ReportService, authenticator: Authenticator) -> None:
        self._service, self._authenticator = service, authenticator
        self._templates = Environment(
            loader=PackageLoader("gputally.web"),
            autoescape=True,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        self._templates.globals.update(
            asset=asset_url, cells=cells, drawings=drawings, version=__version__
        )
        self._templates.filters.update(
            prose=_prose,
            shown=_shown,
            brief=_brief,
            moment=_moment,
            text=lambda value: printable(str(value)),
            holder=lambda holder: printable(cells.holder_text(holder)),
        )

    def links(self, request: Request) -> Links:
        pairs = [each for each in request.query_params.multi_items() if each[0] != "token"]
        return Links(request.scope["path"][1:], pairs, self._service.clusters)

    def fields(self, page: Page) -> list[Parameter]:
        """The parameters that the page's form offers."""
        parameters = self._service.endpoints[page.report].parameters
        return [parameters[name] for name in (parameters if page.fields is None else page.fields)]

    def render(
        self, template: str, request: Request, viewer: Viewer, status: int = 200, **values: Any
    ) -> HTMLResponse:
        service, links = self._service, self.links(request)
        page = PAGES.get(links.path)
        open_pages = [
            p for p in PAGES.values() if may_ask(service.settings, viewer, VIEWS[p.report])
        ]
        if service.only_simulated:
            open_pages = [each for each in open_pages if each.report != "doctor"]
        age = service.collected_at and max(0, time.time() - service.collected_at)
        shown_age = age
        live = page and service.endpoints[page.report].request_type.live
        if age and page and not live and (report := values.get("report")):
            shown_age = max(age, time.time() - report.as_of)  # A kept report may be older.
        surroundings = {
            "viewer": viewer,
            "links": links,
            "page": page,
            "fields": self.fields(page) if page else [],
            "rules": _rule_names(service),
            "part": "part" in request.query_params,
            "menu": {name: [each for each in MENU[name] if each in open_pages] for name in MENU},
            "tabs": _tabs(page, open_pages) if page else [],
            "open_pages": {each.path: each for each in open_pages},
            "clusters": service.clusters if open_pages else [],
            "simulated": service.simulated,
            "age": shown_age and _minutes(shown_age),
            "stale": age and age > STALE_SECONDS and not service.is_demo and _minutes(age),
            "is_demo": service.is_demo,
            "open_to_all": self._authenticator.open_to_all,
            "may_sign_out": "until" in request.scope.get("session", ()),
            "form_token": viewer.admin and self._authenticator.form_token(viewer),
            "report": None,
        }
        html = self._templates.get_template(f"{template}.html").render(surroundings | values)
        return HTMLResponse(html.encode(errors="replace"), status)

    def sign_in(
        self, request: Request, target: str, refusal: Refusal | None = None
    ) -> HTMLResponse:
        return self.render(
            *("sign_in", request, PUBLIC, refusal.status if refusal else 200),
            target=target,
            message=str(refusal) if refusal and request.scope["path"] in _SIGNING_IN else None,
            sso=bool(self._service.settings.oidc_issuer),
            one_off=bool(self._authenticator.one_off),
        )

    def refused(self, request: Request, refusal: Refusal) -> HTMLResponse:
        if refusal.status == NOT_SIGNED_IN:
            signing_in = request.scope["path"] in _SIGNING_IN
            return self.sign_in(
                request, "" if signing_in else self.links(request).here()[2:], refusal
            )
        try:
            viewer = self._authenticator.viewer(request)
        except Refusal:
            viewer = PUBLIC
        values = {"refusal": refusal, "posted": request.method == "POST"}
        return self.render("refused", request, viewer, refusal.status, **values)


_SIGNING_IN = ("/login", "/callback")


def _tabs(page: Page, open_pages: list[Page]) -> list[Page]:
    first = page.under if page.tab else page.path
    return [each for each in open_pages if first == (each.under if each.tab else each.path)]


def _minutes(seconds: float) -> str:
    return duration_text(max(60, seconds // 60 * 60))


def _rule_names(service: ReportService) -> list[str]:
    return list(dict.fromkeys([*(entry.name for entry in service.config.entries), *RULE_NAMES]))


def _prose(text: object, links: Links | None = None) -> Markup:
    """`Backquotes` become code and, with `links`, `--table NAME` a link. All else stays text."""
    if links:
        link = Markup('<a href="{0}#{1}">table {1}</a>')
        return Markup().join(
            link.format(links.here(table=each, sort=None, search=None), each)
            if n % 2
            else _prose(each)
            for n, each in enumerate(_TABLE_OPTION.split(str(text)))
        )
    parts = printable_lines(str(text)).split("`")
    if len(parts) % 2 == 0:
        return escape("`".join(parts))
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(each) if n % 2 else each for n, each in enumerate(parts))


def _shown(value: Any, kind: str = "COUNT") -> str:
    row = {} if isinstance(value, Undefined) else {"value": value}  # A row may lack the key.
    return cells.cell_text(Column("value", Kind[kind]), row)


def _brief(value: float | None) -> str:
    """For a large figure, where a third decimal is only noise."""
    if not value or abs(value) < 10:
        return _shown(value)
    return _shown(round(value, 1 if abs(value) < 100 else 0))


def _moment(instant: float) -> str:
    return local_time(instant).strftime("%Y-%m-%dT%H:%M")
