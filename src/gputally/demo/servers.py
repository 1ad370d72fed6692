"""vLLM's own metrics, for three of the fleet's services. Their load follows the day."""

from collections.abc import Iterator

import msgspec
from msgspec import Struct

from gputally.demo.exporters import SLOW_BEAT_SECONDS
from gputally.demo.fleet import Fleet
from gputally.demo.hardware import KUBERNETES
from gputally.demo.jobs import Job, liveliness
from gputally.demo.kubernetes import pod_name
from gputally.model.scheduler import Reply
from gputally.model.units import SECONDS_PER_DAY

_DAYS = 8


class DemoServer(Struct, frozen=True):
    """Its figures are a replica's, at the busiest time of the week."""

    model: str
    requests_per_second: float
    input_tokens: int  # Of a request.
    output_tokens: int
    running: float
    cache: float  # What goes beyond 1 waits.


SERVERS = {
    "chat-llm": DemoServer("chat-32b", 3.2, 900, 260, 60, 1.2),  # Saturated.
    "guardrail": DemoServer("guard-1b", 1.5, 400, 6, 1.2, 0.04),  # Quiet.
    "chat-llm-staging": DemoServer("chat-8b", 0, 900, 260, 0, 0),  # Abandoned.
}


def servers_reply(fleet: Fleet) -> Reply:
    """As one answer of Prometheus' query API."""
    jobs = (job for job in fleet.jobs_of(KUBERNETES) if job.name in SERVERS and job.started_at)
    result = [series for job in jobs for series in _series(fleet, job, SERVERS[job.name])]
    answer = {"status": "success", "data": {"resultType": "matrix", "result": result}}
    text = msgspec.json.encode(answer).decode()
    return Reply(source="telemetry", kind="query-reply", text=text, origin="the simulated servers")


def _series(fleet: Fleet, job: Job, server: DemoServer) -> Iterator[dict[str, object]]:
    started, ended = job.started_at or 0, job.ended_at or 0
    beats = range(fleet.now - _DAYS * SECONDS_PER_DAY, fleet.now + 1, SLOW_BEAT_SECONDS)
    times = [at for at in beats if started < at < ended]
    requests, waited, rows = 0, 0.0, []
    for at in times:
        asked = liveliness(at + fleet.utc_offset)
        served = min(asked, 0.97 / server.cache) if server.cache else 0
        seconds = min(SLOW_BEAT_SECONDS, at - started)
        new = round(server.requests_per_second * served * seconds)
        waiting = server.running * (asked - served) * bool(served)
        requests += new
        waited += new * (0.05 + 0.2 * server.cache * served + 0.3 * waiting)
        rows.append(
            {
                "request_success_total": requests,
                "prompt_tokens_total": requests * server.input_tokens,
                "generation_tokens_total": requests * server.output_tokens,
                "time_to_first_token_seconds_sum": round(waited, 2),
                "time_to_first_token_seconds_count": requests,
                "kv_cache_usage_perc": round(server.cache * served, 3),
                "num_requests_running": round(server.running * served),
                "num_requests_waiting": round(waiting),
            }
        )
    pod = pod_name(job, 0)
    labels = {"cluster": KUBERNETES, "namespace": pod.namespace, "pod": pod.pod}
    for name in rows[0] if rows else ():
        values = [(at, str(row[name])) for at, row in zip(times, rows, strict=True)]
        metric = {"__name__": f"vllm:{name}", "model_name": server.model, **labels}
        yield {"metric": metric, "values": values}
