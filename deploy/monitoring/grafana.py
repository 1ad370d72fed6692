"""Grafana's JSON, for the few kinds of panel that the dashboards use."""

SOURCE = {"type": "prometheus", "uid": "${datasource}"}
_COLUMNS = 24


def _panel(kind: str, title: str, unit: str, queries: dict[str, str], note: str) -> dict:
    now = kind != "timeseries"  # The last value of a range would outlive its series.
    targets = [
        {"refId": chr(65 + n), "expr": expr, "legendFormat": legend}
        | {"instant": now, "range": not now, "datasource": SOURCE}
        for n, (legend, expr) in enumerate(queries.items())
    ]
    width, height = (4, 4) if kind == "stat" else (12, 8)
    colour = {"mode": "fixed", "fixedColor": "blue"} if now else {"mode": "palette-classic"}
    defaults = {"unit": unit, "min": 0, "noValue": "unmeasured", "color": colour}
    return {
        "type": kind,
        "title": title,
        "description": note,
        "datasource": SOURCE,
        "gridPos": {"w": width, "h": height},
        "targets": targets,
        "fieldConfig": {"defaults": defaults | ({"max": 1} if unit == "percentunit" else {})},
        "options": {"reduceOptions": {"calcs": ["lastNotNull"]}} if now else {},
    }


def stat(title: str, unit: str, query: str, note: str = "", legend: str = "") -> dict:
    panel = _panel("stat", title, unit, {legend or title: query}, note)
    panel["options"] |= {"graphMode": "none", "textMode": "value_and_name" if legend else "value"}
    return panel


def bars(title: str, unit: str, queries: dict[str, str], note: str = "") -> dict:
    panel = _panel("bargauge", title, unit, queries, note)
    panel["options"] |= {"orientation": "horizontal", "displayMode": "basic"}
    return panel


def graph(title: str, unit: str, queries: dict[str, str], note: str = "") -> dict:
    return _panel("timeseries", title, unit, queries, note)


def stack(title: str, unit: str, queries: dict[str, str], note: str = "") -> dict:
    panel = graph(title, unit, queries, note)
    panel["fieldConfig"]["defaults"]["custom"] = {"stacking": {"mode": "normal"}, "fillOpacity": 60}
    return panel


def row(title: str, panels: list[dict]) -> dict:
    """Folded, for exporters that a site may not have."""
    size = {"w": _COLUMNS, "h": 1}
    return {"type": "row", "title": title, "collapsed": True, "panels": panels, "gridPos": size}


def variable(name: str, series: str, regex: str, *, several: bool, all_value: str = "") -> dict:
    return {
        "type": "query",
        "name": name,
        "datasource": SOURCE,
        "query": f"query_result({series})",
        "regex": regex,
        "refresh": 2,
        "sort": 3,
        "multi": several,
        "includeAll": several,
        "allValue": all_value,
        "current": {"text": "All", "value": "$__all"} if several else {},
    }


def _place(panels: list[dict], top: int = 0, first_id: int = 1) -> list[dict]:
    placed, x, y, bottom = [], 0, top, top
    for number, panel in enumerate(panels, first_id):
        size = panel["gridPos"]
        if x + size["w"] > _COLUMNS:
            x, y = 0, bottom
        placed.append(panel | {"id": number, "gridPos": size | {"x": x, "y": y}})
        x, bottom = x + size["w"], max(bottom, y + size["h"])
        if "panels" in panel:
            placed[-1]["panels"] = _place(panel["panels"], bottom, 100 * number)
    return placed


def dashboard(name: str, title: str, variables: list[dict], panels: list[dict]) -> dict:
    source = {"type": "datasource", "name": "datasource", "query": "prometheus"}
    return {
        "uid": f"gputally-{name}",
        "title": f"gputally: {title}",
        "tags": ["gputally"],
        "schemaVersion": 39,
        "time": {"from": "now-6h", "to": "now"},
        "refresh": "1m",
        "graphTooltip": 1,
        "links": [{"type": "dashboards", "tags": ["gputally"], "keepTime": True}],
        "templating": {"list": [source, *variables]},
        "panels": _place(panels),
    }
