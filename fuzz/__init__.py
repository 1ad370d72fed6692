"""Coverage-guided fuzzing of our parsers. See docs/limits.md."""
