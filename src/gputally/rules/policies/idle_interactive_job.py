import re
from typing import ClassVar

import polars as pl

from gputally.model.purpose import Purpose
from gputally.rules import frame
from gputally.rules.policies._idle import Idle
from gputally.rules.rule import Conditions


class IdleInteractiveJob(Idle, frozen=True, kw_only=True):
    """Notebooks and interactive jobs that were left with their GPUs idle.

    One that is running is judged on its last `idle_minutes`, and one that has ended on its whole
    run. Open OnDemand's sessions, salloc, Kubeflow notebooks and JupyterHub's servers are known
    without any setting.
    """

    TITLE: ClassVar = "Idle Notebooks and Interactive Jobs"
    SUBJECT: ClassVar = "Your interactive session holds an idle GPU"
    SAW: ClassVar = (
        "<NUM-JOBS> of your notebooks or interactive jobs on <CLUSTER> left their GPUs idle for "
        "<IDLE-MINUTES> minutes or more:"
    )
    CHANGE: ClassVar = (
        "Save your work and end the session when you leave it: closing the browser does not. "
        "Edit and explore in a session without a GPU, and submit long runs as batch jobs."
    )

    # Further names of interactive jobs or workloads. `*` stands for any text.
    names: tuple[str, ...] = ("bash", "sh", "zsh", "tcsh", "jupyter*", "*notebook*", "code-server*")

    def conditions(self) -> Conditions:
        patterns = "|".join(".*".join(map(re.escape, each.split("*"))) for each in self.names)
        named = pl.col("name").str.contains(f"(?i)^(?:{patterns})$") if self.names else False
        known = pl.col("purpose") == Purpose.INTERACTIVE.value
        wanted = "interactive, or named like a shell or a notebook"
        return [frame.PURPOSE.testing("interactive", "is", wanted, known | named), *self.idleness()]


RULE = IdleInteractiveJob
