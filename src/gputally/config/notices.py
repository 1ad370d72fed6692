"""The `notices` section of the config."""

from typing import Literal
from urllib.parse import urlsplit

from msgspec import Struct

from gputally.config.settings import Secret
from gputally.model.exemptions import Exemption
from gputally.model.units import Hours


class Webhook(Struct, frozen=True, kw_only=True, rename="kebab"):
    url: Secret  # Slack's is a credential.
    format: Literal["json", "slack"] = "json"
    token: Secret | None = None
    rules: tuple[str, ...] = ()  # Entries or rules. Empty: all.

    def __post_init__(self) -> None:
        _check_url("url", self.url)


class NoticeSettings(Struct, frozen=True, kw_only=True, rename="kebab"):
    digest: bool = False
    exemptions: tuple[Exemption, ...] = ()
    mail_domains: tuple[str, ...] = ()  # Beside email-domain-name.
    namespace_contacts: dict[str, str] = {}

    webhooks: tuple[Webhook, ...] = ()
    alertmanager: tuple[Secret, ...] = ()  # Each member of its cluster. A URL may hold a password.
    alertmanager_token: Secret | None = None
    alertmanager_hours: Hours = 25  # An alert that is not raised again resolves after this long.
    ca_file: str | None = None
    kubernetes_events: bool = False

    def __post_init__(self) -> None:
        for url in self.alertmanager:
            _check_url("alertmanager", url)

    @property
    def has_channels(self) -> bool:
        return bool(self.webhooks or self.alertmanager or self.kubernetes_events)


def _check_url(key: str, url: str) -> None:
    try:
        parts = urlsplit(url)
        good = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        good = False
    if not (good and url.isprintable()):
        raise ValueError(f"{key} is not a URL. Write it like https://host/path")
