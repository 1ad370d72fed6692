"""A pod's containers as runs: their state, their times and what they asked of the host."""

import re
from datetime import datetime

from gputally.model.amounts import total
from gputally.model.runs import Phase, Run
from gputally.model.units import BYTES_PER_GIB
from gputally.sources.kubernetes.grants import ByContainer, pod_peak
from gputally.sources.kubernetes.inventory import Inventory
from gputally.sources.kubernetes.labels import first
from gputally.sources.kubernetes.objects import (
    UNKNOWN_SCHEDULER,
    Container,
    ContainerStatus,
    Pod,
    Resources,
    condition,
)
from gputally.sources.kubernetes.owners import QUEUE_LABELS, Lineage, Owners, known_labels, person
from gputally.sources.kubernetes.quantities import parse_quantity, quantity_or_none
from gputally.sources.kubernetes.waiting import INACTIVE, KUEUE_GATE, OVER_QUOTA

# The scheduler adds these to its message, after the reason.
_MESSAGE_TAIL = re.compile(" no new claims to deallocate| preemption: ")
_NO_STATUS = ContainerStatus()
_ORDINARY_WAITS = ("", "ContainerCreating", "PodInitializing")


def reserved(pod: Pod, resource: str) -> float:
    """A pod's CPUs or bytes, as the scheduler counts them. Raise ValueError if unreadable."""
    spec, status = pod.spec, pod.status
    given = {}
    # While a resize waits, the spec has the new size and the node has given the old one.
    if resize := condition(status.conditions, "PodResizePending"):
        statuses = status.container_statuses + status.init_container_statuses
        given = {each.name: (each.allocated_resources or {}).get(resource) for each in statuses}

    def amount(container: Container) -> float:
        asked = parse_quantity(_asked(container.resources, resource) or 0)
        if not resize or (old := given.get(container.name)) is None:
            return asked
        return max(parse_quantity(old), 0 if resize.reason == "Infeasible" else asked)

    if spec.resources and resource in spec.resources.requests:
        own = parse_quantity(spec.resources.requests[resource])
    else:
        own, _ = pod_peak(spec, amount)
    return own + parse_quantity(spec.overhead.get(resource, 0))


def _asked(resources: Resources, resource: str) -> str | float | None:
    return resources.requests.get(resource, resources.limits.get(resource))


def runs_of(
    pod: Pod,
    grants: ByContainer,
    lineage: Lineage,
    owners: Owners,
    inventory: Inventory,
    pools: tuple[str, ...] = (),
) -> list[Run]:
    """One for each container that has an entry in `grants`."""
    metadata, spec, status = pod.metadata, pod.spec, pod.status
    namespace = metadata.namespace or "default"
    kind, name = lineage.steps[-1]
    labelling = owners.labelling(lineage)
    now, known_until = inventory.taken_at, inventory.known_until.get(metadata.uid or pod.id)
    phase = Phase.ENDED if pod.finished else Phase.HOLDING if spec.node_name else Phase.WAITING
    started_at = _started_at(pod) if spec.node_name else None
    ended_at = _ended_at(pod, started_at) if pod.finished else None
    until = ended_at if pod.finished else min(now, known_until or now)
    scheduler = spec.scheduler_name or "default-scheduler"
    limit = spec.active_deadline_seconds
    statuses = {each.name: each for each in status.container_statuses}
    statuses.update((each.name, each) for each in status.init_container_statuses)
    reason, held_back = _why_waiting(pod) if phase is Phase.WAITING else (None, False)
    runs = []
    for position, container in enumerate(spec.containers + spec.init_containers):
        if (own := grants.get(container.name)) is None:
            continue
        role = None
        if position >= len(spec.containers):
            role = "sidecar" if container.restart_policy == "Always" else "init"
        own_status = statuses.get(container.name, _NO_STATUS)
        memory = quantity_or_none(_asked(container.resources, "memory"))
        runs.append(
            Run(
                system="kubernetes",
                cluster=inventory.cluster,
                scheduler=None if scheduler == UNKNOWN_SCHEDULER else scheduler,
                id=pod.id,
                raw_id=metadata.uid or pod.id,
                container=container.name,
                role=role,
                workload=f"{namespace}/{kind}/{name}",
                kind=kind,
                name=name,
                owner=person(metadata, labelling) or namespace,
                group=namespace,
                pools=pools,
                qos=spec.priority_class_name or None,
                queue=first(metadata.labels, QUEUE_LABELS),
                labels=known_labels(metadata),
                labelling=labelling,
                quiet=lineage.quiet,
                phase=phase,
                state=_state(pod, own_status),
                reason=reason,
                held_back=held_back,
                at_limit=held_back and (reason or "").startswith(OVER_QUOTA),
                priority=spec.priority if phase is Phase.WAITING else None,
                out_of_memory=_ran_out_of_memory(own_status),
                restarts=own_status.restart_count,
                submitted_at=_seconds(metadata.creation_timestamp),
                started_at=started_at,
                ended_at=ended_at,
                elapsed_seconds=started_at and until and max(0.0, until - started_at),
                limit_seconds=limit,
                expires_at=started_at + limit if started_at and limit else None,
                known_until=None if pod.finished else known_until,
                nodes=(spec.node_name,) if spec.node_name else (),
                address=status.pod_ip or None,
                cpus=quantity_or_none(_asked(container.resources, "cpu")),
                host_mem_gib=memory and memory / BYTES_PER_GIB,
                gpus=total(grant.gpus for grant in own),
                grants=tuple(own),
            )
        )
    return runs


def _seconds(instant: datetime | None) -> float | None:
    """Go's zero time is the year 1."""
    return instant.timestamp() if instant and 1970 < instant.year < 9999 else None


def _started_at(pod: Pod) -> float | None:
    """GPUs are held from the binding on, through the pulling of images."""
    scheduled = condition(pod.status.conditions, "PodScheduled")
    bound = scheduled.last_transition_time if scheduled and scheduled.status == "True" else None
    known = [time for time in map(_seconds, (bound, pod.status.start_time)) if time]
    return min(known) if known else _seconds(pod.metadata.creation_timestamp)


def _ended_at(pod: Pod, started_at: float | None) -> float | None:
    status = pod.status
    ends = [
        each.state.terminated.finished_at
        for each in status.container_statuses + status.init_container_statuses
        if each.state and each.state.terminated
    ]
    if not any(ends):  # An evicted pod's containers may have no end.
        ends = [each.last_transition_time for each in status.conditions]
    return max(filter(None, map(_seconds, ends)), default=started_at)


def _state(pod: Pod, container: ContainerStatus) -> str:
    if pod.finished:
        return pod.status.reason or pod.status.phase
    if pod.metadata.deletion_timestamp:
        return "Terminating"
    if trouble := _trouble(container):
        return trouble
    # The pod holds its GPUs while an init container keeps it from starting.
    troubles = filter(None, map(_trouble, pod.status.init_container_statuses))
    blocking = next(troubles, None) if pod.status.phase == "Pending" else None
    return f"Init:{blocking}" if blocking else pod.status.phase


def _trouble(container: ContainerStatus) -> str | None:
    """As kubectl shows it. Between two back-offs, a crashing container has just ended."""
    state = container.state
    if state and state.waiting and state.waiting.reason not in _ORDINARY_WAITS:
        return state.waiting.reason
    ended = state and state.terminated
    return ended.reason if ended and ended.reason != "Completed" else None


def _ran_out_of_memory(container: ContainerStatus) -> bool:
    ends = (state.terminated for state in (container.state, container.last_state) if state)
    return any(end and end.reason == "OOMKilled" for end in ends)


def _why_waiting(pod: Pod) -> tuple[str, bool]:
    """The reason, and whether it is something other than hardware or its turn in a queue."""
    if gates := [gate.name for gate in pod.spec.scheduling_gates]:
        return f"SchedulingGated: {', '.join(gates)}", KUEUE_GATE not in gates
    scheduled = condition(pod.status.conditions, "PodScheduled")
    if scheduled is None:
        return f"{pod.spec.scheduler_name or 'default-scheduler'} has not looked at it", False
    message = _MESSAGE_TAIL.split(scheduled.message)[0]
    reason = ": ".join(filter(None, (scheduled.reason, message)))
    return reason, scheduled.reason in (INACTIVE, OVER_QUOTA)
