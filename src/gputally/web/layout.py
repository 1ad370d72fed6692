"""The templates, and what surrounds every page: the menu, the picker and the banners."""

import time
from functools import lru_cache, partial
from typing import Any

from fastapi import Request
from fastapi.responses import HTMLResponse
from jinja2 import Environment, PackageLoader, Undefined, pass_context
from jinja2.runtime import Context
from markupsafe import Markup, escape

from gputally import __version__
from gputally.model.report import Column, Kind
from gputally.model.units import duration_text
from gputally.model.window import local_time
from gputally.render import cells
from gputally.render.text import printable
from gputally.reports.request import Parameter
from gputally.rules import RULE_NAMES
from gputally.web import drawings
from gputally.web.access import SIGN_IN, may_ask
from gputally.web.assets import asset_url
from gputally.web.backtest_form import tunable
from gputally.web.grid import WRAPPED_LETTERS, cents
from gputally.web.links import Links
from gputally.web.refusal import NOT_SIGNED_IN, Refusal
from gputally.web.service import ReportService
from gputally.web.signin import Authenticator
from gputally.web.sitemap import MENU, PAGES, Page
from gputally.web.viewers import PUBLIC, Viewer
from gputally.web.views import VIEWS
from gputally.web.wording import Wording

STALE_SECONDS = 900
_SESSION_ENDED = "Your session has ended, or its token is no longer valid. Sign in again."


class Layout:
    def __init__(self, service: ReportService, authenticator: Authenticator) -> None:
        self._service, self._authenticator = service, authenticator
        every = (
            each
            for endpoint in service.endpoints.values()
            for each in endpoint.request_type.parameters()
        )
        self._options = {name for each in every for name in each.names}
        self._templates = Environment(
            loader=PackageLoader("gputally.web"),
            autoescape=True,
            trim_blocks=True,
            lstrip_blocks=True,
            auto_reload=False,
        )
        settings_of = lru_cache(partial(tunable, service.config))
        self._templates.globals.update(
            asset=asset_url,
            cells=cells,
            settings_of=settings_of,
            drawings=drawings,
            version=__version__,
        )
        self._templates.filters.update(
            prose=_prose,
            hint=_hint,
            shown=_shown,
            brief=_brief,
            money=_money,
            breakable=_breakable,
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
        age = service.collected_at and max(0, time.time() - service.collected_at)
        shown_age = age
        live = page and service.endpoints[page.report].request_type.live
        if age and page and not live and (report := values.get("report")):
            shown_age = max(age, time.time() - report.as_of)  # A kept report may be older.
        fields, by_path = self.fields(page) if page else [], {p.path: p for p in open_pages}
        wording = Wording(
            links,
            systems={system for name, system in service.systems.items() if links.shows(name)},
            pages=by_path,
            fields=fields,
            options=self._options,
            report=values.get("report"),
        )
        unread = [
            p for name, own in service.collector_problems.items() if links.shows(name) for p in own
        ]
        surroundings = {
            "wording": wording,
            "unread": list(dict.fromkeys(unread)),
            "viewer": viewer,
            "links": links,
            "page": page,
            "fields": fields,
            "rules": _rule_names(service),
            "part": "part" in request.query_params,
            "menu": {name: [each for each in MENU[name] if each in open_pages] for name in MENU},
            "tabs": _tabs(page, open_pages) if page else [],
            "open_pages": by_path,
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
        message = refusal and str(refusal)
        if message == SIGN_IN:  # The form says that itself.
            message = _SESSION_ENDED if "until" in request.session else None
        return self.render(
            *("sign_in", request, PUBLIC, refusal.status if refusal else 200),
            target=target,
            message=message,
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
        values: dict[str, Any] = {"refusal": refusal, "posted": request.method == "POST"}
        return self.render("refused", request, viewer, refusal.status, **values)


_SIGNING_IN = ("/login", "/callback")


def _tabs(page: Page, open_pages: list[Page]) -> list[Page]:
    first = page.under if page.tab else page.path
    return [each for each in open_pages if first == (each.under if each.tab else each.path)]


def _minutes(seconds: float) -> str:
    return duration_text(max(60, seconds // 60 * 60))


def _rule_names(service: ReportService) -> list[str]:
    return list(dict.fromkeys([*(entry.name for entry in service.config.entries), *RULE_NAMES]))


@pass_context
def _prose(context: Context, text: object) -> Markup:
    wording: Wording = context["wording"]
    return wording.prose(text)


@pass_context
def _hint(context: Context, text: object) -> Markup:
    wording: Wording = context["wording"]
    return wording.hint(text)


def _shown(value: Any, kind: str = "COUNT") -> str:
    row = {} if isinstance(value, Undefined) else {"value": value}  # A row may lack the key.
    return cells.cell_text(Column("value", Kind[kind]), row)


def _brief(value: float | None) -> str:
    """For a large figure, where a third decimal is only noise."""
    if not value or abs(value) < 10:
        return _shown(value)
    return _shown(round(value, 1 if abs(value) < 100 else 0))


def _money(value: float | None) -> str:
    """For a tile or a sentence, where the cents of a large sum are only noise."""
    return _shown(round(value)) if value and abs(value) >= 100 else cents(value)


def _breakable(name: object) -> Markup:
    """A browser would break a long id anywhere but after its slashes, or its underscores."""
    *scopes, last = str(name).split("/")
    if len(str(name)) <= WRAPPED_LETTERS:
        return escape(name)
    if not scopes:
        return Markup("_<wbr>").join(last.split("_"))
    return Markup("/<wbr>").join([*scopes, Markup('<span class="whole">{}</span>').format(last)])


def _moment(instant: float) -> str:
    return local_time(instant).strftime("%Y-%m-%dT%H:%M")
