"""Slurm's commands, saved output and JSON."""
