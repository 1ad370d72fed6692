"""The pages, and the menu. A report that is not listed gets a plain page outside the menu."""

from typing import Literal

from msgspec import Struct

from gputally.web.views import VIEWS


class Page(Struct, frozen=True):
    path: str
    title: str
    report: str
    template: str = "report"
    under: str | None = None  # The menu's entry for a page that has none.
    tab: bool = False  # It is a tab of that entry's page.
    fields: tuple[str, ...] | None = None  # The options in its form, if not all.
    since: str | None = None  # Its window if none is chosen, where the command's is too long.
    present: bool = False  # Without a window it is about now, and not the last days.
    timeless: bool = False  # No window applies.
    # A server with a store makes its report ahead of time. Slow ones have a queue of their own.
    ahead: Literal["quick", "slow"] | None = None
    flags: tuple[str, ...] = ()  # Always set for its report.
    more: tuple[str, ...] = ()  # Pages that are loaded into its foot.


# By what a person came to do. An entry's icon is in templates/icons.html, under its path.
MENU = {
    "": [Page("", "Overview", "overview", "overview", ahead="quick")],
    "Run jobs": [
        Page(
            *("free", "Free GPUs", "free", "free"),
            fields=("fit", "partition", "model"),
            timeless=True,
            ahead="quick",
        ),
        Page("mine", "My jobs", "job", "mine", fields=(), flags=("me",)),
        Page("waits", "Waits", "waits", "waits", ahead="quick"),
    ],
    "Cut waste": [
        Page("workloads", "Workloads", "workloads", "workloads", present=True, ahead="quick"),
        Page(
            *("inference", "Model servers", "inference", "inference"),
            fields=("group", "owner"),
            flags=("timeline",),
        ),
        Page("rightsize", "Right-sizing", "rightsize"),
        Page("alerts", "Alerts", "alerts", "alerts", more=("audit",), ahead="slow"),
    ],
    "Track costs": [
        Page("ledger", "Ledger", "ledger", "ledger", ahead="quick"),
        Page("statement", "Statements", "statement", "statement", timeless=True),
        Page("budgets", "Budgets", "budgets", "budgets", fields=(), timeless=True, ahead="slow"),
    ],
    "Plan capacity": [
        Page(
            *("whatif", "What if", "whatif", "whatif"),
            fields=("add", "remove", "add-node", "remove-node", "stop-idle", "follow-advice"),
            flags=("curve",),
        ),
        Page("mig-plan", "MIG plan", "mig-plan"),
    ],
    "Run the fleet": [
        Page("nodes", "Infrastructure", "nodes", "nodes", fields=(), present=True, ahead="quick"),
        Page("health", "Health", "health", "health", ahead="slow"),
        Page("reliability", "Reliability", "reliability", "reliability", ahead="slow"),
        Page("status", "Status", "store-status", timeless=True, more=("doctor",), ahead="quick"),
    ],
}
_OUTSIDE_MENU = [
    Page("search", "Search", "workloads", "search", fields=(), since="30d"),
    Page(
        *("job", "Workload", "job", "job"),
        under="workloads",
        fields=(),
        present=True,
        flags=("no-advice",),
    ),
    Page(
        *("advice", "Advice", "job", "advice"),
        under="workloads",
        fields=(),
        present=True,
        flags=("only-advice",),
    ),
    Page("why", "Rules", "why", "why", under="alerts", fields=()),
    Page("audit", "Sent and done", "audit", under="alerts", tab=True),
    Page("impact", "Impact", "impact", under="alerts", tab=True),
    Page("backtest", "Backtest", "backtest", "backtest", under="alerts", tab=True),
    Page("gpus", "Cards", "gpus", under="nodes", timeless=True),
    Page("card", "Card", "card", "card", under="nodes", fields=(), since="24h"),
    Page("doctor", "Doctor", "doctor", under="status", timeless=True),
]
MENU_PAGES = [page for section in MENU.values() for page in section]
_LISTED = [*MENU_PAGES, *_OUTSIDE_MENU]
_REPORTS = {page.report for page in _LISTED}
PAGES = {page.path: page for page in _LISTED} | {
    name: Page(name, view.command, name) for name, view in VIEWS.items() if name not in _REPORTS
}
FRONT_REPORTS = [
    [page.report for page in _LISTED if page.ahead == queue] for queue in ("quick", "slow")
]
