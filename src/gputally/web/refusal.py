"""A request that is not answered, and why."""

from collections.abc import Iterator
from contextlib import contextmanager

from gputally.model.errors import GputallyError

BAD_REQUEST, NOT_SIGNED_IN, FORBIDDEN, NOT_FOUND, UNAVAILABLE = 400, 401, 403, 404, 503
URL_TOO_LONG = 414


class Refusal(GputallyError):
    def __init__(self, status: int, message: str, parameter: str | None = None) -> None:
        super().__init__(f"{parameter}: {message}" if parameter else message)
        self.status = status
        self.parameter = parameter
        self.reason = message


@contextmanager
def checking(parameter: str) -> Iterator[None]:
    """A ValueError inside the block refuses the request, and names the parameter."""
    try:
        yield
    except ValueError as error:
        raise Refusal(BAD_REQUEST, f"{error}.", parameter) from None
