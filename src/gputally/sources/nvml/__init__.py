"""The cards of this machine, through NVIDIA's management library."""
