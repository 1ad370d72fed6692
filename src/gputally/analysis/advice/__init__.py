"""What a workload needs, how much slower it would be elsewhere, and where it should go."""
