"""All that changes the outside world."""
