"""Pods that were deleted, rebuilt from what kube-state-metrics said of them."""
