"""Puts the simulated site on disk: a store, and beside it a folder with its config and logs."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from gputally.actions.violation_log import ViolationLog
from gputally.cli.demo_sources import simulated_sources
from gputally.collect import episodes
from gputally.collect.collector import Collector
from gputally.collect.settings import CollectSettings
from gputally.collect.writer import ClusterWriter
from gputally.config.load import ENV_PREFIX, Config
from gputally.demo.fleet import DAYS, Fleet
from gputally.demo.hardware import SLURM
from gputally.demo.site_files import HEADING, audit_files, config_text, past_mails
from gputally.dispatch.config import read_config
from gputally.model.errors import SourceError, UsageError
from gputally.model.progress import Progress, silent
from gputally.model.remarks import Remarks
from gputally.model.units import SECONDS_PER_DAY
from gputally.model.window import Window
from gputally.reports.alerts.entries import policy_of
from gputally.reports.alerts.violations import partitions_key
from gputally.store.database import Database
from gputally.store.store import Store

_REMEDY = "It was not touched. Give --store a new file."
_FAULT_DAYS = 3  # The simulated exporters tell of no older fault.
_SETTINGS = CollectSettings(keep_five_minutes=DAYS + 2, late_samples=0)


def config_beside(store: Path) -> Path:
    return store.with_name(f"{store.name}.d") / "config.yaml"


class _WithoutFacts(Collector):
    """Takes half the time. Reports then work the facts out from buckets: slower, and the same."""

    def derive(
        self, writer: ClusterWriter, remarks: Remarks, deadline: float | None, *, to_the_end: bool
    ) -> None:
        with_faults = Window(writer.now - _FAULT_DAYS * SECONDS_PER_DAY, writer.now)
        episodes.find_losses(writer, self.limits, with_faults)


def build_site(
    fleet: Fleet, store: Path, progress: Progress = silent, *, with_facts: bool = True
) -> Path:
    """Returns the config file. An earlier simulated site is replaced; all else is refused."""
    store = Path(os.path.expanduser(store)).absolute()
    config = config_beside(store)
    try:
        _refuse_what_is_not_ours(store, config)
        _write_files(fleet, store, config)
        for suffix in ("", "-wal", "-shm", "-journal"):
            Path(f"{store.resolve()}{suffix}").unlink(missing_ok=True)
    except OSError as error:
        raise SourceError(
            f"Cannot write {error.filename or store}: {error.strerror}. Name another place with "
            "--store."
        ) from None
    opened = Store.for_writing(str(store), simulated=True)
    with closing(opened.database):
        opened.database.stop_syncing()
        kind = Collector if with_facts else _WithoutFacts
        collector = kind(opened, _SETTINGS, clock=lambda: fleet.now, progress=progress)
        sources = simulated_sources(fleet)
        collector.run_once(sources, since=fleet.window.start)
    if problems := sources.remarks.problems:
        raise SourceError(f"The simulated fleet was not collected in full: {problems[0].message}")
    return config


def add_facts(store: Path, now: float) -> None:
    """Those that `build_site` left out. It may be cut off at any point."""
    opened = Store.for_writing(str(store), simulated=True)
    collector, remarks = Collector(opened, _SETTINGS), Remarks()
    with closing(opened.database), collector.holding_leases():
        for cluster in opened.clusters():
            collector.leases.take(cluster)
            writer = ClusterWriter(opened, collector.leases, cluster, None, remarks, now)
            collector.derive(writer, remarks, None, to_the_end=True)


@contextmanager
def without_own_settings() -> Iterator[None]:
    """GPUTALLY_* variables could lead to a real store, server or scheduler."""
    hidden = {
        name: os.environ.pop(name) for name in list(os.environ) if name.startswith(ENV_PREFIX)
    }
    try:
        yield
    finally:
        os.environ.update(hidden)


def _refuse_what_is_not_ours(store: Path, config: Path) -> None:
    if store.exists() and not store.is_file():
        raise UsageError(f"{store} is not a file. {_REMEDY}")
    if store.exists() and store.stat().st_size:
        with closing(Database(str(store), writable=False)) as database:
            found = Store(database)
            if found.format() and not found.simulated:
                raise UsageError(f"The store {store} holds real data. {_REMEDY}")
    ours = config.is_file() and config.read_bytes().startswith(HEADING.encode())
    if config.parent.exists() and not ours and any(config.parent.iterdir()):
        raise UsageError(f"The demo's config goes in {config.parent}, which is in use. {_REMEDY}")


def _write_files(fleet: Fleet, store: Path, config: Path) -> None:
    logs = config.with_name("logs")
    config.parent.mkdir(parents=True, exist_ok=True)
    config.write_text(config_text(str(store), str(logs)), encoding="utf-8")
    audit = logs / "audit"
    audit.mkdir(parents=True, exist_ok=True)
    for old in (*audit.glob("*.jsonl"), *logs.glob("*/*.csv"), *logs.glob("marks.json")):
        old.unlink()
    for name, content in audit_files(fleet).items():
        (audit / name).write_bytes(content)
    _log_violations(fleet, read_config(str(config)))


def _log_violations(fleet: Fleet, config: Config) -> None:
    """`alerts` goes by these logs to tell who has been mailed lately."""
    rules = {entry.name: policy_of(entry).rule for entry in config.entries}
    for at, name, jobs in past_mails(fleet):
        row = {"Cluster": SLURM, "Alert-Partitions": partitions_key(rules[name].partitions)}
        log = ViolationLog(config.settings, name)
        log.folder.mkdir(exist_ok=True)
        owner = jobs[0].owner or ""
        log.append(owner, [{"User": owner, **row}], at)
