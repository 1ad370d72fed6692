"""A node fails under the real Slurm and Kubernetes: live, from a recording and from a store."""

import os
import subprocess
import time

import pytest

from tests.labs import kube as k8s
from tests.labs.support import wait_until


def three_ways(gputally, since, *options, env=None):
    window = ["--since", str(since)]
    for command in (["record", "lab.json"], ["collect", "--once", "--store", "lab.db"]):
        done = gputally(*command, *window, *options, env=env)
        assert done.status == 0, done.stderr
    for source, own_env in (
        (options, env),
        (["--from", "lab.json"], None),
        (["--store", "lab.db"], None),
    ):
        done = gputally("reliability", *window, *source, "-o", "json", env=own_env)
        assert done.status == 0, done.stderr
        yield done


@pytest.mark.every_slurm
def test_slurm(gputally, slurm):
    since = int(time.time())
    crash = slurm.shell("as_user news sbatch --parsable -w h01 -G1 --wrap 'sleep 1; false'").strip()
    large = slurm.start_job("games", "-N2 -w a01,a02 --gres=gpu:2")
    small = slurm.start_job("mail", "-w a02 --gres=gpu:1 --no-requeue")
    try:
        wait_until(lambda: slurm.state(crash) == "FAILED", "the crash")
        slurm.shell("scontrol update nodename=a02 state=down reason=test")
        wait_until(lambda: slurm.state(small) == "NODE_FAIL", "the failure to be accounted")
        wait_until(lambda: "DOWN" in slurm.shell("sacctmgr -nP show event node=a02"), "its event")
        for done in three_ways(gputally, since, env=slurm.env):
            [failure] = done.rows("failures")
            assert (failure["node"], failure["cause"]) == ("a02", "node down")
            assert {each["id"] for each in failure["holders"]} == {large, small}
            nodes = {row["node"]: row for row in done.rows("nodes")}
            assert [nodes[name]["failures"] for name in ("a01", "a02", "h01")] == [0, 1, 0]
            assert (nodes["a02"]["outages"], nodes["h01"]["crashes"]) == (1, 1)
    finally:
        slurm.shell(f"scancel {large} {small}; scontrol update nodename=a02 state=resume || true")
        wait_until(lambda: not slurm.shell(f"squeue -h -j {large},{small}"), "the jobs to end")
        wait_until(lambda: slurm.shell("sinfo -h -n a02 -p gpu -o %t").strip() == "idle", "a02")


def test_kubernetes(gputally, kube):
    """A node stops its heartbeat, and the real controllers notice and evict its pod."""
    since, toleration = int(time.time()) - 7200, {"operator": "Exists", "effect": "NoExecute"}
    details = {"started": since + 3600, "tolerations": [toleration | {"tolerationSeconds": 0}]}
    pods = [k8s.pod(f"on-{name}", {k8s.GPU: 4}, name, **details) for name in ("sound", "dying")]
    kube.create(k8s.node("sound"), k8s.node("dying"), *pods)

    def evicted():
        beat = {"type": "Ready", "status": "True", "lastHeartbeatTime": k8s.stamp(time.time())}
        kube.patch("/api/v1/nodes/sound/status", {"status": {"conditions": [beat]}})
        return [p["spec"]["nodeName"] for p in kube.pods() if "deletionTimestamp" in p["metadata"]]

    command = [
        *("kube-controller-manager", f"--kubeconfig={kube.kubeconfig}", "--secure-port=0"),
        *("--leader-elect=false", "--node-monitor-period=500ms", "--node-monitor-grace-period=4s"),
        "--controllers=node-lifecycle-controller,taint-eviction-controller",
    ]
    path = {"PATH": f"{k8s.PROGRAMS}{os.pathsep}{os.environ['PATH']}"}
    with subprocess.Popen(command, env=path, stderr=subprocess.DEVNULL) as controllers:
        try:
            assert wait_until(evicted, "the eviction", 60) == ["dying"]
        finally:
            controllers.kill()
    for done in three_ways(gputally, since, "--kubeconfig", kube.kubeconfig):
        [failure] = done.rows("failures")
        assert (failure["node"], failure["holders"][0]["id"]) == ("dying", "ml/on-dying")
        assert failure["interrupted_hours"] == pytest.approx(4, abs=0.1)
        assert done.total("nodes")["node_days"] == pytest.approx(2 / 24, rel=0.04)
    month = ("--month", time.strftime("%Y-%m", time.gmtime(since + 3600)))
    for source in (("--kubeconfig", kube.kubeconfig), ("--store", "lab.db")):
        billed = gputally("statement", *month, *source, "-o", "json").rows("lines")
        assert [row["kind"] for row in billed] == ["usage", "node-failure"]
