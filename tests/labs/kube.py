"""A real Kubernetes control plane on loopback, and builders of the objects to put in it.

The nodes and their GPUs are simulated: there is no kubelet, so the lab writes each pod's status.
"""

import base64
import json
import os
import ssl
import subprocess
import uuid
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

import httpx
import pytest
import yaml

from tests.labs.support import free_ports, require, wait_until

SCRIPT = Path(__file__).with_name("kube-lab")
PROGRAMS = Path(os.environ.get("KUBE_LAB_BIN") or Path(__file__).parents[2] / ".labs/kube/bin")
GPU = "nvidia.com/gpu"
H100 = "NVIDIA-H100-80GB-HBM3"

_CLUSTER_WIDE = {
    *("Node", "Namespace", "ClusterRole", "ClusterRoleBinding", "CustomResourceDefinition"),
    *("ResourceSlice", "DeviceClass", "CertificateSigningRequest", "ClusterQueue"),
}


def stamp(seconds):
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def thing(
    version, kind, name, namespace=None, *, labels=None, annotations=None, owner=None, **rest
):
    """Any object. Its uid comes from its name; a real API server replaces it."""
    metadata = {
        "name": name,
        "uid": str(uuid.uuid5(uuid.NAMESPACE_URL, f"{namespace}/{kind}/{name}")),
    }
    metadata |= {"labels": labels or {}, "annotations": annotations or {}}
    if namespace:
        metadata["namespace"] = namespace
    if owner:
        reference = {key: owner[key] for key in ("apiVersion", "kind")}
        reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
        metadata["ownerReferences"] = [reference | {"controller": True}]
    return {"apiVersion": version, "kind": kind, "metadata": metadata, **rest}


def features(product=H100, count=8, memory=81920, **more):
    """GPU Feature Discovery's labels. `sharing_strategy` stands for `gpu.sharing-strategy`."""
    values = {"product": product, "count": count, "memory": memory, "replicas": 1} | more
    return {f"{GPU}.{key.replace('_', '-')}": str(value) for key, value in values.items()}


def node(
    name, resources=None, labels=None, *, allocatable=None, ready="True", annotations=None, **spec
):
    """By default eight whole cards of 80 GiB, 64 CPUs and 512 GiB."""
    capacity = {"cpu": "64", "memory": "512Gi", "pods": "250"}
    capacity |= _texts({GPU: 8} if resources is None else resources)
    status = {
        "capacity": capacity,
        "allocatable": capacity | _texts(allocatable or {}),
        "conditions": [{"type": "Ready", "status": ready}],
    }
    labels = features() if labels is None else labels
    return thing(
        "v1", "Node", name, labels=labels, annotations=annotations, spec=spec, status=status
    )


def container(limits=None, name="main", *, sidecar=False, claims=(), **more):
    resources = {"limits": _texts(limits or {})}
    if claims:
        resources["claims"] = [{"name": claim} for claim in claims]
    policy = {"restartPolicy": "Always"} if sidecar else {}
    return {"name": name, "image": "none", "resources": resources, **policy, **more}


def pod(
    name,
    limits=None,
    on=None,
    *,
    namespace="ml",
    phase=None,
    started=None,
    ended=None,
    labels=None,
    annotations=None,
    owner=None,
    status=None,
    **spec,
):
    """Running if it is `on` a node. Other keywords are fields of its spec."""
    spec = {"containers": [container(limits)]} | spec | ({"nodeName": on} if on else {})
    state = {"phase": phase or ("Succeeded" if ended else "Running" if on else "Pending")}
    if started:
        state["startTime"] = stamp(started)
    if ended:
        end = {"terminated": {"exitCode": 0, "finishedAt": stamp(ended)}}
        state["containerStatuses"] = [
            {"name": each["name"], "image": "none", "imageID": "", "restartCount": 0, "state": end}
            for each in spec["containers"]
        ]
    details = {"labels": labels, "annotations": annotations, "owner": owner}
    return thing("v1", "Pod", name, namespace, **details, spec=spec, status=state | (status or {}))


def controller(kind, name, containers, namespace="ml", *, annotations=None, pod_spec=None, **spec):
    """A Deployment, StatefulSet or Job, whose pods the real controllers then make."""
    template = {
        "metadata": {"labels": {"app": name}},
        "spec": {"containers": containers, **(pod_spec or {})},
    }
    if kind == "Job":
        template["spec"]["restartPolicy"] = "Never"
    else:
        spec["selector"] = {"matchLabels": {"app": name}}
    version = "batch/v1" if kind == "Job" else "apps/v1"
    spec["template"] = template
    return thing(version, kind, name, namespace, annotations=annotations, spec=spec)


def as_list(*objects):
    """As `kubectl get -o json` prints them."""
    return json.dumps({"apiVersion": "v1", "items": objects, "kind": "List", "metadata": {}})


def _texts(amounts):
    return {name: str(amount) for name, amount in amounts.items()}


class KubeLab:
    def __init__(self, folder, bare):
        self._bare = bare
        self.folder = Path(folder)
        self.kubeconfig = self.folder / "kubeconfig"
        self.port = free_ports(3)
        self.url = f"https://127.0.0.1:{self.port}"
        self._made = []
        self._namespaces = set()

    def script(self, action, *arguments):
        environment = {
            "PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}",
            "KUBE_LAB_PORT": str(self.port),
            "KUBE_LAB_BARE": "1" * self._bare,
            "HOME": str(self.folder),
        }
        command = [SCRIPT, action, self.folder, *arguments]
        subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL, timeout=180)

    def connect(self):
        self.config = yaml.safe_load(self.kubeconfig.read_text())
        self.token = self.config["users"][0]["user"]["token"]
        self.http = httpx.Client(
            base_url=self.url,
            headers={"Authorization": f"Bearer {self.token}"},
            verify=ssl.create_default_context(cafile=self.folder / "tls.crt"),
            timeout=120,
            trust_env=False,
        )

    def kubectl(self, *arguments):
        environment = {
            "PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}",
            "HOME": str(self.folder),
        }
        command = ["kubectl", "--kubeconfig", self.kubeconfig, *arguments]
        return subprocess.check_output(command, env=environment, text=True, timeout=60)

    def request(self, method, path, body=None, **options):
        response = self.http.request(method, path, json=body, **options)
        assert response.is_success, response.text
        return response.json()

    def patch(self, path, body):
        headers = {"Content-Type": "application/merge-patch+json"}
        return self.request("PATCH", path, body, headers=headers)

    def create(self, *objects):
        """Returns the last as the server has it. A running or finished pod gets its status."""
        for each in objects:
            self.namespace(each["metadata"].get("namespace"))
            body = each | {"metadata": {k: v for k, v in each["metadata"].items() if k != "uid"}}
            made = self.request("POST", _collection(each), body)
            path = f"{_collection(each)}/{each['metadata']['name']}"
            self._made.append(path)
            if each["kind"] == "Pod" and each["spec"].get("nodeName"):
                made = self.patch(f"{path}/status", {"status": each["status"]})
        return made

    def expose(self, name, server, labels, port=9090, port_name="web"):
        """The Service `NAMESPACE/NAME` before a server that listens on `own_address`.

        The proxy takes only an endpoint that is a pod's, and the lab has no endpoints controller.
        """
        namespace, _, name = name.partition("/")
        behind = pod(name, namespace=namespace, schedulerName="none")
        self.create(behind)
        self.patch(f"{_path_of_pod(behind)}/status", {"status": {"podIP": server.host}})
        target = {"kind": "Pod", "name": name, "namespace": namespace}
        subset = {
            "addresses": [{"ip": server.host, "targetRef": target}],
            "ports": [{"name": port_name, "port": server.port}],
        }
        spec = {"clusterIP": "None", "ports": [{"name": port_name, "port": port}]}
        self.create(
            thing("v1", "Service", name, namespace, labels=labels, spec=spec),
            thing("v1", "Endpoints", name, namespace, subsets=[subset]),
        )

    def namespace(self, name):
        if name and name not in self._namespaces:
            self.http.post("/api/v1/namespaces", json={"metadata": {"name": name}})
            accounts = f"/api/v1/namespaces/{name}/serviceaccounts"
            self.http.post(accounts, json={"metadata": {"name": "default"}})
            self._namespaces.add(name)

    def define(self, group, version, kind):
        """A custom resource that takes any content."""
        plural = _plural(kind)
        schema = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
        served = {"name": version, "served": True, "storage": True}
        spec = {
            "group": group,
            "scope": "Cluster" if kind in _CLUSTER_WIDE else "Namespaced",
            "names": {"kind": kind, "plural": plural},
            "versions": [served | {"schema": {"openAPIV3Schema": schema}}],
        }
        name = f"{plural}.{group}"
        definition = thing("apiextensions.k8s.io/v1", "CustomResourceDefinition", name, spec=spec)
        self.http.post(_collection(definition), json=definition)
        wait_until(lambda: self.http.get(f"/apis/{group}/{version}/{plural}").is_success, name)
        wait_until(lambda: group in self.http.get("/apis").text, group)

    def pods(self):
        return self.request("GET", "/api/v1/pods")["items"]

    def run_pods(self, count, started=None):
        """Waits until that many pods are bound, and starts them as a kubelet would."""

        def bound():
            pods = [each for each in self.pods() if each["spec"].get("nodeName")]
            return len(pods) >= count and pods

        pods = wait_until(bound, f"{count} bound pods")
        for each in pods:
            if each["status"]["phase"] == "Pending":
                status = {"phase": "Running"} | ({"startTime": stamp(started)} if started else {})
                self.patch(f"{_path_of_pod(each)}/status", {"status": status})
        return pods

    def clear(self):
        """Deletes what was created, and every node and pod."""
        now = {"gracePeriodSeconds": 0, "propagationPolicy": "Background"}
        while self._made:
            self.http.request("DELETE", self._made.pop(), json=now)
        self.request("DELETE", "/api/v1/nodes")

        def gone():
            pods = self.pods()
            for namespace in {each["metadata"]["namespace"] for each in pods}:
                sets = f"/apis/apps/v1/namespaces/{namespace}/replicasets"
                self.http.request("DELETE", sets, json=now)
                self.http.request("DELETE", f"/api/v1/namespaces/{namespace}/pods", json=now)
            return not pods

        wait_until(gone, "the pods to go")

    def account(self, name, rules, namespace=None):
        """The token of a service account that may list `rules`, {API group: resources}."""
        home, rbac = namespace or "default", "rbac.authorization.k8s.io"
        kind = "Role" if namespace else "ClusterRole"
        allowed = [
            {"apiGroups": [group], "resources": resources, "verbs": ["list"]}
            for group, resources in rules.items()
        ]
        binding = {
            "roleRef": {"apiGroup": rbac, "kind": kind, "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": home}],
        }
        self.create(
            thing("v1", "ServiceAccount", name, home),
            thing(f"{rbac}/v1", kind, name, namespace, rules=allowed),
            thing(f"{rbac}/v1", f"{kind}Binding", name, namespace, **binding),
        )
        path = f"/api/v1/namespaces/{home}/serviceaccounts/{name}/token"
        token = self.request("POST", path, {"spec": {}})["status"]["token"]
        first = f"/api/v1{f'/namespaces/{namespace}' if namespace else ''}/{rules[''][0]}"
        headers = {"Authorization": f"Bearer {token}"}
        wait_until(lambda: self.http.get(first, headers=headers).is_success, "the binding")
        return token

    def write_config(self, file, user=None, cluster=None, namespace="default", name="lab"):
        """A kubeconfig for this lab. `cluster` adds to or overrides the server's entry."""
        authority = base64.b64encode((self.folder / "tls.crt").read_bytes()).decode()
        server = {"server": self.url, "certificate-authority-data": authority} | (cluster or {})
        context = {"cluster": name, "user": name, "namespace": namespace}
        content = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": name,
            "clusters": [{"name": name, "cluster": server}],
            "users": [{"name": name, "user": {"token": self.token} if user is None else user}],
            "contexts": [{"name": name, "context": context}],
        }
        file.write_text(yaml.safe_dump(content))
        return file


def _plural(kind):
    if kind == "Endpoints":
        return "endpoints"
    return kind.lower() + ("es" if kind.endswith("s") else "s")


def _collection(each):
    version, namespace = each["apiVersion"], each["metadata"].get("namespace")
    scope = "" if each["kind"] in _CLUSTER_WIDE else f"/namespaces/{namespace}"
    return f"/{'apis' if '/' in version else 'api'}/{version}{scope}/{_plural(each['kind'])}"


def _path_of_pod(each):
    return "/api/v1/namespaces/{namespace}/pods/{name}".format(**each["metadata"])


@contextmanager
def running_lab(folder, *, bare=False):
    """`bare` leaves out the controllers and the scheduler."""
    lab = KubeLab(folder, bare)
    lab.script("up")
    try:
        lab.connect()
        lab.clear()
        yield lab
        lab.http.close()
    finally:
        lab.script("down")


@pytest.fixture(scope="session")
def kube_server(tmp_path_factory):
    servers = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")
    require(*servers, "kubectl", "openssl", "jq", path=PROGRAMS)
    with running_lab(tmp_path_factory.mktemp("kube")) as lab:
        yield lab


@pytest.fixture
def kube(kube_server):
    """The lab without any node or pod."""
    kube_server.clear()
    return kube_server
