import tempfile
import time
from pathlib import Path

import click


@click.command("demo")
@click.option("--no-serve", is_flag=True, help="Print the reports and stop.")
def command(no_serve: bool) -> int:
    """See gputally work on a small simulated cluster."""
    from gputally.cli.main import run
    from gputally.demo.slurm_cluster import CONFIG, OVERSIZED_JOB, simulated_replies
    from gputally.sources.recording import Recording, encode_recording

    now = time.time()
    statuses = []
    with tempfile.TemporaryDirectory() as folder:
        recording, config = Path(folder, "cluster.json"), Path(folder, "config.yaml")
        simulated = Recording(taken_at=now, simulated=True, replies=simulated_replies(now))
        recording.write_bytes(encode_recording(simulated))
        config.write_text(f"violation-logs-path: {folder}\n{CONFIG}")
        for words in ("free", f"job {OVERSIZED_JOB}", "alerts gpu-model-too-powerful"):
            click.secho(f"\n$ gputally {words}\n", bold=True)
            statuses.append(
                run([*words.split(), "--from", str(recording), "--config", str(config)])
            )
    return max(statuses)
