"""The nouns, units, time windows and the GPU catalogue. No I/O."""
