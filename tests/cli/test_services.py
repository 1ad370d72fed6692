import json

import pytest

from tests.slurm_text import row, sacct


@pytest.mark.parametrize("command", ["collect", "serve"])
def test_a_wrong_config_stops_a_service_at_its_start(gputally, tmp_path, command):
    (tmp_path / "c.yaml").write_text("log-format: json\nlagging-gpu: {gpu_hours_treshold: 1}\n")
    outcome = gputally(command, "--config", "c.yaml")
    line = json.loads(outcome.stderr)
    assert (outcome.status, line["level"]) == (2, "error")
    assert "'gpu_hours_threshold'" in line["message"]


def test_json_logs(gputally):
    text = sacct(row(1), "2|2|della")
    outcome = gputally(
        "collect", "--once", "--from", "-", stdin=text, env={"GPUTALLY_LOG_FORMAT": "json"}
    )
    lines = [json.loads(line) for line in outcome.stderr.splitlines()]
    assert [(line["level"], "line 3" in line["message"]) for line in lines] == [("error", True)]
