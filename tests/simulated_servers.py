"""Simulated model servers: their pods, and their metrics as Prometheus would have them."""

import json
import os
from itertools import accumulate

from tests.labs import kube
from tests.simulated_site import HOUR, T0

CONFIG = "prices: {h100: 3}\nkubernetes: {cluster-name: cloud}\n"
_CONTROLLERS = {"LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1"}


class Servers:
    """Each pod has one H100, at 3.00 an hour. Samples come every `step` seconds from T0."""

    def __init__(self, hours=2, step=60):
        self.step, self.end = step, T0 + round(hours * HOUR)
        self.times = range(T0, self.end + 1, step)
        self.objects = [kube.node("n1", {kube.GPU: 64}, kube.features(count=64))]
        self.series = []

    def pod(self, name, workload="Deployment/chat", started=T0 - HOUR, gpus=1, **more):
        """Returns the labels that Prometheus gives its series."""
        kind, owner = workload.split("/")
        parent = kube.thing(
            _CONTROLLERS.get(kind, "apps/v1"), kind, owner, more.get("namespace", "ml")
        )
        limits = {kube.GPU: gpus} if gpus else {}
        self.objects.append(kube.pod(name, limits, "n1", started=started, owner=parent, **more))
        return {"namespace": more.get("namespace", "ml"), "pod": name, "instance": f"{name}:8000"}

    def add(self, name, labels, values):
        """A number, a list or a function of the time. None leaves a gap."""
        samples = [
            (at, v) for at, v in zip(self.times, self._each(values), strict=False) if v is not None
        ]
        self.series.append(({"__name__": name, **labels}, samples))

    def counter(self, name, labels, growth, first=1000):
        """`growth` is for each step, up to the sample at that time."""
        self.add(name, labels, list(accumulate(self._each(growth)[1:], initial=first)))

    def vllm(self, labels, requests=1, cache=0.05, running=1, waiting=0):
        """A request has 100 tokens in and 10 out, and its first takes 0.2 s."""
        labels = {"model_name": "llama", "engine": "0"} | labels
        counts = {"prompt_tokens_total": 100, "generation_tokens_total": 10}
        counts |= {"time_to_first_token_seconds_sum": 0.2, "time_to_first_token_seconds_count": 1}
        for name, each in counts.items():
            self.counter(f"vllm:{name}", labels, [n * each for n in self._each(requests)])
        self.counter("vllm:request_success_total", labels | {"finished_reason": "stop"}, requests)
        gauges = {"kv_cache_usage_perc": cache, "num_requests_running": running}
        for name, values in (gauges | {"num_requests_waiting": waiting}).items():
            self.add(f"vllm:{name}", labels, values)

    def deployment(self, name, replicas, **load):
        for number in range(replicas):
            self.vllm(self.pod(f"{name}-{number}", f"Deployment/{name}"), **load)

    def save(self, folder, since=0, until=None, *, samples=True):
        """The --from options for what could have been saved at `until`."""
        until = until or self.end
        result = [
            {"metric": labels, "values": values}
            for labels, own in self.series
            if (values := [[at, str(value)] for at, value in own if since <= at <= until])
        ]
        texts = {"objects.json": kube.as_list(*self.objects)}
        if samples:
            data = {"resultType": "matrix", "result": result}
            texts["samples.json"] = json.dumps({"status": "success", "data": data})
        for name, text in texts.items():
            (folder / name).write_text(text)
            os.utime(folder / name, (until, until))
        return [word for name in texts for word in ("--from", str(folder / name))]

    @property
    def window(self):
        return ["--since", str(T0), "--until", str(self.end)]

    def _each(self, values):
        if isinstance(values, list):
            return values
        return [values(at) if callable(values) else values for at in self.times]


def autoscaler(name, least, most, **more):
    target = {"apiVersion": "apps/v1", "kind": "Deployment", "name": name}
    spec = {"scaleTargetRef": target, "minReplicas": least, "maxReplicas": most}
    return kube.thing(
        "autoscaling/v2", "HorizontalPodAutoscaler", f"{name}-hpa", "ml", spec=spec, **more
    )
