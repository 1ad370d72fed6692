"""Kubeconfigs, paging, overload and rights, through the real command and a real API server."""

import base64
import json
import select
import socket
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import yaml

from tests.labs.kube import GPU, node, pod
from tests.labs.support import free_port


@pytest.fixture(scope="module")
def lab(kube_server):
    kube_server.clear()
    kube_server.create(
        node("n"),
        *(pod(f"p{n}", {GPU: 1}, "n") for n in range(4)),
        pod("theirs", {GPU: 1}, "n", namespace="other"),
    )
    return kube_server


@pytest.fixture
def free(gputally, lab, tmp_path):
    def run(*arguments, env=None, **config):
        file = lab.write_config(tmp_path / "kubeconfig", **config)
        return gputally("free", "-o", "json", "--kubeconfig", file, *arguments, env=env)

    return run


def whole(outcome):
    assert outcome.status == 0, outcome.stdout + outcome.stderr
    [row] = outcome.rows("nodes")
    return (row["allocated"], row["free"], len(row["holders"])) == (5, 3, 5)


class Gate(BaseHTTPRequestHandler):
    """Stands before the lab. It tunnels, or forwards what `interfere` does not answer."""

    def do_GET(self):
        gate = self.server
        gate.paths.append(self.path)
        if not (answer := gate.interfere(self.path)):
            real = gate.lab.http.get(self.path, headers={"Accept": self.headers["Accept"]})
            answer = real.status_code, {}, real.text
        status, headers, body = answer
        self.send_response(status)
        for header in headers.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body.encode())

    def do_CONNECT(self):
        self.server.paths.append(self.path)
        with socket.create_connection(("127.0.0.1", self.server.lab.port)) as server:
            self.send_response(200)
            self.end_headers()
            other = {server: self.connection, self.connection: server}
            while ready := select.select(list(other), [], [], 5)[0]:
                if not (data := ready[0].recv(65536)):
                    return
                other[ready[0]].sendall(data)

    def log_message(self, *_):
        pass


@pytest.fixture
def gate(lab):
    with ThreadingHTTPServer(("127.0.0.1", 0), Gate) as server:
        server.lab, server.paths, server.interfere = lab, [], lambda path: None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def certificate(lab, tmp_path):
    key, request, signed = (tmp_path / name for name in ("client.key", "csr", "client.crt"))
    for command in (
        f"req -new -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -keyout {key} -out {request} "
        "-subj /CN=ann/O=system:masters",
        f"x509 -req -in {request} -CA {lab.folder}/tls.crt -CAkey {lab.folder}/tls.key -days 1 "
        f"-set_serial 2 -out {signed}",
    ):
        subprocess.run(["openssl", *command.split()], check=True, capture_output=True)
    return signed, key


def plugin(folder, body, version="v1", **more):
    script = folder / "plugin"
    script.write_text(f"#!{sys.executable}\nimport json, os, sys\n{body}\n")
    script.chmod(0o755)
    api_version = f"client.authentication.k8s.io/{version}"
    return {"exec": {"apiVersion": api_version, "command": "./plugin", **more}}


def test_a_token_and_files_beside_the_kubeconfig(free, lab, tmp_path):
    (tmp_path / "token").write_text(lab.token + "\n")
    (tmp_path / "ca.crt").write_text((lab.folder / "tls.crt").read_text())
    authority = {"certificate-authority-data": "", "certificate-authority": "ca.crt"}
    assert whole(free(user={"tokenFile": "token"}, cluster=authority))


def test_a_client_certificate(free, certificate):
    signed, key = (base64.b64encode(file.read_bytes()).decode() for file in certificate)
    assert whole(free(user={"client-certificate-data": signed, "client-key-data": key}))


@pytest.mark.parametrize("version", ["v1", "v1beta1"])
def test_a_plugin_gets_its_arguments_and_runs_once(free, lab, tmp_path, version):
    body = (
        f"open({str(tmp_path / 'calls')!r}, 'a').write(os.environ['KUBERNETES_EXEC_INFO'])\n"
        "print(json.dumps({'status': {'token': sys.argv[1] + os.environ['REST']}}))"
    )
    rest = [{"name": "REST", "value": lab.token[5:]}]
    user = plugin(tmp_path, body, version, args=[lab.token[:5]], env=rest, provideClusterInfo=True)
    assert whole(free(user=user))
    asked = json.loads((tmp_path / "calls").read_text())
    assert asked["apiVersion"] == f"client.authentication.k8s.io/{version}"
    assert (asked["spec"]["interactive"], asked["spec"]["cluster"]["server"]) == (False, lab.url)


def test_a_plugin_is_run_again_when_its_token_is_refused(free, tmp_path, certificate):
    signed, key = (file.read_text() for file in certificate)
    fresh = {"clientCertificateData": signed, "clientKeyData": key}
    body = (
        f"first = not os.path.exists('ran'); open('ran', 'w')\n"
        f"print(json.dumps({{'status': {{'token': 'stale'}} if first else {fresh!r}}}))"
    )
    assert whole(free(user=plugin(tmp_path, body)))


@pytest.mark.parametrize(
    ("body", "said"),
    [("sys.exit(7)", "exited with status 7"), ("print('hunter2')", "printed no ExecCredential")],
)
def test_a_failing_plugin(free, tmp_path, body, said):
    outcome = free(user=plugin(tmp_path, body))
    assert outcome.status == 1
    assert said in outcome.stderr
    assert "hunter2" not in outcome.stderr


def test_a_missing_plugin_gives_its_hint(free):
    outcome = free(user={"exec": {"command": "no-such-login", "installHint": "Get it from IT."}})
    assert (outcome.status, "Get it from IT." in outcome.stderr) == (1, True)


def test_an_oidc_token(free, lab):
    user = {"auth-provider": {"name": "oidc", "config": {"id-token": lab.token}}}
    assert whole(free(user=user))


def test_kubectl_is_asked_to_renew_an_oidc_token(free, lab, tmp_path):
    stand_in = tmp_path / "bin/kubectl"
    stand_in.parent.mkdir()
    stand_in.write_text(f'#!/bin/sh\n/bin/sed -i s/expired/{lab.token}/ "$KUBECONFIG"\n')
    stand_in.chmod(0o755)
    user = {"auth-provider": {"name": "oidc", "config": {"id-token": "expired"}}}
    assert whole(free(user=user, env={"PATH": str(stand_in.parent)}))


def test_a_wrong_token_is_not_shown(free):
    outcome = free(user={"token": "hunter2"})
    assert (outcome.status, outcome.stdout) == (1, "")
    assert "log in again" in outcome.stderr
    assert "hunter2" not in outcome.stderr


def test_impersonation(free, lab):
    outcome = free(user={"token": lab.token, "as": "visitor"})
    assert (outcome.status, "visitor" in outcome.stderr) == (1, True)
    assert whole(free(user={"token": lab.token, "as": "ann", "as-groups": ["system:masters"]}))


def test_the_server_is_verified(free):
    for cluster in ({"tls-server-name": "wrong.test"}, {"certificate-authority-data": ""}):
        outcome = free(cluster=cluster)
        assert (outcome.status, "CERTIFICATE_VERIFY_FAILED" in outcome.stderr) == (1, True)
    assert whole(free(cluster={"certificate-authority-data": "", "insecure-skip-tls-verify": True}))


def test_a_proxy_and_a_server_name(free, gate):
    unused = f"127.0.0.1:{free_port()}"
    cluster = {"server": f"https://{unused}", "proxy-url": gate.url}
    assert whole(free(cluster=cluster | {"tls-server-name": "kube-lab.test"}))
    assert set(gate.paths) == {unused}
    assert free(cluster=cluster | {"tls-server-name": "wrong.test"}).status == 1


def test_merged_files_where_the_first_wins(gputally, lab, tmp_path):
    second = lab.write_config(tmp_path / "second", user={"token": "loses"})
    second.write_text(second.read_text().replace("current-context: lab", "current-context: none"))
    first = tmp_path / "first"
    user = {"name": "lab", "user": {"token": lab.token}}
    first.write_text(json.dumps({"current-context": "lab", "users": [user], "clusters": None}))
    files = f"{tmp_path / 'missing'}:{first}:{second}"
    assert whole(gputally("free", "-o", "json", env={"KUBECONFIG": files}))


def test_the_account_of_a_pod(gputally, lab, tmp_path):
    (tmp_path / "token").write_text(lab.account("reader", {"": ["pods", "nodes"]}))
    (tmp_path / "ca.crt").write_text((lab.folder / "tls.crt").read_text())
    env = {
        "KUBERNETES_SERVICE_HOST": "127.0.0.1",
        "KUBERNETES_SERVICE_PORT": str(lab.port),
        "GPUTALLY_KUBERNETES_SERVICE_ACCOUNT_PATH": str(tmp_path),
    }
    outcome = gputally("free", "-o", "json", env=env)
    assert whole(outcome)
    assert "you may not list: namespaces" in outcome.json["notes"][0]
    other = lab.write_config(tmp_path / "config", name="chosen")
    outcome = gputally("free", "-o", "json", env=env | {"KUBECONFIG": str(other)})
    assert outcome.rows("nodes")[0]["cluster"] == "chosen"


def test_a_user_of_one_namespace(gputally, lab, tmp_path):
    token = lab.account("tenant", {"": ["pods"]}, "other")
    file = lab.write_config(tmp_path / "config", {"token": token}, namespace="other")
    outcome = gputally("workloads", "-o", "json", "--kubeconfig", file)
    [row] = outcome.rows("workloads")
    assert (outcome.status, row["name"], row["gpus"], row["gpu_units"]) == (3, "theirs", None, 1)
    assert "only the namespace other is shown" in outcome.json["problems"][0]["message"]
    named = {"GPUTALLY_KUBERNETES_NAMESPACES": "other"}
    assert gputally("workloads", "--kubeconfig", file, env=named).status == 0
    free = gputally("free", "-o", "json", "--kubeconfig", file)
    assert (free.status, free.total("nodes")["free"]) == (3, None)


def test_nodes_without_all_pods_are_not_called_free(free):
    outcome = free(env={"GPUTALLY_KUBERNETES_NAMESPACES": "other,mistyped"})
    [row] = outcome.rows("nodes")
    assert (row["total"], row["allocated"], row["free"]) == (8, None, None)
    assert "has no namespace mistyped" in outcome.json["problems"][0]["message"]


def test_pages_and_a_token_that_expires(free, gate):
    gone = [(410, {}, '{"kind": "Status", "reason": "Expired"}')]
    gate.interfere = lambda path: "/pods?" in path and "continue" in path and gone and gone.pop()
    assert whole(free(cluster={"server": gate.url}, env={"GPUTALLY_KUBERNETES_PAGE_SIZE": "2"}))
    pages = ["continue" in path for path in gate.paths if "/pods?" in path]
    assert pages == [False, True, False, True, True]


def test_a_list_that_always_expires(free, gate):
    gate.interfere = lambda path: "continue" in path and (410, {}, "")
    outcome = free(cluster={"server": gate.url}, env={"GPUTALLY_KUBERNETES_PAGE_SIZE": "2"})
    assert (outcome.status, "expired 3 times" in outcome.stderr) == (1, True)


@pytest.mark.parametrize(("times", "status"), [(2, 0), (99, 1)])
def test_overload_is_waited_out_within_reason(free, gate, times, status):
    busy = [(429, {"Retry-After": "0"}, "Too many requests, please try again later.")] * times
    gate.interfere = lambda path: "/pods?" in path and busy and busy.pop()
    assert free(cluster={"server": gate.url}).status == status
    assert sum("/pods?" in path for path in gate.paths) == min(times + 1, 6)


@pytest.mark.parametrize("body", ["<html>Log in</html>", "{}", '{"items": [{"metadata"'])
def test_an_answer_that_is_no_list_is_not_an_empty_cluster(free, gate, body):
    gate.interfere = lambda path: "/pods?" in path and (200, {}, body)
    outcome = free(cluster={"server": gate.url})
    assert (outcome.status, "not what Kubernetes sends" in outcome.stderr) == (1, True)


def test_several_clusters_and_one_that_is_down(gputally, lab, gate, tmp_path):
    down = {"server": f"https://127.0.0.1:{free_port()}"}
    files = [
        lab.write_config(tmp_path / "a", name="east"),
        lab.write_config(tmp_path / "b", cluster={"server": gate.url}, name="west"),
        lab.write_config(tmp_path / "c", cluster=down, name="down"),
    ]
    env = {"KUBECONFIG": ":".join(map(str, files))}
    outcome = gputally("free", "-o", "json", "--cluster", "all", env=env)
    assert [row["cluster"] for row in outcome.rows("nodes")] == ["east", "west"]
    assert outcome.status == 3
    assert "Cannot reach Kubernetes cluster down" in outcome.json["problems"][0]["message"]
    alone = gputally("free", "-o", "json", "--cluster", "down", env=env)
    assert (alone.status, alone.stdout) == (1, "")
    mistyped = gputally("free", "--cluster", "eats", env=env)
    assert (mistyped.status, "east, west, down" in mistyped.stderr) == (2, True)


def test_a_broken_kubeconfig_is_not_quoted(gputally, tmp_path):
    (tmp_path / "config").write_text("users:\n- user: {token: hunter2\n  name: [")
    outcome = gputally("free", "--kubeconfig", "config")
    assert (outcome.status, "is not a kubeconfig (line" in outcome.stderr) == (2, True)
    assert "hunter2" not in outcome.stderr
    assert gputally("free", "--kubeconfig", "missing").status == 2


@pytest.mark.parametrize("form", ["json", "yaml"])
def test_what_kubectl_saved(gputally, lab, tmp_path, form):
    (tmp_path / "all").write_text(lab.kubectl("get", "nodes,pods", "-A", "-o", form))
    (tmp_path / "one").write_text(lab.kubectl("get", "pod", "p0", "-n", "ml", "-o", form))
    assert whole(gputally("free", "-o", "json", "--from", "all", "--from", "one"))


def test_what_the_api_sent_and_a_page_of_it(gputally, lab, tmp_path):
    for name, path in {"nodes": "nodes", "pods": "pods", "page": "pods?limit=2"}.items():
        (tmp_path / name).write_text(lab.http.get(f"/api/v1/{path}").text)
    assert whole(gputally("free", "-o", "json", "--from", "nodes", "--from", "pods"))
    outcome = gputally("free", "-o", "json", "--from", "nodes", "--from", "page")
    assert "one page of a longer list" in outcome.json["problems"][0]["message"]
    assert outcome.rows("nodes")[0]["free"] is None


@pytest.mark.parametrize(
    "text",
    [
        '{"apiVersion": "v1", "items": [{"kind": "Pod"',
        yaml.safe_dump({"apiVersion": "v1", "items": [node("n")]}),
        "apiVersion: v1\nkind: List\nitems: " + "[" * 100_000,
        "apiVersion: v1\nkind: List\na0: &a0 [x, x]\n"
        + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40)),
    ],
    ids=["torn JSON", "torn YAML", "deep", "aliases"],
)
def test_damaged_saved_objects(gputally, text):
    outcome = gputally("free", "--from", "-", stdin=text)
    assert (outcome.status, "cannot be read" in outcome.stderr) == (1, True)
