"""What only a store knows of statements: the closed ones, and its clusters' earlier names."""

import os
from contextlib import AbstractContextManager, nullcontext, suppress
from hashlib import blake2b

from msgspec.structs import replace

from gputally import __version__
from gputally.config.load import Config
from gputally.config.settings import Secret
from gputally.dataset.base import Dataset
from gputally.dataset.open import SOURCE_OPTIONS, open_dataset, store_location
from gputally.dataset.stored import StoredDataset
from gputally.model.errors import GputallyError
from gputally.model.progress import Progress, silent
from gputally.model.statement import Item, Statement
from gputally.model.window import Window
from gputally.sources.schedulers import SYSTEMS
from gputally.store.lines import Lines
from gputally.store.statements import Statements
from gputally.store.store import NO_SCHEDULER, Cluster, encode


def open_for_statements(config: Config, progress: Progress = silent) -> Dataset:
    """The default store is read however old it is, since the closed months are in it."""
    settings, location = config.settings, store_location(config)
    is_default = not (settings.store or settings.saved or SOURCE_OPTIONS & config.named)
    if is_default and location and os.access(location, os.R_OK):
        with suppress(GputallyError):
            stored = replace(config, settings=replace(settings, store=Secret(location)))
            return open_dataset(stored, progress=progress)
    return open_dataset(config, progress=progress)


class Books:
    """Live and saved input have no closed months."""

    def __init__(self, data: Dataset) -> None:
        self._data = data
        self.store = data.store if isinstance(data, StoredDataset) else None
        every = self.store.clusters() if self.store else []
        self._clusters = [c for c in every if c.collected and c.system != NO_SCHEDULER]
        chosen = {each.id for each in data.clusters} if isinstance(data, StoredDataset) else ()
        self.left_out = [each for each in self._clusters if each.id not in chosen]
        self._unread = set(map(_place, self.left_out))
        self._places = set(map(_place, self._clusters))

    def at_one_moment(self) -> AbstractContextManager[None]:
        """No collector's pass, and no other closing, falls between two reads inside."""
        return self.store.database.reading() if self.store else nullcontext()

    def closed(self, month: str) -> Statement | None:
        """With the lines of the clusters that are read."""
        statement = Statements(self.store).closed(month) if self.store else None
        if statement and self.left_out:
            named = ((self.as_named_now(line.item), line) for line in statement.lines)
            statement.lines = [
                line
                for item, line in named
                if (item.in_namespace, item.cluster) not in self._unread
            ]
        return statement

    def checksums(self, month: str) -> dict[str, str | None] | None:
        """As they were when it was closed. None if it is open."""
        return Statements(self.store).checksums(month) if self.store else None

    def checksum(self, window: Window) -> str | None:
        """Of its days' hours and all that prices them. None where that is not all that counts."""
        settings, prices = self._data.settings, self._data.prices
        if not self.store or any(window.start < at < window.end for at in prices.changes):
            return None
        hours = [(c.name, Lines(self.store, c).checksum(window)) for c in self._clusters]
        named = "prices price_overrides currency list_prices spread_costs partition_renamings"
        terms = [getattr(settings, name) for name in named.split()]
        basis = [__version__, self.store.owner_keys, prices.changes, terms, hours]
        return blake2b(encode(basis).encode(), digest_size=16).hexdigest()

    def as_named_now(self, item: Item) -> Item:
        """Its cluster may since have been renamed, merged, or given its first name."""
        if (item.in_namespace, item.cluster) not in self._places:
            for each in self._clusters:
                was_it = item.cluster in (None, *each.state.other_names)
                if was_it and _place(each)[0] == item.in_namespace:
                    return replace(item, cluster=each.name)
        return item

    def has_only_namespaces(self, cluster: str | None) -> bool:
        return (True, cluster) in self._places and (False, cluster) not in self._places

    def is_being_revised(self, window: Window) -> bool:
        """Runs have come in whose hours the collector has yet to work out."""
        stale = (own for each in self._clusters for own in each.state.stale)
        return any(window.overlap_seconds(each.start, each.end) for each in stale)


def _place(cluster: Cluster) -> tuple[bool, str | None]:
    return SYSTEMS[cluster.system].TRAITS.has_namespaces, cluster.name
