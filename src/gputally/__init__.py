"""Which GPUs are free, who holds the rest, and what each workload really uses."""

__version__ = "0.1.0"
__all__ = ["__version__"]
