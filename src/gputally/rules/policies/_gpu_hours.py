"""What the rules that add up the GPU-hours of an owner's findings have in common."""

from gputally.model.units import Hours
from gputally.rules import frame
from gputally.rules.rule import Conditions, Rule


class EnoughGpuHours(Rule, frozen=True, kw_only=True):
    gpu_hours_threshold: Hours = 0  # An owner needs at least this many GPU-hours of such jobs.

    def owner_conditions(self) -> Conditions:
        hours = frame.of_owner("gpu_hours")
        return [hours.at_least("gpu_hours_threshold", self.gpu_hours_threshold)]
