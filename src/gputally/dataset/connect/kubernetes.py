"""Opens Kubernetes: over saved objects, a kubeconfig, or the account of the pod that we run in."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

from gputally.dataset.base import Dataset
from gputally.model.errors import SourceError, UsageError
from gputally.model.scheduler import Scheduler
from gputally.sources.kubernetes.settings import KubernetesSettings

if TYPE_CHECKING:
    from gputally.sources.kubernetes.access.api import Api
    from gputally.sources.kubernetes.access.kubeconfig import Access
    from gputally.sources.kubernetes.readers import Reader
    from gputally.sources.kubernetes.scheduler import Kubernetes


def connect(data: Dataset) -> Scheduler | None:
    """Imports next to nothing unless there is a cluster: a Slurm site's `free` comes this way."""
    settings = data.config.section("kubernetes", KubernetesSettings)
    named = data.settings.scheduler == "kubernetes" or bool(data.settings.kubeconfig)
    if data.saved("kubernetes"):
        readers = _saved(data, settings)
    elif data.offline and not named:
        return None
    else:
        readers = _live(data, settings, named=named)
    if not readers:
        return None
    from gputally.dataset.connect.kubernetes_history import StateMetrics
    from gputally.sources.kubernetes.scheduler import Kubernetes

    return Kubernetes(readers, settings, data.remarks, StateMetrics(data, settings))


def api_at(data: Dataset, url: str) -> "Api | None":
    """The API server at that URL: of a cluster that is read, or else of any context."""
    from gputally.sources.kubernetes.access.kubeconfig import Kubeconfig
    from gputally.sources.kubernetes.readers import ApiReader

    def openers() -> Iterator[Callable[[], "Api"]]:
        if not data.offline:
            for each in (each for each in data.schedulers if each.system == "kubernetes"):
                yield from (partial(cast("Kubernetes", each).api, name) for name in each.clusters)
        settings = data.config.section("kubernetes", KubernetesSettings)
        with suppress(SourceError):
            config = Kubeconfig(_kubeconfig_files(data.settings.kubeconfig))
            for name in sorted(config.contexts, key=lambda name: name != config.current):
                access = partial(config.access, name)
                yield ApiReader(name, access, settings, data.settings.timeout).api

    for open_api in openers():
        with suppress(SourceError):
            if (api := open_api()).url == url:
                return api
    return None


def _saved(data: Dataset, settings: KubernetesSettings) -> list["Reader"]:
    from gputally.sources.kubernetes.inventory import inventories_of
    from gputally.sources.kubernetes.readers import SavedReader

    wanted = data.settings.cluster
    inventories = inventories_of(data.saved("kubernetes"), _own_name(data, settings), data.now)
    return [
        SavedReader(each)
        for each in inventories
        if not wanted or "all" in wanted or each.cluster in wanted
    ]


def _own_name(data: Dataset, settings: KubernetesSettings) -> str | None:
    """For a cluster that brings no name of its own."""
    wanted = data.settings.cluster
    alone = len(wanted) == 1 and not _has_slurm(data)
    return settings.cluster_name or (wanted[0] if alone else None)


def _has_slurm(data: Dataset) -> bool:
    if data.settings.scheduler == "kubernetes":
        return False
    if data.offline:
        return bool(data.saved("slurm"))
    return bool(data.settings.slurm_path or shutil.which("scontrol") or shutil.which("sacct"))


def _live(data: Dataset, settings: KubernetesSettings, *, named: bool) -> list["Reader"]:
    files = _kubeconfig_files(data.settings.kubeconfig)
    if files and (readers := _contexts(data, settings, files, named=named)) is not None:
        return readers
    account = Path(settings.service_account_path)
    if os.environ.get("KUBERNETES_SERVICE_HOST") and os.access(account / "token", os.R_OK):
        from gputally.sources.kubernetes.access.kubeconfig import in_cluster_access
        from gputally.sources.kubernetes.readers import ApiReader

        name, wanted = _own_name(data, settings) or "in-cluster", data.settings.cluster
        access = partial(in_cluster_access, name, account, os.environ)
        chosen = not wanted or name in wanted or "all" in wanted
        return [ApiReader(name, access, settings, data.settings.timeout)] if chosen else []
    if named:
        lack = f"{files[0]} has no current context" if files else "There is no kubeconfig"
        raise UsageError(
            f"{lack}, and gputally does not run in a pod with a service account. Give "
            "--kubeconfig FILE or --cluster CONTEXT, or read saved objects with --from."
        )
    return []


def _kubeconfig_files(option: str | None) -> list[Path]:
    listed = option or os.environ.get("KUBECONFIG") or "~/.kube/config"
    files = [Path(os.path.expanduser(each)) for each in listed.split(os.pathsep) if each]
    existing = [file for file in files if os.access(file, os.F_OK)]
    if option and not existing:
        raise UsageError(f"The kubeconfig {option} does not exist. Check --kubeconfig.")
    return existing


def _contexts(
    data: Dataset, settings: KubernetesSettings, files: list[Path], *, named: bool
) -> list["Reader"] | None:
    """None if the kubeconfig is empty of any choice."""
    from gputally.sources.kubernetes.access.kubeconfig import Kubeconfig
    from gputally.sources.kubernetes.readers import ApiReader

    timeout, wanted = data.settings.timeout, data.settings.cluster
    try:
        config = Kubeconfig(files)
    except SourceError as error:
        if named:
            raise UsageError(str(error)) from None
        # Slurm may still answer.
        return [ApiReader(None, partial(_fail, error), settings, timeout)]
    if "all" in wanted:
        names = list(
            settings.contexts or filter(None, map(config.context_for, config.cluster_names))
        )
    elif wanted:
        names = [name for name in wanted if config.context_for(name)]
        if (unknown := [name for name in wanted if name not in names]) and not _has_slurm(data):
            raise UsageError(
                f"--cluster: {config.place} has no context {unknown[0]!r}. Choose from: "
                f"{', '.join(config.contexts)}."
            )
    elif not (names := list(settings.contexts or filter(None, [config.current]))):
        return None
    readers: dict[str, Reader] = {}
    for name in names:
        context = config.context_for(name) or name
        # Two contexts of one cluster would count its GPUs twice.
        cluster = config.contexts[context].cluster if context in config.contexts else context
        if cluster in readers:
            data.remarks.note(f"The context {name} is left out: its cluster is read already.")
        readers.setdefault(
            cluster, ApiReader(name, partial(config.access, name), settings, timeout)
        )
    return list(readers.values())


def _fail(error: SourceError) -> "Access":
    raise error
