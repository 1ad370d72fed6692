"""Coverage-guided fuzzing of our parsers. See docs/reference/limits.md."""
