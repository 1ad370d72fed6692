"""The store: its schema, its migrations, and the only SQL."""
