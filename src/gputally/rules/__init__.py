"""One small declaration per policy, and one engine. Pure."""
