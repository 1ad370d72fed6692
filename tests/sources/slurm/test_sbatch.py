"""Requests that are pasted in sbatch's own form. The values are those of `man sbatch`."""

import pytest

from gputally.model.fleet import FitRequest
from gputally.reports.free.fitting import parse_request

SCRIPT = """#!/bin/bash
#SBATCH -J "my run" --nodes=1  # It's one node.
##SBATCH --constraint=old
#SBATCH --gres=gpu:a100:2
#SBATCH --mem=16gb
"""


@pytest.mark.parametrize(
    ("text", "models", "amounts"),
    [
        ("--gres=gpu:a100:2", ("a100",), {"gpus": 2}),
        ("gpu:a100_1g.10gb", ("a100_1g.10gb",), {}),
        ("gres=gpu:2080ti:3", ("2080ti",), {"gpus": 3}),
        ("--gres gpu --mem 2048", (), {"mem_gib": 2}),
        ("sbatch -G h100:4 -c8 job.sh -c 1", ("h100",), {"gpus": 4, "cpus": 8}),
        ("-n 2 -c 3 --gpus-per-task=2 --mem-per-cpu=1G", (), {"gpus": 4, "cpus": 6, "mem_gib": 6}),
        ("-G2 --cpus-per-gpu=4 --mem-per-gpu=10G", (), {"gpus": 2, "cpus": 8, "mem_gib": 20}),
        ("srun --gpus=1 \\\n --gpus=2 --pty bash", (), {"gpus": 2}),
        (SCRIPT + "python train.py -n 5", ("a100",), {"gpus": 2, "mem_gib": 16}),
        # A page's field has one line.
        (SCRIPT.replace("\n", " "), ("a100",), {"gpus": 2, "mem_gib": 16}),
    ],
)
def test_options(text, models, amounts):
    pasted = parse_request(text)
    assert (pasted.models, pasted.request) == (models, FitRequest(**amounts))


@pytest.mark.parametrize(
    ("limit", "minutes"),
    [("90", 90), ("4:00", 4), ("4:00:00", 240), ("1-2", 1560), ("1-2:30", 1590), ("0", None)],
)
def test_time_limits(limit, minutes):
    assert parse_request(f"-G1 -t {limit}").request.seconds == (minutes and 60 * minutes)


def test_where_and_for_whom():
    pasted = parse_request("-G1 -p gpu,short -w a[1-2] -A physics --qos=long")
    assert (pasted.pools, pasted.nodes) == (("gpu", "short"), ("a1", "a2"))
    assert pasted.unheeded == ("account", "qos")


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("sbatch job.sh", "asks for no GPU"),
        ("-G1 -N2", "only one node"),
        ("-G1 -C h100", "'constraint' cannot be taken into account"),
        ("-G1 --exclusive", "'exclusive' cannot be taken into account"),
        ("-G1 -p", "'partition' lacks its value"),
        ("-G1 mem=64G", "do not mix"),
        ("-G0", "from 1 up"),
        ("-G1 --mem=0", "above 0"),
        ("-G1 -t 4h", "like 4:00:00"),
        ("--gres=shard:2", "not one kind of GPU"),
        ("--gres=gpu:a100:1,gpu:v100:1", "not one kind of GPU"),
        ("-G1 -J 'open", "not closed"),
    ],
)
def test_what_could_change_the_answer_is_refused(text, error):
    with pytest.raises(ValueError, match=error):
        parse_request(text)
