"""The flags and layouts of the tools that gputally replaces."""
