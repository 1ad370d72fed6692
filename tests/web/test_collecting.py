import re
import signal
import subprocess
import sys

import httpx

from tests.labs.prometheus import card, exposition
from tests.labs.support import wait_until


def test_one_process_collects_and_serves_from_nothing(exporter, tmp_path):
    exporter.text = exposition([("DCGM_FI_DEV_GPU_UTIL", card("n1", 0), 73)])
    words = ["serve", "--collect", "--port", "0", "--scheduler", "none", "--scrape", exporter.url]
    environment = {"HOME": str(tmp_path), "PATH": ""}
    environment |= {"GPUTALLY_SERVE_REFRESH": "0.1", "GPUTALLY_COLLECT_INTERVAL": "2"}
    command = [sys.executable, "-m", "gputally", *words]
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = server.stderr.readline() + server.stderr.readline()
            base, token = re.search(r"(http://\S+)/\?token=(\S+)", said).groups()
            headers = {"Authorization": f"Bearer {token}"}
            with httpx.Client(
                base_url=base, headers=headers, timeout=60, trust_env=False
            ) as client:

                def collected():
                    answer = client.get("/api/v1/gpus").json()
                    return answer.get("tables", {}).get("cards", {}).get("rows") and answer

                answer = wait_until(collected, "the first collection", seconds=120)
        finally:
            server.send_signal(signal.SIGTERM)
        assert (server.wait(60), "Traceback" in server.stderr.read()) == (0, False)
    assert answer["tables"]["cards"]["rows"][0]["util_pct"] == 73
    assert any(note.startswith("From the store") for note in answer["notes"])


def test_nothing_to_collect_stops_the_server(gputally):
    outcome = gputally("serve", "--collect", "--port", "0", "--scheduler", "none")
    assert (outcome.status, "nothing to collect" in outcome.stderr) == (2, True)
