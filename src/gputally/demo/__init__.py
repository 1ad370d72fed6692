"""A simulated cluster that emits real wire formats."""
