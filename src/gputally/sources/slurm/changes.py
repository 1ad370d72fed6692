"""Advice in Slurm's words. It is only ever shown."""

import math
import shlex
from collections import Counter
from collections.abc import Sequence

from gputally.model.advice import Change, NodeLayout
from gputally.model.autoscalers import Scaling
from gputally.model.catalogue import mig_profile
from gputally.model.fleet import Snapshot, Stock
from gputally.sources.slurm.gres import GPU
from gputally.sources.slurm.values import duration_option

HOW_TO_APPLY = (
    "Put the #SBATCH lines in place of the script's own for the same things (--gpus counts as "
    "--gres, and --mem-per-cpu as --mem)."
)


def fraction_schemes(snapshot: Snapshot, stock: Stock) -> list[str]:
    """None: shards and MPS are in the stock itself."""
    return []


def overlay(change: Change) -> None:
    """A batch script has no such thing."""


def own_autoscaler(workload: str) -> None:
    """A job has none."""


def scaling_text(change: Scaling) -> str:
    if change.replicas == 0:
        return shlex.join(["scancel", change.workload])
    quiet = change.schedule
    by_night = quiet and f", and {quiet.replicas} from {quiet.from_hour} to {quiet.until_hour} UTC"
    return f"# Run {change.replicas} of these servers{by_night or ''}, as jobs or an array's tasks."


def change_text(change: Change) -> str:
    gpus, cpus = change.gpus, change.cpus
    # With several GPUs there may be a task to each, and accounting does not say.
    devices = math.ceil((change.run.gpus or 1) / (len(change.run.nodes) or 1))
    per_gpu = devices if gpus is None else gpus
    options = {
        "partition": change.pool,
        "gres": None if gpus is None else _gres(change),
        "cpus-per-task": per_gpu <= 1 and cpus,
        "cpus-per-gpu": per_gpu > 1 and cpus and math.ceil(cpus / per_gpu),
        "mem": change.host_mem_gib and f"{change.host_mem_gib}G",
        "time": change.limit_seconds and duration_option(change.limit_seconds),
    }
    return "\n".join(
        f"#SBATCH --{name}={shlex.quote(str(value))}" for name, value in options.items() if value
    )


def _gres(change: Change) -> str:
    offer, grants = change.offer, change.run.grants
    if not change.gpus:
        return "none"
    if offer and offer.shares:
        return ":".join(filter(None, (offer.sharing.value, offer.model, str(offer.shares))))
    one_model = len({grant.model for grant in grants}) == 1
    model = offer.model if offer else grants[0].model if one_model else None
    return ":".join(filter(None, (GPU, model, str(change.gpus))))


def layout_text(layouts: Sequence[NodeLayout]) -> str:
    """What slurm.conf and gres.conf must say once the cards are partitioned."""
    # With AutoDetect a type need only be part of the detected name, as a bare profile always is.
    models = (stock.model or "" for layout in layouts for stock in layout.node.stocks)
    prefixes = (name.partition(found.name)[0] for name in models if (found := mig_profile(name)))
    prefix = next(prefixes, "")
    lines = ["# slurm.conf: the Gres of these nodes"]
    used: set[str] = set()
    for layout in layouts:
        counts = Counter(prefix + each.name for card in layout.cards for each in card)
        used |= set(counts)
        whole = {layout.whole_model: layout.cards.count(())} if () in layout.cards else {}
        gres = (
            ":".join(filter(None, (GPU, model, str(count))))
            for model, count in (whole | counts).items()
        )
        lines.append(f"NodeName={layout.node.name} Gres={','.join(gres)}")
    if used:
        tracked = ",".join(sorted(f"gres/{GPU}:{model}" for model in used))
        lines.append(f"# slurm.conf: add to AccountingStorageTRES: {tracked}")
    lines.append("# gres.conf")
    lines += [f"NodeName={layout.node.name} AutoDetect=nvml" for layout in layouts]
    lines.append("# On each node, drained, and then restart slurmd and slurmctld:")
    lines += [
        f"#   nvidia-mig-parted apply -f mig-config.yaml -c {shlex.quote(layout.config_name)}"
        for layout in layouts
    ]
    return "\n".join(lines)
