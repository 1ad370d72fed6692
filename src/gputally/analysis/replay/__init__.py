"""The past as it looked at the time, for trying a rule on it."""
