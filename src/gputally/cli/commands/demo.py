import shlex
import signal
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import click

from gputally.cli.console import say
from gputally.model.errors import UsageError
from gputally.render.progress import progress_bar

_HEAD_START_SECONDS = 10  # For the server to start, and to make its first pages.


@click.command("demo")
@click.option("--no-serve", is_flag=True, help="Print the main reports and stop.")
@click.option("--store", metavar="PATH", help="Keep the simulated store in this file.")
@click.option("--host", metavar="H", help="The address to listen on; 127.0.0.1 by default.")
@click.option(
    "--port", type=click.IntRange(0, 65535), metavar="N", help="8765 by default; 0 picks one."
)
def command(no_serve: bool, store: str | None, host: str | None, port: int | None) -> int:
    """See gputally work on a simulated fleet: two clusters, 216 GPUs, 30 days.

    It reads no real cluster, store or config, and sends nothing.

    \b
    gputally demo
    gputally demo --no-serve --store demo.db
    """
    from gputally.cli.demo_site import add_facts, build_site, without_own_settings
    from gputally.cli.main import run
    from gputally.cli.serving import require_server, serve
    from gputally.demo.fleet import simulate
    from gputally.demo.tour import VISITOR, tour
    from gputally.dispatch.config import read_config

    if store and ("://" in store or store.lower() == "none"):
        raise UsageError("The demo's --store is a file. Give a path such as demo.db.")
    if no_serve and (host or port is not None):
        raise UsageError("--no-serve opens no port. Leave out --host and --port.")
    if not no_serve:
        try:
            require_server()
        except UsageError as error:
            raise UsageError(
                f"{error}\nOr see the reports here: gputally demo --no-serve"
            ) from None
    with without_own_settings(), ExitStack() as stack:
        # So that a temporary store is removed.
        stack.callback(
            signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler)
        )
        path = store or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="gputally-demo-")), "demo.db"
        )
        say("Simulating 30 days of two clusters, and collecting them.")
        sys.setswitchinterval(0.0005)  # Or the collector waits for the simulator after each query.
        fleet = simulate(time.time())
        config = str(build_site(fleet, Path(path), progress_bar, with_facts=no_serve))
        hint = f"Any command reads the simulated fleet with --config {shlex.quote(config)}"
        if not no_serve:
            say(hint)
            say("Pages are slower for the first minute, while the month's facts are stored.")
            filling = threading.Timer(_HEAD_START_SECONDS, add_facts, (Path(path), fleet.now))
            filling.daemon = True
            filling.start()
            serve(read_config(config), host=host, port=port, demo_user=VISITOR)
            return 0
        statuses = []
        for words in tour(fleet):
            click.secho(f"\n$ gputally {words}\n", bold=True)
            statuses.append(run([*words.split(), "--config", config]))
        say(hint if store else "To try other commands on this fleet, keep it with --store PATH.")
        return max(statuses)
