"""Coverage-guided fuzzing of our parsers. See CONTRIBUTING.md."""
