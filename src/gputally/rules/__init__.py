"""One small declaration per policy, and one engine. Pure."""

from pathlib import Path

# A rule is a module in policies/. Listing them must not import them: they load Polars.
RULE_NAMES = tuple(
    sorted(
        file.stem.replace("_", "-")
        for file in Path(__file__).with_name("policies").glob("[a-z]*.py")
    )
)
