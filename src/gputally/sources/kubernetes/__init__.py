"""Kubernetes: nodes, pods, their owners and their claims, from the API or from saved objects."""
