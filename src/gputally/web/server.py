"""The listening socket, and the process around the application."""

import errno
import grp
import logging
import os
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

import uvicorn
from msgspec.structs import replace

from gputally.config.decode import nearest
from gputally.config.load import Config
from gputally.dataset.live import LiveDataset
from gputally.dataset.open import open_dataset
from gputally.model.errors import GputallyError, UsageError
from gputally.web.answers import import_reports
from gputally.web.app import make_app
from gputally.web.service import ReportService
from gputally.web.settings import ServeSettings
from gputally.web.signin import Authenticator
from gputally.web.sitemap import FRONT_REPORTS
from gputally.web.views import VIEWS
from gputally.web.workers import Workers

# From this size of store on, reports take long enough to be worth processes of their own.
LARGE_STORE_BYTES = 64 * 2**20
_SIZE_CHECK_SECONDS = 600


class Server:
    def __init__(
        self,
        config: Config,
        settings: ServeSettings,
        *,
        collecting: bool = False,
        demo_user: str | None = None,
    ) -> None:
        """`demo_user` makes it the demo, whose logs are simulated too, seen as that owner."""
        _check_public(settings)
        # A mistyped time is refused now, not on every page.
        LiveDataset(replace(config, settings=replace(config.settings, saved=()))).window  # noqa: B018
        self._settings = settings
        self.service = ReportService(config, settings)
        self.service.is_demo = demo_user is not None
        self._trouble: str | None = None
        simulated = False
        try:
            data = open_dataset(config)
            data.close()
            self._has_store = data.collected is not None
            simulated = data.simulated and not collecting
            self.service.simulated = data.simulated
        except GputallyError as error:
            if config.settings.saved:
                raise
            # The store may be filled later, and the pages say what to do meanwhile.
            self._has_store, self._trouble = True, None if collecting else str(error)
        live_too = config.settings.saved and (config.settings.prometheus or config.settings.scrape)
        named = config.settings.saved and config.settings.scheduler not in (None, "none")
        unguarded = settings.on_loopback and not (settings.has_sign_in or settings.url)
        self.service.only_simulated = simulated and unguarded and not (live_too or named)
        # This machine's logs name real people. The demo's own lie beside its store.
        own_logs = config.settings.logs_folder == Path(f"{config.settings.store}.d", "logs")
        if self.service.only_simulated and not (demo_user or own_logs):
            self._no_logs = tempfile.TemporaryDirectory()
            unlogged = replace(config.settings, violation_logs_path=self._no_logs.name)
            self.service.config = replace(config, settings=unlogged)
        self.authenticator = Authenticator(
            settings, open_to_all=self.service.only_simulated, guest=demo_user
        )
        self._socket = _unix_socket(settings) if settings.socket else _tcp_socket(settings)
        self.port = 0 if settings.socket else self._socket.getsockname()[1]
        self.stopped = threading.Event()
        self._uvicorn = uvicorn.Server(
            uvicorn.Config(
                make_app(self.service, self.authenticator, self.port),
                lifespan="off",
                ws="none",
                log_config=None,
                access_log=False,  # The one-off token is in a URL.
                proxy_headers=False,
                server_header=False,
                timeout_graceful_shutdown=3,
            )
        )

    @property
    def url(self) -> str:
        host = self._settings.host
        host = socket.gethostname() if host in ("0.0.0.0", "::") else host
        own = f"http://{f'[{host}]' if ':' in host else host}:{self.port}"
        return (self._settings.url or ("http://localhost" if not self.port else own)).rstrip("/")

    def greeting(self) -> Iterator[str]:
        settings, one_off = self._settings, self.authenticator.one_off
        if self._trouble:
            yield self._trouble
        if not (settings.on_loopback or settings.socket or self.url.startswith("https:")):
            yield "Plain HTTP shows tokens to the network. Put TLS in front, and set serve.url."
        what = "simulated data " if self.service.simulated else ""
        where = f"on {settings.socket}" if settings.socket else f"at {self.url}/"
        # Once an admin token exists, the link stays out of the log, which others may read.
        if one_off and not self.authenticator.has_admin_token:
            yield f"Serving {what}until Ctrl-C. This link signs you in as an administrator:"
            yield f"{self.url}/?token={one_off}"
        else:
            yield f"Serving {what}{where} until Ctrl-C."

    def run(self) -> None:
        logging.basicConfig(format="gputally: %(message)s")
        # With the default of 5 ms, a page waits that long for the GIL whenever a report is made.
        sys.setswitchinterval(0.001)
        if self._has_store:  # Live systems are asked only when somebody wants to know.
            # The demo has loaded the reports' code already, so it is quicker than a new worker.
            if not self.service.is_demo:
                self._start_workers_if_large()
            threading.Thread(target=self._watch_size, daemon=True).start()
            if FRONT_REPORTS:
                threading.Thread(target=self._make_ahead, daemon=True).start()
        try:
            with suppress(KeyboardInterrupt):
                self._uvicorn.run([self._socket])
        finally:
            self.stopped.set()
            self._socket.close()
            if self.service.workers:
                self.service.workers.close()

    def stop(self) -> None:
        self._uvicorn.should_exit = True

    def _make_ahead(self) -> None:
        """The page that a visitor sees first does not share the processor with the others."""
        self.service.make_ready(FRONT_REPORTS[0][0])
        if self.service.is_demo:
            self._start_workers_if_large()
        for names in FRONT_REPORTS:
            arguments = (names, self.stopped)
            threading.Thread(target=self.service.keep_ready, args=arguments, daemon=True).start()

    def _watch_size(self) -> None:
        while not (self.service.workers or self.stopped.wait(_SIZE_CHECK_SECONDS)):
            self._start_workers_if_large()

    def _start_workers_if_large(self) -> None:
        with suppress(GputallyError), closing(open_dataset(self.service.config)) as data:
            if data.stored_bytes() >= LARGE_STORE_BYTES:
                self.service.workers = Workers(import_reports)


def _check_public(settings: ServeSettings) -> None:
    boards = [name for name, view in VIEWS.items() if view.shared and not view.admin_only]
    for name in set(settings.public) - set(boards):
        raise UsageError(f"serve.public: {name!r} cannot be public. {nearest(name, boards)}")


def _tcp_socket(settings: ServeSettings) -> socket.socket:
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        listener = socket.create_server((settings.host, settings.port), family=family, backlog=512)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None) or 0
        option = "--port" if code in (errno.EADDRINUSE, errno.EACCES) else "--host"
        cause = os.strerror(code) if code > 0 else "the name is not known"
        raise GputallyError(
            f"Cannot listen on {settings.host} port {settings.port}: {cause}. "
            f"Choose another with {option}."
        ) from None
    # Connections inherit it. Without it each small answer waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def _unix_socket(settings: ServeSettings) -> socket.socket:
    """Whoever can open it is believed about who the user is, so it is closed to others."""
    path = Path(os.path.expanduser(settings.socket or ""))
    listener = socket.socket(socket.AF_UNIX)
    try:
        group = grp.getgrnam(settings.socket_group).gr_gid if settings.socket_group else -1
        with socket.socket(socket.AF_UNIX) as probe:
            if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()  # Left by a server that is gone.
        listener.bind(str(path))
        os.chown(path, -1, group)
        path.chmod(0o660 if settings.socket_group else 0o600)
        listener.listen(512)  # Only now can anybody connect.
    except (OSError, KeyError) as error:
        listener.close()
        cause = f"there is no group {settings.socket_group}" if type(error) is KeyError else error
        raise GputallyError(f"Cannot listen on {path}: {cause}. Mend serve.socket.") from None
    return listener
