"""The pages, the API and /metrics. They show reports, and compute nothing."""
