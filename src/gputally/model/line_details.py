"""What a ledger line takes from its run: the QOS, and the values of labels."""

from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from gputally.model.dating import in_stretch, series_spelling
from gputally.model.identity import identity
from gputally.model.ledger import NONE, Line, Loss
from gputally.model.runs import Run


def qos_of(run: Run) -> str | None:
    """Every job has one, though a saved list may leave it out. A pod need not."""
    return run.qos or (NONE if run.is_pod else None)


def labels_of(run: Run, keys: Sequence[str]) -> tuple[str | None, ...]:
    return tuple(_label(run, key) for key in keys)


def add_labels(entries: Iterable[Line | Loss], runs: Iterable[Run], keys: Sequence[str]) -> None:
    """All are of one cluster."""
    by_identity = {identity(run): run for run in runs}
    for each in entries:
        if each.run in by_identity:
            then = in_stretch(by_identity[each.run], each.key.stretch)
            each.key = replace(each.key, labels=labels_of(then, keys))


def _label(run: Run, key: str) -> str | None:
    """The pod's, or else its namespace's. None where either might have had it unseen."""
    if not run.is_pod:
        return NONE
    labelling = run.labelling
    if run.labels is None:  # Rebuilt from kube-state-metrics, which exports only some labels.
        pod = labelling.pod if labelling else {}
        return pod.get(key) or pod.get(series_spelling(key))
    if value := run.labels.get(key):
        return value
    # A namespace that was read has at least the label kubernetes.io/metadata.name.
    if labelling is None or (labelling.unread and not labelling.namespace):
        return None
    return labelling.namespace.get(key, NONE)
