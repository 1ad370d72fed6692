"""When a notice may be given again."""

from gputally.model.units import SECONDS_PER_HOUR

# A weekly run that starts a little earlier than the last, or across a change of the clocks,
# must not skip a week.
MAX_SLACK_SECONDS = 3 * SECONDS_PER_HOUR


def is_due(last_at: float | None, now: float, gap_seconds: float) -> bool:
    return last_at is None or now - last_at >= gap_seconds - min(MAX_SLACK_SECONDS, gap_seconds / 8)
