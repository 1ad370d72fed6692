"""What the two rules about a job's share of its node have in common."""

from typing import ClassVar

from gputally.model.units import Amount, Hours
from gputally.rules import frame
from gputally.rules.rule import Conditions, Rule


class TooMuchPerGpu(Rule, frozen=True, kw_only=True):
    TABLE_ORDER: ClassVar[tuple[str, ...]] = ("row",)

    gpu_hours_threshold: Hours = 0  # An owner needs more than this many GPU-hours of such jobs.
    cores_per_node: Amount | None = None  # Only for the mail.
    gpus_per_node: Amount | None = None  # Only for the mail.
    cluster_name: str = ""  # Only for the mail.

    def owner_conditions(self) -> Conditions:
        return [frame.of_owner("gpu_hours").above("gpu_hours_threshold", self.gpu_hours_threshold)]

    def placeholders(self) -> dict[str, object]:
        return {"NAME": self.cluster_name, "CORES": self.cores_per_node, "GPUS": self.gpus_per_node}
