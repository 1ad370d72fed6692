"""The mean of a run that holds MIG instances of two sizes, as docs/numbers.md defines it."""

import pytest

from gputally.model.figures import figures_of
from gputally.model.runs import Phase, Run
from gputally.model.usage import Evidence, GpuUse, Usage


@pytest.mark.parametrize(
    ("container", "mean"), [(None, (10 + 70) / 2), ("main", (10 + 3 * 70) / 4)]
)
def test_a_jobs_instances_count_equally_and_a_pods_by_size(container, mean):
    names = dict.fromkeys(
        ("system", "cluster", "scheduler", "id", "raw_id", "workload", "kind"), "x"
    )
    run = Run(**names, container=container, phase=Phase.ENDED, gpus=2, elapsed_seconds=3600)
    card = {"node": "n", "index": 0, "evidence": Evidence.SOLE_TENANT, "model": "A100-SXM4-80GB"}
    gpus = tuple(
        GpuUse(**card, instance=profile, profile=profile, util_pct=pct)
        for profile, pct in (("1g.10gb", 10), ("3g.40gb", 70))
    )
    figures = figures_of(run, Usage(gpus=gpus))
    assert (figures.util_pct, figures.coverage) == (mean, 1)
