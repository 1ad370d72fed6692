"""The top-level settings. Each is a config key and a GPUTALLY_* variable."""

import os
from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from gputally.model.budgets import Budget
from gputally.model.prices import PriceOverride
from gputally.model.units import Amount, Days, Seconds


class Secret(str):
    """Text that stays out of any repr, and so out of tracebacks and logs."""

    def __repr__(self) -> str:
        return "Secret(...)"


class Settings(Struct, frozen=True, kw_only=True, rename="kebab"):
    # Where to read
    scheduler: Literal["slurm", "kubernetes", "none"] | None = None
    cluster: tuple[str, ...] = ()
    kubeconfig: str | None = None
    prometheus: str | None = None
    scrape: tuple[str, ...] = ()
    saved: tuple[str, ...] = field(default=(), name="from")
    store: Secret | None = None  # A URL may hold a password.
    server: str | None = None
    server_token: Secret | None = None
    fields: str | None = None
    since: str | None = None
    until: str | None = None
    days: Days = 7
    timeout: Seconds | None = None
    slurm_path: str | None = None
    partition_renamings: dict[str, str] = {}
    use_external_db: bool = False
    jobstats_config_path: str = "/etc/jobstats"

    # Money and energy
    prices: dict[str, Amount] = {}
    price_overrides: tuple[PriceOverride, ...] = ()
    currency: str = "USD"
    list_prices: bool = True
    spread_costs: tuple[Literal["free", "stranded"], ...] = ()  # Over those who held cards.
    co2_kg_per_kwh: Amount | None = None
    budgets: tuple[Budget, ...] = ()

    # How to show it
    output: Literal["table", "json", "csv", "html", "parquet"] = "table"
    table: str | None = None
    sort: str | None = None
    show_empty_reports: bool = False
    verbose: bool = False
    log_format: Literal["text", "json"] = "text"  # Of `collect` and `serve`.

    # Mail
    sender: str | None = None
    reply_to: str | None = None
    email_method: Literal["simple", "ldap"] = "simple"
    email_domain_name: str | None = None
    external_emails: dict[str, str] = {}
    email_files_path: str | None = None
    violation_logs_path: str | None = None
    greeting_method: Literal["basic", "getent", "ldap", "custom"] = "basic"
    workday_method: Literal["always", "usa", "file", "custom"] = "always"
    holidays_file: str | None = None
    smtp_server: str = "localhost"
    smtp_port: Annotated[int, Meta(ge=1, le=65535)] = 25
    smtp_tls: Literal["auto", "required", "unverified", "off"] = "auto"
    smtp_ca_file: str | None = None
    smtp_user: str | None = None
    smtp_password: Secret | None = None
    report_emails: tuple[str, ...] = ()
    ldap_server: str | None = None
    ldap_uri: str | None = None
    ldap_dn: str | None = None
    ldap_base_dn: str | None = None
    ldap_password: Secret | None = None
    ldap_uid: str = "uid"
    ldap_displayname: str = "displayname"
    ldap_mail: str = "mail"
    ldap_starttls: bool = False

    def __post_init__(self) -> None:
        names = [each.name for each in self.budgets]
        if twice := [name for name, count in Counter(names).items() if count > 1]:
            raise ValueError(f"two budgets are called {twice[0]!r}; rename one")

    @property
    def logs_folder(self) -> Path:
        state = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        return Path(os.path.expanduser(self.violation_logs_path or f"{state}/gputally/violations"))
