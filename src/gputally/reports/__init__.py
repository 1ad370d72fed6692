"""One function per question, returning a Report."""
