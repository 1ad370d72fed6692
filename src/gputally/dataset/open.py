"""Chooses between the live systems and a store."""

import os
import time
from pathlib import Path

from gputally.config.load import Config
from gputally.dataset.base import Dataset
from gputally.dataset.live import LiveDataset
from gputally.model.errors import GputallyError
from gputally.model.progress import Progress, silent

SOURCE_OPTIONS = {"prometheus", "scrape", "kubeconfig"}  # With one, no default store is read.
_FRESH_SECONDS = 3600


def open_dataset(
    config: Config, *, progress: Progress = silent, live: bool = False, prefer_store: bool = False
) -> Dataset:
    """`live` is for work on the systems themselves, such as collecting or cancelling.

    With `prefer_store`, the default store is read while a collector keeps it up, since it
    remembers more than the sources do.
    """
    settings, location = config.settings, store_location(config)
    if live or settings.saved or location is None:
        return LiveDataset(config, progress)
    if settings.store:
        return _stored(config, location, progress)
    data = LiveDataset(config, progress)
    if SOURCE_OPTIONS & config.named or not os.access(location, os.R_OK):
        return data
    if not (settings.prometheus or settings.scrape or data.schedulers):
        return _stored(config, location, progress)
    return (prefer_store and _covering_store(data, location)) or data


def store_location(config: Config) -> str | None:
    """The store that the settings name, or else the default one, which may not exist."""
    if named := config.settings.store:
        return None if named.lower() == "none" else str(named)
    home = os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")
    return str(Path(home, "gputally/store.db"))


def _stored(config: Config, location: str, progress: Progress) -> Dataset:
    from gputally.dataset.stored import StoredDataset

    return StoredDataset(config, location, progress)


def _covering_store(data: Dataset, location: str) -> Dataset | None:
    try:
        stored = _stored(data.config, location, data.progress)
    except GputallyError:
        return None
    stored.close()  # It connects again if it is read.
    collected, window = stored.collected, data.window
    assert collected
    assert window
    reaches = collected.end > min(window.end, time.time() - _FRESH_SECONDS)
    return stored if reaches and collected.start <= window.start and stored.schedulers else None
