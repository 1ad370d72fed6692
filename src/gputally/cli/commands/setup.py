from collections.abc import Callable
from pathlib import Path

import click
from msgspec.structs import replace

from gputally.cli.console import show
from gputally.cli.frame import common_options
from gputally.config.load import Config
from gputally.dataset.live import LiveDataset
from gputally.dispatch.answer import answer
from gputally.render.text import printable_lines
from gputally.reports.doctor.request import DoctorRequest
from gputally.reports.request import DONE_IN_PART


@click.command("setup")
@click.option("--install", is_flag=True, help="Write the files. Without it they are only shown.")
@click.option(
    "--root",
    type=click.Path(file_okay=False, path_type=Path),
    metavar="DIR",
    help="Put them under this folder.",
)
@common_options
def command(load: Callable[..., Config], install: bool, root: Path | None) -> int:
    """Make a site's config, units and hooks from what is found, then run doctor.

    For Kubernetes it makes the Helm chart's values. It overwrites nothing, and leaves mail and
    enforcement off. It exits with 1 if a link has failed.

    \b
    gputally setup --prometheus http://prometheus:9090 --install
    """
    from gputally.actions.installing import place_file
    from gputally.reports.setup import KEPT, NEW, setup_report, site_plan

    config = load()
    data = LiveDataset(config)
    plan = site_plan(data)
    places = {file.path: place_file(file, root, write=install) for file in plan.files}
    settings = config.settings
    for file in plan.files:
        path, status = places[file.path]
        if not install and status in (NEW, KEPT) and settings.output == "table":
            click.echo(printable_lines(f"==> {path} <==\n{file.text}"))
        if install and file.is_config:  # What the services will read is what is tested.
            config = load(path=str(path))
    doctor = answer("doctor", DoctorRequest(), replace(config, named=config.named - {"server"}))
    report = setup_report(data, plan, places, doctor)
    show(report, settings)
    return DoctorRequest().exit_status(doctor) or DONE_IN_PART * bool(report.problems)
