"""What to say when an optional part of the package is not installed."""

from gputally.model.errors import UsageError


def missing_extra(needer: str, extra: str) -> UsageError:
    """The remedy installs from the checkout: on PyPI the name is not ours."""
    return UsageError(
        f"{needer} needs the extra gputally[{extra}]. In gputally's checkout, run "
        f"`pipx install --force '.[{extra}]'` with every extra that you use, or "
        f"`pip install '.[{extra}]'` in its venv."
    )
