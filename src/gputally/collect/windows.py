"""Sets of times, as windows in order that do not touch."""

from collections.abc import Iterable

from gputally.model.window import Window


def joined(windows: Iterable[Window], within: Window | None = None) -> list[Window]:
    result: list[Window] = []
    for each in sorted(windows, key=lambda window: window.start):
        start, end = each.start, each.end
        if within:
            start, end = max(start, within.start), min(end, within.end)
        if start >= end:
            continue
        if result and start <= result[-1].end:
            last = result.pop()
            start, end = last.start, max(last.end, end)
        result.append(Window(start, end))
    return result


def without(windows: Iterable[Window], done: Window) -> list[Window]:
    parts = (
        part
        for each in windows
        for part in (
            Window(each.start, min(each.end, done.start)),
            Window(max(each.start, done.end), each.end),
        )
    )
    return joined(parts)


def steps(window: Window, seconds: float) -> list[Window]:
    """Cut at multiples of `seconds`, with no short step at the end."""
    first = int(window.start // seconds) + 1
    cuts = [n * seconds for n in range(first, int(window.end // seconds - 0.25) + 1)]
    cuts = [at for at in cuts if window.start + seconds / 4 < at < window.end]
    return list(map(Window, [window.start, *cuts], [*cuts, window.end]))
