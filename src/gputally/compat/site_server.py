"""Jobstats and Job Defense Shield both find Prometheus in Jobstats' config.py."""

from collections.abc import Mapping

from gputally.config.settings import Settings


def prometheus_of(ours: Settings, theirs: Mapping[str, object]) -> dict[str, str]:
    """As a change to our settings. A server of our own, or saved input, comes first."""
    server = theirs.get("PROM_SERVER")
    usable = isinstance(server, str) and not (ours.prometheus or ours.saved)
    return {"prometheus": str(server)} if usable else {}
