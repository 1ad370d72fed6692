import re
import signal
import stat
import subprocess
import sys
import time

import httpx
import pytest
import yaml

from gputally.cli.main import run
from gputally.model.errors import UsageError
from gputally.web.tokens import TokenFile
from tests.labs.web import CONFIG, PROXY_SECRET, as_user, saved_site

ALL_WORKLOADS = ["7101", "7201", "7301", "ns-hazel/Pod/elder", "ns-walnut/Pod/damson"]


def owners(client, **options):
    reply = client.get("/api/v1/workloads", **options)
    assert reply.status_code == 200
    return sorted(row["owner"] for row in reply.json()["tables"]["workloads"]["rows"])


def test_the_printed_link_signs_in_and_nothing_else_does(tmp_path):
    sources = [word for path in saved_site(tmp_path) for word in ("--from", path)]
    command = [sys.executable, "-m", "gputally", "serve", "--port", "0", *sources]
    environment = {"HOME": str(tmp_path), "PATH": ""}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            said = server.stderr.readline() + server.stderr.readline()
            base, token = re.search(r"(http://127\.0\.0\.1:\d+)/\?token=(\S+)", said).groups()
            with httpx.Client(base_url=base, timeout=60, trust_env=False) as browser:
                assert browser.get("/free").status_code == 401
                assert browser.get("/free?token=guess").status_code == 401
                entry = browser.get(f"/free?model=a100&token={token}")
                assert entry.headers["location"] == "./free?model=a100"
                assert "httponly" in entry.headers["set-cookie"]
                assert "boris" in browser.get("/free").text
                browser.post("/logout")
                assert browser.get("/free").status_code == 401
        finally:
            server.send_signal(signal.SIGTERM)
        assert (server.wait(30), server.stderr.read()) == (0, "")


def test_a_token_is_kept_as_a_hash_and_ends_with_its_sessions(serve, capsys, tmp_path):
    site = serve()
    assert run(["token", "create", "laptop", "--user", "boris"]) == 0
    secret = capsys.readouterr().out.strip()
    file = tmp_path / ".config/gputally/tokens.json"
    assert secret not in file.read_text()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    bearer = {"Authorization": f"Bearer {secret}"}
    assert owners(site, headers=bearer) == ["boris"]
    assert site.post("/login", data={"token": secret}).status_code == 303
    assert owners(site) == ["boris"]
    assert run(["token", "create", "laptop"]) == 2
    assert run(["token", "list"]) == 0
    assert "boris" in capsys.readouterr().out
    assert run(["token", "revoke", "laptop"]) == 0
    assert site.get("/api/v1/free", headers=bearer).status_code == 401
    assert site.get("/api/v1/free").status_code == 401


def test_a_token_without_a_user_is_told_why_it_has_no_jobs(site):
    tokens = TokenFile(site.server.service.settings.tokens_path)
    token = tokens.create("nameless", user=None, admin=True, seconds=60)
    try:
        page = site.get("/mine", headers={"Authorization": f"Bearer {token}"})
    finally:
        tokens.revoke("nameless")
    assert (page.status_code, "Search for an owner" in page.text) == (200, True)


def test_tokens_and_sessions_expire(serve, monkeypatch):
    site = serve("serve: {session-length: 2h}")
    tokens = TokenFile(site.server.service.settings.tokens_path)
    brief = tokens.create("brief", user=None, admin=True, seconds=3600)
    site.post(
        "/login", data={"token": tokens.create("lasting", user=None, admin=True, seconds=None)}
    )
    cookie, now = {"Cookie": "; ".join(map("=".join, site.cookies.items()))}, time.time()
    for later, expected in ((0, [200, 200]), (3700, [401, 200]), (7300, [401, 401])):
        monkeypatch.setattr(time, "time", lambda later=later: now + later)
        site.cookies.clear()
        ways = ({"Authorization": f"Bearer {brief}"}, cookie)
        assert [site.get("/openapi.json", headers=way).status_code for way in ways] == expected


@pytest.mark.parametrize("target", ["//other.example", "https://other.example", "/\\other.example"])
def test_signing_in_leads_only_to_our_own_pages(serve, target):
    site = serve()
    form = {"token": site.server.authenticator.one_off, "next": target}
    assert site.post("/login", data=form).headers["location"] == "./"
    assert (
        site.post("/login", data=form, headers={"Sec-Fetch-Site": "cross-site"}).status_code == 403
    )


def test_openid_connect(serve, start_provider):
    provider = start_provider(
        {
            "1": {"preferred_username": "boris@example.org"},
            "2": {"preferred_username": "olga", "groups": ["staff", "ops"]},
            "3": {"preferred_username": "boris@elsewhere.example"},
            "4": {},
        }
    )
    site = serve(
        f"serve: {{oidc-issuer: '{provider}', oidc-client-id: gputally, oidc-client-secret: s3cret,"
        " admins: ['group:ops'], user-domain: example.org}"
    )

    def callback_for(sub):
        site.cookies.clear()
        asked = site.get("/login?sso=1&next=free%3Fmodel%3Da100").headers["location"]
        assert "code_challenge_method=S256" in asked
        return httpx.post(asked, data={"sub": sub}, trust_env=False).headers["location"]

    assert site.server.authenticator.one_off is None
    assert "Sign in with your organisation" in site.get("/free").text
    assert site.get(callback_for("1")).headers["location"] == "./free?model=a100"
    assert owners(site) == ["boris"]
    site.get(callback_for("2"))
    assert len(owners(site)) == 5
    site.get(callback_for("3"))
    assert owners(site) == []
    assert "oidc-user-claim" in site.get(callback_for("4")).text
    begun_in_another_browser = callback_for("2")
    site.cookies.clear()
    assert site.get(begun_in_another_browser).status_code == 401
    assert site.get("/api/v1/free").status_code == 401


@pytest.mark.parametrize("way", ["oidc", "proxy"])
def test_each_role_is_the_same_however_one_signs_in(serve, start_provider, way):
    people = {  # Their groups, their role, and the workloads that they see.
        "annika": ([], "user", ["7101"]),
        "lee": ([], "group lead", ["7201"]),
        "nina": (["staff", "vision"], "user", ["ns-walnut/Pod/damson"]),
        "sam": (["staff"], "user", []),
        "group:ops": ([], "user", []),
        "root": ([], "admin", ALL_WORKLOADS),
        "olga": (["ops"], "admin", ALL_WORKLOADS),
    }
    config = yaml.safe_load(CONFIG)
    if way == "oidc":
        claims = {n: {"preferred_username": n, "groups": each[0]} for n, each in people.items()}
        roles = {key: value for key, value in config["serve"].items() if "proxy" not in key}
        client = {"oidc-client-id": "gputally", "oidc-client-secret": "s3cret"}
        config["serve"] = roles | client | {"oidc-issuer": start_provider(claims)}
    site = serve(yaml.safe_dump(config))
    for name, (groups, role, workloads) in people.items():
        if way == "oidc":
            asked = site.get("/login?sso=1").headers["location"]
            site.get(httpx.post(asked, data={"sub": name}, trust_env=False).headers["location"])
        else:
            site.headers.update(as_user(name, ",".join(groups)))
        page = site.get("/workloads").text
        assert sorted(set(re.findall(r'href="./job\?id=([^&"]+)', page))) == workloads, name
        assert re.search(rf">{name}<.{{0,80}}>{role}<", page, re.DOTALL), name
        is_admin = role == "admin"
        assert ('href="./status' in page) == is_admin, name
        for path in ("/doctor", "/backtest", "/api/v1/doctor"):
            assert (site.get(path).status_code == 403) != is_admin, (name, path)
        assert ('name="form-token"' in site.get("/card?card=n1/2").text) == is_admin, name
        if way == "oidc":
            site.post("/logout")
            assert site.get("/workloads").status_code == 401


def test_a_proxy_on_a_private_socket_is_believed(serve, tmp_path_factory):
    socket = tmp_path_factory.mktemp("s") / "socket"
    site = serve(f"serve: {{socket: '{socket}', proxy-user-header: X-User}}")
    assert stat.S_IMODE(socket.stat().st_mode) == 0o600
    assert owners(site, headers={"X-User": "annika"}) == ["annika"]
    twice = [("X-User", "boris"), ("X-User", "annika")]
    assert site.get("/api/v1/free", headers=twice).status_code == 401


def test_a_foreign_host_is_refused(site):
    for host, status in {
        "localhost:1": 200,
        "[::1]:1": 200,
        "other.example": 400,
        "10.0.0.1": 400,
    }.items():
        assert site.get("/free", headers=as_user("root") | {"Host": host}).status_code == status


def test_behind_a_proxy_with_a_name_and_a_path(serve):
    site = serve(
        "serve: {url: 'https://portal.example/node/gpu', proxy-user-header: X-User,"
        f" proxy-secret: {PROXY_SECRET}}}"
    )
    for path in ("/node/gpu/free", "/free"):
        page = site.get(path, headers=as_user("annika") | {"Host": "portal.example"})
        assert page.status_code == 200
        assert not re.search(r'(href|src|action)="(/|https?:)', page.text)


@pytest.mark.parametrize(
    ("settings", "remedy"),
    [
        ("proxy-user-header: X-User", "Set proxy-secret"),
        ("proxy-secret: short", "too short"),
        ("oidc-issuer: 'https://id.example'", "Set both"),
        ("oidc-issuer: 'http://id.example', oidc-client-id: x", "must be https"),
        ("public: [doctor]", "cannot be public"),
        ("admin: [root]", "Did you mean 'admins'"),
    ],
)
def test_unsafe_settings_stop_the_start(serve, settings, remedy):
    with pytest.raises(UsageError, match=remedy):
        serve(f"serve: {{{settings}}}")


def test_a_missing_extra_is_named(ask, monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    outcome = ask("serve", output=None)
    assert (outcome.status, "gputally[server]" in outcome.stderr) == (2, True)


def test_no_link_is_logged_once_an_administrator_has_a_token(gputally, tmp_path):
    assert gputally("token", "create", "ops", "--admin").status == 0
    sources = [word for path in saved_site(tmp_path) for word in ("--from", path)]
    command = [sys.executable, "-m", "gputally", "serve", "--port", "0", *sources]
    environment = {"HOME": str(tmp_path / "home"), "PATH": ""}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        said = server.stderr.readline()
        server.terminate()
        said += server.stderr.read()
    assert ("Serving at" in said, "token" in said) == (True, False)
