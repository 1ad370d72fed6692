"""A Report as a table, JSON, CSV or HTML, and a notice as mail."""
