"""Kubernetes' traits and words: see model.scheduler.System."""

import shlex
from collections.abc import Mapping

from gputally.model.actions import MEANS_OF, Means
from gputally.model.fleet import PastedRequest, Placement
from gputally.model.runs import Ending, Run
from gputally.model.scheduler import AdviceWriter, Traits
from gputally.model.waits import WaitReason

TRAITS = Traits(
    has_accounting=False,
    reaches_any_cluster=False,
    has_namespaces=True,
    lists_all_work=False,
    names_cards=False,
    runs_span_nodes=False,
    reserves_nodes=False,
    drains_on_faults=False,
    endings={
        "Succeeded": Ending.FINISHED,
        **dict.fromkeys(("DeadlineExceeded", "Preempting"), Ending.STOPPED),
        **dict.fromkeys(("Failed", "UnexpectedAdmissionError"), Ending.CRASHED),
        "NodeLost": Ending.NODE_FAILED,
        "Terminating": Ending.REMOVED,
    },
    usual_scheduler="default-scheduler",
    run_noun="pod",
    pool_noun="Node group",
    qos_noun="Priority class",
    run_title="{}",
    id_doubt="write it as NAMESPACE/POD or NAMESPACE/KIND/NAME",
    without_telemetry="no pod is judged",
    without_labels="Their use is known only where they have a node to themselves.",
    how_to_label=(
        "Set DCGM_EXPORTER_KUBERNETES=true on dcgm-exporter and mount the kubelet's pod-resources "
        "folder. If the label has another name, give it as telemetry.labels.pod."
    ),
    how_to_unlabel="Restart the exporter on their nodes.",
    config_template=(
        "# Kubernetes does not record who made a workload. Name the labels or annotations that say "
        "so.\n# kubernetes:\n#   owner-keys: [example.org/owner]\n"
    ),
)


def how_to_ask(placement: Placement) -> str:
    from gputally.sources.kubernetes.advice import pod_fields

    return pod_fields(placement)


def read_request(text: str) -> PastedRequest | None:
    return None


def why_waiting(run: Run) -> WaitReason:
    from gputally.sources.kubernetes.reasons import explain

    return explain(run.reason)


def how_to_close(cluster: str | None, node: str, reason: str) -> str:
    return shlex.join(["kubectl", *([f"--context={cluster}"] if cluster else []), "cordon", node])


def how_to_end(cluster: str | None, workload: Mapping[str, str]) -> list[str]:
    kind, name = workload["kind"].lower(), workload["name"]
    return ["kubectl", "-n", workload["group"], "delete", kind, name]


def how_to_release(cluster: str | None, workload: Mapping[str, str]) -> list[str]:
    name = f"{workload['kind'].lower()}/{workload['name']}"
    scales = MEANS_OF.get(workload["kind"]) is Means.SCALE_TO_ZERO
    change = ["scale", name, "--replicas=0"] if scales else ["delete", name]
    return [
        "kubectl",
        *([f"--context={cluster}"] if cluster else []),
        "-n",
        workload["group"],
        *change,
    ]


def other_nodes_note(environment: Mapping[str, str]) -> str | None:
    return None


def advice_writer() -> AdviceWriter:
    from gputally.sources.kubernetes import changes

    return changes
