"""The `telemetry:` section of the config."""

import re
from typing import Annotated, Literal

from msgspec import Meta, Struct, structs

from gputally.model.readings import HOST, Reading
from gputally.model.units import Seconds
from gputally.sources.telemetry.table import UNITS, Labels, Metric

_QUOTED = r'"(?:[^"\\\n]|\\.)*"|\'(?:[^\'\\\n]|\\.)*\'|`[^`]*`'
_MATCHER = rf"\s*(?:[a-zA-Z_]\w*|{_QUOTED})\s*(?:=~|!~|!=|=)\s*(?:{_QUOTED})\s*"
_FACTS = ("node", *(field.encode_name for field in structs.fields(Labels)))
_DERIVED = (
    Reading.BUSY_PCT,
    Reading.FLOP_PCT,
    Reading.STALE,
    Reading.NO_SENSOR,
    Reading.HELD,
    *HOST,
)


class MappedMetric(Struct, frozen=True, kw_only=True, rename="kebab"):
    reading: str
    unit: str = "plain"
    per_holder: bool = False  # The value is a job's or a pod's own part of the card.

    def __post_init__(self) -> None:
        known = [str(reading) for reading in Reading if reading not in _DERIVED]
        if self.reading not in known:
            raise ValueError(f"{self.reading!r} is not a reading. Choose from: {', '.join(known)}")
        check_unit(self.unit, self.reading)


class TelemetrySettings(Struct, frozen=True, kw_only=True, rename="kebab"):
    # Sent to the Prometheus server only, never to an exporter.
    token: str | None = None
    token_file: str | None = None
    username: str | None = None
    password: str | None = None
    password_file: str | None = None
    tenant: str | None = None
    tenant_header: str = "X-Scope-OrgID"
    headers: dict[str, str] = {}
    selector: str = ""

    ca_file: str | None = None
    client_cert: str | None = None
    client_key: str | None = None
    verify_tls: bool = True
    retries: Annotated[int, Meta(ge=0, le=10)] = 2

    labels: dict[str, str] = {}
    node_names: dict[str, str] = {}
    # The order in which the scheduler numbers a node's cards.
    card_order: Literal["driver", "device-files"] | None = None
    units: dict[str, str] = {}
    metrics: dict[str, MappedMetric] = {}
    amd_prefix: str = "amd_"
    ignored_namespaces: tuple[str, ...] = ("kai-resource-reservation", "runai-reservation")
    stale_after: Seconds = 180

    def __post_init__(self) -> None:
        if self.matchers and not re.fullmatch(f"{_MATCHER}(,{_MATCHER})*", self.matchers):
            raise ValueError('selector must be label matchers, such as cluster="alpha"')
        if (self.token or self.token_file) and self.username:
            raise ValueError("a token and a username exclude each other. Keep one")
        if (self.password or self.password_file) and not self.username:
            raise ValueError("password needs a username")
        if self.client_key and not self.client_cert:
            raise ValueError("client-key needs client-cert")
        for fact in self.labels.keys() - set(_FACTS):
            raise ValueError(f"labels: {fact!r} is not one of {', '.join(_FACTS)}")
        for name in self.metrics:
            if not re.fullmatch(r"[^\W\d][\w:./-]*|:[\w:]*", name):
                raise ValueError(f"metrics: {name!r} is not a metric's name")

    def __repr__(self) -> str:
        return "TelemetrySettings(...)"  # It holds secrets.

    @property
    def has_credentials(self) -> bool:
        in_header = "authorization" in map(str.lower, self.headers)
        return bool(self.token or self.token_file or self.username or self.client_cert or in_header)

    @property
    def matchers(self) -> str:
        return self.selector.strip().removeprefix("{").removesuffix("}").strip().rstrip(",")

    def mapped_metrics(self) -> dict[str, Metric]:
        return {
            name: Metric(Reading(each.reading), each.unit, own=each.per_holder)
            for name, each in self.metrics.items()
        }


def check_unit(unit: str, reading: str) -> None:
    suitable = [name for name, each in UNITS.items() if reading.endswith(each.quantity)]
    if unit not in suitable:
        raise ValueError(f"{unit!r} is not a unit of {reading}. Choose from: {', '.join(suitable)}")
