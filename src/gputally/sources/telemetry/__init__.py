"""Reads GPU exporters: through Prometheus, directly, or from saved files."""
