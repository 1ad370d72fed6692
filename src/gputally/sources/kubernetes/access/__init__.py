"""Reaching an API server as kubectl would: kubeconfig, credentials, paging and retries."""
