"""What each node offered over time. A row grows for as long as its node stays the same."""

from collections.abc import Iterable

from gputally.model.capacity import Spell, Supply
from gputally.model.window import Window
from gputally.store.store import Cluster, Store, encode


def spells_in(store: Store, cluster: Cluster, window: Window) -> list[Spell]:
    rows = store.database.rows(
        "SELECT node, since, until, document FROM spells "
        "WHERE cluster_id = ? AND until > ? AND since < ? ORDER BY since",
        (cluster.id, window.start, window.end),
    )
    supplies = {document: store.decode(document, Supply) for document in {row[3] for row in rows}}
    return [Spell(node, start, end, supplies[document]) for node, start, end, document in rows]


def add_spells(store: Store, cluster: Cluster, spells: Iterable[Spell]) -> None:
    """They must lie outside the time that is stored already."""
    database = store.database
    spells = sorted(spells, key=lambda spell: spell.start)
    if not spells:
        return
    before = {
        (node, until, document): since
        for node, since, until, document in database.rows(
            "SELECT node, since, until, document FROM spells WHERE cluster_id = ? AND until = ?",
            (cluster.id, spells[0].start),
        )
    }
    longer, new = [], []
    for spell in spells:
        document = encode(spell.supply)
        if (since := before.get((spell.node, spell.start, document))) is None:
            new.append((cluster.id, spell.node, spell.start, spell.end, document))
        else:
            longer.append((spell.end, cluster.id, spell.node, since))
    database.run_each(
        "UPDATE spells SET until = ? WHERE cluster_id = ? AND node = ? AND since = ?", longer
    )
    database.insert("spells", new)
