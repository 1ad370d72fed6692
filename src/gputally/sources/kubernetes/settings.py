"""The `kubernetes` section of the config."""

from typing import Annotated

from msgspec import Meta, Struct

from gputally.model.units import Amount


class KubernetesSettings(Struct, frozen=True, kw_only=True, rename="kebab"):
    contexts: tuple[str, ...] = ()  # Read when --cluster names none; else the current context.
    namespaces: tuple[str, ...] = ()  # Empty: all.
    cluster_name: str | None = None  # For the in-cluster account and saved objects.
    service_account_path: str = "/var/run/secrets/kubernetes.io/serviceaccount"
    page_size: Annotated[int, Meta(ge=1)] = 2000

    owner_keys: tuple[str, ...] = ()  # Labels or annotations that name a workload's person.
    group_labels: tuple[str, ...] = ()  # Node labels that name the node group.
    # Further resources, each with the cards in one unit. 0 says that it is not a GPU.
    resources: dict[str, Amount] = {}
    # A site's name for a resource, to the usual one: HAMi's names can be changed.
    renamed_resources: dict[str, str] = {}
    reservation_namespaces: tuple[str, ...] = ("kai-resource-reservation", "runai-reservation")
    placeholder_namespaces: tuple[str, ...] = ("kai-scale-adjust", "runai-scale-adjust")
    volcano_memory_factor: Annotated[int, Meta(ge=1)] = 1  # MiB in a unit of vgpu-memory.

    # The label that tells clusters apart in a Prometheus that serves several.
    cluster_label: str = "cluster"
    find_prometheus: bool = True  # For read-only reports, where no telemetry is named.
