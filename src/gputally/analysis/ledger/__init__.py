"""Every GPU-hour, from runs, nodes and readings. Pure, and the same live and from a store."""
