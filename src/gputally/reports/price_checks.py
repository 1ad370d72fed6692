"""The lines of `config check` and `doctor` about prices and budgets that can never apply."""

from collections.abc import Iterator
from contextlib import closing, suppress

from msgspec.structs import replace

from gputally.config.decode import nearest
from gputally.config.settings import Settings
from gputally.dataset.base import Dataset
from gputally.dataset.open import store_location
from gputally.model.catalogue import name_words
from gputally.model.checks import Check, Status
from gputally.model.errors import GputallyError
from gputally.model.ledger import Key
from gputally.model.prices import HOLDER_TERMS, PriceOverride, names_model
from gputally.model.scheduler import RunQuery

_TERMS = ("model", "cluster", "pool", "spot", "qos", "owner", "group", "since")
_MEND = "If the name is misspelt, mend it."


def written_price_checks(settings: Settings) -> Iterator[Check]:
    """What shows without asking any system."""
    seen: dict[PriceOverride, PriceOverride] = {}
    for entry in _entries(settings):
        terms = replace(entry, per_hour=0, model=" ".join(sorted(name_words(entry.model or ""))))
        if earlier := seen.get(terms):
            detail = f"{_named(earlier)} never applies: a later price names the same."
            yield Check("prices", Status.WARNING, detail, "Remove it, or give the later a `from`.")
        seen[terms] = entry
        renamed = settings.partition_renamings
        if entry.pool in renamed and entry.pool not in renamed.values():
            detail = f"{_named(entry)} never applies: partition-renamings gives it another name."
            yield Check("prices", Status.WARNING, detail, f"Write {renamed[entry.pool]!r}.")
    for budget in settings.budgets:
        if budget.cost and not seen:
            detail = f"The budget {budget.name!r} is of money, but no price is set."
            yield Check("budgets", Status.WARNING, detail, "Set `prices`, or give it `hours`.")


def used_name_checks(data: Dataset) -> Iterator[Check]:
    """Against the nodes, the window's runs, and all that a store has kept."""
    entries, budgets = _entries(data.settings), data.settings.budgets
    if not (entries or budgets):
        return
    renamed = data.settings.partition_renamings
    cards, runs = (
        {replace(key, pool=renamed.get(key.pool or "", key.pool)) for key in own}
        for own in _keys(data)
    )
    known = {
        name: {value for key in cards | runs if (value := getattr(key, name))}
        for name in ("cluster", "pool", *HOLDER_TERMS)
    }
    # A run that asked for any model had one of its nodes', if those are known.
    with_nodes = {key.cluster for key in cards}
    cards |= {key for key in runs if key.model or key.cluster not in with_nodes}
    places = {(key.cluster, key.pool, key.model, bool(key.spot)) for key in cards}
    for entry in entries:
        if unknown := _unknown(entry, known):
            yield Check("prices", Status.WARNING, f"{_named(entry)} {unknown}", _MEND)
        elif places and not any(_could_match(entry, *each) for each in places):
            detail = f"{_named(entry)} matches no card that is known."
            yield Check("prices", Status.WARNING, detail, "`gputally free --all` lists the models.")
    for budget in budgets:
        if unknown := _unknown(budget, known):
            yield Check("budgets", Status.WARNING, f"The budget {budget.name!r} {unknown}", _MEND)


def _entries(settings: Settings) -> list[PriceOverride]:
    plain = [PriceOverride(per_hour=price, model=model) for model, price in settings.prices.items()]
    return [*plain, *settings.price_overrides]


def _named(entry: PriceOverride) -> str:
    terms = ((name, getattr(entry, name)) for name in _TERMS)
    text = ", ".join(f"{name} {value}" for name, value in terms if value is not None)
    return f"The price {entry.per_hour:g} for {text or 'everything'}"


def _unknown(entry: object, known: dict[str, set[str]]) -> str | None:
    for name, values in known.items():
        if values and (value := getattr(entry, name, None)) and value not in values:
            hint = nearest(value, values)
            hint = f" {hint}" if hint.startswith("Did") else ""
            return f"names the {name} {value!r}, which no known run or node has.{hint}"
    return None


def _could_match(
    entry: PriceOverride, cluster: str | None, pool: str | None, model: str | None, spot: bool
) -> bool:
    """A GPU of no type may be any model: its exporter names it."""
    return (
        entry.cluster in (None, cluster)
        and entry.pool in (None, pool)
        and entry.spot in (None, spot)
        and (not (entry.model and model) or names_model(entry.model, model))
    )


def _keys(data: Dataset) -> tuple[list[Key], list[Key]]:
    """Of the nodes and a store, and of the runs. What is unreadable has other lines."""
    from gputally.store.lines import Lines
    from gputally.store.store import Store

    with data.remarks.muted():
        snapshots = data.ask_if_known(lambda each: each.snapshots())
        runs = data.history(RunQuery(window=data.window), required=False)
    cards = [
        Key(cluster=each.cluster, pool=pool, model=stock.model, spot=node.spot)
        for each in snapshots
        for node in each.nodes
        for stock in node.stocks
        for pool in node.pools or (None,)
    ]
    if (location := store_location(data.config)) and (data.settings.store or not data.offline):
        with suppress(GputallyError), closing((store := Store.for_reading(location)).database):
            cards += [key for each in store.clusters() for key in Lines(store, each).all_keys()]
    return cards, [
        Key(
            **{name: getattr(run, name) for name in ("cluster", *HOLDER_TERMS)},
            pool=next(iter(run.pools), None),
            model=grant.model,
        )
        for run in (*runs, *(run for each in snapshots for run in each.runs or ()))
        for grant in run.grants
    ]
