"""What model servers deliver, what a token costs, and how many replicas they need."""
