"""Each module here is one exporter's table, `EXPORTER`, and is found by being here."""

import pkgutil
from collections.abc import Collection
from functools import cache
from importlib import import_module

from msgspec.structs import replace

from gputally.model.errors import UsageError
from gputally.model.readings import Reading
from gputally.sources.telemetry.settings import TelemetrySettings, check_unit
from gputally.sources.telemetry.table import Exporter, Labels, Metric, prefixed


@cache
def known_exporters() -> list[Exporter]:
    modules = pkgutil.iter_modules(__path__, f"{__name__}.")
    return [import_module(module.name).EXPORTER for module in modules]


class Tables:
    def __init__(self, settings: TelemetrySettings) -> None:
        self.node_labels = tuple(filter(None, [settings.labels.get("node")]))
        self.by_name: dict[str, tuple[Exporter, Metric]] = {}
        own = Exporter(name="this site's exporter", metrics=settings.mapped_metrics())
        for table in (*(each for each in known_exporters() if not _yields_to(each, own)), own):
            exporter = replace(table, labels=_with_site_labels(table.labels, settings.labels))
            prefix = getattr(settings, table.prefix_setting) if table.prefix_setting else ""
            for name, metric in {**table.metrics, **prefixed(prefix, table.metrics)}.items():
                if unit := settings.units.get(name):
                    metric = replace(metric, unit=unit, mistaken_unit=None)
                self.by_name[name] = exporter, metric
        for name, unit in settings.units.items():
            try:
                check_unit(unit, self.by_name[name][1].reading or "")
            except KeyError:
                hint = "Check its spelling, or map it under telemetry.metrics"
                raise UsageError(f"telemetry.units: {name!r} is no known metric. {hint}.") from None
            except ValueError as error:
                raise UsageError(f"telemetry.units: {name}: {error}.") from None

    def names_for(self, readings: Collection[Reading]) -> list[str]:
        """Also those that only describe devices, unless nothing of a GPU is wanted."""
        found = [
            name
            for name, (_, metric) in self.by_name.items()
            if any(each in readings for each in readings_of(metric))
        ]
        if all(self.by_name[name][0].about_hosts for name in found):
            return found
        return found + [name for name, (_, each) in self.by_name.items() if not readings_of(each)]


def readings_of(metric: Metric) -> list[Reading]:
    return [metric.reading] if metric.reading else list((metric.variants or {}).values())


def _yields_to(table: Exporter, own: Exporter) -> bool:
    """Whether the site has mapped this exporter itself, and so knows its cards by other ids.

    Read both ways, each card would count twice.
    """
    families = {name.partition("_")[0] for name in table.metrics}
    return table.ids_repeat and any(name.partition("_")[0] in families for name in own.metrics)


def _with_site_labels(usual: Labels, site: dict[str, str]) -> Labels:
    added = {fact.replace("-", "_"): label for fact, label in site.items() if fact != "node"}
    return replace(usual, **{fact: (label, *getattr(usual, fact)) for fact, label in added.items()})
