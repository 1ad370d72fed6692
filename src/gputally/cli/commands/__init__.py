"""One module per command, named after it and exporting `command`."""
