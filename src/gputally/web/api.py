"""/api/v1/REPORT: what the command gives, with its options as query parameters."""

from typing import Any

from fastapi import APIRouter, Request, Response
from starlette.concurrency import run_in_threadpool

from gputally.dispatch import wire
from gputally.model.report import Report
from gputally.render.data import as_csv, as_json
from gputally.render.page import as_html
from gputally.reports.request import Parameter
from gputally.web import arrangement
from gputally.web.questions import SCOPE, Endpoint
from gputally.web.service import ReportService
from gputally.web.signin import Authenticator

PREFIX = "/api/v1"
PARQUET = "application/vnd.apache.parquet"
_TEXT = {"type": "string"}
_JSON_TYPES: dict[type, str] = {str: "string", float: "number", bool: "boolean"}
_ROW = {"type": "object", "description": "Units are in the names; null means not measured."}


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties)}


def _list(items: Any) -> dict[str, Any]:
    return {"type": "array", "items": items}


def _nullable(schema: Any) -> dict[str, Any]:
    return {"anyOf": [schema, {"type": "null"}]}


_TIME = _TEXT | {"format": "date-time"}
COMPONENTS = {
    "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
    "schemas": {
        "Report": _object(
            schema={"type": "integer"},
            report=_TEXT,
            as_of=_TIME,
            window=_nullable(_object(since=_TIME, until=_TIME)),
            tables={
                "type": "object",
                "additionalProperties": _object(rows=_list(_ROW), total=_nullable(_ROW)),
            },
            problems=_list(_object(source=_TEXT, message=_TEXT)),
            notes=_list(_TEXT),
            simulated={"type": "boolean"},
        ),
        "Refusal": _object(error=_TEXT, parameter=_nullable(_TEXT)),
    },
}


def _content(schema: str) -> dict[str, Any]:
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/{schema}"}}}


_RESPONSES: dict[int | str, dict[str, Any]] = {
    200: {
        "description": "The report. If `problems` is not empty, it is incomplete.",
        "content": _content("Report") | {"text/csv": {}, "text/html": {}, PARQUET: {}},
    },
    **{
        status: {"description": description, "content": _content("Refusal")}
        for status, description in {
            400: "A parameter is wrong; the answer names it.",
            401: "The token is missing, unknown or expired.",
            403: "The report is for administrators.",
            404: "The workload is not known, or is somebody else's.",
            414: "The parameters are too long.",
            429: "Too many reports are waiting to be made.",
            503: "No source could be read, or the server is busy.",
        }.items()
    },
}


def api_routes(service: ReportService, authenticator: Authenticator) -> APIRouter:
    router = APIRouter(prefix=PREFIX)

    def add(name: str, endpoint: Endpoint) -> None:
        @router.get(
            f"/{name}",
            operation_id=name.replace("-", "_"),
            summary=f"gputally {endpoint.view.command}",
            description=endpoint.help,
            response_class=Response,
            responses=_RESPONSES,
            openapi_extra={"parameters": _parameters(endpoint), "security": [{"token": []}]},
        )
        async def report(request: Request) -> Response:
            viewer = authenticator.viewer(request)
            service.admit(viewer, name)
            shown, rest = arrangement.split(request.query_params.multi_items())
            made = await service.report(viewer, name, rest, own=shown.mine)
            whole = wire.MEDIA_TYPE in request.headers.get("accept", "")
            return await run_in_threadpool(_response, made, shown, whole=whole)

    for name, endpoint in service.endpoints.items():
        add(name, endpoint)
    return router


def _response(report: Report, shown: arrangement.Arrangement, *, whole: bool) -> Response:
    report = shown.applied(report)
    if whole:
        return Response(wire.encode_report(report), media_type=wire.MEDIA_TYPE)
    if shown.output == "html":
        return Response(as_html(report), media_type="text/html")
    if shown.output == "json":
        return Response(as_json(report), media_type="application/json")
    table = shown.chosen(report)
    # CSV has no place for remarks, so the file's name carries the two that matter.
    marks = ["simulated"] * report.simulated + ["incomplete"] * bool(report.problems)
    name = "-".join(dict.fromkeys(["gputally", report.name, table.name, *marks]))
    disposition = {"Content-Disposition": f'attachment; filename="{name}.{shown.output}"'}
    if shown.output == "parquet":
        from gputally.render.parquet import as_parquet

        return Response(as_parquet(report, table), media_type=PARQUET, headers=disposition)
    return Response(as_csv(table), media_type="text/csv", headers=disposition)


def _parameters(endpoint: Endpoint) -> list[dict[str, Any]]:
    def described(name: str, help_text: str, schema: Any, **more: Any) -> dict[str, Any]:
        return {"name": name, "in": "query", "description": help_text, "schema": schema} | more

    own = [
        described(name, each.help, _schema(each), required=each.required)
        for name, each in endpoint.parameters.items()
    ]
    special = {
        "cluster": _list(_TEXT),
        "output": _TEXT | {"enum": list(arrangement.OUTPUTS)},
        "mine": {"type": "boolean"},
    }
    common = SCOPE | arrangement.HELP
    return own + [described(name, text, special.get(name, _TEXT)) for name, text in common.items()]


def _schema(parameter: Parameter) -> dict[str, Any]:
    schema: dict[str, Any] = {"type": _JSON_TYPES[parameter.kind]}
    if parameter.pattern:
        schema["anyOf"] = [
            {"enum": list(parameter.choices)},
            {"pattern": f"^{parameter.pattern[1]}$"},
        ]
    elif parameter.choices:
        schema["enum"] = list(parameter.choices)
    return _list(schema) if parameter.multiple else schema
