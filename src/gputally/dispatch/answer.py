"""A request's report, for a command or a Python function."""

from contextlib import closing

from gputally.config.load import Config
from gputally.model.report import Report
from gputally.render.progress import progress_bar
from gputally.reports.registry import REQUESTS, request_type
from gputally.reports.request import Request


def answer(command: str, request: Request, config: Config) -> Report:
    """A live request is about this machine's systems, so only --server itself sends it away."""
    if config.settings.server and (not request.live or "server" in config.named):
        from gputally.dispatch.remote import fetch_report

        return fetch_report(command, request, config)
    with closing(request.open_dataset(config, progress_bar)) as data:
        data.window  # noqa: B018 - a mistyped time is refused even where it has no use
        data.may_find_prometheus = _only_reads(command, request)
        data.own_cards_first = request.own_cards_first
        return request.answer(data)


def _only_reads(command: str, request: Request) -> bool:
    """A registered request's subclass may have added a flag that acts."""
    return request.is_dry_run or (command in REQUESTS and type(request) is request_type(command))
