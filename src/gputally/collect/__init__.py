"""The loop that fills the store."""
