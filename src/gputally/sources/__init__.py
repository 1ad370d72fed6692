"""Outside text in, model out. Fetching and parsing are separate; parsers are pure."""
