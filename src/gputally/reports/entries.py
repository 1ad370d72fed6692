"""The config's rule entries: which are meant, their settings, and the history that they need."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from threading import Thread
from typing import TYPE_CHECKING

from msgspec import Struct

from gputally.config.decode import canonical, decode, fields_by_key, nearest
from gputally.config.load import Entry
from gputally.model.errors import UsageError
from gputally.model.runs import Run
from gputally.model.scheduler import RunQuery
from gputally.reports.site import Site
from gputally.rules import RULE_NAMES
from gputally.rules.reach import Reach

if TYPE_CHECKING:
    from gputally.rules.rule import Rule

_FIRST_ENTRY = "gpu-model-too-powerful:\n  gpu_util_threshold: 20\n  gpu_mem_usage_max: 10"
_EVERY = frozenset({"all", "*"})


class Policy(Struct, frozen=True):
    """An entry with its settings read."""

    name: str
    kind: str  # The rule's own name.
    rule: "Rule"

    @property
    def title(self) -> str:
        return self.rule.report_title or self.rule.TITLE


def policy_of(entry: Entry) -> Policy:
    from gputally.rules.rule import rule_type

    return Policy(entry.name, entry.rule, decode(entry.values, rule_type(entry.rule), entry.place))


def chosen_entries(site: Site, names: Sequence[str]) -> list[Entry]:
    """The enabled entries with those names or of those rules. Each one left out gets a note."""
    config = site.config
    entries = [entry for entry in config.entries if not names or _named(entry, names)]
    for name in names:
        if canonical(name) not in RULE_NAMES and not any(_named(e, [name]) for e in entries):
            hint = nearest(name, [*RULE_NAMES, *(entry.name for entry in config.entries)])
            raise UsageError(f"There is no rule or entry {name!r}. {hint}")
    unbuilt = [entry.name for entry in entries if entry.rule not in RULE_NAMES]
    notes = [f"Not run, as gputally has no such rule: {', '.join(unbuilt)}."] if unbuilt else []
    entries = [entry for entry in entries if entry.rule in RULE_NAMES]
    if not entries:
        place = config.path or "a file named with --config"
        advice = f"No rule to run is configured. Add an entry to {place}, such as:"
        raise UsageError("\n".join([*notes, advice, "", _FIRST_ENTRY]))
    notes += [f"{entry.name} is not enabled." for entry in entries if not _reach(entry).enabled]
    for note in notes:
        site.remarks.note(note)
    return [entry for entry in entries if _reach(entry).enabled]


def start_history(
    site: Site, entries: Sequence[Entry], pools: Sequence[str] = ()
) -> Callable[[], list[Run]]:
    """Asks the schedulers now, so that the rules can load meanwhile. The result waits for them."""
    query = _narrowest_query(site, [_reach(entry) for entry in entries], pools)
    future: Future[list[Run]] = Future()

    def fetch() -> None:
        try:
            runs = site.history(query) if query else []
            future.set_result([run for run in runs if not pools or set(pools) & set(run.pools)])
        except BaseException as error:
            future.set_exception(error)

    Thread(target=fetch, daemon=True).start()
    return future.result


def _named(entry: Entry, names: Sequence[str]) -> bool:
    return any(canonical(name) in (canonical(entry.name), entry.rule) for name in names)


def _reach(entry: Entry) -> Reach:
    own = {
        key: each for key, each in entry.values.items() if canonical(key) in fields_by_key(Reach)
    }
    return decode(own, Reach, entry.place)


def _narrowest_query(site: Site, reaches: list[Reach], pools: Sequence[str]) -> RunQuery | None:
    """Most of an alert's time is the scheduler's, so it is asked for no more than is judged."""
    chosen = site.settings.cluster
    found = [name for scheduler in site.schedulers for name in scheduler.clusters]
    # An entry without a cluster is for those that gputally finds by itself.
    usual = chosen or (() if site.offline else found) or ["all"]
    clusters = sorted({name for each in reaches for name in each.cluster or usual})
    if chosen and "all" not in chosen:
        clusters = [name for name in chosen if name in clusters or _EVERY & set(clusters)]
        if reaches and not clusters:
            site.remarks.note(f"No entry is for the cluster {', '.join(chosen)}.")
    if not clusters:
        return None
    if _EVERY & set(clusters):
        clusters = ["all"]
    if not any(each.cluster for each in reaches):
        clusters = []
    if not pools and all(each.partitions and "*" not in each.partitions for each in reaches):
        wanted = {name for each in reaches for name in each.partitions}
        renamed = site.settings.partition_renamings
        pools = sorted(wanted | {old for old, new in renamed.items() if new in wanted})
    return RunQuery(
        window=site.window, clusters=tuple(clusters), pools=tuple(pools), detailed=False
    )
