"""`ledger`: where the hours and the money went."""

GROUPINGS = ("cluster", "pool", "model", "node", "qos", "group", "owner", "workload")
LABEL = "label:"  # With a label's key after it, this is a grouping too.
CSV_DECIMALS = 4  # So that many small rows still add up to the cent.
